"""Errors of export."""

from fedwatt_wire import FedwattError


class ExportError(FedwattError):
    """The model cannot become a bundle."""


def summary(error: BaseException) -> str:
    """One line from an exception that PyTorch or the user's code raised."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300] if lines else ''}"

"""The error of a data file."""

from fedwatt_wire import FedwattError


class DataError(FedwattError):
    """A data file cannot be read, or does not fit the model."""

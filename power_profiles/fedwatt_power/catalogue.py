"""Watts of known phones, and the default for every other device."""

import functools
import json
from importlib.resources import files

from fedwatt_power.model import DevicePower

# Medians over real profiles; docs/energy.md has the method.
DEFAULT_POWER = DevicePower(
    cpu_w=(0.04, 1.18, 2.17, 2.84, 3.23),
    wifi_rx_w=0.47,
    wifi_tx_w=0.70,
    cpu_basis="imputed",
    wifi_basis="imputed",
    findings=("no power profile: the figures are those of a median phone",),
)


def _key(model: str) -> str:
    return "".join(filter(str.isalnum, model.casefold())).removeprefix("google")


@functools.cache
def _phones() -> dict[str, DevicePower]:
    rows = json.loads(files(__package__).joinpath("data/phones.json").read_text("utf-8"))
    return {
        _key(row["model"]): DevicePower(tuple(row["cpu_w"]), row["wifi_rx_w"], row["wifi_tx_w"], "profile", "profile")
        for row in rows
    }


def find_phone(model: str) -> DevicePower | None:
    """Look up a model name such as "Pixel 7", whatever its case and spacing."""
    return _phones().get(_key(model))

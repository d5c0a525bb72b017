"""What this device tells the coordinator about itself."""

import platform
from pathlib import Path

from fedwatt_power import DEFAULT_POWER, find_country, find_phone, read_profile
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import Device, Power
from fedwatt_wire.schema import MAX_TEXT_CHARS


def describe_device(
    model: str | None, country: str | None, power_profile: Path | None, threads: int
) -> tuple[Device, tuple[str, ...]]:
    """Also return what had to be mended or assumed for its watts."""
    model = " ".join((model or f"{platform.system()} {platform.machine()}").split())
    if len(model) > MAX_TEXT_CHARS or not model.isprintable():
        raise FedwattError(f"--device-model must be at most {MAX_TEXT_CHARS} printable characters")
    code = find_country(country).code if country else None
    power = read_profile(power_profile) if power_profile else find_phone(model) or DEFAULT_POWER
    watts = Power(power.cpu_w, power.wifi_rx_w, power.wifi_tx_w, power.cpu_basis, power.wifi_basis)
    return Device(model, code, threads, watts), power.findings

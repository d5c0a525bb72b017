"""Android power profiles, read as far as they can be trusted. The catalogue fills in what they lack."""

from dataclasses import dataclass

from fedwatt_power.model import Cpu, Part, Radio
from fedwatt_power.profiles.cpu import Shape, read_cpu
from fedwatt_power.profiles.radio import read_modem, read_wifi
from fedwatt_power.profiles.values import Values


@dataclass(frozen=True)
class Reading:
    """A part is None where the source has no usable value."""

    shape: Shape = ()
    cpu: Part[Cpu] | None = None
    wifi: Part[Radio] | None = None
    modem: Part[Radio] | None = None
    findings: tuple[str, ...] = ()


def interpret(values: Values) -> Reading:
    findings = list(values.findings)
    shape, cpu = read_cpu(values, findings)
    return Reading(
        shape, cpu, read_wifi(values, findings), read_modem(values, findings), tuple(dict.fromkeys(findings))
    )

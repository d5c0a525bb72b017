"""Power sensors. Each tells the joules since it was last asked, or None if it could not be read."""

from pathlib import Path
from typing import Protocol

from fedwatt_power.sensors.jetson import Ina3221
from fedwatt_power.sensors.nvml import Nvml
from fedwatt_power.sensors.rapl import Rapl


class Sensor(Protocol):
    name: str

    def joules_since_last(self, now_s: float) -> float | None:
        """Call it about ten times a second. The first call after a pause only sets the starting point."""


def find_sensors(root: Path = Path("/")) -> list[Sensor]:
    """Those that can be read here and do not overlap. A board's input already includes its CPU and GPU."""
    if board := Ina3221.find(root):
        return [board]
    return [sensor for sensor in (Rapl.find(root), Nvml.find()) if sensor]

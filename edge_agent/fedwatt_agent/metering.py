"""Splits what the power sensors measure among a session's phases."""

from collections.abc import Sequence
from dataclasses import replace

from fedwatt_power.pricing import GPU_ONLY_SENSOR
from fedwatt_power.sensors import Sensor
from fedwatt_wire.messages import Usage

SAMPLE_EVERY_S = 0.1


class EnergyMeter:
    """A phase with a failed reading has no measurement, and is priced from watts instead."""

    def __init__(self, sensors: Sequence[Sensor], now_s: float) -> None:
        self.phase, self._sensors, self._sampled_s = "download", sensors, now_s
        self._joules: dict[tuple[str, str], float | None] = {}
        for sensor in sensors:
            sensor.joules_since_last(now_s)

    def sample(self, now_s: float, *, is_due: bool) -> None:
        """`is_due` where the phase or the session may be about to end."""
        if is_due or now_s - self._sampled_s >= SAMPLE_EVERY_S:
            self._sampled_s = now_s
            for sensor in self._sensors:
                old_j, new_j = self._joules.get((self.phase, sensor.name), 0.0), sensor.joules_since_last(now_s)
                self._joules[self.phase, sensor.name] = None if old_j is None or new_j is None else old_j + new_j

    def added_to(self, usage: Usage) -> Usage:
        # A GPU that we do not train on is busy with something else.
        uses_gpu = usage.runtime.endswith(("cuda", "webgpu"))
        names = [sensor.name for sensor in self._sensors if uses_gpu or sensor.name != GPU_ONLY_SENSOR]

        def total_j(phase: str) -> float | None:
            parts_j = [self._joules.get((phase, name)) for name in names]
            return None if not names or None in parts_j else sum(filter(None, parts_j))

        return replace(
            usage,
            sensor="+".join(names),
            measured_download_j=total_j("download"),
            measured_compute_j=total_j("compute"),
            measured_upload_j=total_j("upload"),
        )

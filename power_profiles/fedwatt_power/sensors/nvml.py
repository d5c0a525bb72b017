"""An NVIDIA GPU's energy, through NVML."""

import contextlib
import os
from typing import Any

from fedwatt_power.pricing import GPU_ONLY_SENSOR
from fedwatt_power.sensors.integral import Integral


class Nvml:
    """Uses the energy counter, which Volta and newer have, or else samples of power."""

    name = GPU_ONLY_SENSOR

    def __init__(self, library: Any, gpu: Any) -> None:
        self._library, self._gpu, self._integral = library, gpu, Integral()
        self._last_mj: int | None = None

    @classmethod
    def find(cls) -> "Nvml | None":
        import pynvml

        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            gpu = (
                pynvml.nvmlDeviceGetHandleByIndex(int(first))
                if first.isdecimal()
                else pynvml.nvmlDeviceGetHandleByUUID(first)
            )
            sensor = cls(pynvml, gpu)
            sensor.joules_since_last(0)
            # On Orin it starts, and then refuses both readings.
            return None if sensor.joules_since_last(0) is None else sensor
        return None

    def joules_since_last(self, now_s: float) -> float | None:
        last_mj, self._last_mj = self._last_mj, self._ask("nvmlDeviceGetTotalEnergyConsumption")
        if self._last_mj is not None:
            # The counter starts again when the driver is reloaded.
            return None if last_mj is None or self._last_mj < last_mj else (self._last_mj - last_mj) / 1000
        power_mw = self._ask("nvmlDeviceGetPowerUsage")
        return self._integral.add(now_s, power_mw / 1000 if power_mw else None)

    def _ask(self, function: str) -> int | None:
        try:
            return int(getattr(self._library, function)(self._gpu))
        except self._library.NVMLError:
            return None

"""Energy from samples of power."""


class Integral:
    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None

    def add(self, now_s: float, power_w: float | None) -> float | None:
        """The joules since the last sample, by the trapezoid rule."""
        last, self._last = self._last, None if power_w is None else (now_s, power_w)
        return None if last is None or power_w is None else (now_s - last[0]) * (last[1] + power_w) / 2

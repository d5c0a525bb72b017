"""The RAPL energy counters of Intel and AMD processors."""

from pathlib import Path


def _read(path: Path) -> int:
    return int(path.read_text())


class Rapl:
    """The counters cover every program, so this one is charged its share of the machine's busy time."""

    name = "rapl"

    def __init__(self, zones: list[Path], proc: Path) -> None:
        self._zones, self._proc = zones, proc
        self._busy_ticks = self._own_ticks = 0.0
        self._last: tuple[list[int], int, int] | None = None

    @classmethod
    def find(cls, root: Path) -> "Rapl | None":
        try:
            # Cores lie within a package and a package within psys, but memory is apart from its package.
            zones = sorted((root / "sys/class/powercap").glob("intel-rapl:*"))
            sensor = cls([z for z in zones if (z / "name").read_text().startswith(("package", "dram"))], root / "proc")
        except OSError:
            return None
        sensor.joules_since_last(0)
        return sensor if sensor._last and any(sensor._last[0]) else None

    def joules_since_last(self, now_s: float) -> float | None:
        last, self._last = self._last, None
        try:
            counts_uj = [_read(zone / "energy_uj") for zone in self._zones]
            ranges_uj = [_read(zone / "max_energy_range_uj") for zone in self._zones]
            user, nice, system = (self._proc / "stat").read_text().split()[1:4]
            own = (self._proc / "self/stat").read_text().rpartition(")")[2].split()[11:13]
            self._last = counts_uj, int(user) + int(nice) + int(system), sum(map(int, own))
        except (OSError, ValueError):
            return None
        if last is None:
            return None
        spent_uj = sum((new - old) % (top + 1) for new, old, top in zip(counts_uj, last[0], ranges_uj, strict=True))
        # One sample has only a few ticks, so the share has a short memory.
        self._busy_ticks = self._busy_ticks / 2 + self._last[1] - last[1]
        self._own_ticks = self._own_ticks / 2 + self._last[2] - last[2]
        return spent_uj / 1e6 * (self._own_ticks / self._busy_ticks if self._busy_ticks > self._own_ticks else 1)

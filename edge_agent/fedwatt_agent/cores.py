"""How many threads to train with."""

import os
from pathlib import Path

LITTLE_BELOW = 0.8


def _speeds(cpus: list[int], folder: Path, name: str) -> list[int]:
    try:
        return [int((folder / f"cpu{cpu}" / name).read_text()) for cpu in cpus]
    except (OSError, ValueError):
        return []


def big_cores(folder: Path = Path("/sys/devices/system/cpu")) -> int:
    """The cores that we may use, less the slowest cluster if it is little: every step would wait for it."""
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    # Capacity also reflects the core's design; little cores may clock nearly as high as big ones.
    speeds = _speeds(cpus, folder, "cpu_capacity") or _speeds(cpus, folder, "cpufreq/cpuinfo_max_freq")
    if not speeds or min(speeds) >= LITTLE_BELOW * max(speeds):
        return len(cpus)
    return sum(speed > 1.1 * min(speeds) for speed in speeds)

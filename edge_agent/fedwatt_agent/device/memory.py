"""Reads how much more memory this process may take, since the system kills one that takes too much."""

import math
import re
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedwatt_power import sysfs

# For each version of control groups, by its controller in /proc/self/cgroup: the files of its limits, the file of its
# usage, and the keys in memory.stat of the file cache, which the kernel frees when it needs to.
_CONTROL_GROUPS = {
    "": (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}
# Each limit on the process, with its line in /proc/self/status and the command that sets it.
_PROCESS_LIMITS = (resource.RLIMIT_AS, "VmSize", "ulimit -v"), (resource.RLIMIT_DATA, "VmData", "ulimit -d")


class Room(NamedTuple):
    """An amount of memory that may be taken, and the `limit` that decides it, in words."""

    size_bytes: float
    limit: str


def _stated_bytes(text: str, key: str) -> int | None:
    """Read a line such as "MemAvailable: 1024 kB" or "active_file 4096"."""
    found = re.search(rf"^{key}:?\s+(\d+)( kB)?$", text, re.MULTILINE)
    if found is None:
        return None
    return int(found[1]) * (1024 if found[2] else 1)


def _control_group_rooms(root: Path) -> Iterator[Room]:
    """Yield what is left under each limit of this process's control groups, and of the groups above them."""
    groups = re.findall(r"^\d+:(memory|):/(.*)$", sysfs.read_text(root / "proc/self/cgroup"), re.MULTILINE)
    for controller, group in groups:
        limit_files, usage_file, cache_keys = _CONTROL_GROUPS[controller]
        for each in Path(group), *Path(group).parents:  # a container sees its own group as the topmost
            folder = root / "sys/fs/cgroup" / controller / each
            if limits := list(filter(None, (sysfs.read_int(folder / name) for name in limit_files))):
                statistics = sysfs.read_text(folder / "memory.stat")
                cache_bytes = sum(_stated_bytes(statistics, key) or 0 for key in cache_keys)
                used_bytes = max((sysfs.read_int(folder / usage_file) or 0) - cache_bytes, 0)
                yield Room(min(limits) - used_bytes, "its container or service")


@dataclass(frozen=True)
class MemoryLimits:
    """The limits on an agent's memory. `max_mb` is its owner's, and `root` is where procfs and sysfs are mounted.

    An agent that `is_embedded` shares its process with an app, so its owner's limit is for its sessions alone.
    """

    max_mb: int | None = None
    root: Path = Path("/")
    is_embedded: bool = False

    def room(self, held_bytes: float = 0, fixed_bytes: float = math.inf, other_bytes: float = 0) -> Room:
        """Return what a session may take now, including the `held_bytes` that it has already. Unknown is infinite.

        Swap does not count, since a training step touches all of its memory. What lies beyond `fixed_bytes` is for
        ONNX Runtime's arena, which reserves up to twice what it uses. So under `ulimit`, only half of that counts.
        `other_bytes` is what the agent holds for other tasks.
        """
        status, rooms = sysfs.read_text(self.root / "proc/self/status"), list(_control_group_rooms(self.root))
        available_bytes = _stated_bytes(sysfs.read_text(self.root / "proc/meminfo"), "MemAvailable")
        rooms.append(Room(math.inf if available_bytes is None else available_bytes, "its free memory"))
        for kind, key, command in _PROCESS_LIMITS:
            if (limit_bytes := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                left_bytes = limit_bytes - (_stated_bytes(status, key) or 0)
                arena_bytes = max(left_bytes + held_bytes - fixed_bytes, 0)
                rooms.append(Room(left_bytes - arena_bytes / 2, command))
        if self.max_mb:
            resident_bytes = None if self.is_embedded else _stated_bytes(status, "VmRSS")
            rooms.append(Room(self.max_mb * 10**6 - (resident_bytes or held_bytes + other_bytes), "--max-memory-mb"))
        size_bytes, limit = min(rooms)
        return Room(max(size_bytes + held_bytes, 0), limit)

"""Reads a process's memory from Linux's /proc."""

import re
from pathlib import Path


def status_mb(key="VmHWM", pid="self", text=None):
    """Return a line of the process's status, or of a copy of it in `text`. The default is its peak memory.

    A process that has ended has no such lines, and gives 0.
    """
    found = re.search(rf"{key}:\s+(\d+) kB", text or Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0

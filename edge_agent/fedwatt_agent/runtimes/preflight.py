"""Finds out, without importing ONNX Runtime, whether importing it would crash the process.

On Arm, releases before 1.27 overrun an array if any core is offline: they size it by the cores that are online, but
index it by all that exist (microsoft/onnxruntime#25103). PyPI's builds then abort at import. Builds without bounds
checks import, but corrupt their heap and crash later (microsoft/onnxruntime#24092), so a trial import in a child
process would not reveal the problem.
"""

import platform
import re
import sys
from importlib.util import find_spec
from pathlib import Path

from fedwatt_agent.device.cores import offline_cores
from fedwatt_agent.runtimes.errors import UnusableError

FIRST_SAFE_RELEASE = (1, 27)


def installed_release() -> tuple[int, int] | None:
    """Return ONNX Runtime's (major, minor) release, or None if unknown.

    It is read from the package's source, because the package is installed under several names, such as onnxruntime-gpu.
    """
    spec = find_spec("onnxruntime")
    if spec is None or spec.origin is None:
        return None
    found = re.search(rb"""__version__ = ["'](\d+)\.(\d+)""", Path(spec.origin).read_bytes())
    return (int(found[1]), int(found[2])) if found else None


def require_safe_import(root: Path = Path("/")) -> None:
    """Raise `UnusableError` if ONNX Runtime would crash on import. `root` is the root of the file system."""
    # If it is already imported, it is too late to prevent anything.
    if "onnxruntime" in sys.modules or not platform.machine().startswith(("aarch64", "arm")):
        return
    offline = offline_cores(root)
    release = installed_release() if offline else None
    if release is not None and release < FIRST_SAFE_RELEASE:
        raise UnusableError(
            f"ONNX Runtime {release[0]}.{release[1]} crashes on Arm while any core is offline "
            f"(here: {', '.join(map(str, sorted(offline)))}); bring all cores online, on a Jetson with "
            "`sudo nvpmodel -m N` for a power mode in /etc/nvpmodel.conf that uses them all, such as MAXN, "
            "or install onnxruntime 1.27 or newer, which needs Python 3.11 or newer"
        )

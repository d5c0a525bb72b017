"""Names the extra that a command lacks, before an import fails with a traceback."""

import sys
from importlib.util import find_spec

from fedwatt_wire import FedwattError

_COORDINATOR = ("pandas", "pyarrow", "rich", "safetensors", "tomllib" if sys.version_info >= (3, 11) else "tomli")
_EXPORT = ("torch", "onnx")
_MODULES = {
    "coordinator": _COORDINATOR,
    "export": _EXPORT,
    "executorch": ("executorch",),
    "demo": ("amqtt", *_COORDINATOR, *_EXPORT),
}


def require(extra: str) -> None:
    if missing := [module for module in _MODULES[extra] if find_spec(module) is None]:
        raise FedwattError(
            f"this command needs fedwatt[{extra}] ({', '.join(missing)} not found); "
            f"in fedwatt's folder, run: pip install '.[{extra}]'"
        )

"""Checks that an optional part of fedwatt is installed, so that a missing one gives a message and no traceback."""

from importlib import import_module
from importlib.util import find_spec

from fedwatt_common.console import require_extra

_SERVICE = ("cryptography", "jinja2", "prometheus_client", "segno", "starlette", "uvicorn", "websockets")
_COORDINATOR = (*_SERVICE, "matplotlib", "pandas", "pyarrow", "rich", "safetensors", "scipy", "tomlkit")
_EXPORT = ("torch", "onnx")
# For each pip extra, as in `pip install 'fedwatt[demo]'`, the modules that must be importable.
_MODULES = {
    "coordinator": _COORDINATOR,
    "cluster": ("distributed",),
    "export": _EXPORT,
    "executorch": ("executorch",),
    "demo": ("amqtt", *_COORDINATOR, *_EXPORT),
}


def require(extra: str) -> None:
    """Raise a `FedwattError` that says how to install `extra`, unless its modules are there."""
    require_extra(extra, _MODULES[extra])


def load(module: str, name: str, extra: str | None) -> object:
    """Import `name` from `module`. If the `extra` that it needs is missing, return a function that raises when called.

    The error waits for the call because `help`, tab completion and `import *` fetch every name of a module.
    """

    def missing(*_args: object, **_keywords: object) -> None:
        """This name needs an extra of fedwatt that is not installed. Call it to learn which."""
        require(str(extra))

    if extra and not all(map(find_spec, _MODULES[extra])):
        return missing
    return getattr(import_module(module), name)

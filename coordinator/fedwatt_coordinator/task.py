"""Reading a task file."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from fedwatt_coordinator.settings import Task
from fedwatt_power import PowerError, find_country
from fedwatt_wire import FedwattError
from fedwatt_wire.schema import SchemaError, structure

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_TASK_BYTES = 2**20


def load_task(file: str | os.PathLike[str]) -> Task:
    """Check the file, and resolve its paths against its folder."""
    path = Path(file)
    try:
        if path.stat().st_size > MAX_TASK_BYTES:
            raise SchemaError(f"larger than {MAX_TASK_BYTES} bytes; give a task file in TOML")
        keys = tomllib.loads(path.read_text("utf-8-sig"))
        if isinstance(carbon := keys.get("carbon"), dict) and isinstance(carbon.get("intensity"), str):
            carbon["intensity"] = [carbon["intensity"]]
        task = structure(keys, Task, closed=True)
        country = task.carbon.server_country and find_country(task.carbon.server_country).code
    except OSError as error:
        raise FedwattError(f"{path}: {error.strerror}; give the path of a task file") from None
    except (ValueError, RecursionError) as error:
        raise FedwattError(f"{path}: {error}; it must be TOML, saved as UTF-8") from None
    except (SchemaError, PowerError) as error:
        raise FedwattError(f"{path}: {error}") from None

    def resolved(name: str) -> str:
        return str(path.parent / os.path.expanduser(name))  # noqa: PTH111 (pathlib raises for an unknown user)

    def resolved_series(source: str) -> str:
        place, equals, name = source.rpartition("=")
        return f"{place}{equals}{resolved(name)}"

    return replace(
        task,
        bundle=resolved(task.bundle),
        eval_data=task.eval_data and resolved(task.eval_data),
        carbon=replace(
            task.carbon, server_country=country, intensity=tuple(map(resolved_series, task.carbon.intensity))
        ),
        simulation=None,
    )

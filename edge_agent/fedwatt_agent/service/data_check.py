"""Checks an agent's datasets at its start, as far as is possible without a model."""

from collections.abc import Mapping
from pathlib import Path

from fedwatt_agent.data import DataError
from fedwatt_agent.data.source import Source
from fedwatt_agent.device.state import State
from fedwatt_agent.training.row_floor import may_have_rows
from fedwatt_wire import FedwattError


class DataCheck:
    """Finds what is wrong with each dataset, and raises if none can be read. `warnings` are for the owner."""

    def __init__(self, sources: Mapping[str, Source], min_rows: int) -> None:
        self._sources, self.warnings = sources, list[str]()
        self._errors: dict[str, FedwattError | OSError] = {}
        for name, source in sources.items():
            try:
                if not may_have_rows(source, min_rows):
                    shortage = f"{source} has fewer rows than --min-rows ({min_rows})"
                    self.warnings.append(f"{shortage}, so it declines to train until it has more")
            except (FedwattError, OSError) as error:
                self._errors[name] = error
                self.warnings.append(f"it declines the tasks on the dataset {name!r} until this is mended: {error}")
        if len(self._errors) == len(sources):
            raise next(iter(self._errors.values()))

    def refuse_mistyped_paths(self, state: State) -> None:
        """Raise for a file that is missing, unless it was there at an earlier start. Note those that are there."""
        for name, source in self._sources.items():
            if not isinstance(source, Path):
                continue
            key, path = f"dataset {name}", str(source.absolute())
            if source.exists():
                state.remember(key, path)
            elif state.recall(key) != path:
                raise DataError(f"{source}: no such file or folder; check the path of the dataset {name!r}")

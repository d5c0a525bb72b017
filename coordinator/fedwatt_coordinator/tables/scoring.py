"""Predicts the labels of new rows with a run's final model, for `fedwatt score`."""

import os
from collections.abc import Iterator
from pathlib import Path

from fedwatt_agent.prediction.predictor import Predictor
from fedwatt_coordinator.store.connection import DATABASE_FILE
from fedwatt_coordinator.store.model_file import MODEL_FILE
from fedwatt_coordinator.store.reading import reading, stored_task
from fedwatt_coordinator.store.tensor_file import map_tensors
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle


def _local_patterns(run: Path) -> str:
    """Return the run's `personal.local`, or "" if it has none or the folder holds only the model."""
    if not (run / DATABASE_FILE).is_file():
        return ""
    with reading(run) as db:
        personal = stored_task(db).personal
    return ", ".join(personal.local) if personal else ""


class Scorer:
    """Predicts labels with the final model in the folder `run`. The model must have been exported with a schema."""

    def __init__(self, run: str | os.PathLike[str]) -> None:
        path = Path(run, MODEL_FILE)
        if not path.is_file():
            raise FedwattError(f"{run}: it has no {MODEL_FILE}; give the --out folder of a run that has ended")
        bundle = Bundle.open(Path(run, "bundle"))
        if bundle.manifest.table is None:
            raise FedwattError(f"{run}: its model has no schema, so it takes no table; load {MODEL_FILE} in PyTorch")
        if local := _local_patterns(Path(run)):
            raise FedwattError(
                f"{run}: only the devices have this model's trained {local} (personal.local); "
                "run `fedwatt-agent predict` on one of them"
            )
        try:
            state = map_tensors(path)
            initial = zip(bundle.manifest.weights, bundle.initial_weights(), strict=True)
            # A buffer that is not persistent has no key in the state dict, so it keeps its initial value.
            weights = [state[tensor.keys[0]].copy() if tensor.keys else array for tensor, array in initial]
        except (ValueError, KeyError) as error:
            raise FedwattError(f"{path}: damaged ({error}); restore it from a copy") from None
        self._predictor = Predictor(bundle.manifest, weights, bundle.folder.joinpath)

    def rows(self, file: str | os.PathLike[str]) -> Iterator[dict[str, object]]:
        """Yield a dict for each row of a CSV file.

        It has the row's `line` in the file, the cells that the schema ignores (such as ids), the `predicted` label and,
        if that is a class, its `probability`.
        """
        for about, prediction in self._predictor.rows(Path(file)):
            yield about | {name: value for name, value in prediction.items() if value is not None}

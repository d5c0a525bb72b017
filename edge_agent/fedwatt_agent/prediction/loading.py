"""Loads a final model from an agent's state folder. It takes no lock, so an agent may be running there."""

import logging
from pathlib import Path

from fedwatt_agent.device.final_model import FinalModel, ModelStore
from fedwatt_agent.prediction.predictor import Predictor
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import read_tensors
from fedwatt_wire.files import holds
from fedwatt_wire.manifest import parse_manifest
from fedwatt_wire.messages import DEFAULT_DATASET, Blob

log = logging.getLogger(__name__)


def choose_model(state: Path, task: str | None = None) -> FinalModel:
    """Return the description of a final model in a state folder, or raise `FedwattError` with the choices.

    `task` names its task or else its dataset, in any letter case. It may be None if there is only one model, or if
    all are of data without a name. The latest is then taken, as an app that names no dataset knows of no tasks.
    """
    store = ModelStore(state)
    names = fitting = store.names()
    if task is not None:
        fitting = [task] if task in names else [name for name in names if name.lower() == task.strip().lower()]
        fitting = fitting or [model.name for model in store.models() if model.is_called(task)]
    elif len(unnamed := [model.name for model in store.models() if model.dataset == DEFAULT_DATASET]) == len(names):
        fitting = unnamed[-1:]
    if len(fitting) == 1 and (model := store.read(fitting[0])):
        return model
    if len(fitting) > 1:
        raise FedwattError(f"{state}: it has several final models; choose with --task {' or '.join(fitting)}")
    if names:
        raise FedwattError(f"{state}: no final model of {task!r:.80} has come; it has those of {', '.join(names)}")
    if not state.is_dir():
        raise FedwattError(f"{state}: no such folder, and so no final model; give the agent's --state folder")
    raise FedwattError(
        f"{state}: no final model has come yet; a device gets it if it is online when a run ends, or when the finished "
        "run is served again"
    )


def load_predictor(
    state: Path, threads: int, task: str | None = None, *, personal: bool = True
) -> tuple[FinalModel, Predictor]:
    """Return the final model of a `task`, loaded. If the agent replaces it meanwhile, load the new one.

    It has the device's personal weights if there are any, unless `personal` is False.
    """
    while True:
        model = choose_model(state, task)
        if task is None and len(names := ModelStore(state).names()) > 1:
            log.warning("using the latest final model, %s; choose with --task %s", model.name, " or ".join(names))
        try:
            return model, _load(ModelStore(state), model, (personal and model.personal) or model.weights, threads)
        except Exception:
            if choose_model(state, task) == model:
                raise


def _load(store: ModelStore, model: FinalModel, weights: Blob, threads: int) -> Predictor:
    if damaged := [blob for blob in model.blobs if not holds(store.path(blob), blob)]:
        raise FedwattError(f"{store.path(damaged[0])}: missing or damaged; {store.how_to_mend(model.name)}")
    manifest = parse_manifest(store.path(model.manifest).read_bytes())
    arrays = list(read_tensors(manifest.weights, store.path(weights)))
    return Predictor(manifest, arrays, lambda name: store.path(manifest.files[name]), threads)

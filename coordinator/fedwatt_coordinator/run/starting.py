"""The weights of version 0: the bundle's own, or those that the task's `start_from` names.

`start_from` is a run folder, an adapter folder or a safetensors file. Its tensors are matched to the bundle's by their
`state_dict` keys, and the new run must start as exactly that model. So each trained tensor must be there, each tensor
there must have a place, and a tensor that is frozen now must have the value that the bundle holds. The frozen ones
cannot be replaced here, as export has computed other tensors from them.
"""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedwatt_coordinator.store.connection import DATABASE_FILE
from fedwatt_coordinator.store.latest import latest_state_dict, result_file
from fedwatt_coordinator.store.model_file import MODEL_FILE
from fedwatt_coordinator.store.reading import reading, stored_plan, stored_task
from fedwatt_coordinator.store.results import ADAPTER_CONFIG, ADAPTER_FILE, ADAPTER_FOLDER, BASE_KEY
from fedwatt_coordinator.store.tensor_file import map_tensors, read_metadata
from fedwatt_coordinator.task.settings import Task
from fedwatt_privacy.accounting import mu_of
from fedwatt_wire import FedwattError
from fedwatt_wire.adapter import UNUSED_ORIGINAL, Adapter
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import MANIFEST_FILE, Array, Manifest, Tensor, parse_manifest

log = logging.getLogger(__name__)

MU_KEY = "fedwatt_earlier_mu"  # in the metadata of a service's copy of the starting weights
_KINDS = "give a run folder, an adapter folder or a .safetensors file"
_IN_PYTORCH = "or load those weights into the model in PyTorch, and export it"
# The settings of an adapter that change what its tensors mean, though not their shapes.
_SCALING_KEYS = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")


def _file_of(path: Path) -> Path | None:
    """Return the file with the weights that `path` stands for. A run that is live or was killed has none."""
    if (path / DATABASE_FILE).is_file():
        return result_file(path)
    return next((path / name for name in (ADAPTER_FILE, MODEL_FILE) if (path / name).is_file()), path)


def with_start_file(task: Task) -> Task:
    """Return the task with the file of weights itself as `start_from`, in place of a folder that holds it."""
    with suppress(FedwattError):
        if task.start_from and (file := _file_of(Path(task.start_from))):
            return replace(task, start_from=str(file))
    return task


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _read(path: Path) -> dict[str, Array]:
    if (path / DATABASE_FILE).is_file():
        return latest_state_dict(path)
    file = _file_of(path) or path
    if file.is_dir():
        raise ValueError(f"it holds no weights in {MODEL_FILE} or {ADAPTER_FILE}; {_KINDS}, {_IN_PYTORCH}")
    if not file.is_file():
        raise ValueError(f"no such file or folder; {_KINDS}")
    try:
        return map_tensors(file)
    except ValueError as error:
        raise ValueError(f"it is damaged, or no safetensors file ({error}); {_KINDS}, {_IN_PYTORCH}") from None


def _check_scaling(old: Mapping[str, Any], adapter: Adapter) -> None:
    """Refuse weights whose adapter's config, `old`, scales them otherwise than the bundle's does."""
    new = json.loads(adapter.config)
    for key in _SCALING_KEYS:
        if (old.get(key) or None) != (new.get(key) or None):
            problem = f"its adapter has {key} = {old.get(key)}, and the bundle's {new.get(key)}"
            raise ValueError(f"{problem}; export the model with the same")


def _check_config(file: Path, adapter: Adapter) -> None:
    """Refuse an adapter's `file` if the config beside it has another scaling or another base than the bundle's."""
    path = file.with_name(ADAPTER_CONFIG)
    if not path.is_file():
        return
    try:
        old: dict[str, Any] = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise ValueError(f"its {ADAPTER_CONFIG} is damaged; restore it") from None
    _check_scaling(old, adapter)
    bases = [str(config.get("base_model_name_or_path") or "") for config in (old, json.loads(adapter.config))]
    has_hash = BASE_KEY in read_metadata(file)  # which tells bases apart better than their names
    if all(bases) and Path(bases[0]).name != Path(bases[1]).name and not has_hash:
        problem = f"it was trained on the base model {bases[0]}, and the bundle has {bases[1]}"
        raise ValueError(f"{problem}; export that base, {_IN_PYTORCH}")


def _run_of(path: Path) -> Path | None:
    """Return the run folder that `path` is, or is a result of."""
    for inner in "", MODEL_FILE, ADAPTER_FOLDER, f"{ADAPTER_FOLDER}/{ADAPTER_FILE}":
        for folder in path, *path.parents[:2]:
            if path == folder / inner and (folder / DATABASE_FILE).is_file():
                return folder
    return None


def _class_names(manifest: Manifest) -> Sequence[str]:
    return manifest.table.label.values if manifest.table else manifest.class_names


def _check_earlier_run(folder: Path, manifest: Manifest) -> None:
    """Refuse weights that meant something else in the run `folder`, although they fit. Its bundle shows that."""
    if (path := folder / "bundle" / MANIFEST_FILE).is_file():
        old = parse_manifest(path.read_bytes())
        if old.adapter and manifest.adapter:
            _check_scaling(json.loads(old.adapter.config), manifest.adapter)
        numbers = {name: number for number, name in enumerate(_class_names(manifest))}
        for number, name in enumerate(_class_names(old)):
            if numbers.get(name, number) != number:
                problem = f"its class {number} is {name!r}, which is class {numbers[name]} in the bundle"
                raise ValueError(f"{problem}; export with the classes in the same order, {_IN_PYTORCH}")
    with reading(folder) as db:
        personal = stored_task(db).personal
    if personal and personal.local:
        names = ", ".join(personal.local)
        log.warning("%s kept %s on its devices, so those start untrained, also on the same devices", folder, names)


def _check_frozen(bundle: Bundle, given: Mapping[str, Array]) -> None:
    changed = [
        key
        for tensor, array in zip(bundle.manifest.frozen, bundle.frozen(), strict=True)
        for key in tensor.keys
        if key in given and UNUSED_ORIGINAL not in key and not np.array_equal(given[key], array, equal_nan=True)
    ]
    if changed:
        raise ValueError(
            f"it has other values for {_some(changed)}, frozen in the bundle: it trained those, drew them at random or "
            "had another base model; load its weights into the model in PyTorch, and export that"
        )


def _matched(bundle: Bundle, given: Mapping[str, Array], needed: Sequence[Tensor]) -> list[Array]:
    """Return the bundle's weights with the values `given`, which must include the `needed` tensors."""
    manifest = bundle.manifest
    shapes = {key: tensor.shape for tensor in (*manifest.weights, *manifest.frozen) for key in tensor.keys}
    fix = f"export the same model as before, {_IN_PYTORCH}"
    for key, array in given.items():
        if shapes.get(key, array.shape) != array.shape:
            raise ValueError(f"its {key} has the shape {array.shape}, and the bundle's has {shapes[key]}; {fix}")
    if lacking := [tensor.name for tensor in needed if tensor.keys and given.keys().isdisjoint(tensor.keys)]:
        raise ValueError(f"it lacks {_some(lacking)}, which the bundle trains; {fix}")
    if unknown := [key for key in given if key not in shapes]:
        raise ValueError(f"it has {_some(unknown)}, which the bundle's model lacks; {fix}")
    _check_frozen(bundle, given)
    weights = []
    for tensor, initial in zip(manifest.weights, bundle.initial_weights(), strict=True):
        array = np.array(next((given[key] for key in tensor.keys if key in given), initial), tensor.dtype)
        if not np.isfinite(array).all() and np.isfinite(initial).all():
            raise ValueError(f"its {tensor.name} holds NaN or infinity; start from other weights")
        weights.append(array)
    return weights


def _load(path: Path, bundle: Bundle) -> list[Array]:
    given, manifest, file = _read(path), bundle.manifest, _file_of(path) or path
    adapter = manifest.adapter
    # An adapter's file leaves the adapter's name out of its keys, so it has some that no state dict has.
    is_adapter = bool(adapter and any(key in given for key, own in adapter.keys.items() if key != own))
    if adapter is None and file.name == ADAPTER_FILE:
        raise ValueError(f"it is an adapter, and the bundle's model has none; export the peft model, {_IN_PYTORCH}")
    if not (adapter and is_adapter):
        return _matched(bundle, given, manifest.weights)
    _check_config(file, adapter)
    # An adapter that peft itself saved has no buffers, which then start as the base model's.
    weights = _matched(bundle, {adapter.keys.get(key, key): array for key, array in given.items()}, manifest.parameters)
    if read_metadata(file).get(BASE_KEY, adapter.base) != adapter.base:
        raise ValueError(f"it was trained on another base model than the bundle's; export that base, {_IN_PYTORCH}")
    return weights


def earlier_mu(task: Task) -> float:
    """Return the mu, together, of the runs with differential privacy that led to the task's starting weights.

    A run folder tells that, as does a service's copy of its weights. Weights from anywhere else give 0.
    """
    if not task.start_from:
        return 0.0
    if not (folder := _run_of(path := Path(task.start_from).absolute())):
        return float(read_metadata(path).get(MU_KEY, 0))
    with reading(folder) as db:
        plan = stored_plan(db)
    return math.hypot(plan.earlier_mu, mu_of(plan.terms.mechanism)) if plan and plan.terms.mechanism else 0.0


def starting_weights(task: Task, bundle: Bundle) -> list[Array]:
    """Return the weights of version 0, or raise `FedwattError` if `start_from` does not fit the bundle."""
    if task.start_from is None:
        return bundle.initial_weights()
    try:
        weights = _load(Path(task.start_from), bundle)
        if folder := _run_of(Path(task.start_from).absolute()):
            _check_earlier_run(folder, bundle.manifest)
    except (ValueError, OSError, FedwattError) as error:
        raise FedwattError(f"start_from = {task.start_from}: {error}") from None
    return weights

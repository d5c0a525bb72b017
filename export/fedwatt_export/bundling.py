"""Export from start to end: trace, convert, check, and only then write."""

import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fedwatt_export.errors import ExportError, summary
from fedwatt_export.example import Example
from fedwatt_export.parity import check_parity
from fedwatt_export.step import trace_steps
from fedwatt_export.subject import LossFn, Subject
from fedwatt_export.to_onnx import onnx_files
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.files import blob_of
from fedwatt_wire.manifest import (
    BUNDLE_FILES,
    BUNDLE_FORMAT,
    EVAL_GRAPH,
    FROZEN_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Manifest,
    pack,
)
from fedwatt_wire.schema import to_json


@dataclass(frozen=True)
class Exported:
    bundle: Bundle
    max_abs_diff: float


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep PyTorch's notices about its own internals from the user, and their random state as it is."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.enable_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def _check_replaceable(out: Path) -> None:
    names = {path.name for path in out.iterdir()} if out.is_dir() else set()
    is_bundle = names >= {MANIFEST_FILE, EVAL_GRAPH} and names <= {MANIFEST_FILE, *BUNDLE_FILES}
    if out.is_file() or (names and not is_bundle):
        raise ExportError(f"{out}: it holds something other than a bundle; choose a new or empty folder")


def _write(subject: Subject, folder: Path) -> None:
    try:
        steps = trace_steps(subject)
        files = onnx_files(steps)
    except FedwattError:
        raise
    except (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException) as error:
        raise ExportError(
            "the model or its loss has a branch or shape that depends on the values of the data; use torch.where"
        ) from error
    except Exception as error:
        raise ExportError(f"the model cannot be exported ({summary(error)})") from error
    for file, names in (WEIGHTS_FILE, steps.parameters + steps.buffers), (FROZEN_FILE, steps.frozen):
        files[file] = pack(subject.tensors[name].detach().numpy() for name in names)
    manifest = Manifest(
        format=BUNDLE_FORMAT,
        inputs=subject.example.columns[:-1],
        target=subject.example.columns[-1],
        labels=subject.labels,
        min_batch=subject.min_batch,
        parameters=subject.describe(steps.parameters),
        buffers=subject.describe(steps.buffers),
        frozen=subject.describe(steps.frozen),
        files={name: blob_of(data) for name, data in files.items()},
    )
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    (folder / MANIFEST_FILE).write_text(to_json(manifest, indent=1))


def export(model: nn.Module, example: Any, out: str | os.PathLike[str], loss_fn: LossFn | None = None) -> Exported:
    """Write a bundle for `model` to the folder `out`, replacing an earlier bundle there.

    `example` is one batch, `(x, y)`. `loss_fn(output, y)` defaults to cross-entropy. The model is not changed.
    Raises `ExportError`, and writes nothing, unless the bundle trains as PyTorch does.
    """
    folder = Path(out)
    _check_replaceable(folder)
    with _undisturbed():
        subject = Subject(model, Example(example), loss_fn)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".fedwatt-", dir=folder.resolve().parent) as scratch:
            draft = Path(scratch, "new")
            _write(subject, draft)
            max_abs_diff = check_parity(subject, Bundle.open(draft))
            target = folder.resolve()
            if target.exists():
                target.rename(Path(scratch, "old"))
            draft.rename(target)
    return Exported(Bundle.open(target), max_abs_diff)

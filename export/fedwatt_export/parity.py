"""Run a bundle's graphs beside eager PyTorch. Tracing and runtimes have both been wrong without an error."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedwatt_agent.runtimes import Trainer
from fedwatt_agent.runtimes.onnx import OnnxEvaluator, OnnxTrainer
from fedwatt_export.errors import ExportError
from fedwatt_export.subject import Subject, tensors_of
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import EVAL_GRAPH, Array, graph_for
from fedwatt_wire.messages import Recipe

TOLERANCE = 1e-4
BATCH_SIZES = (8, 3, 16)
ATTEMPTS = 3
_EPSILON = float(np.finfo(np.float32).eps)


class _MismatchError(Exception):
    pass


def _arrays(tensors: Sequence[Tensor]) -> list[Array]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def _difference(what: str, ours: Array | float, theirs: Array | float) -> float:
    """The largest absolute difference. Values above 1 may differ in proportion."""
    expected = np.asarray(theirs, np.float64)
    difference = float(np.abs(ours - expected).max(initial=0))
    if not difference <= TOLERANCE * np.abs(expected).max(initial=1):
        raise _MismatchError(f"{what} differs by {difference:.2g}")
    return difference


def _safe_lr(subject: Subject, batch: Sequence[Tensor]) -> float:
    """Large enough to show a wrong gradient, small enough that rounding errors do not grow."""
    model = copy.deepcopy(subject.model)
    loss, _ = subject.run(model, batch)
    loss.backward()
    largest = torch.stack([p.grad.norm() for p in model.parameters() if p.grad is not None]).norm()
    if not (loss.isfinite() and largest.isfinite()):
        raise ExportError("the loss or its gradient is not finite on the example; give realistic rows")
    return 0.05 / max(float(largest), 1.0)


def _check_steps(subject: Subject, bundle: Bundle, trainer: Trainer, recipe: Recipe, seed: int) -> float:
    model = copy.deepcopy(subject.model)
    optimizer = torch.optim.SGD(model.parameters(), recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay)
    before = bundle.initial_weights()
    trainer.start(before, recipe)
    for step, size in enumerate((*BATCH_SIZES, subject.min_batch)[: None if recipe.is_plain_sgd else -1]):
        batch = subject.example.batch(size, seed * 10 + step)
        ours = trainer.step(_arrays(batch))
        optimizer.zero_grad()
        loss, _ = subject.run(model, batch)
        loss.backward()
        optimizer.step()
        _difference(f"the loss of step {step + 1}", ours, loss.item())

    tensors = tensors_of(model)
    names = [tensor.name for tensor in bundle.manifest.weights]
    expected = _arrays([tensors[name] for name in names])
    largest = max(map(_difference, names, trainer.weights(), expected))
    # A small gradient could be wholly wrong within the absolute tolerance, so compare the moves too.
    moves = [
        float(np.linalg.norm(new - old)) for new, old in zip(expected[: len(subject.trained)], before, strict=False)
    ]
    for name, ours_new, new, move in zip(names, trainer.weights(), expected, moves, strict=False):
        rounding = 4 * _EPSILON * np.linalg.norm(new) + 1e-4 * max(moves)
        if (error := np.linalg.norm(ours_new - new)) > 0.02 * move + rounding:
            raise _MismatchError(f"the update of {name} is off by {error:.2g} in {move:.2g}")
    return largest


def _check_evaluation(subject: Subject, bundle: Bundle, seed: int) -> None:
    evaluator = OnnxEvaluator(bundle.folder / EVAL_GRAPH, bundle.frozen(), threads=1)
    for size in (*BATCH_SIZES, subject.min_batch):
        batch = subject.example.batch(size, seed)
        ours, _ = evaluator.run(bundle.initial_weights(), _arrays(batch))
        with torch.no_grad():
            loss, _ = subject.run(copy.deepcopy(subject.model).eval(), batch)
        _difference("the evaluation loss", ours, loss.item())


def _check(subject: Subject, bundle: Bundle, attempt: int) -> float:
    lr = min(_safe_lr(subject, subject.example.batch(size)) for size in (8, subject.min_batch)) / 3**attempt
    largest = 0.0
    for recipe in Recipe(lr=lr), Recipe(lr=lr, momentum=0.9, weight_decay=0.1):
        trainer = OnnxTrainer(bundle.folder / graph_for(recipe), bundle.manifest, bundle.frozen(), threads=1)
        largest = max(largest, _check_steps(subject, bundle, trainer, recipe, attempt))
    _check_evaluation(subject, bundle, attempt)
    return largest


def check_parity(subject: Subject, bundle: Bundle) -> float:
    """Return the largest difference in any weight after a few steps, or raise."""
    # Rounding can tip one ReLU or pooling window the other way. A real fault fails on every batch.
    for attempt in range(ATTEMPTS):
        try:
            return _check(subject, bundle, attempt)
        except _MismatchError as mismatch:
            cause = str(mismatch)
    raise ExportError(
        f"the exported step disagrees with PyTorch ({cause}), so no bundle was written; "
        "look for hooks, or Python state that changes between calls"
    )

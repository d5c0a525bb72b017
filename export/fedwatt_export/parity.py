"""Run a bundle's graphs beside eager PyTorch. Tracing and runtimes have both been wrong without an error."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedwatt_agent import known_answer
from fedwatt_agent.runtimes import Trainer, choice
from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_agent.runtimes.onnx import OnnxEvaluator
from fedwatt_export.eager import EagerTrainer
from fedwatt_export.errors import ExportError
from fedwatt_export.subject import Subject
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import EVAL_GRAPH, Array, KnownAnswer, Noise, StepKind, draw, graph_file
from fedwatt_wire.messages import Recipe

TOLERANCE = 1e-4
BATCH_SIZES = (8, 3, 16)
ATTEMPTS = 3
MADE_UP_SEEDS = 6
_RECIPES: dict[StepKind, Recipe] = {"sgd": Recipe(), "momentum": Recipe(momentum=0.9, weight_decay=0.1)}
_EPSILON = float(np.finfo(np.float32).eps)


class _MismatchError(Exception):
    pass


def _difference(what: str, ours: Array | float, theirs: Array | float) -> float:
    """The largest absolute difference. Values above 1 may differ in proportion."""
    expected = np.asarray(theirs, np.float64)
    difference = float(np.abs(ours - expected).max(initial=0))
    if not difference <= TOLERANCE * np.abs(expected).max(initial=1):
        raise _MismatchError(f"{what} differs by {difference:.2g}")
    return difference


def _usual_range(array: Array) -> tuple[float, float]:
    """Uniform values in this range have about the array's mean and spread."""
    if array.dtype.kind != "f" or not array.size:
        return float(array.min(initial=0)), float(array.min(initial=0))
    reach = math.sqrt(3) * array.std()
    return float(max(array.mean() - reach, array.min())), float(min(array.mean() + reach, array.max()))


class Parity:
    """`sizes` are batch sizes to try besides the usual ones."""

    def __init__(self, subject: Subject, bundle: Bundle, sizes: Iterable[int]) -> None:
        self._subject, self._bundle, self._manifest = subject, bundle, bundle.manifest
        self._eager = EagerTrainer(subject, bundle.manifest)
        self._sizes = sorted({subject.min_batch, *sizes} - set(BATCH_SIZES))

    def check(self) -> tuple[float, dict[StepKind, KnownAnswer]]:
        """Return the largest difference in any weight after a few steps, and known answers for devices."""
        largest, answers = 0.0, {}
        try:
            for kind, recipe in _RECIPES.items():
                trainers = list(self._trainers(kind))
                largest = max(largest, *(self._retried(trainer, recipe, kind == "sgd") for trainer in trainers))
                if answer := self._known_answer(trainers, recipe):
                    answers[kind] = answer
            self._check_evaluation()
        except _MismatchError as mismatch:
            raise ExportError(
                f"the exported step disagrees with PyTorch ({mismatch}), so no bundle was written; "
                "look for Python state that changes between calls, or an example on which the loss saturates"
            ) from None
        except GraphError as error:
            raise ExportError(
                f"the exported step does not run ({error}); use other layers or another runtime"
            ) from None
        return largest, answers

    def _trainers(self, kind: StepKind) -> Iterator[Trainer]:
        for runtime in self._manifest.runtimes:
            graph = self._bundle.folder / graph_file(runtime, kind)
            yield choice.load(runtime, "cpu", graph, self._manifest, self._bundle.frozen(), threads=1)

    def _batch(self, size: int, seed: int, noise: Sequence[Noise]) -> list[Array]:
        columns = [tensor.numpy() for tensor in self._subject.example.batch(size, seed)]
        return columns + draw(noise, size, np.random.default_rng(seed))

    def _gentle(self, recipe: Recipe) -> Recipe:
        """Just after an eager step: a rate that shows a wrong gradient, but under which rounding errors do not grow."""
        return replace(recipe, lr=0.05 / max(self._eager.gradient_norm, 1.0))

    def _retried(self, trainer: Trainer, recipe: Recipe, every_size: bool) -> float:
        limit = self._manifest.executorch_max_batch if trainer.label.startswith("executorch") else None
        runs = [BATCH_SIZES, *([size] for size in self._sizes if every_size)]
        largest = 0.0
        for sizes in ([min(size, limit or size) for size in run] for run in runs):
            # Rounding can tip one ReLU or pooling window the other way. A real fault fails on every batch.
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    largest = max(largest, self._compare(trainer, recipe, sizes, attempt))
                    break
                except _MismatchError as mismatch:
                    if attempt == ATTEMPTS:
                        raise _MismatchError(f"on {trainer.label}, at batch sizes {sizes}, {mismatch}") from None
        return largest

    def _compare(self, trainer: Trainer, recipe: Recipe, sizes: Sequence[int], attempt: int) -> float:
        before = self._bundle.initial_weights()
        batches = [self._batch(size, attempt * 10 + at, self._manifest.train_noise) for at, size in enumerate(sizes)]
        self._eager.start(before, recipe)
        if not math.isfinite(self._eager.step(batches[0]) + self._eager.gradient_norm):
            if len(sizes) == 1:  # a lone row may be one that the loss ignores
                return 0.0
            raise ExportError("the loss or its gradient is not finite on the example; give realistic rows")
        recipe = self._gentle(recipe)
        recipe = replace(recipe, lr=recipe.lr / attempt**2)
        for each in trainer, self._eager:
            each.start(before, recipe)
        for batch in batches:
            _difference("the loss", trainer.step(batch), self._eager.step(batch))

        for tensor, kept, now in zip(self._manifest.frozen, self._bundle.frozen(), self._eager.frozen(), strict=True):
            if not np.array_equal(kept, now, equal_nan=True):
                raise _MismatchError(f"{tensor.name} changes in PyTorch, but not in the trace")
        names = [tensor.name for tensor in self._manifest.weights]
        ours, expected = list(trainer.weights()), self._eager.weights()
        largest = max(map(_difference, names, ours, expected))
        # A small gradient could be wholly wrong within the absolute tolerance, so compare the updates too.
        count = len(self._manifest.parameters)
        moves = [np.linalg.norm(new - old) for new, old in zip(expected[:count], before, strict=False)]
        for name, mine, theirs, move in zip(names, ours, expected, moves, strict=False):
            rounding = 4 * _EPSILON * np.linalg.norm(theirs) + 1e-4 * max(moves)
            if (error := np.linalg.norm(mine - theirs)) > 0.02 * move + rounding:
                raise _MismatchError(f"the update of {name} is off by {error:.2g} in {move:.2g}")
        return largest

    def _check_evaluation(self) -> None:
        evaluator = OnnxEvaluator(self._bundle.folder / EVAL_GRAPH, self._bundle.frozen(), threads=1)
        for size in (*BATCH_SIZES, *self._sizes):
            batch = self._batch(size, 0, self._manifest.eval_noise)
            if math.isfinite(expected := self._eager.evaluate(batch)):
                _difference("the evaluation loss", evaluator.run(self._bundle.initial_weights(), batch)[0], expected)

    def _known_answer(self, trainers: Sequence[Trainer], recipe: Recipe) -> KnownAnswer | None:
        """A made-up case that PyTorch can train on and every runtime gets right with room to spare, if there is one."""
        manifest, ranges = self._manifest, tuple(map(_usual_range, self._bundle.initial_weights()))
        errors = []
        for seed in range(MADE_UP_SEEDS):
            case = KnownAnswer(replace(recipe, lr=0.0), seed, ranges, (), ())
            try:
                known_answer.solve(self._eager, manifest, case)
                known = known_answer.solve(self._eager, manifest, replace(case, recipe=self._gentle(recipe)))
                given = [known_answer.solve(trainer, manifest, known) for trainer in trainers]
            except (RuntimeError, IndexError, ValueError, AssertionError, GraphError):
                continue  # the model's own checks reject the made-up values
            is_finite = np.isfinite([*known.losses, *np.ravel(known.sketches)]).all()
            if is_finite and not any(known_answer.find_error(manifest, answer, known, 0.01) for answer in given):
                return known
            errors += [known_answer.find_error(manifest, given[0], known, 0.5)] if is_finite else []
        if len(errors) > 1 and all(errors):
            raise _MismatchError(f"{errors[0]} is wrong on other weights than the initial ones")
        return None

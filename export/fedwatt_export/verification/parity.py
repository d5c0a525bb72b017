"""The parity check: runs a bundle's graphs beside eager PyTorch, as a trace or a runtime can be silently wrong.

PyTorch takes every step from the weights that the runtime has reached, so rounding errors do not grow from step to
step. Each training graph goes through these trials, which `tolerance` judges:

1. A session of three small steps, for the optimiser and the buffers.
2. One step at a huge learning rate, for tiny gradients. At a usual rate they are lost when added to the weights. It
   starts where a session ended, because a layer that starts at zero, as in LoRA, passes no gradient on at first.
3. For plain SGD, such a step at each batch size where the graph or the model's Python code could take another path.
4. For sequences of free length, such a step at the least length, a longer one, and each where the code could branch.

Rounding can move a ReLU's input across 0, or change which value in a pooling window is the largest. That changes the
gradient on one batch, but seldom on the next. So a trial is repeated on other batches, and fails only if the same
quantity is wrong each time.

The evaluation graph must give PyTorch's loss on one batch, and the same loss when those rows come in two batches.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from fedwatt_agent.data.padding import spans, trim
from fedwatt_agent.runtimes import Trainer, selection
from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_agent.runtimes.noise import draw
from fedwatt_agent.runtimes.onnx import LoadedGraph, OnnxEvaluator
from fedwatt_agent.training.scoring import score_from_parts
from fedwatt_export.errors import ExportError, LengthError
from fedwatt_export.inspection.model_runner import MODEL_ERRORS
from fedwatt_export.inspection.sequences import filled
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.progress import report
from fedwatt_export.verification import tolerance
from fedwatt_export.verification.batch_sizes import PARITY_SHARE, BatchSizes
from fedwatt_export.verification.eager import EagerTrainer, Float64Trainer
from fedwatt_export.verification.known_answers import find_known_answer, safe_learning_rate
from fedwatt_export.verification.snapshots import PerSessionTrainer, Snapshot, make_room
from fedwatt_export.verification.tolerance import Comparison, MismatchError, Outcome, Strictness
from fedwatt_wire.bundle import Bundle, read_tensors
from fedwatt_wire.manifest import EVAL_GRAPH, WEIGHTS_FILE, Array, KnownAnswer, Noise, Runtime, StepKind, graph_file
from fedwatt_wire.messages import LocalConfig

ATTEMPTS = 4  # of each trial, on other batches
SMALL_SIZE = 3  # a batch size that trial 3 always tries
LENGTH_TRIAL_SIZE = 2  # the batch size of trial 4
MAX_RESIDENT_BYTES = 16 * 2**20  # a runtime with more weights than this gives them up while PyTorch takes its turn
HUGE_RATE = 2.0**30  # a power of two, so that scaling by it rounds nothing
_CONFIGS: dict[StepKind, LocalConfig] = {"sgd": LocalConfig(), "momentum": LocalConfig(momentum=0.9, weight_decay=0.1)}

# How strictly trials 1, 2 and 3 are judged, in that order.
_SESSION = Strictness(rounding_factor=4, checks_parameter_values=True)
# ONNX Runtime's sigmoid and tanh have an absolute error near EPSILON, so a still smaller gradient cannot be judged.
_GRADIENT = Strictness(rounding_factor=4, floor_share=tolerance.EPSILON)
# BatchNorm over two or three values makes the rounding error itself vary many times over between two runtimes.
_OTHER_SIZE = Strictness(rounding_factor=100)


@dataclass(frozen=True)
class _Trial:
    """One step for each of the batch `sizes`, from `weights`."""

    weights: Snapshot
    config: LocalConfig
    sizes: Sequence[int]
    strictness: Strictness
    length: int | None = None  # of the sequences, if not the example's
    # PyTorch's outcomes of a single step, in float32 and float64. They are the same for every runtime and graph.
    outcomes: dict[tuple[object, ...], Outcome] = field(default_factory=dict)


@contextmanager
def _blaming_length(length: int) -> Iterator[None]:
    """Report a failure as `LengthError`, for a check at `length` that has already passed at the example's length."""
    try:
        yield
    except (MismatchError, GraphError, *MODEL_ERRORS) as error:
        raise LengthError(f"the model works in another way on rows of length {length}") from error


@contextmanager
def _blaming_single_row() -> Iterator[None]:
    """Explain a failure on a batch of one row, for a check that has already passed on larger batches.

    PyTorch traces a symbolic size as if it were at least 2, so it takes `x[:2]` to have two rows in any batch.
    """
    try:
        yield
    except (MismatchError, GraphError) as error:
        raise ExportError(
            f"the exported step fails on a batch of one row ({error}); the model or its loss may slice the batch, as "
            "scores[:2] does, or branch on its size; select rows by a mask, as in scores[torch.arange(len(scores)) < 2]"
        ) from None


class Parity:
    """Checks the graphs of `bundle` against `spec`. Besides the usual batches, it tries these `sizes` and `lengths`."""

    def __init__(self, spec: ModelSpec, bundle: Bundle, sizes: Iterable[int], lengths: Iterable[int] = ()) -> None:
        self._spec, self._bundle, self._manifest = spec, bundle, bundle.manifest
        self._rows = BatchSizes.of(self._manifest, spec.example.length_of(spec.example.tensors), PARITY_SHARE)
        self._sizes = sorted({spec.min_batch, SMALL_SIZE, *sizes} - set(self._rows.session))
        self._initial = self._snapshot(read_tensors(self._manifest.weights, bundle.folder / WEIGHTS_FILE))
        self._lengths = sorted(lengths)
        self._gradient_trial: _Trial | None = None
        self._step_error = 0.0  # the relative error of the update in the latest run of trial 2
        self._threads = torch.get_num_threads()  # the runtimes take turns with PyTorch, on as many cores

    def check(self) -> tuple[float, dict[StepKind, KnownAnswer]]:
        """Return the largest difference from PyTorch in any weight after trial 1, and the known answers.

        A known answer is a small training case with PyTorch's result, by which a device tests its own runtime.

        Raises `ExportError` if a graph does not run, or disagrees with PyTorch.
        """
        largest, answers = 0.0, dict[StepKind, KnownAnswer]()
        try:
            rate = self._session_rate()
            for kind, config in _CONFIGS.items():
                report(
                    f"Checking the training step against PyTorch, {'with' if config.momentum else 'without'} momentum"
                )
                trainers = [self._load(runtime, kind) for runtime in self._manifest.runtimes]
                for trainer in trainers:
                    other_sizes = self._sizes if kind == "sgd" else []
                    largest = max(largest, self._check_training(trainer, replace(config, lr=rate), other_sizes))
                    if kind == "sgd":
                        self._check_training_at_lengths(trainer, replace(config, lr=rate))
                hints = answers.get("sgd"), self._step_error
                if answer := find_known_answer(self._spec, self._bundle, trainers, config, *hints):
                    answers[kind] = answer
                del trainers, trainer
            report("Checking the evaluation against PyTorch")
            evaluator = OnnxEvaluator(self._bundle.folder / EVAL_GRAPH, self._bundle.frozen(), self._threads)
            self._check_evaluation(evaluator, sorted({*self._rows.session, *self._sizes}))
            for length in self._lengths:
                with _blaming_length(length):
                    self._check_evaluation(evaluator, [LENGTH_TRIAL_SIZE], length)
            self._check_batched_scoring(evaluator)
        except MismatchError as mismatch:
            raise ExportError(
                f"the exported step disagrees with PyTorch ({mismatch}), so no bundle was written; "
                "look for Python state that changes between calls, or an example on which the loss saturates"
            ) from None
        except GraphError as error:
            raise ExportError(f"the exported step does not run ({error}); use other layers or runtimes") from None
        return largest, answers

    def _load(self, runtime: Runtime, kind: StepKind) -> Trainer:
        path = self._bundle.folder / graph_file(runtime, kind)
        graph = LoadedGraph(path, self._threads) if runtime == "onnx" else path  # it has no weights, so it stays loaded
        load = partial(selection.load, runtime, "cpu", graph, self._manifest, self._bundle.frozen(), self._threads)
        is_large = self._manifest.files[WEIGHTS_FILE].size_bytes > MAX_RESIDENT_BYTES
        return PerSessionTrainer(load, self._bundle.folder) if is_large else load()

    def _snapshot(self, weights: Iterable[Array]) -> Snapshot:
        return Snapshot(weights, self._bundle.folder)

    def _batch(self, size: int, seed: int, noise: Sequence[Noise], length: int | None = None) -> list[Array]:
        """Return rows of the example, followed by the graph's random inputs."""
        batch = self._spec.example.batch(size, seed)
        columns = [tensor.numpy() for tensor in (filled(self._manifest.columns, batch, length) if length else batch)]
        return columns + draw(noise, size, np.random.default_rng(seed), self._manifest.length_of(columns))

    def _session_rate(self) -> float:
        """Return a learning rate that is small enough for the three steps of trial 1 not to diverge."""
        eager = EagerTrainer(self._spec, self._manifest)
        eager.start(self._initial, LocalConfig())
        eager.step(self._batch(self._rows.usual, 0, self._manifest.train_noise))
        if not math.isfinite(eager.gradient_norm):
            raise ExportError("the loss or its gradient is not finite on the example; give realistic rows")
        return safe_learning_rate(eager.gradient_norm)

    def _check_training(self, trainer: Trainer, config: LocalConfig, other_sizes: Sequence[int]) -> float:
        """Put one runtime through the trials. Return the largest difference in any weight after the session."""
        session = _Trial(self._initial, config, self._rows.session, _SESSION)
        expected = self._run_trial(trainer, session)
        largest = max(map(tolerance.max_difference, trainer.weights(), expected))
        huge_step = replace(config, lr=HUGE_RATE, weight_decay=0.0)
        # Momentum does not change a first step, so all graphs share trial 2, and PyTorch takes its step only once.
        if self._gradient_trial is None:
            self._gradient_trial = _Trial(expected, huge_step, [self._rows.usual], _GRADIENT)
        self._run_trial(trainer, replace(self._gradient_trial, config=huge_step))
        for size in other_sizes:
            with _blaming_single_row() if size == 1 else nullcontext():
                self._run_trial(trainer, _Trial(expected, huge_step, [size], _OTHER_SIZE))
        return largest

    def _check_training_at_lengths(self, trainer: Trainer, config: LocalConfig) -> None:
        """Run trial 4. It starts from the weights that the runtime reaches in one step, as none are then still zero."""
        if self._lengths:
            trainer.start(self._initial, config)
            trainer.step(self._batch(LENGTH_TRIAL_SIZE, 0, self._manifest.train_noise), is_last=True)
            weights, huge_step = self._snapshot(trainer.weights()), replace(config, lr=HUGE_RATE)
            for length in self._lengths:
                with _blaming_length(length):
                    self._run_trial(trainer, _Trial(weights, huge_step, [LENGTH_TRIAL_SIZE], _OTHER_SIZE, length))

    def _run_trial(self, trainer: Trainer, trial: _Trial) -> Snapshot:
        """Run a trial on up to `ATTEMPTS` sets of batches, and return PyTorch's weights after the last attempt.

        Raises `MismatchError` if one quantity, such as a loss or a tensor's update, is wrong on every attempt.
        """
        # An ExecuTorch graph is exported for batches of up to a fixed size.
        limit = self._manifest.executorch_max_batch if trainer.label.startswith("executorch") else None
        sizes = [min(size, limit or size) for size in trial.sizes]
        always_wrong: dict[str, str] = {}  # for each quantity that was wrong on every attempt so far, how it differs
        noise = self._manifest.train_noise
        for attempt in range(ATTEMPTS):
            # No trial has as many as 10 steps, so every step of every attempt gets a seed of its own.
            batches = [self._batch(size, attempt * 10 + step, noise, trial.length) for step, size in enumerate(sizes)]
            wrong, expected = self._attempt(trainer, trial, batches, attempt)
            always_wrong = {what: how for what, how in wrong.items() if attempt == 0 or what in always_wrong}
            if not always_wrong:
                return expected
        what, how = next(iter(always_wrong.items()))
        raise MismatchError(f"on {trainer.label}, at batch sizes {sizes}, {what} {how}")

    def _attempt(
        self, trainer: Trainer, trial: _Trial, batches: Sequence[Sequence[Array]], attempt: int
    ) -> tuple[dict[str, str], Snapshot]:
        """Run a trial once, on the runtime and in PyTorch. Return the mismatches, and PyTorch's last weights."""
        make_room(self._manifest)
        trainer.start(trial.weights, trial.config)
        starts, losses = [trial.weights], []
        for batch in batches[:-1]:
            losses.append(trainer.step(batch))
            starts.append(self._snapshot(trainer.weights()))
        losses.append(trainer.step(batches[-1], is_last=True))
        given = Outcome(losses, self._snapshot(trainer.weights()))

        def replayed(kind: type[EagerTrainer]) -> Outcome:
            if len(batches) > 1:  # the later steps start from this runtime's own weights
                return self._replay(kind, trial.config, starts, batches)
            key = kind, attempt, len(batches[0][0])
            if key not in trial.outcomes:
                trial.outcomes[key] = self._replay(kind, trial.config, starts, batches)
            return trial.outcomes[key]

        expected = replayed(EagerTrainer)
        if not expected.is_comparable:
            return {}, expected.weights
        comparison = Comparison(self._manifest, starts[-1], expected, trial.strictness)
        if trial.strictness is _GRADIENT:
            self._step_error = comparison.relative_error(given)
        if not comparison.mismatches(given):  # float64 takes thrice the time, so it runs only when it could matter
            return {}, expected.weights
        try:
            exact = replayed(Float64Trainer)
        except MODEL_ERRORS:
            # Without float64, a gradient that is only rounding error cannot be told from a tiny one.
            coarse = replace(trial.strictness, floor_share=_SESSION.floor_share)
            return Comparison(self._manifest, starts[-1], expected, coarse).mismatches(given), expected.weights
        return comparison.mismatches(given, exact), expected.weights

    def _replay(
        self,
        kind: type[EagerTrainer],
        config: LocalConfig,
        starts: Sequence[Snapshot],
        batches: Sequence[Sequence[Array]],
    ) -> Outcome:
        """Repeat a runtime's steps in PyTorch. Step i begins at `starts[i]`; only the momentum carries over."""
        eager = kind(self._spec, self._manifest)
        eager.start(starts[0], config)
        losses = []
        for step, (weights, batch) in enumerate(zip(starts, batches, strict=True), start=1):
            eager.set_weights(weights)
            losses.append(eager.step(batch, is_last=step == len(batches)))
        # The loss may ignore every row of a small batch, such as padding, which leaves nothing to compare.
        is_comparable = len(batches) > 1 or math.isfinite(eager.gradient_norm)
        if is_comparable and kind is EagerTrainer:
            self._check_frozen(eager)
        return Outcome(losses, self._snapshot(eager.weights()), is_comparable)

    def _check_frozen(self, eager: EagerTrainer) -> None:
        """Check that PyTorch's steps have left alone the tensors that the graph takes for frozen."""
        for tensor, stored in zip(self._manifest.frozen, self._bundle.frozen(), strict=True):
            if tensor.name in eager.copied and not np.array_equal(stored, eager.array(tensor.name), equal_nan=True):
                raise MismatchError(f"{tensor.name} changes in PyTorch, but not in the trace")

    def _check_evaluation(self, evaluator: OnnxEvaluator, sizes: Iterable[int], length: int | None = None) -> None:
        """Compare the evaluation graph's loss with PyTorch's, at each of these batch sizes."""
        eager = EagerTrainer(self._spec, self._manifest)
        for size in sizes:
            batch = self._batch(size, 0, self._manifest.eval_noise, length)
            expected = eager.evaluate(batch)
            if not math.isfinite(expected):
                continue
            error = abs(evaluator.run(self._bundle.initial_weights(), batch)[0] - expected)
            limit = tolerance.value_limit(expected)
            if error > limit:
                with suppress(*MODEL_ERRORS):  # not every model can run in float64
                    rounding = abs(Float64Trainer(self._spec, self._manifest).evaluate(batch) - expected)
                    limit += _OTHER_SIZE.rounding_factor * rounding
            if not error <= limit:  # also true of NaN
                raise MismatchError(f"at batch size {size}, the evaluation loss is not {expected:.6g}")

    def _check_batched_scoring(self, evaluator: OnnxEvaluator) -> None:
        """Compare the loss of some rows in two batches with their loss in one batch.

        A model that draws random numbers in evaluation has no fixed loss, so it only has to run.
        """
        count = SMALL_SIZE + self._rows.usual + (1 if self._rows.usual == SMALL_SIZE else 0)
        columns, weights = self._batch(count, seed=1, noise=()), self._bundle.initial_weights()
        data = SimpleNamespace(size=count, take=lambda rows: trim(self._manifest, [each[rows] for each in columns]))
        order, failure = np.arange(count), ExportError
        if self._manifest.max_length:  # the shortest rows go first, so that the batches differ in length too
            order, failure = np.argsort(spans(self._manifest.columns, columns)[1]), LengthError
        batches = np.split(order, [SMALL_SIZE])  # of unequal size, so that a mean of their means would be wrong
        fix = "so no bundle was written; write the loss as sums or means over the batch"
        try:
            ours = score_from_parts(evaluator, self._manifest, data, weights, batches).loss
            expected = math.nan if self._manifest.eval_noise else evaluator.run(weights, data.take(order))[0]
        except GraphError as error:
            raise failure(f"the loss cannot be evaluated in batches ({error}), {fix}") from None
        if math.isfinite(expected) and (ours is None or not math.isclose(ours, expected, rel_tol=1e-3, abs_tol=1e-4)):
            raise failure(f"the loss is {expected:.6g} on one batch but {ours} on the same rows in two, {fix}")

"""The stages through which a round's updates become the next version's weights.

    outlier guard -> server transforms -> weighting -> FedNova and staleness -> aggregator -> server optimiser

The updates go one way, as immutable records. Their arrays stay where they arrived, in memory or on disk, until a part
reads them. The built-in stages before the aggregator read none: they only set each update's `weight` and `scale`.
The built-in mean is therefore one weighted sum, which aggregator processes can take without the coordinator.

Buffers, such as BatchNorm's statistics, are not trained by gradients. So they are averaged by each update's `weight`,
but neither its `scale` nor the server optimiser applies to them.

With built-in parts, a version needs memory for only one more copy of the model: the aggregate, which the new weights
overwrite a block at a time. The old weights are never written to, so they outlast a version that fails. The optimiser's
state does change in place, but a failure ends the run, which resumes from its checkpoint.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from fedwatt_coordinator.aggregation.model import GlobalModel, rebased_buffers
from fedwatt_coordinator.aggregation.sums import ReadChanges, Sum, SumRequest, Term, encode_buffers
from fedwatt_coordinator.aggregation.uploads import Aggregators, LostError, Uploads
from fedwatt_coordinator.algorithms import Aggregator, Part, ServerTransform, Update
from fedwatt_coordinator.algorithms.afresh import Watch, results_of
from fedwatt_coordinator.algorithms.builtin.elementwise import ElementwiseOptimizer
from fedwatt_coordinator.algorithms.builtin.fedavg import WeightedMean
from fedwatt_coordinator.algorithms.builtin.sgd import Sgd
from fedwatt_coordinator.algorithms.parts import Parts, is_built_in
from fedwatt_coordinator.algorithms.records import Tensors
from fedwatt_privacy.fixed_point import Mean
from fedwatt_wire import FedwattError
from fedwatt_wire.blocks import blocks_of
from fedwatt_wire.manifest import Array, Tensor

NEGATIVE_VARIANCE = "a negative variance counted as 0"


@dataclass(frozen=True)
class Step:
    """The pipeline's result: the new model weights, and the updates that `counted`, were `rejected` or were `lost`.

    If no update counted, the weights are the old ones, and no version is made. `too_few` then has any sound updates
    that were left, which were fewer than `privacy.min_devices`.
    """

    weights: list[Array]
    counted: list[Update]
    rejected: list[Update]
    lost: list[Update] = field(default_factory=list)
    too_few: list[Update] = field(default_factory=list)


class Pipeline:
    """Makes one version. It changes only the parts' state, and does no I/O of its own, so any thread may run it.

    `read` reads an update that is here. With `aggregators`, they hold the updates.
    """

    def __init__(
        self,
        parts: Parts,
        model: GlobalModel,
        updates: Sequence[Update],
        read: ReadChanges,
        aggregators: Aggregators | None = None,
    ) -> None:
        self._parts, self._model, self._manifest = parts, model, parts.context.manifest
        self._uploads = Uploads(parts.context, read, aggregators)
        # An update whose `read_unscaled` is no longer the one in here has been given another delta.
        self._readers = {each.session: partial(self._parameters_of, each.session) for each in updates}
        self._updates = [replace(each, read_unscaled=self._readers[each.session]) for each in updates]
        self._rejected: list[Update] = []
        self._is_done = False
        # Copied on the caller's thread, on which the engine goes on using the selector while the version is made.
        self._selector_state = deepcopy(parts.selector.state) if aggregators else {}

    def run(self, min_updates: int = 1) -> Step:
        """Take the updates through all the stages.

        If some turn out to be lost, the parts' state is put back, and the rest go through the stages again. No version
        is made once they are fewer than `min_updates`.
        """
        parts, updates, lost = self._parts, self._updates, list[Update]()
        stateful = [*parts.guards, *parts.transforms, parts.weighting, *parts.scaling, parts.aggregator]
        states = [(part, deepcopy(part.state)) for part in stateful if self._uploads.can_be_lost]
        while len(updates) >= min_updates:
            try:
                return replace(self._attempt(updates), lost=lost)
            except LostError as error:
                updates, gone = error.split(updates)
                lost += gone
            for part, state in states:
                _put_back(part, state)
        return Step(self._model.weights, [], [], lost, too_few=updates)

    def _attempt(self, updates: list[Update]) -> Step:
        """Make the version from these updates, or raise `LostError` before the optimiser has run."""
        parts, self._rejected = self._parts, []
        updates = self._weighted(self._transformed([replace(update) for update in updates], parts.guards))
        if not updates:
            return Step(self._model.weights, [], self._rejected)
        delta, buffer_changes, updates = self._aggregated(updates)
        for transform in parts.transforms:
            delta = _checked(transform, transform.apply_to_aggregate(delta), self._manifest.parameters)
        if not parts.context.task.privacy:  # or who is selected would depend on the devices' data
            self._show_selector(updates)
        # A user's part may have kept the arrays that it returned, or was given.
        may_overwrite = all(map(is_built_in, (parts.aggregator, *parts.transforms)))
        weights = self._new_weights(self._optimised(delta, may_overwrite=may_overwrite), buffer_changes)
        self._is_done = True
        return Step(weights, updates, self._rejected)

    def _show_selector(self, updates: list[Update]) -> None:
        """Let the selector observe the updates. Only if it reads one that is lost is its state put back."""
        try:
            self._parts.selector.observe(updates)
        except LostError:
            _put_back(self._parts.selector, self._selector_state)
            raise

    def run_unmasked(self, mean: Mean | None) -> Step:
        """Make the version from the updates' unmasked `mean`. Only the server optimiser is left to run.

        None stands for a corrupt sum, which leaves the weights as they are. It still makes a version, as the keepers
        have counted it.
        """
        latest, updates = self._model.shared[len(self._manifest.parameters) :], self._updates
        if mean is None:
            note = "its version's sum was corrupt and left out, by the fault of some device or keeper"
            return Step(self._model.weights, [replace(update, intervention=note) for update in updates], [])
        changes = (np.subtract(new, old, dtype=np.float64) for new, old in zip(mean.buffers, latest, strict=True))
        # The examples and the loss are known only for the whole set, so its first update stands for it in the version.
        counted = [replace(updates[0], examples=round(mean.examples), loss=mean.loss), *updates[1:]]
        parameters = self._optimised(dict(mean.delta), may_overwrite=False)
        return Step(self._new_weights(parameters, changes), counted, [])

    def preview(self, updates: Sequence[Update]) -> list[Array]:
        """Return the weights that some of the updates would make, for a transform to try out. Nothing is changed.

        It runs on copies of the parts, as they may have state. The optimiser is bypassed, as its momentum would spread
        an update's harm over many versions.
        """
        trial = copy(self)
        trial._parts, trial._rejected = self._parts.copy_for_trial(), []
        if not (kept := trial._weighted(list(updates))):
            return self._model.weights
        delta, buffer_changes, _ = trial._aggregated(kept)
        may_overwrite = is_built_in(self._parts.aggregator)
        parameters = (
            _plus_blocks(old, blocks_of(change), change if may_overwrite else None)
            for old, change in zip(self._model.shared, delta.values(), strict=False)  # not the buffers
        )
        return self._new_weights(parameters, buffer_changes)

    def _parameters_of(self, session: str) -> Iterator[tuple[str, Array]]:
        """Read the name and change of each parameter in a session's update. The buffers that follow are left unread."""
        if self._is_done:
            raise FedwattError("an update's delta is gone once its version is made; keep `update.delta` instead")
        return zip((tensor.name for tensor in self._manifest.parameters), self._uploads.read(session), strict=False)

    def _transformed(self, updates: list[Update], transforms: Sequence[ServerTransform]) -> list[Update]:
        """Apply the transforms in turn, and set aside the updates that one of them rejects or does not return."""
        for transform in transforms:
            given = {update.session: update for update in updates}
            answer = transform.apply(updates) if updates else []
            kept = list(answer) if isinstance(answer, Iterable) else [answer]
            if not all(isinstance(update, Update) and math.isfinite(update.norm) for update in kept):
                raise FedwattError(f"{type(transform).__name__}.apply() must return a list of updates, all finite")
            returned = {update.session: update for update in kept}
            reason = f"{type(transform).__name__} left it out"
            judged = [returned.get(session) or update.rejected(reason) for session, update in given.items()]
            self._rejected += [update for update in judged if update.rejection]
            # `with_edits` keeps any changes that the transform made in place to `delta`, which a copy would lose.
            updates = [update.with_edits() for update in judged if not update.rejection]
        return updates

    def _weighted(self, updates: list[Update]) -> list[Update]:
        """Apply the task's transforms, and then give each update its weight and its final scale."""
        parts = self._parts
        updates = self._transformed(updates, parts.transforms)
        sizes = [float(parts.weighting.weight(update)) for update in updates]
        total = sum(sizes)
        if updates and not (min(sizes) >= 0 and 0 < total < math.inf):
            raise FedwattError(f"server.weighting gave {sizes!s:.200}; they must be finite, from 0 up, and not all 0")
        updates = [replace(update, weight=size / total) for update, size in zip(updates, sizes, strict=True)]
        # FedBuff divides by the size of its buffer, so a rejected or lost update must not make the others count for
        # more. Only a policy like FedBuff has a `buffer_size`. A robust aggregator, such as the median, takes no such
        # mean, and the mechanism of differential privacy has its own divisor.
        divides_by_buffer = parts.policy.buffer_size and not parts.aggregator.is_robust and not parts.mechanism
        if divides_by_buffer and len(updates) < len(self._updates):
            updates = [update.scaled(len(updates) / len(self._updates)) for update in updates]
        # `scaling` holds the built-in transforms that correct for unequal steps, as FedNova does, and for staleness.
        return self._transformed(updates, parts.scaling)

    def _aggregated(self, updates: list[Update]) -> tuple[dict[str, Array], list[Array], list[Update]]:
        """Return the change to the parameters and to each buffer, and the updates with a note on any negative variance.

        Whatever is a weighted mean of the uploads comes from one sum. Only for the rest is each update read.
        """
        aggregator, manifest, shares = self._parts.aggregator, self._manifest, self._buffer_shares(updates)
        is_mean = type(aggregator) is WeightedMean and all(
            update.read_unscaled is self._readers[update.session] for update in updates
        )
        delta = {} if is_mean else _aggregate(aggregator, updates)
        buffer_rule = aggregator.for_buffers() if shares else None
        total = self._sum(updates, {} if buffer_rule else shares, with_parameters=is_mean)
        negative = {update.session for update, flag in zip(updates, total.negative, strict=True) if flag}
        changes: Tensors = total.buffers
        if buffer_rule:
            changes, negative = self._buffers_by_rule(buffer_rule, updates, shares)
        return (
            _checked(aggregator, total.parameters if is_mean else delta, manifest.parameters),
            [np.asarray(changes[tensor.name]) if shares else np.zeros(tensor.shape) for tensor in manifest.buffers],
            [update.with_note(NEGATIVE_VARIANCE) if update.session in negative else update for update in updates],
        )

    def _buffer_shares(self, updates: list[Update]) -> dict[str, float]:
        """Return each session's share of the change to the buffers, for those whose buffers count."""
        senders = [update for update in updates if update.has_buffers]
        # The weights of all the updates sum to 1. If some updates' buffers are left out, normalise the rest again.
        total_weight = 1 if len(senders) == len(updates) else sum(update.weight for update in senders)
        if not (self._manifest.buffers and total_weight):
            return {}
        return {update.session: update.weight / total_weight for update in senders}

    def _sum(self, updates: list[Update], buffer_shares: Mapping[str, float], *, with_parameters: bool) -> Sum:
        """Return the weighted sum of the uploads: of their buffers by these shares, and perhaps of their parameters."""
        terms = tuple(
            Term(
                update.session,
                float(update.weight * update.scale) if with_parameters else None,
                buffer_shares.get(update.session),
                update.staleness,
            )
            for update in updates
        )
        in_use = {0, *(update.staleness for update in updates)} if buffer_shares else ()
        buffers = encode_buffers({staleness: self._model.buffers_at(staleness) for staleness in in_use})
        return self._uploads.sum(SumRequest(terms, buffers=buffers))

    def _buffers_by_rule(
        self, aggregator: Aggregator, updates: list[Update], shares: Mapping[str, float]
    ) -> tuple[Tensors, set[str]]:
        """Return the changes to the buffers as `aggregator` combines them, and who sent a negative variance."""
        negative: set[str] = set()

        def read_buffers(update: Update) -> Iterator[tuple[str, Array]]:
            sent = islice(self._uploads.read(update.session), len(self._manifest.parameters), None)
            received, latest = self._model.buffers_at(update.staleness), self._model.buffers_at(0)
            for tensor, change, is_negative in rebased_buffers(self._manifest.buffers, sent, received, latest):
                if is_negative:
                    negative.add(update.session)
                yield tensor.name, change

        vars(aggregator).update(context=self._parts.context)  # works on a frozen dataclass too
        # To the aggregator, these look like ordinary updates, whose deltas are the changes to the buffers.
        sent = [
            replace(each, weight=shares[each.session], scale=1.0, read_unscaled=partial(read_buffers, each))
            for each in updates
            if each.session in shares
        ]
        return _aggregate(aggregator, sent), negative

    def _optimised(self, delta: dict[str, Array], *, may_overwrite: bool) -> Iterator[Array]:
        """Yield each parameter after the optimiser's step. `delta` is emptied on the way, to free or reuse its arrays.

        Afterwards, warn if the optimiser keeps values in attributes other than `state`, as those are not checkpointed.
        """
        watch = Watch(self._parts.optimizer)
        for tensor, old in zip(self._manifest.parameters, self._model.shared, strict=False):  # not the buffers
            change = delta.pop(tensor.name)
            yield _plus_blocks(old, self._step_in_blocks(tensor, change), change if may_overwrite else None)
        if unsaved := watch.filled():
            watch.warn("step() fills {}, which is lost if the run is resumed", unsaved)

    def _step_in_blocks(self, tensor: Tensor, change: Array) -> Iterator[Array]:
        """Yield the blocks of one parameter's step. A user's optimiser is given the whole tensor, in float64."""
        optimizer = self._parts.optimizer
        if type(optimizer) is Sgd and optimizer.lr == 1:  # the default; adding in float32 gives the same bits sooner
            yield from blocks_of(change)
        elif isinstance(optimizer, ElementwiseOptimizer) and is_built_in(optimizer):
            for block in optimizer.steps_in_blocks(tensor.name, change):
                if not np.isfinite(block).all():
                    raise _unusable(optimizer, tensor)
                yield block
        else:
            step = optimizer.step(tensor.name, np.array(change, np.float64))
            yield from blocks_of(_checked(optimizer, {tensor.name: step}, [tensor])[tensor.name])

    def _new_weights(self, parameters: Iterable[Array], buffer_changes: Iterable[Array]) -> list[Array]:
        """Return the model's weights with these new parameters, and with the changes added to its buffers."""
        buffers = zip(self._model.shared[len(self._manifest.parameters) :], buffer_changes, strict=True)
        shared = [*parameters, *(_plus(old, change) for old, change in buffers)]
        return self._model.split.with_shared(self._model.weights, shared)


def _put_back(part: Part, state: dict[str, Any]) -> None:
    part.state.clear()
    part.state.update(deepcopy(state))


def _plus(old: Array, change: Array) -> Array:
    """Return the sum in the type of `old`. The change to an integer tensor is rounded first."""
    if old.dtype.kind != "f":
        # Rounding twice keeps the order of a sum from deciding which way a mean of exactly a half goes.
        change = np.rint(np.asarray(change, np.float64).round(6)).astype(old.dtype)
    return np.asarray(old + change, old.dtype)


def _plus_blocks(old: Array, changes: Iterable[Array], spare: Array | None) -> Array:
    """Return a tensor plus the `changes` to its blocks. The result overwrites `spare`, if that has the same type.

    The changes may come from `spare`, as each block is written only after its change has been taken.
    """
    new = spare if spare is not None and spare.dtype == old.dtype else np.empty(old.shape, old.dtype)
    for block, old_block, change in zip(blocks_of(new), blocks_of(old), changes, strict=True):
        if old.dtype.kind == "f":
            np.add(old_block, change, out=block)  # adds in the wider of the two types
        else:
            block[:] = _plus(old_block, change)
    return new


def _aggregate(aggregator: Aggregator, updates: Iterable[Update]) -> Any:
    """Give the updates to the aggregator one at a time, and return its result.

    `results_of` empties the aggregator even if adding an update fails, so that another run can use it.
    """

    def add_all() -> None:
        for update in updates:
            aggregator.add(replace(update))  # a copy, so that its delta is freed unless the aggregator keeps it

    return results_of([aggregator], add_all)[0]


def _checked(part: Part, returned: Tensors, tensors: Sequence[Tensor]) -> dict[str, Array]:
    """Return what a part has `returned` as NumPy arrays. Raise unless each tensor has a finite one of its shape."""
    if not isinstance(returned, Mapping):
        returned = {}
    arrays = {tensor.name: np.asarray(returned.get(tensor.name, math.nan)) for tensor in tensors}
    for tensor, array in zip(tensors, arrays.values(), strict=True):
        is_array = array.shape == tensor.shape and array.dtype.kind != "O"
        if not (is_array and all(np.isfinite(block).all() for block in blocks_of(array))):
            raise _unusable(part, tensor)
    return arrays


def _unusable(part: Part, tensor: Tensor) -> FedwattError:
    return FedwattError(
        f"{type(part).__name__} gave no finite array of shape {tensor.shape} for the parameter {tensor.name}; "
        "the run stays at its last version"
    )

"""Keeps one faulty or lying device from taking over the model. An update within the bounds is not touched.

An update is held against the latest one of each recent device, so a device has one voice however often it delivers.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low

from fedwatt_coordinator.aggregation.shares import effective_steps
from fedwatt_coordinator.engine.events import Norms, Update
from fedwatt_coordinator.settings import Task

MIN_MAJORITY, MAX_QUORUM, MIN_REMEMBERED = 3, 25, 30
# Until a quorum has spoken, a majority may be liars. Updates that are implausible on their face then have no voice.
MAX_CLAIM, MAX_MODEL_NORMS, MAX_MEAN_GRADIENT = 10**7, 3.0, 50.0
MAX_HELD_VERSIONS = 5
_ALWAYS_CREDIBLE = {"examples": 1000, "rows": 1000, "steps": 100, "scored": 1000}
_PARTS = ("its update", "the change of its statistics", "the change of its counters")


@dataclass(frozen=True)
class Witness:
    claims: dict[str, int]
    norms: Norms


@dataclass
class Memory:
    """`peaks` are the largest median norms so far."""

    witnesses: dict[str, Witness] = field(default_factory=dict)
    peaks: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])


def _witness(update: Update) -> Witness:
    scored = update.score.count if update.score else 0
    return Witness(
        {"examples": update.examples, "rows": update.rows, "steps": update.steps, "scored": scored}, update.norms
    )


class Bounds:
    def __init__(self, task: Task) -> None:
        self._task, self.memory = task, Memory()
        self._quorum = max(MIN_MAJORITY, min(task.server.slots // 3 + 1, MAX_QUORUM))

    def apply(
        self, updates: Sequence[Update], others: Iterable[str], version: int, model_norm: Callable[[], float]
    ) -> list[Update]:
        """The updates as they may count. `others` are devices that could still deliver."""
        witnesses = self.memory.witnesses
        for update in updates:
            witnesses.pop(update.device, None)
            witnesses[update.device] = _witness(update)
        for device in list(witnesses)[: -max(MIN_REMEMBERED, self._task.server.slots, len(updates))]:
            del witnesses[device]
        is_waiting = len(witnesses) < self._quorum and any(device not in witnesses for device in others)
        has_quorum = len(witnesses) >= MIN_MAJORITY and not is_waiting
        bounded = list(updates)
        if self._task.server.max_weight_ratio:
            for name in _ALWAYS_CREDIBLE:
                bounded = self._bound_claims(bounded, name, has_quorum)
        if self._task.server.max_norm_ratio and any(any(update.norms) for update in updates):
            limit = math.inf if has_quorum else MAX_MODEL_NORMS * max(model_norm(), 1)
            bounded = self._bound_norms(bounded, limit, is_waiting and version < MAX_HELD_VERSIONS)
        return bounded

    def _counts(self, name: str, update: Update) -> bool:
        """Whether the claim has any effect, and only the device's word for it."""
        task = self._task
        if name == "steps":
            return not (task.auto_steps or task.recipe_for(update.device).steps)
        return name != "rows" or task.server.fednova or task.auto_steps

    def _bound_claims(self, updates: list[Update], name: str, has_quorum: bool) -> list[Update]:
        """A claim far above the median, and above all the credible ones together, counts as the largest of those."""
        claims = [claim for each in self.memory.witnesses.values() if (claim := each.claims[name])]
        if not (voices := [claim for claim in claims if has_quorum or claim <= MAX_CLAIM]):
            return updates
        limit = median_low(voices) * self._task.server.max_weight_ratio
        credible = [claim for claim in voices if claim <= limit]
        limit = max(limit, sum(credible), _ALWAYS_CREDIBLE[name] if len(claims) >= MIN_MAJORITY else MAX_CLAIM)

        def bound(update: Update) -> Update:
            claim = _witness(update).claims[name]
            if claim <= limit or not self._counts(name, update):
                return update
            if name == "scored":
                return replace(update, score=None).noting(f"its score of {claim:,} labels was left out")
            largest: dict[str, int] = {name: max(credible)}
            return replace(update, **largest).noting(f"its {claim:,} {name} counted as {max(credible):,}")  # type: ignore[arg-type]

        return list(map(bound, updates))

    def _is_plausible(self, norm: float, steps: int, limit: float) -> bool:
        local = self._task.local
        return limit == math.inf or norm <= min(
            limit, MAX_MEAN_GRADIENT * local.lr * effective_steps(steps, local.momentum, 0.0)
        )

    def _bound_norms(self, updates: list[Update], limit: float, may_hold: bool) -> list[Update]:
        """An update far longer than the median, is scaled to that.

        Late in a run most devices have little to learn, so the median counts as at least half of its peak.
        """
        witnesses, peaks = self.memory.witnesses.values(), self.memory.peaks
        voices = [each for each in witnesses if self._is_plausible(each.norms[0], each.claims["steps"], limit)]
        if not voices and may_hold:
            note = "its update was implausibly large, and no other device had confirmed that, so it was left out"
            return [replace(update, scales=(0.0, 0.0, 0.0), score=None).noting(note) for update in updates]
        voices, has_majority = voices or list(witnesses), len(witnesses) >= MIN_MAJORITY
        medians = [median_low([each.norms[part] for each in voices if each.norms[part]] or [0.0]) for part in range(3)]
        usual_steps = max(median_low(each.claims["steps"] for each in voices), 1)
        if limit == math.inf:
            peaks[:] = map(max, peaks, medians)

        def bound(update: Update) -> Update:
            if not has_majority and self._is_plausible(update.norms[0], update.steps, limit):
                return update
            more_work = max(update.steps / usual_steps, 1)
            ratio = self._task.server.max_norm_ratio * max(more_work**0.5, more_work / 10)
            scales = [
                median / norm if median and norm > ratio * max(median, peak / 2) else 1.0
                for norm, median, peak in zip(update.norms, medians, peaks, strict=True)
            ]
            if (part := next((part for part, scale in enumerate(scales) if scale < 1), None)) is None:
                return update
            update = replace(update, scales=(scales[0], min(scales[:2]), min(scales[::2])), score=None)
            return update.noting(f"{_PARTS[part]} was {1 / scales[part]:,.0f} times the median, and was scaled to that")

        return list(map(bound, updates))

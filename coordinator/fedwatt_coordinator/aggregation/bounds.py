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
MAX_CLAIM, MAX_MODEL_NORMS, STEEP_MODEL_NORMS, STEEP_GRADIENT = 10**7, 3.0, 0.5, 50.0
MAX_HOLDS = 4  # the others may never deliver
_ALWAYS_CREDIBLE = {"examples": 1000, "rows": 1000, "steps": 100, "scored": 1000}


@dataclass(frozen=True)
class Witness:
    claims: dict[str, int]
    norms: Norms
    strikes: int = 0  # its updates that were left out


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

    def apply(self, updates: Sequence[Update], others: Iterable[str], model_norm: Callable[[], float]) -> list[Update]:
        """The updates as they may count. `others` are devices that could still deliver."""
        witnesses = self.memory.witnesses
        for update in updates:
            earlier = witnesses.pop(update.device, None)
            witnesses[update.device] = replace(_witness(update), strikes=earlier.strikes if earlier else 0)
        for device in list(witnesses)[: -max(MIN_REMEMBERED, self._task.server.slots, len(updates))]:
            del witnesses[device]
        is_waiting = len(witnesses) < self._quorum and any(device not in witnesses for device in others)
        has_quorum = len(witnesses) >= MIN_MAJORITY and not is_waiting
        bounded = list(updates)
        if self._task.server.max_weight_ratio:
            for name in _ALWAYS_CREDIBLE:
                bounded = self._bound_claims(bounded, name, has_quorum)
        if self._task.server.max_norm_ratio and any(any(update.norms) for update in updates):
            bounded = self._bound_norms(bounded, math.inf if has_quorum else max(model_norm(), 1), is_waiting)
        for device in {update.device for update in bounded if update.is_left_out}:
            witnesses[device] = replace(witnesses[device], strikes=witnesses[device].strikes + 1)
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

    def _is_plausible(self, norm: float, steps: int, model_norm: float) -> bool:
        local = self._task.local
        if norm <= STEEP_MODEL_NORMS * model_norm:
            return True
        is_steep = norm > STEEP_GRADIENT * local.lr * effective_steps(steps, local.momentum, 0.0)
        return not is_steep and norm <= MAX_MODEL_NORMS * model_norm

    def _ratios(self, steps: int, usual_steps: int) -> tuple[float, float]:
        """How many medians are allowed, of the parameters and of the buffers."""
        server, momentum, more_work = self._task.server, self._task.local.momentum, max(steps / usual_steps, 1)
        ratio = server.max_norm_ratio * max(more_work**0.5, more_work / 5)
        # FedNova magnifies a short session's update. An honest one is somewhat longer for each step.
        stretch = effective_steps(usual_steps, momentum, 0.0) / effective_steps(steps, momentum, 0.0)
        return ratio * (min(3 / stretch, 1) if server.fednova else 1), ratio

    def _bound_norms(self, updates: list[Update], model_norm: float, is_waiting: bool) -> list[Update]:
        """An update far longer than the median is left out: shortened, a quick device's would still add up."""
        witnesses, peaks = self.memory.witnesses, self.memory.peaks
        voices = [
            each for each in witnesses.values() if self._is_plausible(each.norms[0], each.claims["steps"], model_norm)
        ]
        if not voices and is_waiting and all(witnesses[update.device].strikes < MAX_HOLDS for update in updates):
            return [_left_out(update, "implausibly long, and no other device had confirmed that") for update in updates]
        voices = voices or list(witnesses.values())
        medians = [median_low([each.norms[part] for each in voices if each.norms[part]] or [0.0]) for part in range(3)]
        usual_steps = max(median_low(each.claims["steps"] for each in voices), 1)
        if model_norm == math.inf:
            peaks[:] = map(max, peaks, medians)

        def bound(update: Update) -> Update:
            if len(witnesses) < MIN_MAJORITY and self._is_plausible(update.norms[0], update.steps, model_norm):
                return update
            # Late in a run most devices have little to learn, and one that meets a hard example stands out.
            share_of_peak = 0 if witnesses[update.device].strikes else 0.5
            own, *buffers = (
                norm / max(median, share_of_peak * peak) if median else 0.0
                for norm, median, peak in zip(update.norms, medians, peaks, strict=True)
            )
            own_ratio, buffer_ratio = self._ratios(update.steps, usual_steps)
            if own > own_ratio:
                return _left_out(update, f"{update.norms[0] / medians[0]:,.0f} times as long as the median")
            if max(buffers) > buffer_ratio:
                note = f"its buffers changed {max(buffers):,.0f} times as much as usual, and were left out"
                return replace(update, has_buffers=False).noting(note)
            return update

        return list(map(bound, updates))


def _left_out(update: Update, why: str) -> Update:
    return replace(update, is_left_out=True, score=None).noting(f"its update was left out: it was {why}")

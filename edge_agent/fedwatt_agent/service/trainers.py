"""Loads a task's trainer, keeps it between sessions, and keeps those sessions within the device's memory."""

import gc
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeVar

from fedwatt_agent.device.memory import MemoryLimits, Room
from fedwatt_agent.runtimes import Trainer
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.training.feed import Feed
from fedwatt_agent.training.step_memory import Longest, Plan, ScoringMemory, StepMemory, TooLittleMemoryError
from fedwatt_common.allocator import trim_heap
from fedwatt_wire.manifest import Manifest, step_kind
from fedwatt_wire.messages import Assign
from fedwatt_wire.prefix import suffix_of

log = logging.getLogger(__name__)

T = TypeVar("T")
SHARE_AFTER_FAILURE = 0.6  # after a failed allocation, the next attempt plans for this share of the memory
FINDINGS_LAST_S = 3600.0  # `_Findings` are then forgotten, since other programs and the data may have changed


class _Declined(NamedTuple):
    """A declined session. One with the same `_terms` gets the same `message`, until there is room for it."""

    terms: object
    message: str
    least_bytes: float
    fixed_bytes: float  # see `MemoryLimits.room`


@dataclass
class _Findings:
    """What sessions have shown about the bundle."""

    since_s: float = field(default_factory=time.monotonic)
    ceiling_bytes: float = math.inf  # finite once an allocation has failed, as on a GPU
    may_split: bool = True  # false once micro-batches have turned out not to suit the data
    is_split: bool = False  # whether the latest session took micro-batches
    declined: _Declined | None = None


def _terms(assign: Assign) -> object:
    """Return the settings that decide a session's memory. Under a schedule or pacing, the others differ each time."""
    return replace(assign.recipe, lr=0.0, steps=None), assign.only_scores


class OtherTask(Protocol):
    """What another task has loaded, and must give up if this one needs the memory."""

    @property
    def held_bytes(self) -> int: ...

    def unload(self) -> None: ...


class Trainers:
    """Holds at most one trainer, for one bundle. Use it on the training thread, apart from `screen`.

    `loading_s` is the CPU time that the trainer took to load, and `held_bytes` its memory between sessions.
    """

    def __init__(
        self, cache: Cache, runtimes: RuntimeSelection, limits: MemoryLimits, others: Callable[[], Sequence[OtherTask]]
    ) -> None:
        self._cache, self._runtimes, self._limits, self._others = cache, runtimes, limits, others
        self._loaded: tuple[object, Trainer] | None = None  # with what it was loaded for
        self.loading_s, self.held_bytes = 0.0, 0
        self._planned_bytes = 0.0  # what the latest scoring or training was to take
        self._findings = _Findings()

    def screen(self, assign: Assign, whole: Manifest) -> None:
        """Raise `TooLittleMemoryError` if the session is sure to be declined, which spares its download."""
        if self._loaded or self._others():  # only unloading would show what there is
            return
        last = self._recent_findings().declined
        if last and last.terms == _terms(assign) and self._room(last.fixed_bytes).size_bytes < last.least_bytes:
            raise TooLittleMemoryError(last.message)
        if not assign.only_scores:
            memory = self._step_memory(assign, whole, suffix_of(whole) if whole.prefix else whole)
            # The data is not known yet, so try the least that there could be.
            self._fit(
                assign, memory.fixed_bytes, lambda room: memory.plan(room, whole.min_batch, lambda: whole.min_length)
            )

    def open(self, assign: Assign, feed: Feed, size: int, longest: Longest) -> Trainer:
        """Return a trainer whose steps on data of `size` rows fit into memory, or raise `TooLittleMemoryError`."""
        memory, kind = self._step_memory(assign, feed.whole, feed.manifest), step_kind(assign.recipe)
        key = kind, memory.runtime
        if self._loaded and self._loaded[0] != key:
            self.unload()
        plan = self._fit(assign, memory.fixed_bytes, lambda room: memory.plan(room, size, longest))
        if plan.micro_rows and self._unload_others():
            return self.open(assign, feed, size, longest)
        self._planned_bytes = plan.needed_bytes()
        self._announce(plan)
        if self._loaded is None:
            start_s, files = time.thread_time(), feed.manifest.files
            trainer = self._runtimes.open(
                memory.runtime, feed.manifest, kind, lambda name: self._cache.path(files[name]), feed.prefix, plan.apply
            )
            self._loaded, self.held_bytes = (key, trainer), memory.loaded_bytes
            self.loading_s = time.thread_time() - start_s
            log.info("training on %s", trainer.label)
        return plan.apply(self._loaded[1])

    def scoring_budget_bytes(self, assign: Assign, feed: Feed, longest: Longest) -> int:
        """Return the working memory for a batch of held-out rows, or raise `TooLittleMemoryError`."""

        def fit(room: Room) -> int:
            memory = ScoringMemory(feed.whole, feed.manifest, self.held_bytes)
            budget_bytes = memory.budget_bytes(room, longest)
            self._planned_bytes = memory.needed_bytes(budget_bytes)
            return budget_bytes

        return self._fit(assign, ScoringMemory(feed.whole, feed.manifest, self.held_bytes).needed_bytes(0), fit)

    def plan_for_less(self) -> bool:
        """Free the trainer after an allocation has failed, and return whether another attempt could succeed.

        It could if other tasks held memory, which is now free, or else if there was a plan, which is now cut down.
        """
        planned_bytes, self._planned_bytes = self._planned_bytes, 0
        self.unload()
        if self._unload_others():
            return True
        if planned_bytes:
            self._recent_findings().ceiling_bytes = SHARE_AFTER_FAILURE * planned_bytes
        return bool(planned_bytes)

    def stop_splitting(self) -> None:
        """Take no more steps in micro-batches, as those have turned out not to suit the data."""
        self._recent_findings().may_split = False

    def unload(self) -> None:
        """Give the trainer's memory back to the system, with whatever else has been freed."""
        self._loaded, self.loading_s, self.held_bytes = None, 0.0, 0
        gc.collect()  # a failed session's traceback may still refer to it
        trim_heap()

    def _step_memory(self, assign: Assign, whole: Manifest, manifest: Manifest) -> StepMemory:
        runtime = self._runtimes.runtime(whole, step_kind(assign.recipe), assign.recipe.batch_size)
        return StepMemory(whole, manifest, assign.recipe, runtime, self._recent_findings().may_split)

    def _unload_others(self) -> bool:
        """Free what other tasks have loaded, and return whether there was any."""
        others = self._others()
        for other in others:
            other.unload()
        return bool(others)

    def _recent_findings(self) -> _Findings:
        if time.monotonic() > self._findings.since_s + FINDINGS_LAST_S:
            self._findings = _Findings()
        return self._findings

    def _room(self, fixed_bytes: float) -> Room:
        ceiling = Room(self._recent_findings().ceiling_bytes, "a failed allocation")
        other_bytes = sum(other.held_bytes for other in self._others())
        return min(self._limits.room(self.held_bytes, fixed_bytes, other_bytes), ceiling)

    def _fit(self, assign: Assign, fixed_bytes: float, fit: Callable[[Room], T]) -> T:
        """Call `fit` with the room that there is. Before declining, free all that is loaded, and try again."""
        try:
            return fit(self._room(fixed_bytes))
        except TooLittleMemoryError as error:
            if self._loaded is None and not self._others():
                self._findings.declined = _Declined(_terms(assign), str(error), error.least_bytes, fixed_bytes)
                raise
        if not self._unload_others():
            self.unload()
        return self._fit(assign, fixed_bytes, fit)

    def _announce(self, plan: Plan) -> None:
        """Tell the owner when steps start to be split."""
        findings = self._recent_findings()
        if plan.is_split and not findings.is_split:
            message = "a step of %d rows does not fit into memory, so it is taken %d at a time, with the same result"
            log.info(message, plan.rows, plan.micro_rows)
        findings.is_split = plan.is_split

"""A task's entry in the queue, and how each event changes it. There is no I/O here.

A task goes from queued to running, and then to finished or failed. One that repeats goes from running to waiting, and
is queued again when its next run is due.

`pause` applies to a task that has not ended, and `cancel` to a failed one too. `resume` queues a paused or a failed
task, or a finished one, which then gives its model to the devices that lack it. A cancelled task stays so until it is
removed.
"""

from dataclasses import dataclass, replace
from typing import Literal

from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.schema import from_json

State = Literal["queued", "running", "waiting", "paused", "finished", "failed", "cancelled"]
ACTIVE: tuple[State, ...] = ("queued", "running", "waiting")  # the states that the service acts on
AT_REST: tuple[State, ...] = ("finished", "waiting")  # those in which the latest run has met a stop rule


@dataclass(frozen=True)
class Entry:
    """A task in a service's queue.

    Attributes:
        task_json: The task as it was submitted, with paths that start from the folder called `inputs`.
        detail: Why it finished or failed, or what a queued task waits for.
        number: Which of the task's runs is the latest, from 1. That run first started at `started_unix_s`.
        due_unix_s: When the next run is due. It is set only between the runs of a repeated task.
        yielded_unix_s: When it last gave up its place because it had no device, or 0.
    """

    name: str
    task_json: str
    inputs: str
    priority: int
    submitted_unix_s: float
    state: State = "queued"
    detail: str = ""
    number: int = 1
    first_started_unix_s: float | None = None
    started_unix_s: float | None = None
    due_unix_s: float | None = None
    yielded_unix_s: float = 0.0

    @property
    def task(self) -> Task:
        return from_json(self.task_json, Task)

    @property
    def rank(self) -> tuple[float, int, float]:
        """Its place in the queue, lowest first. Tasks that have had no device take turns, behind all the others."""
        return self.yielded_unix_s, -self.priority, self.submitted_unix_s

    def paused(self) -> "Entry":
        self._refuse("pause", "finished", "failed", "cancelled")
        return replace(self, state="paused", detail="")

    def resumed(self) -> "Entry":
        self._refuse("resume", "cancelled")
        if self.state in ACTIVE:
            return self
        return replace(self, state="queued" if self.due_unix_s is None else "waiting", detail="", yielded_unix_s=0.0)

    def cancelled(self) -> "Entry":
        self._refuse("cancel", "finished")
        return replace(self, state="cancelled", detail="", due_unix_s=None)

    def withdrawn(self) -> "Entry":
        """Return the entry of a task that is about to be removed."""
        self._refuse("remove", *ACTIVE, "paused")
        return replace(self, state="cancelled", due_unix_s=None)

    def replaced(self, new: "Entry") -> "Entry":
        """Return the entry with the task of `new`. Its latest run goes on or, between runs, the next is rescheduled."""
        changed = replace(self, task_json=new.task_json, inputs=new.inputs, priority=new.priority, due_unix_s=None)
        return changed.resumed() if self.due_unix_s is None else changed.finished(self.detail)

    def repeated(self) -> "Entry":
        """Return the entry once its next run is due."""
        return replace(self, state="queued", detail="", number=self.number + 1, started_unix_s=None, due_unix_s=None)

    def rescheduled(self, unix_s: float) -> "Entry":
        """Return a waiting entry with its next run due no later than the schedule's first moment after `unix_s`."""
        if not (self.due_unix_s and (repeat := self.task.repeat)):
            return self
        return replace(
            self, due_unix_s=min(self.due_unix_s, repeat.next_unix_s(self.first_started_unix_s or 0.0, unix_s))
        )

    def started(self, unix_s: float) -> "Entry":
        first_unix_s, started_unix_s = self.first_started_unix_s or unix_s, self.started_unix_s or unix_s
        return replace(
            self, state="running", detail="", first_started_unix_s=first_unix_s, started_unix_s=started_unix_s
        )

    def requeued(self) -> "Entry":
        return replace(self, state="queued")

    def yielded(self, unix_s: float) -> "Entry":
        return replace(self, state="queued", detail="it had no device, so others go first", yielded_unix_s=unix_s)

    def finished(self, reason: str) -> "Entry":
        """Return the entry once its latest run has met a stop rule."""
        repeat = self.task.repeat
        if repeat is None or (repeat.times and self.number >= repeat.times):
            return replace(self, state="finished", detail=reason)
        due_unix_s = repeat.next_unix_s(self.first_started_unix_s or 0.0, self.started_unix_s or 0.0)
        return replace(self, state="waiting", detail=reason, due_unix_s=due_unix_s, yielded_unix_s=0.0)

    def failed(self, reason: str) -> "Entry":
        return replace(self, state="failed", detail=reason)

    def _refuse(self, command: str, *states: State) -> None:
        if self.state in states:
            fix = {"resume": "; remove it, and submit it again", "remove": "; cancel it first"}.get(command, "")
            raise FedwattError(f"cannot {command} {self.name}, as its state is {self.state}{fix}")

"""Says which tasks a device belongs to, how each of them sees it, and why it is not training."""

from collections.abc import Sequence
from dataclasses import replace

from fedwatt_coordinator.dispatch.notices import OUTSIDE_WINDOW, READY, Interest
from fedwatt_wire import capabilities
from fedwatt_wire.messages import Hello


def knows_one_run(hello: Hello) -> bool:
    """Return whether a client keeps the state of only one run, which the coordinator names in a `Call`."""
    return capabilities.TASKS not in (hello.capabilities or ())


def has_declined(hello: Hello, task: Interest) -> bool:
    return any(decline.run == task.run for decline in hello.declines)


def tasks_of(hello: Hello, tasks: Sequence[Interest]) -> list[Interest]:
    """Return the tasks that a device works for.

    A client that knows one run at a time gets one task. That is one which it can train for, if there is any. Among
    those it stays with its current run, and otherwise goes to the highest priority.
    """
    matching = [task for task in tasks if not task.mismatch(hello)]
    if len(matching) < 2 or not knows_one_run(hello):
        return matching

    def rank(task: Interest) -> tuple[bool, bool, int]:
        is_ruled_out = has_declined(hello, task) or capabilities.lacking(hello.capabilities, task.needs)
        return not is_ruled_out, task.run == hello.run, task.priority

    return [max(matching, key=rank)]


def as_seen_by(task: Interest, hello: Hello) -> Hello:
    """Return a check-in as it would be if the task were the only one: without other runs' sessions and objections."""
    if hello.run == task.run and not hello.declines:
        return hello
    reasons = {decline.run: decline.reason for decline in hello.declines}
    idle = "" if hello.idle in reasons.values() else hello.idle  # an agent repeats one there for older coordinators
    session = hello.session if hello.run == task.run else None
    return replace(hello, run=task.run, session=session, idle=reasons.get(task.run, idle), declines=())


def state_for(task: Interest, hello: Hello) -> str:
    """Return `READY`, or why a device cannot train for a task now."""
    if lacking := task.mismatch(hello) or ", ".join(capabilities.lacking(hello.capabilities, task.needs)):
        return f"lacks {lacking}"
    if idle := as_seen_by(task, hello).idle:
        return f"idle: {idle}"
    return OUTSIDE_WINDOW if task.is_scheduled and not hello.is_in_window else READY


def state_among(tasks: Sequence[Interest], hello: Hello) -> str:
    """Return `READY` if a device can train for any of the tasks, and otherwise why not for the first of its own."""
    states = [state_for(task, hello) for task in tasks_of(hello, tasks) or tasks]
    if not states:
        return f"idle: {hello.idle or 'no task is running'}"
    return READY if READY in states else states[0]

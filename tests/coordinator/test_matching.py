from dataclasses import replace

import pytest

from fedwatt_coordinator.dispatch.matching import as_seen_by, state_among, tasks_of
from fedwatt_coordinator.dispatch.notices import Interest
from fedwatt_wire.messages import Decline, Hello
from tests.support.samples import DEVICE

AGENT = Hello(DEVICE, "x", "s-1", capabilities=("tasks", "runtime.onnx"), datasets=("default", "text"), tags=("lab",))
OLD_AGENT = Hello(DEVICE)


@pytest.mark.parametrize(
    ("task", "hello", "state"),
    [
        (Interest("x", dataset="text", tags=("lab",), needs=("runtime.executorch or runtime.onnx",)), AGENT, "ready"),
        (Interest("x", dataset="photos"), AGENT, "lacks the dataset photos"),
        (Interest("x", dataset="text"), OLD_AGENT, "lacks the dataset text"),
        (Interest("x"), replace(AGENT, datasets=("text",)), "lacks data without a name"),
        (Interest("x", tags=("lab", "gpu"), requires=("planning",)), AGENT, "lacks the tag gpu, planning"),
        (Interest("x", needs=("privacy.terms",)), OLD_AGENT, "lacks privacy.terms"),
        (Interest("x", is_scheduled=True), AGENT, "outside its window"),
        (Interest("x"), replace(AGENT, idle="on battery"), "idle: on battery"),
    ],
)
def test_the_state_of_a_device_says_why_it_does_not_train(task, hello, state):
    assert state_among([task], hello) == state


def test_a_task_sees_no_session_or_objection_of_another():
    hello = replace(AGENT, declines=(Decline("y", "too few rows"),))
    own, other = as_seen_by(Interest("x"), hello), as_seen_by(Interest("y"), hello)
    assert (own.run, own.session, own.idle) == ("x", "s-1", "")
    assert (other.run, other.session, other.idle) == ("y", None, "too few rows")


def test_a_client_that_knows_one_run_gets_one_task_that_it_can_do_and_stays_with_it():
    tasks = [Interest("private", priority=2, needs=("privacy.terms",)), Interest("high", priority=1), Interest("low")]
    assert tasks_of(AGENT, tasks) == tasks
    chosen = {run: tasks_of(replace(OLD_AGENT, run=run), tasks)[0].run for run in (None, "private", "low")}
    assert chosen == {None: "high", "private": "high", "low": "low"}

"""The agent's decisions when sessions of several runs alternate: logs, declines and the privacy account."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from random import Random

import pytest

from fedwatt_agent import session
from fedwatt_agent.data import DataError
from fedwatt_agent.device.state import State
from fedwatt_agent.privacy.account import Account
from fedwatt_agent.privacy.demands import OwnerDeclinedError
from fedwatt_agent.service.declines import MAX_WAIT_S, UNUSABLE_DATA, Declines
from fedwatt_agent.service.outcomes import Failures
from fedwatt_agent.session.undelivered import LOGS_AT_ONCE, Undelivered
from fedwatt_privacy.accounting import mu_for
from fedwatt_wire.messages import MAX_LISTED, Decline, Hello, Log, Receipt, Release, Usage
from fedwatt_wire.privacy import Mechanism, Terms
from tests.support.samples import BLOB, DEVICE, assign

DAY_S = 86_400


def work(task, number=0, **more):
    return replace(assign(f"{task}-{number}", f"run-{task}"), task=task, **more)


def logs_of(run, count):
    return [Log(run, f"{run}-{number}", DEVICE, Usage(), "died") for number in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_each_session_is_logged_for_its_own_run_whatever_is_lost(seed):
    rng, now_s, stored, entered, started = Random(seed), 0.0, {}, {}, {}
    logic = session.SessionLogic(DEVICE, [], rng)

    def handle(event):
        for action in logic.handle(event, now_s):
            match action:
                case session.Download(given):
                    assert given.session not in started
                    started[given.session] = given.run
                case session.Record(log):
                    stored[log.session] = log
                case session.Forget(name):
                    del stored[name]
                case session.Send(Hello() as hello) if hello.session:
                    assert hello.run == started[hello.session]
                case session.Send(Log() as log) if rng.random() < 0.5:
                    entered[log.session] = log.run
                    receipts.extend([Receipt(log.session)] if rng.random() < 0.7 else [])

    receipts = []
    for step in range(600):
        now_s += rng.expovariate(1) if step < 300 else 300
        given = work(rng.choice("abc"), step // 10)
        events = [given, session.Downloaded(), session.Trained(BLOB), Release(given.session, "received")]
        if step < 300:
            handle(rng.choice(events))
        if step < 300 and rng.random() < 0.02:  # a kill
            logic = session.SessionLogic(DEVICE, list(stored.values()), rng)
            logic._ended.extend(started)  # the coordinator never repeats an assignment to a new instance
        handle(session.Online() if step % 10 == 0 else session.Tick())
        while receipts:
            handle(receipts.pop())
    assert (entered, stored) == (started, {})
    assert len(set(started.values())) == 3


def test_logs_that_no_coordinator_wants_go_ever_more_rarely_and_crowd_out_nothing():
    orphans = [log for run in ("current", *(f"lost{number}" for number in range(5))) for log in logs_of(run, 60)]
    undelivered, sendings, received_s = Undelivered([*orphans, *logs_of("wanted", 120)]), Counter(), 0
    for now_s in (*range(0, 600, 20), *range(600, 30 * DAY_S, 3600)):
        logs = undelivered.take("current", now_s)
        assert logs[0].run == "current" and len(logs) <= LOGS_AT_ONCE
        sendings.update({log.run for log in logs})
        for log in logs:
            if log.run == "wanted":
                assert undelivered.remove(log.session)
                received_s = now_s
    assert len(undelivered) == len(orphans) and received_s < 600
    assert 30 < sendings["lost0"] < 50


def test_a_new_final_model_is_announced_with_all_the_others():
    logic = session.SessionLogic(DEVICE, [], Random(0))
    logic.handle(session.Online(), 0)
    logic.handle(session.HasModels(("old", "new")), 1)
    [send] = logic.handle(session.Tick(), 4)
    assert (send.message.finals, send.message.final) == (("old", "new"), "new")


def test_a_run_is_declined_until_its_own_data_changes_or_for_a_doubling_wait(tmp_path):
    declines = Declines({"x": tmp_path / "x.npz", "y": tmp_path / "y.npz"})
    declines.add_for_data(work("a", dataset="x"), 0)
    declines.add_for_data(work("b", dataset="y"), 0)
    declines.review(10)
    assert (len(declines.listed), declines.idle) == (2, ""), "a file that stays missing has not changed"
    (tmp_path / "x.npz").touch()
    declines.review(20)
    assert declines.listed == (Decline("run-b", UNUSABLE_DATA),)
    now_s, waits_s = 0, []
    for _ in range(8):
        start_s = now_s
        while declines.listed:
            declines.review(now_s := now_s + 60)
        waits_s.append(now_s - start_s)
        declines.add_for_data(work("b", dataset="y"), now_s)
    assert waits_s == [60, 120, 240, 480, 960, 1920, MAX_WAIT_S, MAX_WAIT_S]


def test_only_a_coordinator_with_one_task_is_told_that_the_device_is_idle():
    declines = Declines({})
    for number in range(MAX_LISTED + 1):
        declines.add(work(f"t{number}"), "declined: no", 0)
    assert (len(declines.listed), declines.idle) == (MAX_LISTED, "")
    declines.add(assign(), "declined: never", 0)
    declines.forget_without_task(keeping="run")
    assert declines.idle == "declined: never"
    declines.forget_without_task()
    assert (len(declines.listed), declines.idle) == (MAX_LISTED - 1, "")


@pytest.mark.parametrize(
    ("datasets", "task", "is_fatal"), [("default", None, True), ("default", "a", False), ("default b", None, False)]
)
def test_unusable_data_stops_an_agent_only_if_it_can_have_no_other_work(tmp_path, datasets, task, is_fatal):
    given, error = replace(assign(), task=task), DataError("row 3 holds 'secret'")
    with closing(State(tmp_path)) as state:
        failures = Failures(dict.fromkeys(datasets.split(), tmp_path / "a.npz"), state)
    assert failures.is_fatal(given, error) == is_fatal
    failures.note(given, error)
    assert failures.declines.listed == (() if is_fatal else (Decline("run", UNUSABLE_DATA),))


@pytest.mark.parametrize("seed", range(3))
def test_private_runs_are_charged_alike_in_turn_and_one_after_another(tmp_path, seed):
    rng, terms = Random(seed), Terms(1, Mechanism(2**0.5 / mu_for(2, 1e-5), 40, 2, 5))  # epsilon 2
    queues = {}
    for task in "ab":
        entered = sorted(rng.choices(range(4), k=5))  # a count that stays the same means an update that was lost
        more = [{"version": 6 * step, "participations": count} for step, count in enumerate(entered)]
        queues[task] = [work(task, privacy=terms, dataset=task, **each) for each in more]
    (tmp_path / "mixed").mkdir()
    in_order = Account(tmp_path)
    for given in queues["a"] + queues["b"]:
        in_order.charge(given)
    for task in rng.sample("ab" * 5, 10):
        Account(tmp_path / "mixed").charge(queues[task].pop(0))
    assert Account(tmp_path / "mixed").runs == in_order.runs
    with pytest.raises(OwnerDeclinedError, match="its owner's total"):
        Account(tmp_path / "mixed", in_order.epsilon + 0.01).check(work("c", privacy=terms, dataset="c"))

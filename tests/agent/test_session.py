from dataclasses import replace
from random import Random

import pytest

from fedwatt_agent import session as s
from fedwatt_wire.messages import Blob, Bye, Call, Hello, Log, Offer, Receipt, Release, Usage
from tests.support.samples import BLOB, DEVICE, assign


def sent(actions, kind):
    return [a.message for a in actions if isinstance(a, s.Send) and isinstance(a.message, kind)]


@pytest.fixture
def logic():
    return s.SessionLogic(DEVICE, [], Random(0))


def test_an_assignment_for_a_twin_is_ignored():
    logic = s.SessionLogic(DEVICE, [], Random(0), "mine")
    assert logic.handle(replace(assign(), instance="twin"), 0) == []
    assert s.Download(own := replace(assign(), instance="mine")) in logic.handle(own, 0)


def test_a_session_is_timed_by_phase(logic):
    assert s.Download(assign()) in logic.handle(assign(), 10)
    assert logic.handle(s.Downloaded(), 11)[0] == s.Train(assign())
    logic.handle(s.Metered(Usage(cpu_s=7, examples=64, steps=2, loss=0.5)), 13)
    assert sent(logic.handle(s.Trained(BLOB), 13), Offer) == [Offer("s-1", BLOB, 64, 2, 0.5)]
    assert sent(logic.handle(s.Tick(), 16), Offer), "an offer may be lost"
    [log] = sent(logic.handle(Release("s-1", "received"), 17), Log)
    assert (log.outcome, log.usage) == ("completed", Usage(1, 2, 4, cpu_s=7, examples=64, steps=2, loss=0.5))


def test_a_repeated_assignment_starts_nothing(logic):
    logic.handle(assign(), 0)
    assert logic.handle(assign(), 1) == []
    logic.handle(s.Faulted("no"), 2)
    logic.handle(Receipt("s-1"), 3)
    assert logic.handle(assign(), 4) == []


@pytest.mark.parametrize(
    ("event", "now_s", "outcome"),
    [
        (s.Tick(), 60, "timed_out"),
        (Release("s-1", "discarded"), 5, "cancelled"),
        (assign("s-2"), 5, "cancelled"),
        (Call("another-run"), 5, "cancelled"),
        (s.Faulted("why"), 5, "failed"),
        (s.Stopping(), 5, "dropped"),
    ],
)
def test_every_ending_is_logged_before_it_is_sent(logic, event, now_s, outcome):
    logic.handle(assign(), 0)
    halt, record, send, *_ = logic.handle(event, now_s)
    assert (halt, send) == (s.Halt(record.log), s.Send(record.log))
    assert (record.log.outcome, record.log.usage) == (outcome, Usage(download_s=0.5, waiting_s=now_s - 0.5))


@pytest.mark.parametrize("ending", [s.Tick(), Release("s-1", "timed_out")])
@pytest.mark.parametrize(
    ("events", "where"),
    [
        ([s.Metered(Usage(download_bytes=1_200_000))], "the download, after 1.20 MB"),
        ([s.Downloaded(), s.Metered(Usage(steps=17))], "training, after 17 steps"),
        (
            [s.Downloaded(), s.Trained(Blob("cd" * 32, 2_000_000)), s.Metered(Usage(upload_bytes=500_000))],
            "the upload, after 0.50 of 2.00 MB",
        ),
    ],
)
def test_a_timeout_names_the_phase_its_progress_and_the_setting(logic, events, where, ending):
    for event in assign(), *events:
        logic.handle(event, 0)
    [record] = [action for action in logic.handle(ending, 60) if isinstance(action, s.Record)]
    assert record.log.outcome == "timed_out"
    assert where in record.log.detail
    assert "server.session_timeout_s" in record.log.detail


def test_an_outage_is_not_billed_as_radio_time(logic):
    logic.handle(assign(), 0)
    for now_s, size_bytes in (2, 100), (30, 100), (40, 200), (41, 300):
        logic.handle(s.Metered(Usage(download_bytes=size_bytes)), now_s)
    _, record = logic.handle(s.Downloaded(), 41)
    assert (record.log.usage.download_s, record.log.usage.waiting_s) == (3.5, 37.5)


def test_a_log_of_any_run_is_sent_and_kept_until_its_receipt():
    log = Log("old", "s-1", DEVICE, Usage(), "dropped")
    logic = s.SessionLogic(DEVICE, [log], Random(0))
    assert sent(logic.handle(Call("new"), 0), Log) == [log]
    assert logic.handle(Call("old"), 1) == [s.Send(log), s.Send(Hello(DEVICE, "old", serial=2))]
    assert sent(logic.handle(s.Tick(), 30), Log) == [log]
    assert logic.handle(Receipt("s-1"), 31) == [s.Forget("s-1")]
    assert sent(logic.handle(s.Tick(), 60), Log) == []


@pytest.mark.parametrize("seed", range(30))
def test_under_any_events_each_session_starts_once_and_ends_once(logic, seed):
    rng, now_s, actions = Random(seed), 0.0, []
    for step in range(300):
        name = f"s-{step // 10 + rng.randrange(3)}"
        events = [assign(name, lease_s=rng.uniform(1, 20)), Release(name, "received"), Receipt(name), s.Faulted("")]
        events += [s.Tick(), s.Online(), s.Downloaded(), s.Trained(BLOB), Call(rng.choice(["run"] * 5 + ["other"]))]
        now_s += rng.expovariate(1)
        actions += logic.handle(rng.choice(events), now_s) + logic.handle(s.Tick(), now_s)
        assert logic.wake_s > now_s
    actions += logic.handle(s.Stopping(), now_s)
    assert actions[-1] == s.Send(Bye())
    marks = [action for action in actions if isinstance(action, s.Download | s.Halt)]
    started = [download.assign.session for download in marks[::2]]
    assert started == [halt.log.session for halt in marks[1::2]]
    assert len(started) == len(set(started)) > 0

from collections import Counter
from random import Random

import pytest

from fedwatt_coordinator.algorithms import Context, Update
from fedwatt_coordinator.algorithms.parts import Parts
from fedwatt_coordinator.engine import Engine
from fedwatt_coordinator.engine import events as e
from fedwatt_coordinator.engine.pool import Pool
from fedwatt_coordinator.task.server import Server
from fedwatt_coordinator.task.settings import Stop, Task
from tests.support.runs import scalar_manifest


def only(actions, kind):
    return [action for action in actions if isinstance(action, kind)]


def engine_of(task, seed=0, history=()):
    parts = Parts(Context(task, scalar_manifest()))
    return Engine(parts.policy, parts.selector, Random(seed), "s", history)


class Driver:
    def __init__(self, devices, stop=None, seed=0, **server):
        task = Task("bundle", "test.npz", server=Server(session_timeout_s=30, **server), stop=stop or Stop())
        self.engine = engine_of(task, seed)
        self.engine.handle(e.Committed(0, {}), 0)
        for device in devices:
            self.engine.handle(e.CheckedIn(device), 0)

    def tick(self, now_s, co2e_g=0):
        return self.engine.handle(e.Tick(co2e_g), now_s)

    def started(self, now_s):
        return [start.lease for start in only(self.tick(now_s), e.Start)]

    def deliver(self, lease, now_s):
        return self.engine.handle(e.Delivered(Update(lease.session, lease.device, 10, 1.0)), now_s)


def test_a_round_closes_at_its_goal_and_discards_the_rest():
    driver = Driver("abcde", concurrency=3, aggregation_goal=2)
    first, second, third = driver.started(0)
    assert driver.deliver(first, 1) == [e.Release(first)]
    assert driver.deliver(first, 1) == []
    release, end, aggregate = driver.deliver(second, 2)
    assert (release, end) == (e.Release(second), e.End(third, "discarded"))
    assert {update.session for update in aggregate.updates} == {first.session, second.session}
    assert driver.deliver(third, 3) == []


def test_an_update_after_the_deadline_is_late_even_before_the_next_tick():
    driver = Driver("ab", concurrency=2, aggregation_goal=2)
    first, second = driver.started(0)
    driver.deliver(first, 1)
    assert driver.engine.wake_s == 30
    end, aggregate = driver.deliver(second, 30.1)
    assert (end, len(aggregate.updates)) == (e.End(second, "timed_out"), 1)
    driver.engine.handle(e.Committed(1, {}), 31)
    assert [lease.device for lease in driver.started(31)] == [first.device]


def test_a_device_is_replaced_only_when_the_goal_needs_it():
    driver = Driver("abcde", concurrency=3, aggregation_goal=2)
    first, second, _ = driver.started(0)
    driver.engine.handle(e.Failed(first.session, "failed", ""), 1)
    assert driver.started(1) == []
    driver.engine.handle(e.Left(second.device), 2)
    assert len(driver.started(2)) == 1
    assert driver.deliver(second, 3) == [e.Release(second)], "being offline for a while is no failure"


def test_latecomers_join_unless_they_could_not_finish():
    driver = Driver("a", concurrency=3, aggregation_goal=3)
    assert driver.started(1) == []
    [first] = driver.started(2)
    driver.deliver(first, 12)
    driver.engine.handle(e.CheckedIn("b"), 15)
    assert [lease.deadline_s for lease in driver.started(15)] == [32]
    driver.engine.handle(e.CheckedIn("c"), 25)
    assert driver.started(25) == []


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_devices_that_keep_failing_are_asked_ever_less_often(mode):
    driver, starts_s = Driver("a", mode=mode, concurrency=1), []
    for now_s in range(70):
        driver.engine.handle(e.CheckedIn("a"), now_s)
        for lease in driver.started(now_s):
            starts_s.append(now_s)
            driver.engine.handle(e.Failed(lease.session, "rejected", ""), now_s)
            driver.tick(now_s)
    assert starts_s == [0, 1, 3, 7, 15, 31, 63]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_device_that_always_times_out_is_backed_off_while_the_others_train(mode):
    driver, version, slow_starts_s = Driver("ab", mode=mode, concurrency=2, aggregation_goal=2), 0, []
    for now_s in range(4000):
        for device in "ab":
            driver.engine.handle(e.CheckedIn(device), now_s)
        actions = driver.tick(now_s)
        for lease in [start.lease for start in only(actions, e.Start)]:
            if lease.device == "a":
                actions += driver.deliver(lease, now_s)
            else:
                slow_starts_s.append(now_s)
        for _ in only(actions, e.Aggregate):
            version += 1
            driver.engine.handle(e.Committed(1, {}), now_s)
    assert 30 * len(slow_starts_s) < 0.1 * 4000
    assert version > 1500, "rounds do not wait for a device that is backed off"


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_device_whose_updates_are_left_out_is_backed_off_until_one_counts(mode):
    driver, starts_s = Driver("a", mode=mode, concurrency=1), []
    for now_s in range(34):
        driver.engine.handle(e.CheckedIn("a"), now_s)
        for lease in driver.started(now_s):
            starts_s.append(now_s)
            if only(driver.deliver(lease, now_s) + (driver.tick(now_s) if mode == "sync" else []), e.Aggregate):
                driver.engine.handle(e.Committed(1, {}, suspects=() if now_s == 15 else ("a",)), now_s)
    assert starts_s == [0, 1, 3, 7, 15, 16, 17, 19, 23, 31]


def test_restarting_an_agent_ends_its_backoff():
    driver = Driver("a", mode="async", concurrency=1)
    [lease] = driver.started(0)
    [end] = driver.engine.handle(e.Failed(lease.session, "rejected", ""), 0)
    assert (end.backoff_s, driver.started(0.5)) == (1, [])
    driver.engine.handle(e.Restarted("a"), 0.5)
    assert driver.started(0.5)


def test_a_short_backoff_does_not_erase_a_long_one():
    pool = Pool()
    pool.add("a")
    pool.back_off("a", 100)
    pool.back_off("a", 1)
    for now_s, drawn in (2, []), (100, ["a"]):
        pool.expire(now_s)
        assert list(pool.candidates(pool.is_available)) == drawn


def test_a_device_that_does_not_answer_is_replaced_and_may_return_with_the_same_seed():
    driver = Driver("abc", concurrency=2)
    gone, _ = driver.started(0)
    [end] = driver.engine.handle(e.Unanswered(gone.session), 8)
    assert (end.verdict, end.backoff_s) == ("dropped", 0)
    [replacement] = driver.started(8)
    driver.engine.handle(e.Unanswered(replacement.session), 16)
    driver.engine.handle(e.CheckedIn(gone.device), 17)
    assert [(lease.device, lease.seed) for lease in driver.started(17)] == [(gone.device, gone.seed)]


def test_a_first_round_that_is_short_of_devices_waits_while_they_gather():
    driver = Driver("ab", concurrency=3)
    for now_s in range(10):
        driver.engine.handle(e.Gathering(), now_s)
        assert driver.started(now_s) == []
    assert len(driver.started(11)) == 2


def test_selection_ignores_the_order_of_checking_in():
    assert Driver("abcdef", concurrency=3).started(0) == Driver("fedcba", concurrency=3).started(0)


@pytest.mark.parametrize(
    ("stop", "event", "now_s", "reason"),
    [
        (Stop(target=0.8), e.Committed(1, {"accuracy": 0.8}), 1, "accuracy reached 0.8"),
        (Stop(target=0.8), e.Committed(1, {"accuracy": 0.7}), 1, None),
        (Stop("loss", 0.5), e.Committed(1, {"loss": 0.4}), 1, "loss reached 0.5"),
        (Stop("loss", 0.5), e.Committed(1, {"loss": None}), 1, None),
        (Stop(max_versions=3), e.Committed(3, {}), 1, "max_versions = 3"),
        (Stop(max_hours=1), e.Tick(0), 3600, "max_hours = 1"),
        (Stop(max_co2e_g=5), e.Tick(5.1), 1, "max_co2e_g = 5"),
    ],
)
def test_stop_rules(stop, event, now_s, reason):
    assert Driver("", stop).engine.handle(event, now_s) == ([e.Finish(reason)] if reason else [])


def test_a_smoothed_target_must_hold_several_times_running():
    engine = Driver("", Stop("loss", 1.0, smoothing=0.5, patience=2)).engine
    losses = [2.0, 0.4, 0.6, 2.0, 0.1, None, 0.5, 0.5]  # averages: 2, 1.2, 0.9, 1.45, 0.775, none, 0.64, 0.57
    stops = [bool(engine.handle(e.Committed(at, {"loss": loss}), 0)) for at, loss in enumerate(losses)]
    assert stops == [False] * 7 + [True]


def test_smoothing_goes_on_from_the_history_of_a_resumed_run():
    task = Task("bundle", "test.npz", stop=Stop(target=0.8, smoothing=0.3))
    assert not engine_of(task, history=[{"accuracy": 0.5}]).handle(e.Committed(1, {"accuracy": 0.9}), 0)


def test_async_keeps_devices_busy_and_counts_staleness():
    driver = Driver("ab", mode="async", concurrency=2, aggregation_goal=2, max_staleness=1)
    slow, fast = driver.started(0)
    assert driver.deliver(fast, 1) == [e.Release(fast)]
    [again] = driver.started(1)
    assert (again.device, again.version, again.deadline_s) == (fast.device, 0, 31)
    assert again.seed != fast.seed
    assert only(driver.deliver(again, 2), e.Aggregate)
    driver.engine.handle(e.Committed(1, {}), 2)
    [fresh] = driver.started(2)
    assert driver.engine.versions_in_use == {0, 1}
    driver.deliver(slow, 3)
    [aggregate] = only(driver.deliver(fresh, 3), e.Aggregate)
    assert {update.session: update.staleness for update in aggregate.updates} == {slow.session: 1, fresh.session: 0}


def test_async_stops_work_that_has_become_too_stale():
    driver = Driver("ab", mode="async", concurrency=2, aggregation_goal=1, max_staleness=1)
    slow, fast = driver.started(0)
    assert not only(driver.deliver(fast, 1), e.End)
    driver.engine.handle(e.Committed(1, {}), 1)
    assert only(driver.deliver(*driver.started(1), 2), e.End) == [e.End(slow, "discarded", "too stale")]


def test_updates_that_arrive_during_a_commit_are_released_at_once_and_make_later_versions():
    driver = Driver("abcd", mode="async", concurrency=4, aggregation_goal=1, max_staleness=1)
    first, second, third, late = driver.started(0)
    assert only(driver.deliver(first, 1), e.Aggregate)
    assert driver.deliver(second, 2) + driver.deliver(third, 3) == [e.Release(second), e.Release(third)]
    assert driver.tick(30) == [e.End(late, "timed_out")]
    assert driver.engine.versions_in_use == {0}
    driver.engine.handle(e.Committed(1, {}), 40)
    start, aggregate = driver.tick(40)
    assert start.lease.device == first.device, "a device whose update is queued gets no more work"
    assert [(update.session, update.staleness) for update in aggregate.updates] == [(second.session, 1)]
    driver.engine.handle(e.Committed(2, {}), 41)
    assert only(driver.tick(41), e.End) == [e.End(third, "discarded", "too stale")]


@pytest.mark.parametrize("commits_at_once", [True, False])
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("seed", range(50))
def test_under_any_events_each_session_is_settled_once_and_in_time(seed, mode, commits_at_once):
    rng = Random(seed)
    slots = rng.randint(1, 5)
    goal = rng.choice([None, rng.randint(1, slots)])
    cap = rng.randint(0, 3) if mode == "async" else None
    engine = Driver("", seed=seed, mode=mode, concurrency=slots, aggregation_goal=goal, max_staleness=cap).engine
    leases, settled, version, now_s = {}, Counter(), 0, 0.0
    is_committing = False
    for step in range(401):
        now_s += rng.expovariate(1)
        device = rng.choice("abcdef")
        choices = [e.CheckedIn(device)] * 2 + [e.Left(device)]
        if leases:
            lease = rng.choice(list(leases.values())[-6:])
            choices += [e.Delivered(Update(lease.session, lease.device, 1, None))] * 2
            choices += [e.Failed(lease.session, "failed", "")]
        if is_committing and rng.random() < 0.3:
            is_committing = False
            engine.handle(e.Committed(version, {}), now_s)
        for event in [rng.choice(choices), e.Tick(0)] if step < 400 else [e.Interrupted()]:
            for action in engine.handle(event, now_s):
                match action:
                    case e.Start(lease):
                        assert (is_committing, lease.version) == (False, version)
                        leases[lease.session] = lease
                    case e.End(lease):
                        settled[lease.session] += 1
                    case e.Aggregate(updates):
                        assert 0 < len(updates) <= (goal or slots)
                        assert mode == "async" or len({update.device for update in updates}) == len(updates)
                        for update in updates:
                            assert version - leases[update.session].version == update.staleness <= (cap or 0)
                        settled.update(update.session for update in updates)
                        assert not is_committing
                        version, is_committing = version + 1, not commits_at_once
                        if commits_at_once:
                            engine.handle(e.Committed(version, {}), now_s)
        assert all(lease.deadline_s > now_s for lease in engine.leases.values())
        assert len({lease.device for lease in engine.leases.values()}) == len(engine.leases)
    assert version > 0
    assert settled == dict.fromkeys(leases, 1)

"""The participation limits, on the real engine and run folder, under any order of arrivals, dropouts and restarts."""

from collections import defaultdict
from contextlib import closing
from itertools import count, pairwise
from random import Random

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedwatt_coordinator.algorithms import Update
from fedwatt_coordinator.engine import Engine, events
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.task import Task

NAMES = [f"d{number}" for number in range(7)]
MOVES = ["arrive"] * 3 + ["deliver"] * 9 + ["commit"] * 3 + ["leave", "drop", "wait", "restart"]


class Harness:
    """Drives the engine by hand. `entered` has, for each device, the versions that it was really summed into."""

    def __init__(self, task, folder, rng):
        self.task, self.folder, self.rng, self.lives = task, folder, rng, count()
        self.entered, self.now_s, self.reason, self.run = defaultdict(list), 0.0, None, None
        self.restart()

    def restart(self):
        if self.run:
            self.rng.choice([self.run.db.commit, self.run.db.rollback])()
            self.run.close()
        self.run, self.batch = ServedRun(self.task, self.folder), None
        if self.run.protection.plan is None:
            self.run.protection.make_plan(self.task.privacy.devices)
        self.run.protection.rounds.is_paused = False
        self.engine = Engine(self.run.parts.policy, self.run.parts.selector, self.rng, f"life{next(self.lives)}")
        self.send(self.run.start())
        for name in self.rng.sample(NAMES, 4):
            self.send(events.CheckedIn(name))

    def send(self, event):
        for action in [*self.engine.handle(event, self.now_s), *self.engine.handle(events.Tick(0), self.now_s)]:
            match action:
                case events.Start(lease):
                    self.run.db.add_session(lease, 0)
                case events.Aggregate():
                    self.batch = action
                case events.Finish(reason):
                    self.reason = reason

    def arrive(self):
        self.send(events.CheckedIn(self.rng.choice(NAMES)))

    def leave(self):
        self.send(events.Left(self.rng.choice(NAMES)))

    def deliver(self):
        for lease in self._some_lease():
            self.send(events.Delivered(Update(lease.session, lease.device, 0, None)))

    def drop(self):
        for lease in self._some_lease():
            self.send(events.Failed(lease.session, "dropped", ""))

    def wait(self):
        self.now_s += self.rng.choice([1, 3, 12])
        self.send(events.Tick(0))

    def commit(self):
        if batch := self.batch:
            self.batch, zeros = None, [np.zeros_like(array) for array in self.run.model.weights]
            committed = self.run.aggregate(batch, lambda _: zeros, self.engine.versions_in_use)
            assert self.run.protection.plan.min_devices <= len(batch.updates) <= self.run.protection.plan.goal
            for update in batch.updates:
                self.entered[update.device].append(committed.version)
            self.send(committed)

    def _some_lease(self):
        return self.rng.sample(list(self.engine.leases.values()), min(len(self.engine.leases), 1))


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    mode=st.sampled_from(["sync", "async"]),
    goal=st.integers(1, 3),
    extra=st.integers(0, 3),
    limits=st.tuples(st.integers(1, 4), st.integers(1, 3)),
    seed=st.integers(0, 10**6),
)
def test_no_order_of_events_breaks_a_limit(tmp_path_factory, monkeypatch, mlp_bundle, mode, goal, extra, limits, seed):
    monkeypatch.setattr("os.fsync", lambda _: None)
    server = {"mode": mode, "aggregation_goal": goal, "concurrency": goal + extra, "session_timeout_s": 10}
    privacy = {"epsilon": 2, "devices": len(NAMES), "max_participations": limits[0], "min_separation": limits[1]}
    task = Task(str(mlp_bundle.folder), server=server, privacy=privacy, stop={"max_versions": 9})
    harness = Harness(task, tmp_path_factory.mktemp("run"), rng := Random(seed))
    for _ in range(3000):
        getattr(harness, rng.choice(MOVES))()
        if harness.reason:
            break
    with closing(harness.run):
        assert harness.reason in ("max_versions = 9", "the privacy budget is spent")
        for versions in harness.entered.values():
            assert len(versions) <= limits[0]
            assert all(later - earlier >= limits[1] for earlier, later in pairwise(versions))


@pytest.mark.parametrize(("server", "waited_s"), [({"aggregation_goal": 6}, 240), ({"concurrency": 6}, 0)])
def test_a_short_round_waits_for_more_devices_only_if_the_task_states_its_goal(tmp_path, mlp_bundle, server, waited_s):
    harness = Harness(
        Task(str(mlp_bundle.folder), server=server, privacy={"epsilon": 2, "devices": 7}), tmp_path, Random(0)
    )
    with closing(harness.run):
        harness.now_s = 5
        harness.send(events.Tick(0))
        for _ in range(4):
            harness.deliver()
        while not harness.batch:
            harness.now_s = harness.engine.wake_s
            harness.send(events.Tick(0))
        assert (len(harness.batch.updates), harness.now_s) == (4, 5 + waited_s)

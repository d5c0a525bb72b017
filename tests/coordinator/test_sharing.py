"""Several engines share devices through `Sharing`, on a virtual clock."""

from collections import Counter, deque
from contextlib import closing
from random import Random

import pytest

from fedwatt_coordinator.algorithms import Context, Update
from fedwatt_coordinator.algorithms.parts import Parts
from fedwatt_coordinator.dispatch.dispatcher import Dispatcher
from fedwatt_coordinator.dispatch.notices import Interest, Turn
from fedwatt_coordinator.dispatch.sharing import MAX_KEPT_S, MAX_TURN_S, Sharing
from fedwatt_coordinator.engine import Engine
from fedwatt_coordinator.engine import events as e
from fedwatt_coordinator.service.turns import Turns
from fedwatt_coordinator.store.session_kinds import DELIVERY_MARK
from fedwatt_coordinator.task.server import Server
from fedwatt_coordinator.task.settings import Stop, Task
from fedwatt_wire.broker import Broker
from fedwatt_wire.messages import Release
from fedwatt_wire.topics import Topics
from tests.support.runs import scalar_manifest

VERSIONS, TIMEOUT_S = 4, 30


class SharedFleet:
    """Each session takes the whole seconds that `duration_s()` gives. `tasks` has each task's priority and [server]."""

    def __init__(self, devices, tasks, duration_s, commit_s=0):
        self.commit_s, self.commits, self.answers, self.devices_of = commit_s, {}, {}, {run: set() for run in tasks}
        self.now_s, self.duration_s, self.turns = 0, duration_s, deque()
        self.sharing = Sharing(lambda run: tasks[run][0], lambda *turn: self.turns.append(turn))
        self.engines, self.training, self.made, self.ended = {}, {}, [], Counter()
        for run, (_, server) in tasks.items():
            task = Task(
                "bundle", server=Server(session_timeout_s=TIMEOUT_S, **server), stop=Stop(max_versions=VERSIONS)
            )
            parts = Parts(Context(task, scalar_manifest()))

            def reserve(sessions, run=run):
                return {device for device, session in sessions.items() if self.sharing.reserve(run, device, session)}

            self.engines[run] = Engine(parts.policy, parts.selector, Random(0), run, reserve=reserve)
            answers = (
                lambda device, run=run, answer=answer: answer(run, device, self.now_s)
                for answer in (self.sharing.pass_on, self.sharing.keep)
            )
            self.answers[run] = Turns(self.engines[run], *answers)
            for event in e.Committed(0, {}), *map(e.CheckedIn, devices):
                self.handle(run, event)

    def handle(self, run, event):
        for action in self.engines[run].handle(event, self.now_s):
            match action:
                case e.Start(lease):
                    assert lease.device not in self.training
                    self.answers[run].use(lease.device)
                    self.devices_of[run].add(lease.device)
                    self.training[lease.device] = run, lease, self.now_s + self.duration_s()
                case e.Release(lease) | e.End(lease):
                    self.ended[getattr(action, "verdict", "delivered")] += 1
                    if self.training.get(lease.device, (None, None))[1] == lease:
                        del self.training[lease.device]
                    self.sharing.release(run, lease.device, lease.session, self.now_s)
                case e.Aggregate(updates):
                    self.made.append((run, len(updates)))
                    self.commits[run] = self.now_s + self.commit_s
                    self.commit_if_due(run)
                case e.Finish():
                    self.sharing.forget(run, self.now_s)

    def commit_if_due(self, run):
        if run in self.commits and self.commits[run] <= self.now_s:
            del self.commits[run]
            self.handle(run, e.Committed(sum(made == run for made, _ in self.made), {}))

    def run(self):
        while not all(engine.is_finished for engine in self.engines.values()):
            for run, lease, done_s in list(self.training.values()):
                if done_s <= self.now_s:
                    self.handle(run, e.Delivered(Update(lease.session, lease.device, 10, 1.0)))
            for run in self.engines:
                self.commit_if_due(run)
                self.handle(run, e.Tick(0))
                self.answers[run].answer()
            while self.turns:
                run, device = self.turns.popleft()
                self.answers[run].offer(device)
                self.handle(run, e.Freed(device))
                self.handle(run, e.Tick(0))
                self.answers[run].answer()
            self.now_s += 1
            assert self.now_s < 10_000
        return self


@pytest.mark.parametrize("seed", range(40))
def test_tasks_that_share_devices_all_finish_and_no_wait_costs_a_session(seed):
    rng = Random(seed)
    devices = "abcdef"[: rng.randint(1, 6)]
    tasks = {
        run: (rng.randint(0, 1), {"mode": rng.choice(["sync", "async"]), "concurrency": rng.randint(1, 6)})
        for run in "xyz"
    }
    fleet = SharedFleet(devices, tasks, lambda: rng.randint(1, 20), seed % 3).run()
    assert Counter(run for run, _ in fleet.made) == dict.fromkeys(tasks, VERSIONS)
    assert not fleet.ended["timed_out"]
    assert not fleet.sharing.reservations


def test_a_round_waits_for_its_devices_and_tasks_of_equal_priority_alternate():
    fleet = SharedFleet("abc", dict.fromkeys("xy", (0, {"concurrency": 3})), lambda: 20).run()
    assert fleet.made == [("x", 3), ("y", 3)] * VERSIONS


def test_a_task_gets_a_device_only_if_none_of_a_higher_priority_can_use_it():
    server = {"mode": "async", "concurrency": 2, "aggregation_goal": 2}
    fleet = SharedFleet("ab", {"low": (0, server), "high": (1, server)}, lambda: 5).run()
    # The task that asks first has the devices for one session, as nothing is cut short.
    assert [run for run, _ in fleet.made] == ["low", *["high"] * VERSIONS, *["low"] * (VERSIONS - 1)]


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("seed", range(3))
def test_priority_holds_while_a_task_finishes_a_round_and_makes_a_version(mode, seed):
    server, rng = {"mode": mode, "concurrency": 3, "aggregation_goal": 3}, Random(seed)
    fleet = SharedFleet("abc", {"high": (1, server), "low": (0, server)}, lambda: rng.randint(1, 9), 2).run()
    assert [run for run, _ in fleet.made] == ["high"] * VERSIONS + ["low"] * VERSIONS


def test_a_task_keeps_no_more_devices_than_it_needs_and_not_always_the_same():
    tasks, rng = {"low": (0, {"mode": "async", "concurrency": 6}), "high": (1, {"concurrency": 2})}, Random(0)
    fleet = SharedFleet("abcdef", tasks, lambda: rng.randint(1, 9), 2).run()
    assert len(fleet.devices_of["high"]) > 2
    assert fleet.made[-1][0] == "high"


def test_a_device_is_kept_only_from_lower_priorities_and_not_for_long():
    def kept():
        turns.clear()
        sharing = Sharing({"low": 0, "high": 1, "equal": 1}.get, lambda run, device: turns.append(run))
        assert (sharing.reserve("high", "a", "h"), sharing.reserve("low", "a", "l")) == (True, False)
        sharing.release("high", "a", "h", 0)
        sharing.keep("high", "a", 0)
        sharing.expire(MAX_TURN_S)
        assert (turns, sharing.reserve("low", "a", "l")) == (["high"], False)
        return sharing

    turns = []
    assert kept().reserve("equal", "a", "e")
    kept().expire(MAX_KEPT_S)
    assert turns == ["high", "low"]
    kept().forget("high", 1)
    assert turns == ["high", "low"]


def test_a_task_that_hangs_or_dies_loses_its_place():
    turns = []
    sharing = Sharing(lambda run: 0, lambda run, device: turns.append(run))
    assert [sharing.reserve(run, "a", run) for run in ("dies", "hangs", "sound")] == [True, False, False]
    sharing.forget("dies", 0)
    assert not sharing.reserve("sound", "a", "s")
    sharing.expire(MAX_TURN_S)
    assert turns == ["hangs", "sound"]
    assert sharing.reserve("sound", "a", "s")
    sharing.release("sound", "a", "an earlier session", 3)
    assert not sharing.reserve("hangs", "a", "h")


def test_a_final_model_goes_before_the_training_of_any_priority():
    dispatcher, high, low = Dispatcher(Broker.parse("mqtt://localhost"), Topics("default")), [], []
    with closing(dispatcher.link):  # it is never opened
        dispatcher.attach(Interest("high", priority=9), high.append)
        dispatcher.attach(Interest("low"), low.append)
        assert dispatcher.reserve("high", "a", "h")
        assert not dispatcher.reserve("low", "a", f"l{DELIVERY_MARK}1")
        dispatcher.send("high", "a", Release("h", "received", ""))
    assert (high, low) == ([], [Turn("a")])

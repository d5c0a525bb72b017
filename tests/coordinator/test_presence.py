"""The real dispatcher and the agent's real session logic, with a virtual clock and a broker that loses messages."""

from collections import Counter
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest

from fedwatt_agent import session
from fedwatt_coordinator.dispatch import claim, dispatcher, presence, random_order
from fedwatt_coordinator.dispatch.deadlines import Deadlines
from fedwatt_coordinator.dispatch.interning import interned
from fedwatt_coordinator.dispatch.notices import Interest, Left
from fedwatt_wire import capabilities
from fedwatt_wire.envelope import decode, encode
from fedwatt_wire.inbox import Connected
from fedwatt_wire.link import Received
from fedwatt_wire.messages import NAME, Bye, Decline, Hello, Noted, Probe, Refusal
from fedwatt_wire.topics import EVERYONE, Topics
from tests.support.samples import DEVICE, assign


class World:
    """Stands in for the dispatcher's link. `online` is what the task believes.

    `sent` has what devices sent, and `addressed` what was sent to single devices, each with its time and device.
    """

    def __init__(self, monkeypatch, seed=0):
        self.now_s, self.rng, self.loss, self.is_online = 1000.0, Random(seed), 0.0, True
        self.devices, self.cut_off, self.sent, self.addressed, self._up = [], set(), [], [], []
        clock = SimpleNamespace(monotonic=lambda: self.now_s, process_time=float, time_ns=int)
        for module in dispatcher, claim, random_order:
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(dispatcher, "Link", lambda *_, **__: self)

    def start(self):
        self.online, self.left = {}, []
        self.dispatcher = dispatcher.Dispatcher(None, Topics())
        self.dispatcher.attach(Interest("run"), self._tell)
        self.dispatcher.call_devices()
        return self

    def add(self, name, instance=None, stated=(capabilities.TASKS,)):
        logic = session.SessionLogic(DEVICE, (), self.rng, instance or f"i{self.rng.getrandbits(32)}", stated)
        self.devices.append((name, logic))
        self.handle(name, logic, session.Online())
        return logic

    def kill(self, name):
        self.devices = [device for device in self.devices if device[0] != name]

    def say(self, name, message):
        self._up.append(Received(name, message))

    def reconnect(self):
        self.is_online = True
        self._up.append(Connected())

    def handle(self, name, logic, event):
        for action in logic.handle(event, self.now_s):
            if isinstance(action, session.Send):
                self.sent.append((self.now_s, name, action.message))
                if self._passes(name):
                    self.say(name, action.message)

    def run(self, seconds, step_s=1.0):
        for _ in range(round(seconds / step_s)):
            self.now_s += step_s
            for name, logic in self.devices:
                if logic.wake_s <= self.now_s:
                    self.handle(name, logic, session.Tick())
            self.dispatcher.poll(0)

    def poll(self, _timeout_s):
        while self._up:
            yield self._up.pop(0)

    def has_room(self):
        return True

    def send(self, to, message):
        if NAME.holds(to):
            self.addressed.append((self.now_s, to, message))
        for name, logic in self.devices:
            if to in (name, EVERYONE) and self._passes(name):
                self.handle(name, logic, message)

    def _passes(self, name):
        return self.is_online and name not in self.cut_off and self.rng.random() >= self.loss

    def _tell(self, notice):
        if isinstance(notice, Left):
            self.online.pop(notice.device, None)
            self.left.append(notice)
        elif isinstance(notice, Received) and isinstance(notice.message, Hello):
            self.online[notice.device] = notice.message


@pytest.fixture
def world(monkeypatch):
    world = World(monkeypatch).start()
    world.add("a")
    world.add("b")
    world.run(5)
    world.sent.clear()
    world.addressed.clear()
    return world


def test_a_task_that_starts_again_gets_no_old_check_in_from_a_client_that_knows_one_run(world):
    world.add("browser", stated=())
    world.run(5)
    old = world.online.pop("browser")
    world.dispatcher.detach("run")
    world.cut_off.add("browser")
    world.dispatcher.attach(Interest("run"), world._tell)
    world.run(1)
    assert "browser" not in world.online
    world.cut_off.clear()
    world.run(6)
    assert world.online["browser"].serial > old.serial


def test_a_device_is_asked_once_to_retry_a_declined_run_whose_task_starts_again(world):
    def retries():
        world.run(5)
        return [(name, message.retry) for _, name, message in world.addressed if isinstance(message, Probe)]

    world.handle(*world.devices[0], session.Availability(declines=(Decline("run", "declined: no"),)))
    assert retries() == []
    world.dispatcher.detach("run")
    world.dispatcher.attach(Interest("run"), world._tell)
    assert retries() == retries() == [("a", "run")]


def test_idle_devices_are_silent_until_the_refresh_and_stay_online(world):
    world.run(presence.MIN_REFRESH_S / 2 - 10)
    assert world.sent == []
    world.run(1000)
    assert (world.left, world.online.keys()) == ([], {"a", "b"})
    assert len(world.sent) <= 2 * 1150 / (presence.MIN_REFRESH_S / 2)


def test_an_older_client_is_not_answered_and_goes_after_80_s(world):
    world.say("old", Hello(DEVICE, "run", instance="old"))
    world.run(79)
    assert "old" in world.online
    world.run(7)
    assert [(left.device, left.is_unanswered) for left in world.left] == [("old", False)]


def test_a_new_task_is_told_of_the_fleet_without_any_message(world):
    told = []
    world.dispatcher.attach(Interest("second"), told.append)
    world.run(1)
    assert (sorted(notice.device for notice in told), world.sent, world.addressed) == (["a", "b"], [], [])


@pytest.mark.parametrize("has_late_will", [False, True])
def test_a_dead_device_is_found_out_within_seconds_of_getting_work(world, has_late_will):
    world.kill("a")
    for name in "ab":
        world.dispatcher.reserve("run", name, f"s-{name}")
        world.dispatcher.send("run", name, assign(f"s-{name}"))
    if has_late_will:
        world.say("a", Bye())
    world.run(9)
    assert [left.device for left in world.left if left.is_unanswered] == ["a"]
    assert world.online["b"].session == "s-b"


@pytest.mark.parametrize("fault", ["stands still", "has a backlog", "cannot send"])
def test_a_dispatcher_does_not_blame_a_device_for_its_own_delay(world, monkeypatch, fault):
    world.kill("a")
    world.dispatcher.reserve("run", "a", "s-1")
    world.run(4)
    if fault == "stands still":
        world.run(30, step_s=30)
    for _ in range(0 if fault == "stands still" else 30):
        monkeypatch.setattr(world, "has_room", lambda: fault != "cannot send")
        for _ in range(50 if fault == "has a backlog" else 0):
            world.say("old", Hello(DEVICE, "run"))
        world.run(1)
    assert world.left == []
    monkeypatch.setattr(world, "has_room", lambda: True)
    world.run(5)
    assert [left.device for left in world.left] == ["a"]


def test_a_device_stays_online_though_its_download_from_an_aggregator_holds_up_all_messages_to_it(world, monkeypatch):
    world.dispatcher.reserve("run", "a", "s-1")
    world.dispatcher.send("run", "a", assign("s-1"))
    monkeypatch.setattr(world, "send", lambda *_: None)
    world.run(30)
    assert world.left == []


def test_a_device_whose_assignment_was_lost_keeps_checking_in(world):
    world.dispatcher.reserve("run", "a", "s-1")
    world.run(45)
    assert len(world.sent) >= 3
    assert not any(isinstance(message, Noted) for *_, message in world.addressed)


def test_a_dead_device_without_work_goes_after_its_refresh_as_of_its_last_word(world):
    world.kill("a")
    world.run(presence.MIN_REFRESH_S + presence.SILENCE_S + 15)
    [left] = world.left
    assert (left.device, left.silent_s) == ("a", pytest.approx(390, abs=10))


def test_a_will_that_comes_after_the_new_hello_is_mended_at_once(world):
    world.say("a", Bye())
    world.run(2)
    assert "a" in world.online


def test_a_device_that_was_given_up_during_a_partition_returns_soon_after(world):
    world.cut_off = {"a"}
    world.dispatcher.reserve("run", "a", "s-1")
    world.run(60)
    assert "a" not in world.online
    world.cut_off = set()
    world.run(6)
    assert "a" in world.online


def test_an_outage_of_the_broker_proves_nothing_and_a_census_then_finds_the_dead(world):
    world.is_online = False
    world.dispatcher.reserve("run", "b", "s-1")
    world.kill("a")
    world.run(20)
    world.reconnect()
    world.run(5)
    assert world.left == []
    world.run(presence.SILENCE_S + 15)
    assert world.online.keys() == {"b"}


def test_a_restarted_dispatcher_reaches_the_devices_behind_a_bridge_that_heals(world):
    world.cut_off = {"b"}
    world.start().run(1)
    assert world.online.keys() == {"a"}
    world.run(70)
    world.cut_off = set()
    world.run(presence.MAX_CENSUS_GAP_S + 1)
    assert world.online.keys() == {"a", "b"}
    assert Counter(name for _, name, _ in world.sent)["a"] == 1, "a repeat of the census is not answered"


def test_a_second_agent_is_refused_though_the_first_has_long_been_quiet(world):
    world.run(120)
    holder = world.online["a"].instance
    world.add("a", "twin")
    world.run(25)
    assert world.online["a"].instance == holder
    assert {message.instance for *_, message in world.addressed if isinstance(message, Refusal)} == {"twin"}


def test_a_restarted_agent_takes_over_from_a_quiet_one_whose_will_was_lost(world):
    world.run(120)
    world.kill("a")
    world.add("a", "second")
    world.run(6)
    assert world.online["a"].instance == "second"


def test_a_fleet_returns_at_a_steady_rate_also_after_its_devices_have_changed(monkeypatch):
    monkeypatch.setattr(presence, "RETURNS_PER_S", 10)
    monkeypatch.setattr(presence, "RETURNING_GROWTH", 4)
    world = World(monkeypatch).start()
    for number in range(300):
        if number >= 100:
            world.kill(gone := world.rng.choice(world.devices)[0])
            world.say(gone, Bye())
        world.add(f"d{number}")
    world.run(5)
    assert not world.dispatcher.is_gathering
    world.start()
    counts = []
    for _ in range(10):
        world.run(1)
        counts.append((len(world.online), world.dispatcher.is_gathering))
    assert counts == [(min(10 * second + 1, 100), True) for second in range(1, 11)]


def test_probes_of_departed_devices_are_limited_and_end(monkeypatch):
    world = World(monkeypatch).start()
    for number in range(200):
        world.say(f"d{number}", Hello(DEVICE, "run", instance="i", serial=1))
        world.say(f"d{number}", Bye())
    world.run(1)
    world.addressed.clear()
    world.run(400)
    probes = Counter(now_s for now_s, _, message in world.addressed if message == Probe("i"))
    assert max(probes.values()) == 10
    assert max(probes) < world.now_s - 90


@pytest.mark.parametrize("seed", range(8))
def test_after_any_faults_the_task_knows_just_the_live_devices_as_they_are(monkeypatch, seed):
    world = World(monkeypatch, seed).start()
    rng, states, world.loss = world.rng, {}, 0.3
    for step in range(60):
        name, fault = f"d{rng.randrange(6)}", rng.choice(["start", "start", "kill", "will", "news", "news", "restart"])
        if fault in ("start", "kill"):
            world.kill(name)
            states.pop(name, None)
        if fault == "start":
            world.add(name, stated=rng.choice([(), (capabilities.TASKS,)]))
            states[name] = ""
        elif fault == "will":
            world.say(name, Bye())
        elif fault == "news" and name in states:
            states[name] = f"reason {step}"
            world.handle(name, dict(world.devices)[name], session.Availability(states[name]))
        elif fault == "restart":
            rng.choice([world.start, world.reconnect])()
        world.run(rng.choice([1, 4, 30]))
    world.loss = 0.0
    world.run(presence.MAX_CENSUS_GAP_S + 25)
    assert {name: world.online[name].idle for name in states} == states
    world.run(presence.MIN_REFRESH_S + presence.SILENCE_S + 40, step_s=4)
    assert world.online.keys() == states.keys()


def test_the_first_devices_that_a_task_is_told_of_are_a_fair_sample_of_a_large_fleet():
    names = [f"d{number:05}" for number in range(10 * random_order.FIRST_BATCH)]
    order = random_order.RandomOrder(names)
    given = list(order.batch())
    assert 0.4 < sum(name < names[len(names) // 2] for name in given) / random_order.FIRST_BATCH < 0.6
    while order:
        order.due_s = 0
        given += order.batch()
    assert sorted(given) == names


def test_deadlines_agree_with_a_plain_table():
    rng, deadlines, table = Random(0), Deadlines(), {}
    for now_s in range(500):
        name = f"d{rng.randrange(20)}"
        if rng.random() < 0.2:
            deadlines.discard(name)
            table.pop(name, None)
        else:
            table[name] = now_s + rng.uniform(-2, 30)
            deadlines.set(name, table[name])
        assert sorted(deadlines.pop_due(now_s)) == sorted(name for name in table if table[name] <= now_s)
        table = {name: due_s for name, due_s in table.items() if due_s > now_s}


def test_interning_changes_no_value_and_shares_what_is_equal():
    hello = Hello(DEVICE, "run", capabilities=("planning", "tasks"), tags=("lab",), instance="first", serial=1)
    other = replace(hello, device=replace(DEVICE, memory_bytes=5), instance="second")
    first, second = (interned(decode(*encode(each))) for each in (hello, other))
    assert (first, second) == (hello, other)
    assert first.capabilities is second.capabilities
    assert first.device.power is second.device.power

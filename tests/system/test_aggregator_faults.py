"""Aggregators in threads of the test, so that their messages, sums and subscriptions can be made to fail."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from random import Random

import numpy as np
import pytest
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.reasoncodes import ReasonCode

from fedwatt_coordinator.aggregation import sums
from fedwatt_coordinator.aggregator import process
from fedwatt_coordinator.engine import events
from fedwatt_coordinator.service import Coordinator, coordinator
from fedwatt_coordinator.service.driver import Driver
from fedwatt_coordinator.service.remote import holdings, pool, sessions
from fedwatt_coordinator.task import load_task
from fedwatt_wire import transfer
from fedwatt_wire.broker import Broker
from fedwatt_wire.connection import Connection
from fedwatt_wire.topics import Topics
from tests.support.aggregators import change_of, constant_delta
from tests.support.tap import Tap
from tests.support.waiting import until

VALUES = {"a": 0.125, "b": 0.25, "c": 0.5, "d": 1.0}  # by which each device moves every weight


class Rig:
    """A coordinator and its aggregators, which repeat themselves ten times as often as usual."""

    def __init__(self, fleet, stack):
        self.fleet, self._stack, self._names = fleet, stack, set()
        self.threads = stack.enter_context(ThreadPoolExecutor(12))

    def aggregator(self, name, url=None, max_sessions=10, **options):
        """Start an aggregator, and return a context that stops it."""
        route = Broker.parse(url or self.fleet.url), Topics()
        made = process.Aggregator(name, self.fleet.folder / name, None, *route, max_sessions, **options)
        started, running = threading.Event(), self._stack.enter_context(ExitStack())
        running.callback(self.threads.submit(made.run, started.set).result)
        running.callback(made.stop)
        assert started.wait(30)
        self._names.add(name)
        return running

    def serve(self, versions, devices=tuple(VALUES)):
        """Start a run, and wait until it knows all aggregators. They then share the devices that come evenly."""
        server = {"concurrency": len(devices), "aggregation_goal": len(devices), "max_norm_ratio": 0}
        self.fleet.task(server=server, stop={"max_versions": versions})
        task, route = load_task(self.fleet.folder / "task.toml"), (Broker.parse(self.fleet.url), Topics())
        served = Coordinator(task, self.fleet.run, *route, has_aggregators=True)
        self._stack.callback(served.stop)
        run = self.threads.submit(served.serve)
        until(lambda: run.done() or (served._driver and len(served._driver.sessions._pool.peers) == len(self._names)))
        return run

    def train(self, versions):
        """Serve a run to its end, with devices that download the weights and move them by their `VALUES`."""

        def work(puppet):
            done = set()
            while len(done) < versions:
                if (assign := puppet.expect("assign"))["session"] not in done:
                    puppet.download(assign["weights"])
                    assert puppet.upload(assign, constant_delta(assign, VALUES[puppet.name]))["verdict"] == "received"
                    puppet.log(assign)
                    done.add(assign["session"])

        run = self.serve(versions)
        devices = [self.threads.submit(work, self.fleet.puppet(name)) for name in VALUES]
        for each in *devices, run:
            each.result(120)

    def assert_ledger_explains_weights(self, bundle):
        rows = self.fleet.rows("SELECT version, device FROM sessions WHERE outcome = 'accepted'")
        versions = {row["version"] for row in rows}
        means = [np.mean([VALUES[row["device"]] for row in rows if row["version"] == each]) for each in versions]
        assert change_of(self.fleet, bundle) == pytest.approx(sum(means), abs=1e-5)


@pytest.fixture
def rig(fleet, monkeypatch):
    for module in process, pool:
        monkeypatch.setattr(module, "REPEAT_EVERY_S", 0.2)
    monkeypatch.setattr(transfer, "MIN_RETRY_S", 0.2)
    monkeypatch.setattr(coordinator, "LAST_LOGS_S", 0.5)
    with ExitStack() as stack:
        yield Rig(fleet, stack)


def test_every_update_counts_once_though_messages_are_lost_repeated_and_late(rig, mlp_bundle, monkeypatch):
    publish, rng, late = Connection.publish, Random(0), {}

    def unreliably(self, topic, payload, qos):
        chance = rng.random() if "_aggregator" in topic else 1
        if chance < 0.2:  # it may come later, in place of now or as a repeat
            late.setdefault(self, []).append((topic, payload, qos))
        if chance > 0.1:
            publish(self, topic, payload, qos)
        if late.get(self) and rng.random() < 0.2:
            publish(self, *late[self].pop(rng.randrange(len(late[self]))))

    monkeypatch.setattr(Connection, "publish", unreliably)
    for name in "xyz":
        rig.aggregator(name)
    rig.train(versions=3)
    assert rig.fleet.outcomes() == {"accepted": 12}
    rig.assert_ledger_explains_weights(mlp_bundle)


@pytest.mark.parametrize(("step", "fault"), [("partial_sum", "nan"), ("total", "nan"), ("partial_sum", "short")])
def test_a_wrong_sum_loses_only_its_aggregators_updates(rig, mlp_bundle, monkeypatch, caplog, step, fault):
    write, spoilt = getattr(sums, f"write_{step}"), []

    def wrongly(request, manifest, read, held, path, *addends):
        write(request, manifest, read, held, path, *addends)
        if not spoilt:
            spoilt.extend(held)
            path.write_bytes(b"\xff" * (path.stat().st_size if fault == "nan" else 8))

    monkeypatch.setattr(sums, f"write_{step}", wrongly)
    rig.aggregator("x")
    rig.aggregator("y")
    rig.train(versions=2)
    assert {row["session"] for row in rig.fleet.rows("SELECT * FROM sessions WHERE outcome = 'discarded'")} == {*spoilt}
    assert rig.fleet.outcomes() == {"accepted": 6, "discarded": 2}
    assert "has failed: its sum has" in caplog.text
    rig.assert_ledger_explains_weights(mlp_bundle)


def test_a_version_is_made_without_the_updates_of_an_aggregator_that_stays_silent(rig, mlp_bundle, monkeypatch):
    monkeypatch.setattr(holdings, "RETURN_WITHIN_S", 0.2)
    publish, silenced = Connection.publish, []

    def unless_silenced(self, topic, payload, qos):
        if not any(f"/up/_aggregator-{name}/" in topic for name in silenced):
            publish(self, topic, payload, qos)

    monkeypatch.setattr(Connection, "publish", unless_silenced)
    for module in pool, sessions:  # by the second, the coordinator notices its own stalls
        monkeypatch.setattr(module, "SILENCE_S", 3.0)
    rig.aggregator("x")
    rig.aggregator("y")
    run, puppets = rig.serve(1, "ab"), [rig.fleet.puppet(name) for name in "ab"]
    for puppet, assign in [(puppet, puppet.expect("assign")) for puppet in puppets]:
        assert puppet.upload(assign, constant_delta(assign, VALUES[puppet.name]))["verdict"] == "received"
        silenced += silenced or [path.parts[-6] for path in rig.fleet.folder.glob("?/runs/*/*/updates/*_*")]
    run.result(60)
    assert [rig.fleet.sessions(name)[0]["outcome"] for name in "ab"] == ["discarded", "accepted"]
    rig.assert_ledger_explains_weights(mlp_bundle)


@pytest.mark.parametrize("fate", ["kept", "deleted", "damaged"])
def test_a_held_update_is_recovered_after_a_crash_or_else_left_out(rig, mlp_bundle, fate):
    fleet, aggregators = rig.fleet, {name: rig.aggregator(name) for name in "xy"}
    run, a, b = rig.serve(1, "ab"), fleet.puppet("a"), fleet.puppet("b")
    first, second = a.expect("assign"), b.expect("assign")
    assert a.upload(first, constant_delta(first, VALUES["a"]))["verdict"] == "received"
    [update] = fleet.folder.glob("?/runs/*/*/updates/*_*")
    runs, copy = update.parents[3], fleet.folder / "copy"
    shutil.copytree(update.parent, copy)
    aggregators[runs.parent.name].close()
    assert not runs.exists()
    if fate != "deleted":  # as a crash would have left it
        shutil.copytree(copy, update.parent)
    if fate == "damaged":
        update.write_bytes(constant_delta(first, 1))
    rig.aggregator(runs.parent.name)
    assert b.upload(second, constant_delta(second, VALUES["b"]))["verdict"] == "received"
    run.result(60)
    outcomes = [fleet.sessions(name)[0]["outcome"] for name in "ab"]
    assert outcomes == ["accepted" if fate == "kept" else "discarded", "accepted"]
    rig.assert_ledger_explains_weights(mlp_bundle)


def test_a_session_that_ends_as_its_aggregator_confirms_it_is_not_assigned(rig, monkeypatch):
    receive, ended = Driver._receive, []

    def and_end_the_first(self, notice):
        receive(self, notice)
        if not ended and (session := self.sessions.get("a")) and session.is_served:
            ended.append(session.lease.session)
            self.dispatch(events.Failed(ended[0], "discarded", ""))

    monkeypatch.setattr(Driver, "_receive", and_end_the_first)
    rig.aggregator("x")
    a, _ = rig.fleet.puppet("a"), rig.serve(1, "a")
    assigned = a.expect("assign")["session"]
    assert len(ended) == 1
    assert assigned != ended[0]


def test_an_aggregator_takes_no_more_sessions_than_its_subscriptions_allow(rig, mlp_bundle, monkeypatch, caplog):
    on_subscribe, refusal = Connection._on_subscribe, ReasonCode(PacketTypes.SUBACK, "Unspecified error")

    def for_one_device(self, client, userdata, message_id, reasons, properties):
        added = self._subscriptions.added
        is_over = sum(bool(granted) for topic, granted in added.items() if "_aggregator" not in topic) >= 2
        on_subscribe(self, client, userdata, message_id, [refusal] * 2 if is_over else reasons, properties)

    monkeypatch.setattr(Connection, "_on_subscribe", for_one_device)
    monkeypatch.setattr(process, "RECOVER_S", 1.0)
    rig.aggregator("x")
    rig.train(versions=2)
    assert "the broker has refused a subscription" in caplog.text
    assert rig.fleet.outcomes() == {"accepted": 8}
    rig.assert_ledger_explains_weights(mlp_bundle)


def test_an_aggregator_keeps_to_its_limits_on_sessions_and_bytes(rig, mosquitto):
    with closing(Tap(mosquitto.port)) as tap:
        started_s = time.monotonic()
        rig.aggregator("x", tap.url, max_sessions=2, max_bytes_per_s=200_000)
        rig.train(versions=1)
        assert len(tap.sent) + len(tap.received) <= 200_000 * (time.monotonic() - started_s)
    rows = rig.fleet.rows("SELECT started_s, ended_s FROM sessions WHERE outcome = 'accepted'")
    assert max(sum(row["started_s"] <= each["started_s"] < row["ended_s"] for row in rows) for each in rows) == 2
    assert len(rows) == 4


def test_the_updates_of_a_run_that_has_fallen_silent_are_deleted(rig, monkeypatch):
    rig.aggregator("x")
    a, _, _ = rig.fleet.puppet("a"), rig.fleet.puppet("b"), rig.serve(1, "ab")
    assign = a.expect("assign")
    a.upload(assign, constant_delta(assign, 1))
    (rig.fleet.folder / "x/runs/from-before-a-restart").mkdir()
    assert any(rig.fleet.folder.glob("x/runs/*/*/updates/*_*"))
    monkeypatch.setattr(pool.Pool, "orders", lambda *_: ())
    monkeypatch.setattr(process, "FORGET_AFTER_S", 0.5)
    until(lambda: not any(rig.fleet.folder.glob("x/runs/*")))


def test_an_aggregator_says_so_if_the_broker_drops_its_messages(rig, start_mosquitto, tmp_path, monkeypatch, caplog):
    (tmp_path / "acl").write_text("topic readwrite fedwatt/1/default/up/a/+\n")
    monkeypatch.setattr(process, "ECHO_WITHIN_S", 0.2)
    rig.aggregator("x", start_mosquitto(f"allow_anonymous true\nacl_file {tmp_path / 'acl'}").url)
    until(lambda: "fedwatt enroll x --aggregator" in caplog.text)

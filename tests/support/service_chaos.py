"""Three tasks that share 12 agents while every kind of process is killed at seeded points, and the audit of that."""

import json
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from random import Random

import numpy as np
import paho.mqtt.client as mqtt
import psutil

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_wire.bundle import read_tensors
from tests.support.brokers import Mosquitto
from tests.support.chaos import acknowledged_records, equal_rows, kept_records, replay
from tests.support.fleet import Fleet
from tests.support.service import Service
from tests.support.waiting import until

AGENTS = tuple(f"agent-{number}" for number in range(12))
HOLDERS = {"photos": AGENTS[:8], "notes": AGENTS[4:]}  # four agents hold both datasets
TASKS = {
    "rounds": {"dataset": "photos", "server": {"optimizer": "momentum", "momentum": 0.5}},
    "buffered": {"dataset": "photos", "server": {"mode": "async"}},
    "urgent": {"dataset": "notes", "priority": 1, "server": {"optimizer": "adam", "lr": 1e-3}},
}
VICTIMS = ("service", "broker", "task", "agent", "agent")


class Assignments:
    """Listens on the broker for a device that is assigned a session while its last has not been released.

    On each connection it starts at the service's census. Before that come the messages which the MQTT library repeats
    from a lost connection, and among them may be an assignment whose release was dropped in the outage.
    """

    def __init__(self, broker):
        self.count, self.overlaps, self._open, self._unreleased = 0, [], None, {}
        self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        self._client.on_connect, self._client.on_message = self._on_connect, self._on_message
        self._client.reconnect_delay_set(1, 1)
        self._client.connect("127.0.0.1", broker.port)
        self._client.loop_start()

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()

    def _on_connect(self, *_):
        self._open = None
        self._client.subscribe([(f"fedwatt/1/default/down/+/{kind}", 1) for kind in ("census", "assign", "release")])

    def _on_message(self, _client, _data, message):
        *_, device, kind = message.topic.split("/")
        if kind == "census":
            self._open = self._open or {}
        if kind == "census" or self._open is None:
            return
        session, last = json.loads(message.payload)["session"], self._open.get(device)
        if kind == "release":
            self._open[device] = None if last == session else last
            return
        self.count, self._open[device] = self.count + 1, session
        # A session's name starts with that of its task's process. One that was killed releases nothing, so an overlap
        # counts only once that process assigns again.
        if last not in (None, session):
            self._unreleased.setdefault(last.partition("-")[0], []).append((device, last, session))
        self.overlaps += self._unreleased.pop(session.partition("-")[0], [])


class ServiceChaos:
    """Each task makes `versions` versions, and each kind of victim is killed `rounds` times."""

    def __init__(self, fleet, broker, seed, versions, rounds, aggregators):
        self.fleet, self.broker, self.service, self.rng = fleet, broker, Service(fleet), Random(seed)
        self.versions, self.aggregators, self.kills, self.seen = versions, aggregators, Counter(), set()
        self.victims = [*VICTIMS, *["aggregator"] * bool(aggregators)] * rounds
        self.lives = {name: [] for name in AGENTS}
        self._start_service()
        for number, (dataset, name) in enumerate((key, name) for key, names in HOLDERS.items() for name in names):
            fleet.data(f"{name}-{dataset}", *equal_rows(number))
        for name in AGENTS:
            self._start_agent(name)

    def run(self):
        until(lambda: all("waits for work" in lives[0].output for lives in self.lives.values()), 180)
        for name, keys in TASKS.items():
            server = {"concurrency": 4, "aggregation_goal": 3, "session_timeout_s": 10} | keys["server"]
            settings = {"local": {"steps": 100, "lr": 3e-5}, "stop": {"max_versions": self.versions}, "server": server}
            self.service.submit(name, **keys | settings)
        self.rng.shuffle(self.victims)
        points = sorted(self.rng.choices(range(len(TASKS), 2 * self.versions), k=len(self.victims)))
        for victim, point in zip(self.victims, points, strict=True):
            until(lambda: len(self._versions()) > point, 180)  # noqa: B023
            time.sleep(self.rng.uniform(0, 0.05))
            self._kill(victim)
        for name in TASKS:
            self.service.reaches(name, "finished", 300)
        # Those of sessions that outlived their task's last process reach its ledger through the service itself.
        until(lambda: not any(kept_records(self.fleet, name) for name in AGENTS), 180)
        self.service.process.terminate()
        self.service.process.ends()
        for lives in self.lives.values():
            lives[-1].kill()
            lives[-1].wait()

    def audit(self, bundle, assignments):
        """Return the number of acknowledged records."""
        assert "Traceback" not in self.fleet.output + self.service.logs
        assert assignments.count
        assert not assignments.overlaps, f"a device had two sessions at once: {assignments.overlaps}"
        final = self._versions()
        assert self.seen == final, "a version that was once committed has changed"
        assert {row[:2] for row in final} == {(name, number) for name in TASKS for number in range(self.versions + 1)}
        rows = [row for name in TASKS for row in self._audit_run(name, bundle)]
        sessions = {row["session"]: row for row in rows}
        assert len(sessions) == len(rows), "a session is in two ledgers"
        acknowledged = sum(acknowledged_records(self.fleet, name, self.lives[name], sessions) for name in AGENTS)
        assert acknowledged >= len(TASKS) * self.versions
        return acknowledged

    def _audit_run(self, name, bundle):
        """Check that a run's weights are those of its accepted sessions, each counted once. Return all its sessions."""
        folder = ServiceFolder(self.service.folder)
        task, run = folder.task_of(folder.queue.get(name)), folder.run_path(name)
        rows = self.service.rows(name, "SELECT * FROM sessions")
        assert "running" not in {row["outcome"] for row in rows}
        assert {row["device"] for row in rows} & {*AGENTS} <= {*HOLDERS[task.dataset]}
        expected = replay(task, bundle, run, lambda device: self.fleet.folder / f"{device}-{task.dataset}.npz")[-1]
        weights = read_tensors(bundle.manifest.weights, run / f"checkpoints/{self.versions:06}.weights")
        # Aggregators add the updates up in another order. A single update moves the weights by 1e-4 or more.
        assert max(np.abs(ours - theirs).max() for ours, theirs in zip(weights, expected, strict=True)) < 1e-6
        return rows

    def _versions(self):
        rows = ((name, row) for name in TASKS for row in self.service.rows(name, "SELECT * FROM versions"))
        versions = {(name, row["version"], row["sha256"]) for name, row in rows}
        self.seen |= versions
        return versions

    def _start_service(self):
        self.service.start(*["--aggregators", self.aggregators] * bool(self.aggregators))

    def _start_agent(self, name):
        data = [f"--data={dataset}={name}-{dataset}.npz" for dataset, names in HOLDERS.items() if name in names]
        options = (
            "--state",
            f"state-{name}",
            "--threads",
            1,
            "--provider",
            "cpu",
            "--no-sensors",
            "--log-format",
            "json",
        )
        self.lives[name].append(self.fleet.start("fedwatt-agent", "run", "--id", name, *data, *options))

    def _kill(self, victim):
        if victim == "service":
            self.service.process.kill()
            self.service.process.wait()
            self._versions()
            self._start_service()
        elif victim == "broker":
            self.broker.kill()
            time.sleep(self.rng.uniform(0, 1))
            self.broker.start()
        elif victim == "agent":
            name = self.rng.choice(AGENTS)
            self.lives[name][-1].kill()
            self.lives[name][-1].wait()
            self._start_agent(name)
        else:
            module = "daemon.child" if victim == "task" else "aggregator --local"
            until(lambda: self.service.children(module) or self._have_all_finished())
            with suppress(IndexError, psutil.NoSuchProcess):  # every task may have ended
                self.rng.choice(self.service.children(module)).kill()
        self.kills[victim] += 1

    def _have_all_finished(self):
        return {task["state"] for task in self.service.api.tasks()} == {"finished"}


def survive(folder, bundle, seed, versions=12, rounds=1, aggregators=2):
    """Return the kills by victim, and the number of acknowledged records."""
    with ExitStack() as stack:
        broker = Mosquitto(folder)
        stack.callback(broker.kill)
        assignments = stack.enter_context(closing(Assignments(broker)))
        fleet = stack.enter_context(closing(Fleet(folder, broker.url, bundle.folder)))
        chaos = ServiceChaos(fleet, broker, seed, versions, rounds, aggregators)
        chaos.run()
        return chaos.kills, chaos.audit(bundle, assignments)

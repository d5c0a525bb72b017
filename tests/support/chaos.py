"""A run in which the coordinator, the broker and the agents are killed at seeded points, and the audit of it."""

import json
import sqlite3
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from random import Random

import numpy as np
import psutil

from fedwatt_agent.data import Dataset
from fedwatt_coordinator.aggregation.model import GlobalModel
from fedwatt_coordinator.aggregation.pipeline import Pipeline
from fedwatt_coordinator.algorithms import Context, Update
from fedwatt_coordinator.algorithms.parts import Parts
from fedwatt_coordinator.simulation.training import Training
from fedwatt_coordinator.task import load_task
from fedwatt_wire.files import blob_of
from fedwatt_wire.tensor_bytes import pack
from tests.support.brokers import Mosquitto, free_port
from tests.support.fleet import Fleet, rows_of
from tests.support.samples import blobs
from tests.support.waiting import until

NAMES, VERSIONS, ROWS = ("a", "b", "c"), 30, 8


def events_of(process, name):
    lines = process.output.split("\n")[:-1]  # a kill may cut the last one short
    return [line for line in map(json.loads, lines) if line.get("event") == name]


def equal_rows(seed):
    """Rows that are all alike, so that an update depends on the weights alone and can be made again."""
    return [np.repeat(array, ROWS, 0) for array in blobs(1, seed)]


def replay(task, bundle, run, data_of):
    """The weights of each version, from the ledger alone: every accepted session once, with one optimiser."""
    parts = Parts(Context(task, bundle.manifest))
    model, training = GlobalModel(parts.context, bundle.initial_weights(), 0), Training(bundle, task)
    history, query = [model.weights], "SELECT * FROM sessions WHERE outcome = 'accepted' AND version + staleness = ?"

    def delta(session):
        [update] = [each for each in updates if each.session == session]
        start = history[model.version - update.staleness]
        with closing(Dataset(data_of(update.device), bundle.manifest)) as data:
            return [new - old for new, old in zip(training.trained(data, start, task.local, 0), start, strict=True)]

    for version in range(task.stop.max_versions):
        rows = rows_of(run, f"{query} ORDER BY device, ended_s", version)
        updates = [Update(row["session"], row["device"], ROWS, None, staleness=row["staleness"]) for row in rows]
        model.advance(Pipeline(parts, model, updates, delta).run().weights, range(task.stop.max_versions))
        history.append(model.weights)
    return history


def kept_records(fleet, name):
    """The sessions whose usage records an agent still keeps, as it has had no receipt."""
    with closing(sqlite3.connect(fleet.folder / f"state-{name}/agent.db")) as db:
        return {session for (session,) in db.execute("SELECT session FROM logs")}


def acknowledged_records(fleet, name, lives, sessions):
    """Check that each record for which an agent's `lives` had a receipt is in the ledger's rows. Count them."""
    ended, kept = [line for life in lives for line in events_of(life, "session")], kept_records(fleet, name)
    assert len({line["session"] for line in ended}) == len(ended), "a session was trained twice"
    acknowledged = [line for line in ended if line["session"] not in kept]
    for line in acknowledged:
        row = sessions[line["session"]]
        assert (row["device"], row["imputed"]) == (name, 0)
        assert row["device_outcome"] in (line["outcome"], "died")
    return len(acknowledged)


class Chaos:
    """Even seeds are sync and odd ones async. Seeds 2 and 3 of every four use the fleet's own broker, over TLS."""

    def __init__(self, fleet, broker, seed):
        self.fleet, self.broker, self.rng, self.kills = fleet, broker, Random(seed), Counter()
        self.seen = set()
        for number, name in enumerate(NAMES):
            fleet.data(name, *equal_rows(number))
        server = {"mode": ("sync", "async")[seed % 2], "concurrency": 3, "aggregation_goal": 2, "session_timeout_s": 5}
        optimizer = self.rng.choice([{"optimizer": "momentum", "momentum": 0.5}, {"optimizer": "adam", "lr": 1e-3}])
        fleet.task(local={"steps": 300, "lr": 1e-5}, server=server | optimizer, stop={"max_versions": VERSIONS})
        if not broker:
            fleet.operate("init", "--host", "127.0.0.1", "--port", free_port())
            fleet.operate("enroll", *NAMES)
        self.lives = {name: [] for name in ("coordinator", *NAMES)}
        for name in self.lives:
            self._start(name)

    def run(self):
        until(lambda: len(self.fleet.rows("SELECT DISTINCT device FROM sessions")) == len(NAMES))
        victims = [
            "coordinator",
            "coordinator",
            "broker",
            *self.rng.choices(NAMES, k=2),
            self.rng.choice([*self.lives, "broker"]),
        ]
        self.rng.shuffle(victims)
        for victim, version in zip(
            victims, sorted(self.rng.choices(range(VERSIONS - 10), k=len(victims))), strict=True
        ):
            until(lambda: len(self._versions()) > version, 120)  # noqa: B023
            time.sleep(self.rng.uniform(0, 0.05))
            self._kill(victim)
        self.lives["coordinator"][-1].ends(timeout_s=180)
        for name in NAMES:
            self.lives[name][-1].kill()
            self.lives[name][-1].wait()

    def audit(self, bundle):
        fleet = self.fleet
        assert "Traceback" not in fleet.output
        assert fleet.rows("SELECT stop_reason FROM run") == [{"stop_reason": f"max_versions = {VERSIONS}"}]
        final = self._versions()
        assert [number for number, _ in final] == list(range(VERSIONS + 1))
        assert self.seen == set(final), "a version that was once committed has changed"
        history = replay(
            load_task(fleet.folder / "task.toml"), bundle, fleet.run, lambda name: fleet.folder / f"{name}.npz"
        )
        assert [sha256 for _, sha256 in final] == [blob_of(pack(weights)).sha256 for weights in history]

        sessions = {row["session"]: row for row in fleet.rows("SELECT * FROM sessions")}
        assert "running" not in {row["outcome"] for row in sessions.values()}
        acknowledged = sum(acknowledged_records(fleet, name, self.lives[name], sessions) for name in NAMES)
        assert acknowledged >= VERSIONS
        return acknowledged

    def _versions(self):
        versions = [(row["version"], row["sha256"]) for row in self.fleet.rows("SELECT * FROM versions ORDER BY 1")]
        self.seen.update(versions)
        return versions

    def _start(self, name):
        options = "--log-format", "json"
        self.lives[name].append(
            self.fleet.serve(*options) if name == "coordinator" else self.fleet.agent(name, *options)
        )

    def _kill(self, victim):
        self.kills["agent" if victim in NAMES else victim] += 1
        if victim != "broker":
            self.lives[victim][-1].kill()
            self.lives[victim][-1].wait()
            self._versions()
            self._start(victim)
        elif self.broker:
            self.broker.kill()
            time.sleep(self.rng.uniform(0, 1))
            self.broker.start()
        else:
            coordinator = self.lives["coordinator"][-1]
            with suppress(psutil.NoSuchProcess):  # the run may be over
                until(lambda: coordinator.poll() is not None or psutil.Process(coordinator.pid).children())
                for child in psutil.Process(coordinator.pid).children():
                    child.kill()


def survive(folder, bundle, seed):
    """Return the kills by victim, and the number of acknowledged records."""
    with ExitStack() as stack:
        broker = Mosquitto(folder) if seed % 4 < 2 else None
        if broker:
            stack.callback(broker.kill)
        fleet = stack.enter_context(closing(Fleet(folder, broker and broker.url, bundle.folder)))
        chaos = Chaos(fleet, broker, seed)
        chaos.run()
        return chaos.kills, chaos.audit(bundle)

"""Real keepers, and coordinators and agents that fail at chosen points, for the tests of [privacy]."""

import sys
from itertools import pairwise

import numpy as np
from safetensors.numpy import load_file

from tests.support.fleet import command

KEEPERS = ("k1", "k2")
# An agent that drops out of 30% of its sessions, just after it has offered its update.
_DROPPING_AGENT = """
import random, sys
from fedwatt_agent import cli, session
from fedwatt_agent.service.agent import Agent
rng, finish = random.Random(sys.argv[1]), Agent._finish_job
def finish_and_drop(agent, current, job):
    finish(agent, current, job)
    if not current.assign.final and rng.random() < 0.3:
        agent._dispatch(session.Availability("on battery"))
        agent._dispatch(session.Availability())
Agent._finish_job = finish_and_drop
del sys.argv[:2]
cli.main()
"""
# A coordinator that dies as soon as the method MODULE:CLASS.NAME has returned for the Nth time.
_DYING_COORDINATOR = """
import itertools, os, pkgutil, sys
from fedwatt import cli
owner, _, name = sys.argv[1].rpartition(".")
owner, calls, last = pkgutil.resolve_name(owner), itertools.count(1), int(sys.argv[2])
method = getattr(owner, name)
def dying(*arguments):
    result = method(*arguments)
    return os._exit(9) if next(calls) == last else result
setattr(owner, name, dying)
del sys.argv[:3]
cli.main()
"""


def _keeper_options(fleet, name):
    identity = ["--id", name] if fleet.url else ["--identity", f"{name}.fedwatt"]
    return ["keeper", *identity, "--state", f"state-{name}"]


def keeper_address(fleet, name):
    return command("fedwatt", *_keeper_options(fleet, name), "--show", cwd=fleet.folder, check=True).stdout.strip()


def start_keeper(fleet, name, *options):
    return fleet.start("fedwatt", *_keeper_options(fleet, name), *options)


def _wrapped(fleet, start, *wrapper):
    fleet.wrapper = [sys.executable, "-c", *wrapper]
    try:
        return start()
    finally:
        fleet.wrapper = []


def dropping_agent(fleet, name, seed, *options):
    return _wrapped(fleet, lambda: fleet.agent(name, *options), _DROPPING_AGENT, f"{seed}{name}")


def dying_coordinator(fleet, method, calls):
    return _wrapped(fleet, fleet.serve, _DYING_COORDINATOR, method, calls)


def moved(run, bundle):
    """Return how far a finished run has moved each parameter, as one array."""
    state, pairs = (
        load_file(run / "model.safetensors"),
        zip(bundle.manifest.parameters, bundle.initial_weights(), strict=False),
    )
    return np.concatenate([(state[tensor.keys[0]] - initial).ravel() for tensor, initial in pairs])


def claimed_variance(privacy, versions):
    """Return the variance of each weight's noise after some versions, from the report's figures and dense matrices."""
    lags = np.subtract.outer(np.arange(versions), np.arange(versions))
    decayed = sum(w * t ** np.maximum(lags - 1, 0) for t, w in zip(privacy["theta"], privacy["omega"], strict=True))
    return privacy["noise_std"] ** 2 * (np.linalg.inv(np.eye(versions) + (lags > 0) * decayed).sum(0) ** 2).sum()


def assert_within_limits(fleet, privacy):
    entered = {}
    for row in fleet.rows(
        "SELECT device, version + staleness AS at FROM sessions WHERE outcome = 'accepted' ORDER BY 2"
    ):
        entered.setdefault(row["device"], []).append(row["at"])
    assert sum(map(len, entered.values())) == fleet.rows("SELECT sum(updates) AS n FROM versions")[0]["n"]
    for versions in entered.values():
        assert len(versions) <= privacy["max_participations"]
        assert all(later - earlier >= privacy["min_separation"] for earlier, later in pairwise(versions))

"""Real keepers, and coordinators and agents that fail at chosen points, for the tests of [privacy]."""

from itertools import pairwise

import numpy as np
from safetensors.numpy import load_file

from tests.support.fleet import command

KEEPERS = ("k1", "k2")
# An agent that drops out of 30% of its sessions, just after it has offered its update.
_DROPPING_AGENT = """
import random
from fedwatt_agent import session
from fedwatt_agent.service.agent import Agent
rng, finish = random.Random({seed!r}), Agent._finish_job
def finish_and_drop(agent, current, job):
    finish(agent, current, job)
    if not current.assign.final and rng.random() < 0.3:
        agent._dispatch(session.Availability("on battery"))
        agent._dispatch(session.Availability())
Agent._finish_job = finish_and_drop
"""
# A coordinator that dies as soon as the method MODULE:CLASS.NAME has returned for the Nth time.
_DYING_COORDINATOR = """
import itertools, os, pkgutil
owner, _, name = {method!r}.rpartition(".")
owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
method = getattr(owner, name)
def dying(*arguments):
    result = method(*arguments)
    return os._exit(9) if next(calls) == {calls} else result
setattr(owner, name, dying)
"""


def _keeper_options(fleet, name):
    identity = ["--id", name] if fleet.url else ["--identity", f"{name}.fedwatt"]
    return ["keeper", *identity, "--state", f"state-{name}"]


def keeper_address(fleet, name):
    return command("fedwatt", *_keeper_options(fleet, name), "--show", cwd=fleet.folder, check=True).stdout.strip()


def start_keeper(fleet, name, *options):
    return fleet.start("fedwatt", *_keeper_options(fleet, name), *options)


def dropping_agent(fleet, name, seed, *options):
    with fleet.patched(_DROPPING_AGENT.format(seed=f"{seed}{name}")):
        return fleet.agent(name, *options)


def dying_coordinator(fleet, method, calls):
    with fleet.patched(_DYING_COORDINATOR.format(method=method, calls=calls)):
        return fleet.serve()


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

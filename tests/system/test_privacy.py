"""Differential privacy and secure aggregation, with real processes and a real broker."""

import json
import os
import shutil
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from random import Random

import numpy as np
import paho.mqtt.client as mqtt
import pytest

from tests.support.brokers import free_port
from tests.support.fleet import Fleet, assert_one_message, command
from tests.support.private_fleet import (
    KEEPERS,
    assert_within_limits,
    claimed_variance,
    dropping_agent,
    dying_coordinator,
    keeper_address,
    moved,
    start_keeper,
)
from tests.support.samples import CLASSES, FEATURES, blobs
from tests.support.waiting import until

# With these, the weights move by the noise alone.
NOISE_ONLY = {"local": {"lr": 0, "steps": 2}, "server": {"optimizer": "sgd", "lr": 1}}


def with_data(fleet, names):
    for number, name in enumerate(names):
        fleet.data(name, *blobs(40 + number, number))
    return names


def masking(fleet):
    return {"masking": True, "keepers": [keeper_address(fleet, name) for name in KEEPERS]}


def versions(fleet):
    return [(row["version"], row["sha256"]) for row in fleet.rows("SELECT * FROM versions ORDER BY 1")]


def noise_files(fleet):
    [run] = fleet.rows("SELECT id FROM run")
    return list(Path(os.environ["XDG_STATE_HOME"], "fedwatt/_noise", run["id"]).iterdir())


class Wiretap:
    """Keeps all that the broker carries towards the coordinator: each file by its sender, and the other messages."""

    def __init__(self, url):
        self.files, self.messages = defaultdict(dict), []
        self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        self._client.on_message = lambda _client, _data, message: self._hear(
            *message.topic.split("/")[-2:], message.payload
        )
        self._client.connect("127.0.0.1", int(url.rpartition(":")[2]))
        self._client.subscribe("fedwatt/1/default/up/#")
        self._client.loop_start()

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()

    def _hear(self, sender, kind, payload):
        if kind == "chunk":  # each file of this test fits in one
            self.files[sender][payload[:32]] = payload[40:]
        else:
            self.messages.append((kind, json.loads(payload)))


def recovers(values, rows):
    """Try the usual attack on a linear layer's update: a row is a class's change of weights over that of its bias."""
    with np.errstate(all="ignore"):
        values = values[: CLASSES * (FEATURES + 1)].astype(float)
        guesses = values[:-CLASSES].reshape(CLASSES, FEATURES) / values[-CLASSES:, None]
        return bool((np.linalg.norm(guesses[:, None] - rows, axis=2) < 0.01 * np.linalg.norm(rows, axis=1)).any())


def test_a_row_is_recovered_from_a_plain_update_but_from_nothing_that_masking_shows(fleet, mosquitto):
    import torch

    from fedwatt_export import export

    torch.manual_seed(0)
    example = torch.randn(8, FEATURES), torch.arange(8) % CLASSES
    bundle = export(torch.nn.Linear(FEATURES, CLASSES), example, fleet.folder / "linear", progress=False).bundle
    (rows, labels), names, fleet.bundle = blobs(5, 3), "abcde", bundle.folder
    for number, name in enumerate(names):
        fleet.data(name, rows[[number]], labels[[number]])
        fleet.agent(name, "--min-rows", 1)
    keys = {"local": {"steps": 1}, "server": {"aggregation_goal": 5}, "stop": {"max_versions": 1, "deliver": False}}

    fleet.task(**keys)
    with closing(Wiretap(mosquitto.url)) as tap:
        fleet.serve().ends()
    assert all(recovers(np.frombuffer(*tap.files[name].values(), "<f4"), rows[[at]]) for at, name in enumerate(names))
    plain, fleet.run = moved(fleet.run, bundle), fleet.folder / "masked"

    fleet.task(**keys, privacy=masking(fleet) | {"devices": 5})
    for name in KEEPERS:
        start_keeper(fleet, name)
    with closing(Wiretap(mosquitto.url)) as tap:
        fleet.serve().ends()
    uploads = [np.frombuffer(*tap.files[name].values(), "<u4") for name in names]
    answers = [np.frombuffer(max(tap.files[name].values(), key=len), "<u4") for name in KEEPERS]
    total = sum(uploads) - sum(answers)
    seen = [*uploads, *answers, *(upload - sum(answers) for upload in uploads), sum(uploads), total]
    assert not any(recovers(words.view(kind), rows) for words in seen for kind in ("<f4", "<i4", "<u4"))
    assert not recovers(moved(fleet.run, bundle), rows)
    scale = json.loads(fleet.rows("SELECT privacy FROM run")[0]["privacy"])["terms"]["masking"]["scale"]
    assert total.view("<i4")[: plain.size] / (5 * scale) == pytest.approx(plain, abs=0.5 / scale + 1e-7)
    assert moved(fleet.run, bundle) == pytest.approx(plain, abs=0.5 / scale + 1e-7)
    claims = [body.get("usage", body) for kind, body in tap.messages if kind in ("offer", "log")]
    assert {(claim["examples"], claim["steps"], claim["loss"]) for claim in claims} == {(0, 0, None)}


@pytest.mark.parametrize(("seed", "mode", "is_secured"), [(0, "sync", False), (1, "async", True)])
def test_a_masked_private_run_survives_dropouts_and_kills(tmp_path, mosquitto, mlp_bundle, seed, mode, is_secured):
    rng, count = Random(seed), 16
    with closing(Fleet(tmp_path, None if is_secured else mosquitto.url, mlp_bundle.folder)) as fleet:
        names = with_data(fleet, "abcdefg")
        if is_secured:
            fleet.operate("init", "--host", "127.0.0.1", "--port", free_port())
            fleet.operate("enroll", *names, *KEEPERS)
            fleet.start("fedwatt", "broker")
        server = NOISE_ONLY["server"] | {"mode": mode, "concurrency": 4, "aggregation_goal": 3, "session_timeout_s": 5}
        privacy = masking(fleet) | {"epsilon": 4, "devices": len(names), "min_separation": 2}
        fleet.task(local=NOISE_ONLY["local"], server=server, privacy=privacy, stop={"max_versions": count})
        pins = [word for address in privacy["keepers"] for word in ("--keeper", address)]
        starts = {name: lambda name=name: dropping_agent(fleet, name, seed, *pins) for name in names}
        starts |= {name: lambda name=name: start_keeper(fleet, name) for name in KEEPERS} | {"coordinator": fleet.serve}
        alive, seen = {name: start() for name, start in starts.items()}, set()
        victims = rng.sample(["coordinator", "coordinator", *KEEPERS, *rng.sample(names, 2)], 6)
        for victim, version in zip(victims, sorted(rng.sample(range(1, count - 4), 6)), strict=True):
            until(lambda version=version: len(versions(fleet)) > version, 120)
            time.sleep(rng.uniform(0, 0.2))
            alive[victim].kill()
            alive[victim].wait()
            seen.update(versions(fleet))
            alive[victim] = starts[victim]()
        alive["coordinator"].ends(timeout_s=180)
        report = fleet.report()
        assert "Traceback" not in fleet.output
        assert (report["versions"], report["interventions"]) == (count, []), fleet.output
        assert seen <= set(versions(fleet))
        assert fleet.outcomes()["dropped"] > count / 2
        assert_within_limits(fleet, report["privacy"])
        assert moved(fleet.run, mlp_bundle).var() == pytest.approx(claimed_variance(report["privacy"], count), 0.06)
        assert report["privacy"]["keeper_cost"]["energy_j"] > 0


def test_a_committed_set_is_replayed_and_keepers_refuse_an_older_copy_after_a_restart(fleet, mlp_bundle):
    for name in with_data(fleet, "abc"):
        fleet.agent(name)
    keys = {"local": {"steps": 5}, "server": {"aggregation_goal": 3}, "stop": {"max_versions": 3, "deliver": False}}
    fleet.task(**keys, privacy=masking(fleet) | {"devices": 3})
    first = dying_coordinator(fleet, "fedwatt_coordinator.run.unmasking:Unmasker.unmask", 1)
    keepers = [start_keeper(fleet, "k1")]
    first.says("Waiting for the keeper k2")
    assert not fleet.outcomes()  # no device has spent anything yet
    keepers.append(start_keeper(fleet, "k2"))
    first.ends(9)
    for keeper in keepers:
        keeper.kill()
        keeper.wait()
    for name in KEEPERS:
        start_keeper(fleet, name)
    dying_coordinator(fleet, "fedwatt_coordinator.run.unmasking:Unmasker.commit", 1).ends(9)
    shutil.copytree(fleet.run, fleet.folder / "copy")
    fleet.serve().ends()
    assert fleet.outcomes() == {"accepted": 9}
    masked, fleet.run = moved(fleet.run, mlp_bundle), fleet.folder / "copy"
    (older := fleet.serve()).ends(1)
    assert "has already released version 3 of this run" in older.output

    fleet.run = fleet.folder / "plain"
    fleet.task(**keys)
    fleet.serve().ends()
    assert masked == pytest.approx(moved(fleet.run, mlp_bundle), abs=1e-5)


def test_a_resumed_run_neither_spends_its_budget_twice_nor_keeps_noise_that_was_not_committed(fleet, mlp_bundle):
    for name in with_data(fleet, "abcd"):
        fleet.agent(name)
    server = NOISE_ONLY["server"] | {"aggregation_goal": 1, "concurrency": 2}
    keys = {"local": NOISE_ONLY["local"], "server": server, "privacy": {"epsilon": 2, "devices": 4}}
    fleet.task(**keys, stop={"max_versions": 8})
    coordinator = dying_coordinator(fleet, "fedwatt_coordinator.service.served_run:ServedRun._keep", 4)
    coordinator.says("In a fleet of 4, a device joins at most 3 of the 8 versions, at least 2 apart")
    coordinator.ends(9)
    lost = (fleet.run / "checkpoints/000003.weights").read_bytes()
    shutil.copytree(fleet.run, fleet.folder / "copy")
    secrets = [path.read_bytes() for path in noise_files(fleet)]
    assert not any(secret[:64] in path.read_bytes() for secret in secrets for path in fleet.run.rglob("*.*"))
    dying_coordinator(fleet, "fedwatt_coordinator.store.database:Database.commit_version", 1).ends(9)
    assert (fleet.run / "checkpoints/000003.weights").read_bytes() != lost
    fleet.serve().ends()
    privacy = fleet.report()["privacy"]
    assert not (fleet.run / "set-aside").exists()
    assert moved(fleet.run, mlp_bundle).var() == pytest.approx(claimed_variance(privacy, 8), 0.06)
    assert_within_limits(fleet, privacy)
    assert [path.stat().st_size for path in noise_files(fleet)] == [0]

    fleet.task(**keys, stop={"max_versions": 20})
    fleet.serve().ends()
    assert (fleet.report()["stop_reason"], len(versions(fleet))) == ("the privacy budget is spent", 9)
    serve = "fedwatt", "serve", "task.toml", "--broker", fleet.url, "--out"
    assert_one_message(command(*serve, "copy", cwd=fleet.folder), "older copy")
    fleet.task(**keys | {"privacy": {"epsilon": 9, "devices": 4}})
    assert_one_message(command(*serve, "run", cwd=fleet.folder), "privacy.epsilon changed")


def test_owners_decline_what_breaks_their_pins_and_older_agents_get_no_work(fleet):
    names, keys = with_data(fleet, "abc"), {"stop": {"max_versions": 2, "deliver": False}, "server": {"concurrency": 3}}
    frugal = fleet.agent("a", "--max-epsilon", 2.5)
    fleet.agent("b", "--keeper", f"k1:{'0' * 64}")
    fleet.task(**keys, privacy={"epsilon": 2, "devices": len(names), "min_devices": 1})
    coordinator, _ = fleet.serve(), fleet.puppet("old")
    coordinator.ends()
    assert {row["outcome"] for row in fleet.sessions("a")} == {"accepted"}
    assert not fleet.sessions("old")

    doctor = command(
        "fedwatt-agent",
        "doctor",
        "--state",
        "state-a",
        "--max-epsilon",
        2.5,
        "--broker",
        fleet.url,
        "--id",
        "x",
        cwd=fleet.folder,
    )
    assert "epsilon 2 of 2.5 is spent" in doctor.stdout
    frugal.kill()
    frugal.wait()
    fleet.agent("a", "--max-epsilon", 2.5)
    fleet.run = fleet.folder / "second"
    coordinator = fleet.serve()
    expected = {"a": "this run would bring its epsilon to 2.95", "b": "its owner requires privacy.masking"}
    states = lambda: {row["device"]: row["state"] for row in fleet.rows("SELECT * FROM devices")}  # noqa: E731
    until(lambda: all(cause in states().get(name, "") for name, cause in expected.items()))
    until(lambda: states().get("old") == "lacks privacy.terms")
    fleet.agent("c")
    coordinator.ends()
    for name in expected:
        assert [(row["outcome"], row["download_bytes"]) for row in fleet.sessions(name)] == [("failed", 0)]


def test_a_run_ends_once_the_devices_that_it_could_still_use_are_gone_and_can_go_on_later(fleet):
    agents = {name: fleet.agent(name) for name in with_data(fleet, "abc")}
    server = {"aggregation_goal": 1, "concurrency": 1, "session_timeout_s": 2}
    fleet.task(server=server, privacy={"epsilon": 2}, stop={"max_versions": 6})
    dying_coordinator(fleet, "fedwatt_coordinator.store.database:Database.commit_version", 2).ends(9)
    [first] = [row["device"] for row in fleet.rows("SELECT device FROM sessions WHERE outcome = 'accepted'")]
    others = [name for name in agents if name != first]
    for name in others:
        agents[name].kill()
    (coordinator := fleet.serve()).ends()
    assert "Version 2 waits for more of the 3 devices" in coordinator.output
    assert "too few of the devices that are online" in fleet.report()["stop_reason"]
    assert fleet.report()["delivery"]["devices"] == 1
    fleet.agent(others[0])
    fleet.serve().ends()
    assert fleet.report()["stop_reason"] == "max_versions = 6"

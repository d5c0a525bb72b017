"""Each mistake gives one message that names the file, the cause and the fix."""

import numpy as np
import pytest

from tests.support.brokers import free_port
from tests.support.fleet import Fleet, assert_one_message, command
from tests.support.samples import blobs
from tests.support.waiting import until


@pytest.fixture
def offline(tmp_path, mlp_bundle):
    fleet = Fleet(tmp_path, f"mqtt://user:hunter2@127.0.0.1:{free_port()}", mlp_bundle.folder)
    fleet.data("a", *blobs(10, 0))
    fleet.task()
    return fleet


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("fedwatt serve nowhere.toml --out run", ["nowhere.toml"]),
        ("fedwatt report nowhere", ["nowhere", "no such folder"]),
        ("fedwatt report .", ["run.db"]),
        ("fedwatt export nowhere.py:build --out bundle", ["nowhere.py"]),
        ("fedwatt-agent run --data nowhere.npz --state state", ["nowhere.npz"]),
        ("fedwatt-agent run --data task.toml --state state", ["task.toml", "numpy.savez"]),
        ("fedwatt-agent run --data a.npz --state state --power-profile nowhere.xml", ["nowhere.xml"]),
        ("fedwatt-agent run --data a.npz --state state --country Frence", ["Frence", "France"]),
        ("fedwatt-agent run --data a.npz --state state --id a/#", ["a/#", "letters"]),
        ("fedwatt-agent run --data a.npz --state a.npz", ["a.npz"]),
        ("fedwatt-agent run --data a.npz --state state --broker localhost:1883", ["mqtt://HOST"]),
        ("fedwatt-agent bench nowhere", ["nowhere", "fedwatt export"]),
        ("fedwatt-power show nowhere.xml", ["nowhere.xml"]),
    ],
)
def test_a_wrong_argument(offline, arguments, words):
    result = command(*arguments.split(), cwd=offline.folder)
    assert_one_message(result, *words)
    assert len(result.stderr.splitlines()) == 1


def test_a_misspelt_key(offline):
    offline.task(local={"batchsize": 8})
    result = command("fedwatt", "serve", "task.toml", "--out", "run", cwd=offline.folder)
    assert_one_message(result, "task.toml", "'batchsize'", "'batch_size'")
    assert not offline.run.exists()


def test_held_out_data_that_does_not_fit(offline):
    offline.data("test", np.zeros((5, 7)), np.zeros(5))
    offline.task()
    result = command("fedwatt", "serve", "task.toml", "--out", "run", cwd=offline.folder)
    assert_one_message(result, "test.npz", "(5, 7)", "(N, 20)")


@pytest.mark.parametrize("program", ["fedwatt serve task.toml --out run", "fedwatt-agent run --data a.npz --state s"])
def test_an_unreachable_broker(offline, program):
    result = command(*program.split(), "--broker", offline.url, cwd=offline.folder)
    assert_one_message(result, "cannot reach the broker", offline.url.partition("@")[2], "--broker")
    assert len(result.stderr.splitlines()) == 1
    assert "hunter2" not in result.stderr


def test_device_data_that_does_not_fit_is_explained_only_on_the_device(fleet):
    x, y = blobs(10, 0)
    fleet.data("a", x, y + 4711)
    fleet.task(server={"concurrency": 1})
    coordinator, agent = fleet.serve(), fleet.agent("a")
    agent.ends(1)
    assert agent.output.count("does not fit") == 1
    assert "a.npz does not fit the model: y holds the label 471" in agent.output
    coordinator.says("its data does not fit the model")
    [session] = until(lambda: [row for row in fleet.sessions("a") if not row["imputed"]])
    assert session["outcome"] == "failed"
    assert "label" not in session["detail"] + coordinator.output


def test_an_agent_that_has_trained_outlives_unfit_data_and_sees_it_mended(fleet):
    x, y = blobs(10, 0)
    fleet.data("a", x, y)
    fleet.task(server={"concurrency": 1}, stop={"max_versions": 1})
    agent = fleet.agent("a")
    fleet.serve().ends()
    fleet.data("a", x[:, :3], y)
    fleet.task(server={"concurrency": 1}, stop={"max_versions": 2})
    coordinator = fleet.serve()
    until(lambda: [row["outcome"] for row in fleet.sessions("a")].count("failed") >= 2)
    fleet.data("new", x, y)
    (fleet.folder / "new.npz").replace(fleet.folder / "a.npz")
    coordinator.ends()
    assert agent.output.count("does not fit") == 1


def test_a_changed_task_does_not_resume_a_run(fleet):
    fleet.data("a", *blobs(10, 0))
    fleet.task(server={"concurrency": 1}, stop={"max_versions": 1})
    fleet.agent("a")
    fleet.serve().ends()
    before = fleet.report()
    fleet.task(local={"lr": 0.5})
    refused = fleet.serve()
    refused.ends(1)
    assert "local.lr changed" in refused.output
    assert fleet.report() == before

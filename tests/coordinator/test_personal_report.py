"""Fine-tuning in the simulator, and the report's comparison of global and personal models."""

from contextlib import closing

import numpy as np
import pytest
import torch

from fedwatt_agent.data import Subset, hold_out
from fedwatt_coordinator.dashboard.page import write_page
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.report.text import print_report
from fedwatt_coordinator.run import personal_scores
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.messages import PersonalScores, Score
from fedwatt_wire.statistics import ClassCounts
from tests.support import models
from tests.support.fleet import rows_of
from tests.support.samples import CLASSES, blobs

NAMES = ["a", "b", "c"]


@pytest.fixture
def shards(lab):
    """Three devices that give the same kind of rows different labels."""
    shards = {}
    for number, name in enumerate(NAMES):
        x, y = blobs(100 + 20 * number, number)
        shards[name] = x, (y + number) % CLASSES
        lab.data(name, *shards[name])
    return shards


def simulate(lab, personal, names=NAMES, **keys):
    return lab.simulate(eval_data=None, personal=personal, simulation={"data": [f"{n}.npz" for n in names]}, **keys)


def shown(summary, capsys):
    print_report(summary)
    return " ".join(capsys.readouterr().out.split())


def test_the_scores_are_those_of_fine_tuning_in_pytorch(lab, shards, capsys):
    summary = simulate(lab, {"steps": 10, "lr": 0.2}, local={"batch_size": 999})
    losses = {"global": [], "personal": []}
    for x, y in shards.values():
        training, held = (part.rows for part in hold_out(Subset(None, np.arange(len(y))), 0.2, 1))
        model = models.mlp()[0]
        model.load_state_dict(lab.weights())

        def loss(rows, model=model, x=x, y=y):
            return torch.nn.functional.cross_entropy(model(torch.tensor(x[rows])), torch.tensor(y[rows]))

        losses["global"].append(loss(held).item())
        optimizer = torch.optim.SGD(model.parameters(), 0.2)
        for _ in range(10):
            optimizer.zero_grad()
            loss(training).backward()
            optimizer.step()
        losses["personal"].append(loss(held).item())
    figures = summary["personal"]["metrics"]["loss"]
    for model, values in losses.items():
        expected = {"mean": np.mean(values), "std": np.std(values), "min": min(values), "median": np.median(values)}
        assert {key: figures[model][key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert (figures["gained"], figures["lost"], summary["personal"]["metrics"]["accuracy"]["gained"]) == (3, 0, 3)
    deliveries = rows_of(lab.run, "SELECT * FROM sessions WHERE outcome = 'delivered'")
    assert [(row["steps"], row["upload_bytes"], row["compute_j"] > 0) for row in deliveries] == [(10, 0, True)] * 3
    write_page(lab.run, lab.folder / "page.html")
    for text in shown(summary, capsys), (lab.folder / "page.html").read_text():
        assert "In accuracy, 3 of 3 gained and 0 lost." in text
        assert "fair rival" not in text


def test_a_device_that_was_never_selected_trains_its_head_at_the_end(lab, shards, capsys):
    summary = simulate(lab, {"local": "4"}, server={"concurrency": 1}, stop={"max_versions": 1}, local={"epochs": 9})
    [trained] = [row["device"] for row in lab.sessions("outcome = 'accepted'")]
    rows = rows_of(lab.run, "SELECT device FROM sessions WHERE outcome = 'delivered' AND steps")
    assert {row["device"] for row in rows} == set(NAMES) - {trained}
    assert summary["personal"]["metrics"]["accuracy"]["personal"]["min"] > 0.8
    assert "no fair rival" in shown(summary, capsys)


@pytest.mark.parametrize("lr", [30, 1e9])
def test_fine_tuning_that_diverges_is_undone(lab, shards, capsys, lr):
    summary = simulate(lab, {"local": "4", "steps": 3, "lr": lr})
    assert all(device["personal"] == device["local"] != device["global"] for device in summary["personal"]["by_device"])
    assert "diverged, and was undone: 3" in shown(summary, capsys)


def test_a_worse_model_counts_in_the_report_though_it_is_undone(lab, capsys):
    summary = lab.simulate(personal={"steps": 1, "lr": 100}, simulation={"devices": 3})
    figures = summary["personal"]
    assert (figures["worse"], figures["metrics"]["loss"]["lost"]) == (3, 3)
    assert [device["undone"] for device in figures["by_device"]] == ["worse"] * 3
    assert "use the model from before it: 3" in shown(summary, capsys)


def test_a_device_with_few_held_out_rows_fine_tunes_and_sends_no_score(lab, shards, capsys):
    lab.data("small", *blobs(20, 5))
    summary = simulate(lab, {"epochs": 1}, [*NAMES, "small"])
    assert [device["device"] for device in summary["personal"]["by_device"]] == NAMES
    assert rows_of(lab.run, "SELECT 1 FROM sessions WHERE outcome = 'delivered' AND device = 'small' AND steps")
    assert "sent no personal scores: 1" in shown(summary, capsys)


def test_impossible_scores_are_left_out(mlp_bundle, tmp_path, caplog):
    task = Task(mlp_bundle.folder, personal={"epochs": 1}, metrics=["macro_f1"])
    wrong = Score(9, 9, 0.1, class_counts=ClassCounts((9,), (9,), (9,)))
    with closing(ServedRun(task, tmp_path)) as run:
        personal_scores.record(run, "tag", "a", PersonalScores(Score(9, 5, 1.0), fine_tuned=wrong))
        run.db.commit()
    assert summarise(tmp_path)["personal"]["unscored"] == 1
    assert "a: its personal scores are left out" in caplog.text


def test_a_device_that_lacked_the_memory_to_fine_tune_is_counted(mlp_bundle, tmp_path):
    with closing(ServedRun(Task(mlp_bundle.folder, personal={"epochs": 1}), tmp_path)) as run:
        personal_scores.record(run, "tag", "a", PersonalScores(lacks_memory=True))
        run.db.commit()
    assert summarise(tmp_path)["personal"]["memory"] == 1


def test_an_empty_table_gives_the_spread_of_plain_fedavg(lab, shards):
    plain, empty = (simulate(lab, personal, local={"holdout": 0.2}) for personal in (None, {}))
    assert [point["sha256"] for point in plain["curve"]] == [point["sha256"] for point in empty["curve"]]
    assert plain["personal"] is None
    assert list(empty["personal"]["metrics"]["accuracy"]) == ["devices", "global"]

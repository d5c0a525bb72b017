"""Real customers, from CSV files to scored rows."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedwatt_agent.data import read_inputs
from fedwatt_coordinator.tables.schema_file import load_schema
from fedwatt_coordinator.tables.scoring import Scorer
from fedwatt_export import ExportError, export
from fedwatt_wire.table import Field, Table
from tests.support.fleet import assert_one_message, command

EXAMPLE = Path(__file__).parents[2] / "examples/churn"
MODELDATA = Path(os.environ.get("FEDWATT_MODELDATA", "/usr/lib/R/site-library/modeldata/data"))
DEVICES = "device-left", "device-stayed"


def rows_in(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def as_a_spreadsheet_saves_it(source, target):
    def cell(text):
        try:
            return f"{float(text):,.2f}".translate(str.maketrans(",.", ".,"))
        except ValueError:
            return "" if text == "\\N" else f"{text.upper()} "

    header, *rows = (row[::-1] for row in rows_in(source))
    rows = [
        ["Churn"],
        [],
        [name.replace("_", " ").title() for name in header],
        *([*map(cell, row), ""] for row in rows),
    ]
    with target.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([*rows[:50], [""] * len(header), *rows[50:], [], ["Exported today"]])


def succeeds(*arguments, cwd):
    result = command(*arguments, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_two_agents_with_disjoint_labels_train_one_model(fleet):
    if not MODELDATA.is_dir():
        pytest.skip("needs Debian's r-cran-modeldata, or its data folder in FEDWATT_MODELDATA")
    folder, data = fleet.folder, fleet.folder / "data"
    subprocess.run([sys.executable, EXAMPLE / "prepare.py", MODELDATA, "--out", data], check=True)
    shutil.copy(EXAMPLE / "task.toml", folder)
    for name in DEVICES:
        summary = succeeds("fedwatt-agent", "summarise", data / f"{name}.csv", "--label", "churn", cwd=folder)
        assert "C0" not in summary, "no id leaves the device"
        (folder / f"{name}.json").write_text(summary)
    assert_one_message(command("fedwatt", "schema", "device-left.json", cwd=folder), "fewer than two labels")
    succeeds("fedwatt", "schema", *(f"{name}.json" for name in DEVICES), cwd=folder)
    succeeds("fedwatt", "export", f"{EXAMPLE}/model.py:build", "--schema", "schema.toml", "--out", "bundle", cwd=folder)

    trained = []
    for form in "clean", "saved":
        fleet.run = folder / form
        agents = [fleet.agent(name, "--data", data / f"{name}.csv") for name in DEVICES]
        fleet.serve().ends()
        trained.append(((fleet.run / "model.safetensors").read_bytes(), fleet.report()["metrics"]))
        for agent in agents:
            agent.terminate()
            agent.ends()
        if form == "clean":
            truth = rows_in(data / "test.csv")[1:]
            for path in data.iterdir():
                as_a_spreadsheet_saves_it(path, path)
    assert trained[0] == trained[1]
    accuracy = trained[0][1]["accuracy"]
    assert accuracy > 0.78  # 0.73 of the customers stayed

    scored = json.loads(succeeds("fedwatt", "score", fleet.run, data / "test.csv", "--json", cwd=folder))
    assert [row["user_id"].strip() for row in scored] == [row[0] for row in truth]
    assert np.mean([row["predicted"] == label for row, (_, label, *_) in zip(scored, truth, strict=True)]) == accuracy
    schema = load_schema(fleet.run / "model.schema.toml")
    model = torch.nn.Sequential(torch.nn.Linear(schema.features, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    model.load_state_dict(load_file(fleet.run / "model.safetensors"))
    chances = model(torch.from_numpy(read_inputs(schema, data / "test.csv"))).softmax(1).amax(1)
    assert [row["probability"] for row in scored] == pytest.approx(chances.tolist(), abs=1e-5)


def test_a_number_is_predicted_in_its_own_units_by_users_of_a_table(lab):
    rows = [f"u{at % 3},{at},{1000 + 50 * at}" for at in range(60)]
    (lab.folder / "sales.csv").write_text("\n".join(["user_id,size,price", *rows, "u9,5,"]))
    (lab.folder / "new.csv").write_text("size,user_id\n30,=cmd()\n")
    succeeds("fedwatt", "schema", "sales.csv", "--label", "price", cwd=lab.folder)
    schema, lab.bundle = load_schema(lab.folder / "schema.toml"), lab.folder / "bundle"
    export(torch.nn.Linear(1, 1), schema.example(), lab.bundle, torch.nn.MSELoss(), schema=schema)
    report = lab.simulate(eval_data=None, local={"steps": 50}, simulation={"data": "sales.csv", "column": "User ID"})
    assert len(report["devices"]) == 3
    [row] = Scorer(lab.run).rows(lab.folder / "new.csv")
    assert row["predicted"] == pytest.approx(2500, abs=1)
    assert "2,'=cmd()," in succeeds("fedwatt", "score", lab.run, "new.csv", cwd=lab.folder)
    assert_one_message(command("fedwatt", "schema", "sales.csv", "--label", "size", cwd=lab.folder), "it exists")


@pytest.mark.parametrize(("features", "outputs", "message"), [(2, 3, "gives 1 floats"), (1, 4, "has 3 labels")])
def test_a_model_that_does_not_fit_its_schema_is_refused(tmp_path, features, outputs, message):
    schema = Table(Field("y", "category", ("a", "b", "c")), (Field("x", "number"),))
    with pytest.raises(ExportError, match=message):
        export(
            torch.nn.Linear(features, outputs), (torch.randn(6, features), torch.arange(6) % 3), tmp_path, schema=schema
        )

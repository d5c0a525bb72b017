"""`import fedwatt`: its names, `simulate` and `Run`. Serving is in tests/system/test_python_api.py."""

import json
import logging
import os
import pkgutil
import re
import signal
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from click.testing import CliRunner

import fedwatt
from fedwatt.cli.commands import main
from fedwatt.progress import showing_notices
from fedwatt_coordinator import algorithms
from fedwatt_coordinator.dashboard import metrics, page
from fedwatt_coordinator.dashboard.view import Watcher
from fedwatt_coordinator.report.plans import print_status
from fedwatt_coordinator.report.projection import status
from fedwatt_coordinator.report.text import print_report
from fedwatt_wire.files import is_locked
from tests.support import models
from tests.support.fleet import command
from tests.support.samples import blobs


class Hits(fedwatt.Metric):
    """The number of right answers, under a name that would be markup."""

    name, count = "top_1 <b>", 0

    def add(self, outputs, targets):
        self.count += int((outputs.argmax(1) == targets).sum())

    def result(self):
        count, self.count = self.count, 0
        return count


def test_the_import_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import fedwatt; print(*set(sys.modules) - before)"
    loaded = command("python", "-c", code).stdout.split()
    assert [name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names] == ["fedwatt"]


def test_every_name_is_listed_and_no_submodule_hides_one():
    parts = [name for name in dir(algorithms) if name[0].isupper()]
    assert {"Agent", "DeviceTransform", "Task", "export", "serve", *parts} <= set(fedwatt.__all__)
    assert dir(fedwatt) == sorted(fedwatt.__all__)
    assert not {module.name for module in pkgutil.iter_modules(fedwatt.__path__)} & set(fedwatt.__all__)
    assert all(getattr(fedwatt, name).__doc__ for name in fedwatt.__all__)
    assert not hasattr(fedwatt, "simulat")


def test_a_simulation_gives_its_report_curve_sessions_and_weights(lab, capsys):
    seen = []
    run = fedwatt.simulate(lab.task(), lab.folder / "run", callbacks=[seen.append])
    report, curve, sessions = run.report(), run.curve(), run.sessions()
    assert [version.version for version in seen] == list(curve["version"]) == [0, 1, 2, 3]
    assert [version.metrics["loss"] for version in seen] == list(curve["loss"])
    assert curve["co2e_g"].is_monotonic_increasing
    assert len(sessions) == report["sessions"]["total"]
    assert sessions["co2e_g"].sum() + report["co2e_g"]["server"] == pytest.approx(report["co2e_g"]["total"])
    assert run.report(network_nj_per_bit=0)["energy_j"] < report["energy_j"]
    assert json.loads(json.dumps(report)) == json.loads(command("fedwatt", "report", run.path, "--json").stdout)

    model, (x, y) = models.mlp()[0], blobs(200, 2)
    model.load_state_dict(run.state_dict())
    loss = torch.nn.functional.cross_entropy(model(torch.from_numpy(x)), torch.from_numpy(y))
    assert loss.item() == pytest.approx(report["metrics"]["loss"], rel=1e-4)

    accuracy, printed = f"accuracy {report['metrics']['accuracy']:.4f}", capsys.readouterr()
    assert "Finished (simulated): version 3" in repr(run)
    assert accuracy in repr(run)
    assert printed.out == ""
    assert printed.err.splitlines()[-1].startswith("version 3/3")
    assert accuracy in printed.err.splitlines()[-1]


def test_showing_progress_does_not_make_a_finished_simulation_run_again(lab, capsys):
    for progress in "version 3/3", "":
        assert fedwatt.simulate(lab.task(), lab.folder / "run").report()["versions"] == 3
        assert "".join(re.findall("version 3/3", capsys.readouterr().err)) == progress


def test_a_callback_stops_the_run_on_any_thread_and_the_tasks_own_are_kept(lab, capsys):
    seen = []
    task = fedwatt.Task(
        bundle=lab.bundle, simulation={"data": lab.folder / "train.npz", "devices": 4}, callbacks=[seen.append]
    )
    with ThreadPoolExecutor() as pool:
        stops = [lambda version: version.version == 2]
        run = pool.submit(fedwatt.simulate, task, lab.folder / "run", callbacks=stops, progress=False).result()
    assert (len(seen), run.report()["versions"], status(run.path)["state"]) == (3, 2, "finished")
    assert capsys.readouterr() == ("", "")


def test_the_scores_that_a_callback_sees_are_already_stored(lab):
    seen, run = [], lab.folder / "run"

    def compare(version):
        seen.append((version.metrics["loss"], fedwatt.Run(run).report()["metrics"]["loss"]))

    fedwatt.simulate(lab.task(), run, callbacks=[compare], progress=False)
    assert len(seen) == 4
    assert all(shown == stored for shown, stored in seen)


def test_ctrl_c_ends_a_simulation_cleanly_and_leaves_no_handler(lab):
    def interrupt(version):
        if version.version == 2:
            os.kill(os.getpid(), signal.SIGINT)

    handlers, out = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)], lab.folder / "run"
    with pytest.raises(KeyboardInterrupt):
        fedwatt.simulate(lab.task(stop={"max_versions": 10**6}), out, callbacks=[interrupt])
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert not is_locked(out)
    assert "Interrupted" in repr(fedwatt.Run(out))
    models.mlp()[0].load_state_dict(fedwatt.Run(out).state_dict())


def test_progress_in_a_terminal_is_one_line_and_leaves_piped_prints_alone(lab, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    streams = sys.stdout, sys.stderr
    fedwatt.simulate(lab.task(), lab.folder / "run", callbacks=[lambda version: print(version.version)])
    printed = capsys.readouterr()
    assert printed.out.split() == ["0", "1", "2", "3"]
    assert ("version 3/3" in printed.err, printed.err.count("\n")) == (True, 1)
    assert (sys.stdout, sys.stderr) == streams


@pytest.mark.parametrize(
    ("level", "logged", "printed"),
    [("WARNING", ["warning"], "notice\n"), ("INFO", ["notice", "warning"], ""), ("ERROR", [], "")],
)
def test_notices_are_shown_without_changing_what_the_user_logs(caplog, capsys, level, logged, printed):
    logger = logging.getLogger(f"notices.{level}")
    logger.setLevel(level)
    with showing_notices(logger):
        logger.info("notice")
        logger.warning("warning")
    assert (caplog.messages, capsys.readouterr().err) == (logged, printed)
    assert (logging.getLevelName(logger.level), logger.filters, logger.handlers) == (level, [], [])


def test_mistakes_raise_one_kind_of_error(lab):
    out = lab.folder / "run"
    with pytest.raises(fedwatt.FedwattError, match="not a run"):
        fedwatt.Run(out)
    with pytest.raises(fedwatt.FedwattError, match="simulation"):
        fedwatt.simulate(fedwatt.Task(bundle=lab.bundle), out)
    with pytest.raises(fedwatt.FedwattError, match=r"task\.toml: no session succeeds"):
        fedwatt.simulate(lab.task(server={"session_timeout_s": 0.001}), out)

    run = fedwatt.simulate(lab.task(), out)
    (out / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(fedwatt.FedwattError, match=r"model\.safetensors: damaged"):
        run.state_dict()
    (out / "model.safetensors").unlink()  # as a killed simulation leaves it
    with pytest.raises(fedwatt.FedwattError, match="only as it ends"):
        run.state_dict()


def test_a_users_metric_shows_everywhere_and_is_escaped(lab, capsys):
    stop = {"metric": Hits.name, "maximise": True, "target": 201, "max_versions": 50}
    keys = {
        "bundle": lab.bundle,
        "eval_data": lab.folder / "test.npz",
        "simulation": {"data": lab.folder / "train.npz"},
    }
    task = fedwatt.Task(**keys, stop=stop, metrics=[Hits()], callbacks=[lambda version: version.version == 5])
    run = fedwatt.simulate(task, lab.folder / "<i>run", progress=False)
    with closing(sqlite3.connect(run.path / "run.db")) as db, db:
        db.execute("UPDATE run SET stop_reason = NULL")  # so that its end is projected
    curve = run.curve()
    assert list(curve[Hits.name]) == pytest.approx(list(200 * curve["accuracy"]))

    shown = f"{curve[Hits.name].iloc[-1]:.4f}"
    print_status(status(run.path))
    assert shown in capsys.readouterr().out
    print_report(run.report())
    assert capsys.readouterr().out.count(shown) >= 2  # in the headline and in the curve
    page.write_page(run.path, saved := lab.folder / "page.html")
    for html in run._repr_html_(), saved.read_text():
        assert f"{shown}</b>top_1 &lt;b&gt;" in html
        assert "<i>run" not in html
        assert "top_1 <b>" not in html
    html = run._repr_html_()
    assert html.count('aria-label="top_1 &lt;b&gt; against') == html.count("<polyline") == 2


def test_the_operator_sees_which_capability_a_device_lacks(lab, monkeypatch):
    monkeypatch.setattr("fedwatt_common.logs.to_stderr", lambda: None)
    run = fedwatt.simulate(lab.task(simulation={"devices": 10}), lab.folder / "run")
    with closing(sqlite3.connect(run.path / "run.db")) as db, db:
        db.execute("INSERT INTO devices VALUES ('old', 'Pixel 3', 'FR', 'lacks transform.Clip', 0)")
    assert run.report()["incapable"] == [{"device": "old", "state": "lacks transform.Clip"}]
    for name in "status", "report":
        assert "old lacks transform.Clip" in CliRunner().invoke(main, [name, str(run.path)]).output
    view = Watcher(run.path).view()
    assert view.devices.states["lacks transform.Clip"] == 1
    assert b'fedwatt_devices{state="lacks"} 1' in metrics.of_run(view, None)

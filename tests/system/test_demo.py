import json
import os
import re
import signal
from contextlib import closing

import psutil
import pytest

from tests.support.browser import Browser
from tests.support.fleet import BIN, Process, assert_one_message, command, rows_of
from tests.support.gateway import page_files
from tests.support.phones import Phone
from tests.support.waiting import is_gone, until


@pytest.fixture(autouse=True)
def no_software_gpu(monkeypatch):
    """The demo's agents would take CI's emulated GPU, which is far slower than the CPU."""
    monkeypatch.delenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", raising=False)


def test_the_demo_learns_on_its_embedded_broker(tmp_path):
    (tmp_path / "selectors.py").write_text("raise SystemExit('this is not the standard module')")
    result = command("fedwatt", "demo", "--out", "run", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["metrics"]["accuracy"] >= 0.78
    for key in "device_model", "country":
        assert len({device[key] for device in report["devices"]}) >= 4
    assert (tmp_path / "run/model.safetensors").is_file()


@pytest.mark.skipif(not Browser.is_installed(), reason="chromium and chromedriver are not installed")
def test_the_demo_waits_on_loopback_for_a_browser_which_trains_after_one_tap(tmp_path):
    with page_files(), closing(Phone(tmp_path / "profile", [])) as phone:
        arguments = [BIN / "fedwatt", "demo", "--out", tmp_path / "run", "--devices", 2, "--browsers", 1]
        demo = Process(arguments, tmp_path / "log")
        try:
            demo.says("waiting until")
            assert "add --host" in demo.output
            listening = [each for each in psutil.Process(demo.pid).net_connections() if each.status == "LISTEN"]
            assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
            phone.visit(re.search(r"browser-1: (\S+)", demo.output)[1])
            until(lambda: len(rows_of(tmp_path / "run", "SELECT * FROM devices")) == 2)
            phone.sees("fedwatt demo")
            assert not rows_of(tmp_path / "run", "SELECT * FROM sessions")
            phone.tap("Start training")
            demo.ends(timeout_s=240)
            phone.sees("(?i)finished")
        finally:
            demo.kill()
    sessions = rows_of(tmp_path / "run", "SELECT * FROM sessions WHERE device = 'browser-1' ORDER BY started_s")
    assert (sessions[0]["version"], sessions[0]["runtime"][:3], sessions[-1]["outcome"]) == (0, "web", "delivered")
    assert {session["outcome"] for session in sessions[:-1]} == {"accepted"}


def test_the_demo_refuses_options_for_a_page_that_it_cannot_serve(tmp_path):
    assert_one_message(command("fedwatt", "demo", "--host", "127.0.0.1", cwd=tmp_path), "add --browsers")
    assert_one_message(command("fedwatt", "demo", "--browsers", 1, "--host", "0.0.0.0", cwd=tmp_path), "--host")


@pytest.mark.parametrize(
    ("moment", "stop"), [("exporting", signal.SIGINT), ("version 1", signal.SIGINT), ("exporting", signal.SIGKILL)]
)
def test_no_process_outlives_the_demo(tmp_path, moment, stop):
    arguments = [BIN / "fedwatt", "demo", "--out", tmp_path / "run", "--devices", 4]
    demo = Process(arguments, tmp_path / "log", start_new_session=True, env=os.environ | {"TMPDIR": str(tmp_path)})
    try:
        demo.says(moment)
        children = psutil.Process(demo.pid).children(recursive=True)
        assert len(children) >= 5
        os.killpg(demo.pid, stop)  # as a terminal does
        demo.ends(130 if stop == signal.SIGINT else -stop)
        until(lambda: all(map(is_gone, children)), 20)
    finally:
        demo.kill()

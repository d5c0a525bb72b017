import json
import os
import signal

import psutil
import pytest

from tests.support.fleet import BIN, Process, command
from tests.support.waiting import is_gone, until


@pytest.fixture(autouse=True)
def no_software_gpu(monkeypatch):
    """The demo's agents would take CI's emulated GPU, which is far slower than the CPU."""
    monkeypatch.delenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", raising=False)


def test_the_demo_learns_on_its_embedded_broker(tmp_path):
    result = command("fedwatt", "demo", "--out", tmp_path / "run", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["metrics"]["accuracy"] >= 0.78
    for key in "device_model", "country":
        assert len({device[key] for device in report["devices"]}) >= 4
    assert (tmp_path / "run/model.safetensors").is_file()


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

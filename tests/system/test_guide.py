"""docs/your-model.md, followed as written."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.fleet import BIN

GUIDE = (Path(__file__).parents[2] / "docs/your-model.md").read_text()


def test_the_guide_ends_with_a_trained_model(tmp_path, mosquitto):
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", GUIDE, re.DOTALL):
        (tmp_path / name).write_text(text)
    script = "\n".join(
        [f"{sys.executable} data.py", *re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL), "python use.py"]
    )
    env = {"PATH": f"{BIN}:{os.defpath}", "FEDWATT_BROKER": mosquitto.url, "HOME": str(tmp_path)}
    with (tmp_path / "log").open("w") as log:
        shell = subprocess.Popen(
            ["sh", "-ec", script], cwd=tmp_path, env=env, stdout=log, stderr=log, start_new_session=True
        )
    try:
        status = shell.wait(240)
    finally:
        os.killpg(shell.pid, signal.SIGKILL)  # the agents, which stay up
    assert status == 0, (tmp_path / "log").read_text()
    assert "accuracy reached 0.95" in (tmp_path / "log").read_text()

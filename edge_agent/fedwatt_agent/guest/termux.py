"""Termux's API, which is all that Android lets an app ask."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from typing import Any

BATTERY, WIFI = "termux-battery-status", "termux-wifi-connectioninfo"
TIMEOUT_S = 4.0


def is_termux() -> bool:
    return "TERMUX_VERSION" in os.environ or "com.termux" in os.environ.get("PREFIX", "")


def has(program: str) -> bool:
    return shutil.which(program) is not None


def output_of(*command: str) -> str:
    """Empty if it fails or hangs, as Termux's programs do without their app."""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError:
        return ""
    with process:
        try:
            return process.communicate(timeout=TIMEOUT_S)[0]
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)  # it is a script, and its children would pile up
            return ""


def ask(program: str) -> dict[str, Any]:
    try:
        reply = json.loads(output_of(program))
    except ValueError:
        return {}
    return reply if isinstance(reply, dict) else {}

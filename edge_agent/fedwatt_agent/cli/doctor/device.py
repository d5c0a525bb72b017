"""The checks of the device itself, which need no network."""

import math
import os
import platform
import shutil
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from fedwatt_agent.cli.doctor.check import Check
from fedwatt_agent.cli.options import Options
from fedwatt_agent.data.names import checked_tags
from fedwatt_agent.data.tables.sheet import is_sheet
from fedwatt_agent.data.text.records import has_text_column
from fedwatt_agent.device.location import location_notes
from fedwatt_agent.device.memory import MemoryLimits
from fedwatt_agent.eligibility import termux
from fedwatt_agent.eligibility.conditions import ConditionMonitor
from fedwatt_agent.planning.availability import parse_hours
from fedwatt_agent.privacy.account import Account
from fedwatt_agent.privacy.demands import can_mask
from fedwatt_agent.runtimes.errors import UnusableError
from fedwatt_agent.runtimes.preflight import require_safe_import
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import MIN_FREE_BYTES
from fedwatt_agent.training.row_floor import may_have_rows
from fedwatt_agent.training.step_memory import RUNTIME_BYTES
from fedwatt_agent.training.transforms import by_name, load_transform
from fedwatt_power.sensors import jetson
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import DEFAULT_DATASET, Device

_TERMUX_API_FIX = "run `pkg install termux-api`, and install the Termux:API app from where you got Termux"
_IDLE_ON_ANDROID = (
    "Android seldom tells whether the phone is in use, and does not here, so it is not waited for; "
    "--available keeps training to hours when nobody uses it"
)
_PHANTOM_KILLER = (
    "from Android 12, the phantom process killer may end the agent until the next boot; unless you have turned it off, "
    'switch on "Disable child process restrictions" in the developer options (Android 14 and later), or run '
    "`adb shell settings put global settings_enable_monitor_phantom_procs false` (12L and 13); "
    "for Android 12, see docs/how-to/deploy.md"
)


def check_runtime(options: Options) -> Iterator[Check]:
    """Check that a runtime is installed and loads, and whether a Jetson could use its GPU."""
    RuntimeSelection(options.threads, options.runtime, options.provider, options.root)  # raises if not installed
    try:
        require_safe_import(options.root)
    except UnusableError as error:  # only with --runtime executorch; otherwise `RuntimeSelection` has raised it
        yield Check("runtime", "note", f"it trains on ExecuTorch, but cannot score held-out rows: {error}")
        return
    try:
        from fedwatt_agent.runtimes.onnx import installed_providers, version
    except ImportError as error:
        fix = "pkg install python-onnxruntime" if termux.is_termux() else "pip install --force-reinstall onnxruntime"
        status: Literal["note", "fail"] = "note" if find_spec("executorch") else "fail"
        yield Check("runtime", status, f"ONNX Runtime does not load ({error}); run `{fix}`")
        return
    found = f"ONNX Runtime {version()} on {', '.join(installed_providers())}"
    if find_spec("executorch"):
        found += ", and ExecuTorch"
    yield Check("runtime", "ok", f"Python {platform.python_version()}, {found}; {options.threads} threads")
    if (options.root / "etc/nv_tegra_release").exists() and "cuda" not in installed_providers():
        yield Check(
            "gpu",
            "note",
            "this Jetson would train on its CPU; on JetPack 6.1 or newer, deploy/linux/install.sh fixes that",
        )


def check_data(options: Options, name: str, data: Path | None) -> Iterator[Check]:
    if data is None:
        yield Check("data", "note", "not checked; name it in --data")
        return
    if not may_have_rows(data, options.min_rows):
        raise FedwattError(
            f"{data} has fewer than {options.min_rows} rows, so the agent would decline every session; "
            "add rows, or lower --min-rows"
        )
    named = "" if name == DEFAULT_DATASET else f" as the dataset {name!r}"
    yield Check("data", "ok", f"{data} can be read{named}; whether it fits a model shows at its first session")
    if is_sheet(data) and not find_spec("tokenizers") and has_text_column(data):
        yield Check("text", "note", f"{data} has a column 'text'; to train a text model on it, install fedwatt[text]")


def check_tags(options: Options) -> Iterator[Check]:
    if tags := checked_tags(options.tags):
        yield Check("tags", "ok", f"a task may pick it by {', '.join(tags)}")


def check_disk(options: Options, data: Mapping[str, Path]) -> Iterator[Check]:
    """Check that the state folder, or its nearest parent that exists, is writable and has free space."""
    folder = options.state_folder("default", options.name, data)
    nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise FedwattError(f"{nearest}: no folder can be made here; choose another --state")
    free_bytes = shutil.disk_usage(nearest).free
    if free_bytes < MIN_FREE_BYTES:
        raise FedwattError(f"{nearest}: only {free_bytes / 1e6:.0f} MB are free; free some, or choose another --state")
    yield Check("disk", "ok", f"{free_bytes / 1e6:,.0f} MB free in {nearest}; a model may take {options.max_disk_mb:,}")


def check_privacy(options: Options, data: Mapping[str, Path]) -> Iterator[Check]:
    """Show the epsilon that the device has spent, and whether it can mask its updates."""
    demands = options.demands()
    try:
        _, topics, name = options.access.device_route(options.identity, options.name)
    except (FedwattError, OSError):  # the check of the broker reports that
        return
    account = Account(options.state_folder(topics.fleet, name, data))
    limit = "" if demands.max_epsilon is None else f" of {demands.max_epsilon:g}"
    spent = f"epsilon {account.epsilon:.3g}{limit} is spent; runs with differential privacy so far: {len(account.runs)}"
    masking = "it can mask its updates" if can_mask() else "to mask its updates, it needs fedwatt[privacy]"
    yield Check("privacy", "ok", f"{spent}; {masking}")


def check_memory(options: Options) -> Iterator[Check]:
    """Say how much memory a session could take now."""
    room = MemoryLimits(options.max_memory_mb, options.root).room()
    if math.isinf(room.size_bytes):
        yield Check("memory", "note", "this platform does not tell how much is free; set --max-memory-mb")
        return
    found = f"a session could take {room.size_bytes / 1e6:,.0f} MB (limited by {room.limit})"
    if room.size_bytes < RUNTIME_BYTES:
        raise FedwattError(f"{found}, which is too little for any model; free some, or raise the limit")
    yield Check("memory", "ok", found)


def check_power(options: Options) -> Iterator[Check]:
    """Say where the device's energy figures and carbon intensity would come from."""
    description = options.describe()
    is_known = description.sensors or description.device.power.cpu_basis == "profile"
    yield Check("power", "ok" if is_known else "note", f"{description.device.model}: {description.energy_source}")
    standby = description.device.standby
    yield Check("standby", "ok" if standby and standby.basis == "profile" else "note", description.standby_source)
    yield _carbon(description.device)


def _carbon(device: Device) -> Check:
    """Say whose carbon intensity would price the device's energy."""
    country, zone = device.country, device.zone
    priced = f"CO2e is priced at the intensity of {country}" if country else "CO2e is priced at the world average"
    if zone:
        priced = f"zone {zone}; if the coordinator has no figures for it, {priced}"
    if notes := location_notes(country, zone):
        return Check("carbon", "note", "; ".join([priced, *notes]))
    if not country:
        return Check("carbon", "note", f"{priced}; give --country")
    return Check("carbon", "ok", priced)


def check_rails(options: Options) -> Iterator[Check]:
    """Check that this user can read a Jetson's power monitor, the INA3221 chip that measures its supply rails."""
    if options.sensors and jetson.has_monitor(options.root) and not jetson.Ina3221.find(options.root):
        yield Check(
            "rails",
            "note",
            "this user cannot read the board's power rails, so energy is estimated; where only root may read them, "
            "as on JetPack 4, deploy/linux/install.sh opens them to the agent's service",
        )


def check_conditions(options: Options) -> Iterator[Check]:
    """Check the hours in --available, and report whether each training condition holds now."""
    for hours in options.available:
        parse_hours(hours)  # raises if malformed
    monitor = ConditionMonitor(options.conditions())
    if not monitor.conditions:
        yield Check("conditions", "ok", "it trains whenever asked; --require sets conditions")
    elif "cool" not in monitor.conditions:
        yield Check("cool", "note", "it has no heat limit, as --require leaves out cool; add cool to the list")
    for finding in monitor.findings():
        if finding.seen is None and finding.condition == "idle" and termux.is_termux():
            yield Check("idle", "note", _IDLE_ON_ANDROID)
        elif finding.seen is None:
            yield Check(finding.condition, "note", "this platform does not tell, so it is not waited for")
        elif finding.is_unanswered:
            is_from_termux = finding.condition != "unmetered" or termux.has(termux.WIFI)
            fix = _TERMUX_API_FIX if is_from_termux else "check that `nmcli device` answers"
            yield Check(finding.condition, "fail", f"{finding.seen}, so it would wait; if it fails again, {fix}")
        elif finding.obstacle:
            yield Check(finding.condition, "note", f"{finding.seen}, so it would wait; --require sets the conditions")
        else:
            yield Check(finding.condition, "ok", finding.seen)


def check_termux() -> Iterator[Check]:
    """On Android, check for what the agent needs to read the battery, to start at boot and to keep running."""
    if not termux.is_termux():
        return
    if not termux.has(termux.BATTERY):
        yield Check("termux", "note", f"it cannot see its battery or network; {_TERMUX_API_FIX}")
    if not any((Path.home() / ".termux/boot").glob("*fedwatt*")):
        yield Check("boot", "note", "it does not start at boot; install Termux:Boot, and run deploy/termux/install.sh")
    if termux.may_kill_phantom_processes():
        yield Check("android", "note", _PHANTOM_KILLER)


def check_transforms(options: Options) -> Iterator[Check]:
    if installed := by_name(map(load_transform, options.transforms)):
        yield Check("transforms", "ok", f"a task may ask for {', '.join(installed)}")

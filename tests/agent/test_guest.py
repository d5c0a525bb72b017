import json
import time

import pytest

from fedwatt_agent.download import Cache, Downloader
from fedwatt_agent.guest import readings, termux
from fedwatt_agent.guest.manners import Manners, Watch
from fedwatt_agent.runtimes.choice import Choice
from fedwatt_agent.runtimes.errors import UnusableError
from fedwatt_wire.manifest import MANIFEST_FILE, WEIGHTS_FILE
from fedwatt_wire.messages import CHUNK_BYTES, Assign, Blob, Chunk, Recipe
from tests.support.fleet import assert_one_message, command
from tests.support.sysfs import BATTERY, MAINS, RESTING_LAPTOP, SCREEN, ZONE, lay_out, routes


def obstacles(watch):
    return [finding.obstacle for finding in watch.findings() if finding.obstacle]


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def write(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return write


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({f"{BATTERY}/status": "Discharging"}, ["on battery"]),
        ({f"{BATTERY}/status": "Not charging"}, []),
        ({f"{BATTERY}/status": "Unknown", f"{MAINS}/online": 0}, ["on battery"]),
        ({f"{BATTERY}/temp": 415}, ["too warm"]),
        ({f"{ZONE}/temp": 90_000}, ["too warm"]),
        ({f"{ZONE}/temp": "rubbish"}, []),
        ({f"{SCREEN}/dpms": "On"}, ["in use"]),
        ({f"{SCREEN}/status": "", "sys/class/backlight/panel/brightness": 90}, ["in use"]),
        ({"proc/net/route": routes("wwan0")}, ["on a metered network"]),
        ({f"{BATTERY}/scope": "Device", f"{BATTERY}/status": "Discharging", f"{ZONE}/temp": 99_000}, []),  # a mouse's
    ],
)
def test_conditions_from_sysfs(tmp_path, change, expected):
    assert obstacles(Watch(Manners(root=lay_out(tmp_path, RESTING_LAPTOP | change)))) == expected


def test_a_machine_with_no_battery_has_conditions_only_if_told(tmp_path):
    lay_out(tmp_path, {f"{ZONE}/type": "cpu-thermal", f"{ZONE}/temp": 95_000, "proc/net/route": routes("ppp0")})
    assert obstacles(Watch(Manners(root=tmp_path))) == []
    assert obstacles(Watch(Manners(("charging", "unmetered"), root=tmp_path))) == ["on a metered network"]
    assert obstacles(Watch(Manners(max_chip_c=90, root=tmp_path))) == ["too warm"]


def test_a_warm_device_cools_down_before_it_starts_again(tmp_path):
    watch = Watch(Manners(root=lay_out(tmp_path, RESTING_LAPTOP)))
    for tenths_c, is_warm in (395, False), (405, True), (385, True), (365, False), (395, False):
        lay_out(tmp_path, {f"{BATTERY}/temp": tenths_c})
        assert bool(obstacles(watch)) == is_warm


def test_other_programs_count_as_use(tmp_path, monkeypatch):
    monkeypatch.setattr(readings, "LOAD_WINDOW_S", 0)
    monkeypatch.setattr(readings, "FIRST_WINDOW_S", 0)
    load, verdicts = readings.Load(tmp_path), []
    for user, idle in (0, 0), (9000, 1000), (10_000, 10_000):
        lay_out(tmp_path, {"proc/stat": f"cpu {user} 0 0 {idle} 0 0 0 0 0 0"})
        verdicts.append(load.is_busy())
    assert verdicts == [False, True, False]


def test_network_manager_knows_a_hotspot(tmp_path, program):
    program("nmcli", "echo 'yes (guessed)'")
    assert readings.is_metered(lay_out(tmp_path, RESTING_LAPTOP))


def test_real_termux_replies(real_data, tmp_path, program):
    program(termux.BATTERY, f"cat {real_data}/device_samples/termux_battery_2018.json")
    program(termux.WIFI, f"cat {real_data}/device_samples/termux_wifi_off.json")
    assert obstacles(Watch(Manners(root=tmp_path))) == ["on a metered network"]


@pytest.mark.parametrize("script", ["sleep 600 & wait", "echo '[1'", "echo 7", "exit 1"])
def test_a_phone_whose_battery_does_not_answer_does_not_train(tmp_path, program, monkeypatch, script):
    monkeypatch.setattr(termux, "TIMEOUT_S", 0.2)
    program(termux.BATTERY, script)
    assert obstacles(Watch(Manners(root=tmp_path))) == ["its battery does not answer"]


def download(bundle, cache):
    """Return the bytes that it took."""
    files = {blob.sha256: bundle.folder / name for name, blob in bundle.manifest.files.items()}
    files[bundle.manifest_blob.sha256] = bundle.folder / MANIFEST_FILE
    assign = Assign("run", "s", 0, bundle.manifest_blob, bundle.manifest.files[WEIGHTS_FILE], Recipe(), 0, 60)
    downloader, size_bytes = Downloader(assign, cache, Choice(1, "onnx")), 0
    while want := downloader.want(time.monotonic()):
        whole = files[want.sha256].read_bytes()
        for index in want.chunks:
            size_bytes += len(data := whole[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES])
            downloader.accept(Chunk(want.sha256, index, data), time.monotonic())
    assert downloader.is_complete
    return size_bytes


def test_downloads_resume_and_mend_and_old_files_go(tmp_path, exported):
    bundle, cache = exported("fashion_cnn"), Cache(tmp_path)
    (old := cache.path(Blob("ab" * 32, 1))).write_text("of another model")
    download(bundle, cache)
    assert not old.exists()
    path = cache.path(bundle.manifest.files[WEIGHTS_FILE])
    whole = path.read_bytes()
    path.write_bytes(whole[: 90 * CHUNK_BYTES + 5])
    assert download(bundle, cache) == len(whole) - 90 * CHUNK_BYTES
    for torn in b"x" * 9 + whole[9:CHUNK_BYTES], b"x" * 9 + whole[9:]:
        path.write_bytes(torn)
        download(bundle, cache)
        assert path.read_bytes() == whole


def test_a_model_that_does_not_fit_is_not_fetched(tmp_path, exported, monkeypatch):
    with pytest.raises(UnusableError, match=r"needs 1\d MB.*--max-disk-mb"):
        download(exported("fashion_cnn"), Cache(tmp_path, max_disk_mb=10))
    monkeypatch.setattr("fedwatt_agent.download.MIN_FREE_BYTES", 2**60)
    with pytest.raises(UnusableError, match="nearly full"):
        download(exported("fashion_cnn"), Cache(tmp_path))
    assert len(list(tmp_path.iterdir())) == 1


def test_doctor_names_each_fault_with_its_fix(tmp_path):
    root = lay_out(tmp_path, RESTING_LAPTOP | {f"{BATTERY}/status": "Discharging", "a.fedwatt": "{}"})
    options = "--root", root, "--require", "Charging, idle", "--state", root / "state", "--json"
    well = command("fedwatt-agent", "doctor", *options)
    checks = {check["name"]: check for check in json.loads(well.stdout)["checks"]}
    assert (well.returncode, checks["runtime"]["status"], checks["idle"]["status"]) == (0, "ok", "ok")
    assert "on battery" in checks["charging"]["message"]

    ill = command(
        "fedwatt-agent", "doctor", *options, "--data", "gone.npz", "--identity", root / "a.fedwatt", "--country", "Mars"
    )
    failed = {
        check["name"]: check["message"] for check in json.loads(ill.stdout)["checks"] if check["status"] == "fail"
    }
    assert (ill.returncode, failed.keys()) == (1, {"data", "power", "broker"})
    assert "fedwatt enroll" in failed["broker"]
    assert_one_message(command("fedwatt-agent", "doctor", "--require", "asleep"), "charging, idle")

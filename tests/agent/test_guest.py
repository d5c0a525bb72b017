import json

import pytest

from fedwatt_agent.guest import readings, termux
from fedwatt_agent.guest.manners import Manners, Watch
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

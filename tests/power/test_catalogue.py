"""Recent phones and boards by name, and standby power."""

import json
import math
import random
from pathlib import Path

import pytest
from click.testing import CliRunner

from fedwatt_agent.cli.commands import main as agent_main
from fedwatt_agent.cli.options import Options
from fedwatt_agent.device.description import describe_device
from fedwatt_coordinator.simulation.fleet import assign_hardware
from fedwatt_coordinator.task.simulation import Simulation
from fedwatt_power import PowerError, default_profile, find_phone, read_profile
from fedwatt_power.cli.commands import main
from fedwatt_power.devices.boards import find_board
from fedwatt_power.devices.catalogue import known_names
from fedwatt_power.devices.standby import standby_of
from fedwatt_wire.messages import Device, Standby
from fedwatt_wire.schema import from_json, to_json
from tests.support.boards import lay_out
from tests.support.profiles import PHONE, as_xml


def with_device_tree(root, model):
    (root / "proc/device-tree").mkdir(parents=True)
    (root / "proc/device-tree/model").write_text(f"{model}\0")
    return root


@pytest.mark.parametrize(
    ("names", "busy_ma", "awake_ma"),
    [  # the sums of the currents in each public profile, for four busy cores and for none
        (["Pixel 8", "Google Pixel 8 Pro", "husky"], 12.37 + 5.94 + 254.25 + 3.23 + 3 * 116, 10 + 28.6),
        (["Pixel 9", "pixel 9 pro xl", "tokay"], 10.62 + 2.2 + 253.83 + 1.12 + 3 * 124.9, 9.28 + 22.71),
        (["Samsung Galaxy S23 5G", "SM-S911U1", "samsung SM-S911B/DS", "dm1q"], 1139 + 3 * 321, 6.6 + 19.6),
        (["Galaxy S23+", "Galaxy S23 Plus", "sm-s9160"], 1139 + 3 * 321, 7.5 + 19.2),
        (["Galaxy S24", "SM-S921B"], 2367 + 2 * 625 + 516, 8.2 + 23.4),
        (["OnePlus 13"], 0.1 + 2 * 1475 + 2 * 455.2, 6.5 + 15.68),
    ],
)
def test_recent_phones_have_the_watts_of_their_profiles(names, busy_ma, awake_ma):
    for name in names:
        profile = find_phone(name)
        assert profile.cpu.basis == "profile"
        assert profile.figures()["cpu_w"] == pytest.approx(3.8e-3 * (busy_ma + awake_ma))
        assert standby_of(name) == Standby(pytest.approx(3.8e-3 * awake_ma), "profile")


@pytest.mark.parametrize(
    ("name", "same_soc_as"),
    [
        ("Pixel 9a", "Pixel 9"),
        ("SM-G991U", "Galaxy S21 FE"),
        ("SM-S908B", "SM-S901B"),
        ("SM-S921U", "Mi 14 Pro"),
        ("SM-S901U", "OnePlus 10 Pro"),
        ("Galaxy S25 Ultra", "OnePlus 13"),
        ("Pixel 7a", "Pixel 7"),
    ],
)
def test_a_phone_with_no_public_profile_is_imputed_from_its_soc(name, same_soc_as):
    cpu, known = find_phone(name).cpu, find_phone(same_soc_as).cpu
    assert (cpu.watts, cpu.basis) == (known.watts, "imputed")
    assert cpu.spread[0] <= known.spread[0] <= known.spread[1] < cpu.spread[1]


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("Google Pixel 8 Pro (256 GB)", "Pixel 8 Pro"),
        ("Pixel™ 9 5G 12/128GB", "Pixel 9"),
        ("s24 ultra", "Galaxy S24 Ultra"),
        ("Samsung Galaxy S23 5G Dual SIM 1TB", "Galaxy S23"),
        ("Galaxy S24 (SM-S921U1)", "Galaxy S24 Snapdragon"),
        ("OrinNano", "Jetson Orin Nano"),
        ("JetsonXavierNX", "Jetson Xavier NX"),
        ("Jetson Nano Super", "Jetson Orin Nano Super"),
    ],
)
def test_a_name_is_found_as_shops_and_owners_write_it(typed, name):
    assert find_phone(typed) == find_phone(name) is not None


def test_5g_still_tells_models_apart_where_the_soc_differs():
    assert find_phone("Galaxy A52") is not None
    assert find_phone("Galaxy A52 5G") is None


BOARD_NAMES = {
    "Raspberry Pi Zero 2 W": ["Raspberry Pi Zero 2 W Rev 1.0", "pi zero 2w", "rpi-zero2"],
    "Raspberry Pi 3 Model B": ["Raspberry Pi 3 Model B Rev 1.2", "rpi3"],
    "Raspberry Pi 3 Model B+": ["Raspberry Pi 3 Model B Plus Rev 1.3", "Pi 3B+"],
    "Raspberry Pi 4 Model B": ["Raspberry Pi 4 Model B Rev 1.4", "raspberrypi4", "RPi 4B (8 GB)"],
    "Raspberry Pi 400": ["Raspberry Pi 400 Rev 1.0"],
    "Raspberry Pi 5": ["Raspberry Pi 5 Model B Rev 1.0", "pi5"],
    "Raspberry Pi Compute Module 4": ["Raspberry Pi Compute Module 4 Rev 1.1", "Raspberry Pi CM4"],
    "Jetson Nano": ["NVIDIA Jetson Nano Developer Kit", "NVIDIA Jetson Nano 2GB Developer Kit", "jetson-nano"],
    "Jetson TX2": ["quill", "NVIDIA Jetson TX2"],
    "Jetson Xavier NX": ["NVIDIA Jetson Xavier NX Developer Kit"],
    "Jetson AGX Xavier": ["Jetson-AGX", "Jetson Xavier AGX"],
    "Jetson Orin Nano": ["NVIDIA Jetson Orin Nano Developer Kit", "NVIDIA Orin Nano Developer Kit", "orin_nano_8gb"],
    "Jetson Orin Nano Super": ["NVIDIA Jetson Orin Nano Engineering Reference Developer Kit Super"],
    "Jetson Orin NX": ["NVIDIA Orin NX Developer Kit", "NVIDIA® Jetson Orin™ NX 16GB"],
    "Jetson AGX Orin": ["Jetson AGX Orin", "NVIDIA Jetson AGX Orin Developer Kit"],
}


@pytest.mark.parametrize(("board", "names"), BOARD_NAMES.items())
def test_boards_are_found_as_people_and_device_trees_name_them(board, names):
    assert {find_board(name).name for name in (board, *names)} == {board}


@pytest.mark.parametrize(
    "name",
    [
        *("Orange Pi 5", "Banana Pi CM4", "Radxa CM5", "NanoPi R4S", "Jetson", "NVIDIA Jetson AGX Thor"),
        *("Raspberry Pi 4GB", "Raspberry Pi 3 Model A Plus", "Raspberry Pi Zero W Rev 1.1", "Raspberry Pi 2 Model B"),
    ],
)
def test_another_board_is_not_taken_for_a_known_one(name):
    assert find_phone(name) is None


def test_every_listed_name_gives_watts_that_can_be_sent():
    listed = json.loads(CliRunner().invoke(main, ["phones", "--json"]).stdout)
    assert ["Jetson Orin NX"] in listed
    for names in listed:
        profile = find_phone(names[0])
        assert all(find_phone(name) == profile for name in names)
        device = Device(names[0], None, 4, profile.power(), standby=standby_of(names[0]))
        assert from_json(to_json(device), Device) == device
        assert device.standby.watts < profile.figures()["cpu_w"]


def test_any_name_has_standby_watts():
    rng, words = random.Random(0), [word for names in known_names() for word in names[0].split()]
    for _ in range(500):
        name = rng.choice(" -_+/\0").join(rng.choices([*words, "", "\uff18", "İ", "(", "x86_64"], k=rng.randrange(5)))
        standby = standby_of(name)
        assert from_json(to_json(standby), Standby) == standby


@pytest.mark.parametrize(
    ("model", "measured_w"),
    [
        ("Raspberry Pi 4", 1.6),
        ("Raspberry Pi 5", 5),
        ("Jetson AGX Orin", 4.52),
        ("Jetson AGX Orin", 10.37),
        ("Jetson Orin Nano", 2.18),
        ("Orange Pi 5", 1.0),
        ("Linux aarch64", 3.6),
        ("Mac mini", 4.1),
        ("Ampere Altra workstation", 85),
    ],
)
def test_the_standby_ranges_hold_published_measurements(model, measured_w):
    standby = standby_of(model)
    assert standby.basis == "imputed"
    assert standby.watts * standby.spread[0] <= measured_w <= standby.watts * standby.spread[1]


def test_a_board_works_in_show_a_ledger_and_a_simulation(tmp_path):
    name = "Raspberry Pi 5 Model B Rev 1.0"
    [shown] = json.loads(CliRunner().invoke(main, ["show", name, "--json"]).stdout)
    assert (shown["cpu_w"], shown["basis"]["cpu"], shown["standby"]["watts"]) == (13.8, "imputed", 2.8)
    (tmp_path / "log.csv").write_text(f"model,compute_s,cpu_s\n{name},1,4\nJetson Nano,1,0.5\n")
    ledger = json.loads(CliRunner().invoke(main, ["ledger", str(tmp_path / "log.csv"), "--json"]).stdout)
    assert ledger["imputed_j"] == pytest.approx(13.8 + (1.1 + 10) / 2)
    fleet = assign_hardware(Simulation(data=Path("unread"), phones=(name, "Pixel 8")), ["a", "b"], None, 0)
    assert [each.device.power for each in fleet.values()] == [find_phone(name).power(), find_phone("Pixel 8").power()]


def test_show_does_not_take_a_missing_file_for_a_board(tmp_path):
    result = CliRunner().invoke(main, ["show", str(tmp_path / "rpi4.xml")])
    assert (result.exit_code, "No such file" in result.output) == (1, True)


@pytest.mark.parametrize("model", [None, "my robot", "Jetson", "Jetson Orin NX"])
def test_a_jetson_knows_its_board_and_still_reads_its_sensor(tmp_path, model):
    root = with_device_tree(tmp_path, "NVIDIA Orin NX Developer Kit")
    lay_out(root, 5, {"VDD_IN": 8000})
    description = describe_device(4, model, root=root)
    assert len(description.sensors) == 1
    assert description.device.power == find_phone("Jetson Orin NX").power()
    assert description.device.standby == standby_of("Jetson Orin NX") == Standby(5.3, "imputed", (0.6, 2.3))


def test_the_owners_name_for_a_board_comes_before_the_device_trees(tmp_path):
    root = with_device_tree(tmp_path, "NVIDIA Orin Nano Developer Kit")
    assert describe_device(4, "Orin NX", root=root).device.standby.watts == 5.3


def test_a_phones_standby_is_imputed_unless_its_profile_has_idle_currents(tmp_path):
    keys = {key: value for key, value in PHONE.items() if key not in ("cpu.suspend", "cpu.idle", "cpu.awake")}
    (tmp_path / "silent.xml").write_text(as_xml(keys))
    (tmp_path / "stated.xml").write_text(as_xml(keys | {"cpu.suspend": 5, "cpu.idle": 20}))
    assert read_profile(tmp_path / "silent.xml").standby == default_profile().standby
    assert default_profile().standby.basis == "imputed"
    assert describe_device(1, power_profile=tmp_path / "stated.xml").device.standby == Standby(0.095, "profile")


def test_the_owners_standby_watts_come_first():
    device = Options.from_keywords({"device_model": "Jetson Nano", "standby_watts": 6.4}).describe().device
    assert from_json(to_json(device), Device).standby == Standby(6.4, "profile")
    checks = json.loads(CliRunner().invoke(agent_main, ["doctor", "--json", "--standby-watts", "6.4"]).stdout)["checks"]
    assert [check["status"] for check in checks if "6.4 W" in check["message"]] == ["ok"]


@pytest.mark.parametrize("watts", [2, 8])
def test_imputed_standby_is_never_above_the_owners_watts_in_training(watts):
    standby = describe_device(1, "Orin NX", watts=watts).device.standby
    assert (standby.watts, standby.watts * standby.spread[1]) == pytest.approx((min(watts, 5.3), watts))


@pytest.mark.parametrize("standby_w", [0, -1, 1e6, math.nan, 26])
def test_impossible_standby_watts_are_refused(standby_w):
    with pytest.raises(PowerError, match="--standby-watts"):
        describe_device(1, watts=25, standby_watts=standby_w)

import contextlib
import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwatt_power import DEFAULT_POWER, PowerError, find_country, find_phone, read_profile
from fedwatt_power.model import compute_energy_j
from tests.support.fleet import command

PHONE = {
    "cpu.clusters.cores": [2, 2],
    "cpu.suspend": 4,
    "cpu.idle": 6,
    "cpu.active": 20,
    "cpu.cluster_power.cluster0": 2,
    "cpu.cluster_power.cluster1": 10,
    "cpu.core_speeds.cluster0": [300000, 1800000],
    "cpu.core_speeds.cluster1": [800000, 2800000],
    "cpu.core_power.cluster0": [5, 50],
    "cpu.core_power.cluster1": [40, 200],
    "wifi.controller.idle": 1,
    "wifi.controller.rx": 100,
    "wifi.controller.tx": 300,
    "wifi.controller.voltage": 4000,
    "wifi.active": 50,
}


def profile(folder, changes=None, encoding="utf-8"):
    parts = [
        f'<array name="{key}">{"".join(f"<value>{v}</value>" for v in value)}</array>'
        if isinstance(value, list)
        else f'<item name="{key}"> {value} <!-- mA --></item>'
        for key, value in (PHONE | (changes or {})).items()
    ]
    (folder / "p.xml").write_text(f"<device>{''.join(parts)}</device>", encoding)
    return read_profile(folder / "p.xml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_busy_core_is_charged_fastest_first(tmp_path, encoding):
    power = profile(tmp_path, encoding=encoding)
    assert power.cpu_w == pytest.approx([3.8e-3 * ma for ma in (10, 240, 440, 492, 542)])
    assert (power.wifi_rx_w, power.wifi_tx_w, power.cpu_basis, power.findings) == (0.4, 1.2, "profile", ())


@pytest.mark.parametrize(
    "changes",
    [
        {"wifi.controller.voltage": 4},
        {"cpu.core_speeds.cluster1": [2800000, 800000], "cpu.core_power.cluster1": [200, 40]},
        {"cpu.core_speeds.cluster0": [300000, 18000000]},
        {"cpu.core_power.cluster1": [40, 200, ""]},
    ],
)
def test_vendor_habits_change_nothing(tmp_path, changes):
    assert profile(tmp_path, changes) == profile(tmp_path)


@pytest.mark.parametrize("currents_ma", [[0.1], [10, 20, 30], [40, 1e7], [40, "2,5"], []])
def test_an_unusable_table_gives_the_labelled_default(tmp_path, currents_ma):
    power = profile(tmp_path, dict.fromkeys(["cpu.core_power.cluster0", "cpu.core_power.cluster1"], currents_ma))
    assert (power.cpu_w, power.cpu_basis, power.wifi_basis) == (DEFAULT_POWER.cpu_w, "imputed", "profile")
    assert "cpu.core_power" in power.findings[0]


VALUE = st.floats() | st.integers(-1, 5000) | st.sampled_from(["", "x"])


@given(st.dictionaries(st.sampled_from(sorted(PHONE)), VALUE | st.lists(VALUE, max_size=3), max_size=4))
def test_no_profile_gives_zero_or_absurd_watts(tmp_path_factory, changes):
    with contextlib.suppress(PowerError):
        power = profile(tmp_path_factory.getbasetemp(), changes)
        assert all(0 < watts < 10_000 for watts in (*power.cpu_w, power.wifi_rx_w, power.wifi_tx_w))
        assert list(power.cpu_w) == sorted(power.cpu_w)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('<!DOCTYPE device [<!ENTITY a "1">]><device><item name="cpu.idle">&a;</item></device>', "entities"),
        ("<html/>", "<device>"),
        ("", "XML"),
        ("<device>" + "<a>" * 10_000, "XML"),
        (" " * 2**21, "bytes"),
    ],
    ids=range(5),
)
def test_a_file_that_is_no_profile_is_refused(tmp_path, content, message):
    (tmp_path / "p.xml").write_text(content)
    with pytest.raises(PowerError, match=f"p.xml: .*{message}"):
        read_profile(tmp_path / "p.xml")


def test_real_profiles_agree_with_the_table_or_are_labelled(real_data):
    folder, agreed = real_data / "power_profiles", 0
    for row in csv.DictReader((folder / "expected.tsv").read_text().splitlines(), delimiter="\t"):
        if "binary_axml" in row["flags"] or "currents_reversed" in row["flags"]:
            continue
        power = read_profile(folder / row["file"])
        if power.cpu_basis == "profile":
            assert power.cpu_w[1] - power.cpu_w[0] == pytest.approx(3.8e-3 * float(row["big_ma"]), rel=0.02), row
            agreed += 1
        else:
            assert row["dialect"] != "core_power" or not row["big_ma"], row
    assert agreed > 100


def test_pixel_3(real_data):
    file = real_data / "power_profiles/google_blueline.xml"
    assert read_profile(file) == find_phone("Google PIXEL-3")
    [shown] = json.loads(command("fedwatt-power", "show", file, "--json").stdout)
    assert shown["cpu_w"] == pytest.approx(4.0, abs=0.05)


@pytest.mark.parametrize(("cpu_s", "energy_j"), [(0, 1), (5, 6), (10, 11), (15, 13.5), (40, 26)])
def test_compute_energy_follows_the_curve(cpu_s, energy_j):
    assert compute_energy_j([0.1, 1.1, 1.6], 10, cpu_s) == pytest.approx(energy_j)


@pytest.mark.parametrize("spelling", ["GB", "gbr", "uk", " united  KINGDOM "])
def test_country_spellings(spelling):
    assert find_country(spelling).code == "GB"

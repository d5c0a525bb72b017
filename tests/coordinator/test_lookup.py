"""Watts and countries for devices that state none, and the summary that the page shows."""

import json
from contextlib import closing

import pytest

from fedwatt.connection import coordinating
from fedwatt_agent.cli.access import Access
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.serving import SERVING_FILE, describing, read_serving
from fedwatt_coordinator.service.lookup import priced
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.service.summary import summary_of
from fedwatt_coordinator.task.privacy import Privacy
from fedwatt_coordinator.task.settings import Task
from fedwatt_power import default_profile, find_phone
from fedwatt_power.devices.machines import PC
from fedwatt_wire.envelope import decode
from fedwatt_wire.messages import Compression
from fedwatt_wire.schema import SchemaError, to_json
from tests.support.brokers import free_port


def stated(**device):
    return priced(decode("hello", json.dumps({"device": {"threads": 2, **device}}).encode()).device)


@pytest.mark.parametrize(
    ("model", "hardware"),
    [("SM-S921B", find_phone("Galaxy S24")), ("", default_profile()), ("K", default_profile()), ("macOS desktop", PC)],
)
def test_watts_follow_from_the_model(model, hardware):
    assert stated(model=model).power == hardware.power("wifi")


@pytest.mark.parametrize(
    ("time_zone", "country"),
    [
        *[("Europe/Oslo", "NO"), ("Europe/Kiev", "UA"), ("Asia/Saigon", "VN"), ("Africa/Asmera", "ER")],
        *[("Pacific/Truk", "FM"), ("UTC", None), ("../zone.tab", None)],
    ],
)
def test_the_country_follows_from_the_time_zone_unless_it_is_stated(time_zone, country):
    assert stated(time_zone=time_zone).country == country
    assert stated(time_zone=time_zone, country="KE").country == "KE"


@pytest.mark.parametrize("device", [{"threads": 2, "power": {}}, {"threads": 0}, [], "phone", None])
def test_a_faulty_description_is_still_refused(device):
    with pytest.raises(SchemaError):
        decode("hello", json.dumps({"device": device}).encode())


def test_the_summary_says_what_is_sent_and_what_a_browser_lacks(tmp_path, mlp_bundle):
    def summary(name, **keys):
        with closing(ServedRun(Task(str(mlp_bundle.folder), **keys), tmp_path / name)) as run:
            return summary_of(run)

    plain, packed = summary("plain"), summary("packed", compression=Compression("fp16"))
    assert plain.upload_bytes == plain.download_bytes == (mlp_bundle.folder / "weights.bin").stat().st_size
    assert packed.upload_bytes < plain.upload_bytes < plain.first_download_bytes
    assert (plain.privacy, plain.lacks) == (None, ())
    noised = summary("noised", privacy=Privacy(epsilon=2))
    assert "epsilon 2" in noised.privacy
    assert set(noised.sends) < set(plain.sends)
    masked = summary("masked", privacy=Privacy(masking=True, keepers=(f"north:{'ab' * 32}",)))
    assert masked.lacks == ("privacy.masking",)


def test_the_summary_of_a_coordinator_that_was_killed_is_not_shown_under_the_next(tmp_path, mlp_bundle):
    folder = FleetFolder(tmp_path / "fleet")
    folder.init("default", ["localhost"], 8883, None)
    with closing(ServedRun(Task(str(mlp_bundle.folder)), tmp_path / "run")) as run:
        (folder.path / SERVING_FILE).write_text(to_json(summary_of(run)))
    with coordinating(Access(f"mqtts://127.0.0.1:{free_port()}", None, None, None, None, 60, False), folder.path):
        assert read_serving(folder.path) is None


def test_a_summary_that_cannot_be_written_does_not_stop_the_run(tmp_path, mlp_bundle, caplog):
    with closing(ServedRun(Task(str(mlp_bundle.folder)), tmp_path / "run")) as run:
        (tmp_path / SERVING_FILE).mkdir()
        with describing(tmp_path / SERVING_FILE, summary_of(run)):
            assert "cannot describe this task" in caplog.text

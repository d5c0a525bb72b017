"""Watts and countries for devices that state none, and the summary that the page shows."""

import json
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from fedwatt_coordinator.fleet.serving import SERVING_FOLDER, SUMMARY_FILE, describing, read_serving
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


def test_a_browser_is_shown_its_live_tasks_in_the_order_in_which_it_would_be_called(tmp_path, mlp_bundle):
    folder = tmp_path / SERVING_FOLDER
    with closing(ServedRun(Task(str(mlp_bundle.folder)), tmp_path / "run")) as run:
        summary = summary_of(run)
    tasks = {
        "masked": {"priority": 9, "lacks": ("privacy.masking",)},
        "old": {},
        "new": {},
        "tagged": {"priority": 1, "tags": ("lab",)},
        "photos": {"dataset": "photos"},
    }
    (folder / "killed").mkdir(parents=True)
    (folder / "killed" / SUMMARY_FILE).write_text(to_json(summary))
    assert read_serving(tmp_path, "default", ()) == []
    with ExitStack() as stack:
        for name, keys in tasks.items():
            stack.enter_context(describing(folder, replace(summary, name=name, **keys)))
        assert [each.name for each in read_serving(tmp_path, "default", ["lab"])] == ["tagged", "old", "new", "masked"]
        assert [each.name for each in read_serving(tmp_path, "photos", ())] == ["photos"]
    assert not any(folder.iterdir())


def test_a_summary_that_cannot_be_written_does_not_stop_the_run(tmp_path, mlp_bundle, caplog):
    with closing(ServedRun(Task(str(mlp_bundle.folder)), tmp_path / "run")) as run:
        (tmp_path / SERVING_FOLDER).touch()
        with describing(tmp_path / SERVING_FOLDER, summary_of(run)):
            assert "cannot describe this task" in caplog.text

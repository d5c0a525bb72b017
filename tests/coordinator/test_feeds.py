"""A live feed prices a served run, and a failing one only changes its labels. All requests go to a local stand-in."""

import json
import socket
import ssl
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime, timezone
from email.utils import formatdate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.feeds import client, feed
from fedwatt_coordinator.feeds.client import Client, FeedError
from fedwatt_coordinator.feeds.electricity_maps import ElectricityMaps, hourly_readings
from fedwatt_coordinator.feeds.neso import Neso, national_readings, regional_readings
from fedwatt_coordinator.fleet.authority import Authority
from fedwatt_coordinator.planning import scheduler
from fedwatt_coordinator.planning.calendar import Calendar
from fedwatt_coordinator.planning.days import day_goals
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.service import revisions
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.task.settings import Task
from fedwatt_power import find_country
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import Hello, Usage
from tests.support.feeds import DAY_S, TOKEN, standing_in
from tests.support.fleet import rows_of
from tests.support.samples import DEVICE
from tests.support.waiting import until

MAPS = "electricity_maps"
FAILED, WAITING = "yearly mean, as the feed failed", "yearly mean, as the feed had not answered"
UNCOVERED = "yearly mean, as the feed lacks the place"
GB_MEAN, US_MEAN = find_country("GB").g_per_kwh, find_country("US").g_per_kwh


@pytest.fixture(autouse=True)
def service(monkeypatch):
    monkeypatch.setattr(feed, "SPACING_S", 0)
    monkeypatch.setattr(revisions, "REWRITE_EVERY_S", 0)
    with standing_in(monkeypatch) as server:
        yield server


@pytest.fixture
def serving(mlp_bundle, tmp_path):
    def open_run(name, carbon=None, **keys):
        task = Task(str(mlp_bundle.folder), carbon={"feed": name} | (carbon or {}), **keys)
        return closing(ServedRun(task, tmp_path / "run"))

    return open_run


def train(run, country, zone=None, ago_s=0):
    """Add a finished session that used 1 kWh."""
    name = f"s{time.monotonic_ns()}"
    run.db.add_session(Lease(name, "a", 0, 0, 0, 1), time.time() - ago_s)
    usage = Usage(compute_s=10, measured_compute_j=3.6e6)
    run.record(name, replace(DEVICE, country=country, zone=zone), usage, "completed")
    run.db.settle(name, "accepted", "")


def priced(run):
    rows = rows_of(run.folder.path, "SELECT * FROM sessions ORDER BY rowid")
    return [(pytest.approx(row["co2e_g"]), row["intensity_source"]) for row in rows]


def live(run):
    run.prices.refresh()
    run.db.commit()
    return priced(run)


def test_neso_prices_even_a_run_that_ends_before_its_first_reply(serving, service, caplog):
    service.forecast = lambda region, unix_s: {0: 200, 1: 0, 13: 130}[region]
    service.actual_until_s -= 1800
    with serving("neso") as run:
        train(run, "GB", ago_s=7200)
        for place in ("GB", None), ("GB", "london"), (None, "North Scotland"), ("GB", "13"), ("GB", "Atlantis"):
            train(run, *place)
        train(run, "US", "London")
        run.finish("done")
    assert priced(run) == [
        (180, "NESO actual"),
        (200, "NESO forecast"),
        *[(value, "NESO regional forecast") for value in (130, 0, 130)],
        (200, "NESO forecast, for the whole country"),
        (US_MEAN, UNCOVERED),
    ]
    assert summarise(run.folder.path)["co2e_g"]["client_compute"] == pytest.approx(840 + US_MEAN)
    assert [caplog.text.count(name) for name in ("Atlantis", "'London' of US", "london")] == [1, 1, 0]
    assert not any("auth-token" in headers for headers in service.headers)


def test_electricity_maps_prices_by_zone_and_else_by_country(serving, service, caplog):
    with serving(MAPS) as run:
        for place in (None, "us-cal-ciso"), ("FR", None), ("US", "US-NOWHERE"), ("US", "FR"), ("US", "../x?zone=FR"):
            train(run, *place)
        run.finish("done")
    whole = (400, "Electricity Maps, for the whole country")
    assert priced(run) == [(250, "Electricity Maps"), (30, "Electricity Maps"), whole, whole, whole]
    keys = "US-CAL-CISO", "FR", "US-NOWHERE", "US", "US-FR", "US-X-ZONE-FR"
    asked = "/v4/carbon-intensity/history?zone={}&disableCallerLookup=true"
    assert sorted(service.requests) == sorted(map(asked.format, keys))
    assert "US-NOWHERE (HTTP 404" in caplog.text


@pytest.mark.parametrize(
    ("change", "label"),
    [({"is_estimated": True}, "Electricity Maps estimate"), ({"lag_s": 3600}, "Electricity Maps, carried forward")],
)
def test_a_figure_that_is_not_measured_says_so(serving, service, change, label):
    vars(service).update(change)
    with serving(MAPS) as run:
        train(run, "FR")
        run.finish("done")
    assert priced(run) == [(30, label)]


@pytest.mark.parametrize(
    ("country", "zone", "at_maps", "at_neso"),
    [
        ("US", "cal ciso", "US-CAL-CISO", None),
        ("US", "US_CAL_CISO", "US-CAL-CISO", None),
        ("SE", "se3", "SE-SE3", None),
        ("US", "CA", "US-CA", None),
        (None, "de", "DE", None),
        (None, "Georgia", None, None),
        ("GB", "United Kingdom", "GB", "GB"),
        ("GB", "UK-London", "GB-LONDON", "London"),
        (None, "north wales", None, "North Wales & Merseyside"),
        ("JP", "東京", None, None),
    ],
)
def test_a_zone_is_spelt_as_freely_as_for_a_series(country, zone, at_maps, at_neso):
    assert ElectricityMaps(with_forecasts=False).area_of(country, zone) == at_maps
    assert Neso().area_of(country, zone) == at_neso


def test_a_resumed_run_fills_an_old_gap_although_new_sessions_come_first(serving, service):
    service.fault = 503, {}, b""
    with serving("neso") as run:
        train(run, "GB", ago_s=3 * DAY_S)
        run.finish("done")
    service.fault, service.requests = None, []
    with serving("neso") as run:
        train(run, "GB")
        until(lambda: service.requests)
        run.finish("done")
    assert priced(run)[0] == (180, "NESO actual")


def test_a_large_revision_is_made_in_parts_while_the_run_trains(serving, service, monkeypatch):
    monkeypatch.setattr(revisions, "MAX_AT_ONCE", 2)
    with serving("neso") as run:
        service.is_open.clear()
        for _ in range(5):
            train(run, "GB", ago_s=7200)
        service.is_open.set()
        until(lambda: not run.prices.awaits_feed([]))
        assert [live(run).count((180, "NESO actual")) for _ in range(3)] == [2, 4, 5]


def test_the_feed_outlives_an_unforeseen_error(serving, monkeypatch, caplog):
    monkeypatch.setattr(feed, "FIRST_RETRY_S", 0.01)
    with serving("neso") as run:
        with monkeypatch.context() as broken:
            broken.setattr(Neso, "fetch", lambda *arguments: {}[TOKEN])
            train(run, "GB", ago_s=7200)
            until(lambda: live(run) == [(GB_MEAN, FAILED)])
        until(lambda: live(run) == [(180, "NESO actual")])
    assert ("KeyError" in caplog.text, TOKEN in caplog.text) == (True, False)


@pytest.mark.parametrize(
    ("is_trusted", "host", "works"),
    [(True, "127.0.0.1", True), (False, "127.0.0.1", False), (True, "localhost", False)],
)
def test_https_sends_the_token_only_to_a_verified_host(serving, monkeypatch, tmp_path, caplog, is_trusted, host, works):
    authority, tls = Authority.create("feed"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (tmp_path / "server.pem").write_bytes(authority.issue("server", [host]).pem())
    tls.load_cert_chain(tmp_path / "server.pem")
    (tmp_path / "trusted.pem").write_bytes((authority if is_trusted else Authority.create("other")).pem())
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "trusted.pem"))
    monkeypatch.setenv("no_proxy", "*")
    with standing_in(monkeypatch, tls) as secure, serving(MAPS) as run:
        train(run, "US")
        run.finish("done")
    assert priced(run) == [(400, "Electricity Maps") if works else (US_MEAN, FAILED)]
    assert [headers["auth-token"] for headers in secure.headers] == ([TOKEN] if works else [])
    assert ("certificate verify failed" in caplog.text) != works


def test_headers_that_never_end_time_out(monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT_S", 0.2)
    is_over = threading.Event()

    def trickle():
        with suppress(OSError), server.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\nX: ")
            for _ in range(500):
                if is_over.wait(0.02):
                    return
                connection.sendall(b"x")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=trickle, daemon=True).start()
        with pytest.raises(FeedError, match="no reply within"):
            Client(f"http://127.0.0.1:{server.getsockname()[1]}").get("intensity")
        is_over.set()


def test_sessions_do_not_wait_and_readers_are_told_only_of_real_changes(serving, service):
    service.is_open.clear()
    with serving("neso") as run:
        train(run, "GB", ago_s=7200)
        assert live(run) == [(GB_MEAN, WAITING)]
        before = run.db.run()["revision"]
        service.is_open.set()
        until(lambda: live(run) == [(180, "NESO actual")])
        assert run.db.sessions_co2e_g == run.db.logged_co2e_g == pytest.approx(180)
        train(run, "GB")
        run.finish("done")
    assert rows_of(run.folder.path, "SELECT revision FROM run")[0]["revision"] == before + 1


def test_an_outage_is_labelled_and_then_filled_from_history(serving, service, monkeypatch, caplog):
    monkeypatch.setattr(feed, "FIRST_RETRY_S", 0.01)
    service.fault = 503, {}, b""
    with serving("neso") as run:
        train(run, "GB", ago_s=3 * DAY_S)
        until(lambda: live(run) == [(GB_MEAN, FAILED)] and len(service.requests) >= 3)
        service.fault = None
        until(lambda: live(run) == [(180, "NESO actual")])
    assert caplog.text.count("HTTP 503") == 1


def test_serving_again_replaces_forecasts_but_a_failure_then_loses_nothing(serving, service):
    service.actual_until_s = 0
    with serving("neso") as run:
        train(run, "GB", ago_s=7200)
        run.finish("done")
    service.actual_until_s = time.time()
    for service.fault, expected in ((500, {}, b""), (200, "NESO forecast")), (None, (180, "NESO actual")):
        with serving("neso") as run:
            run.finish("done")
        assert priced(run) == [expected]


@pytest.mark.parametrize(
    ("endpoints", "old"), [({"past-range"}, (400, "Electricity Maps")), (set(), (US_MEAN, FAILED))]
)
def test_a_gap_older_than_a_day_is_filled_if_the_plan_allows(serving, service, endpoints, old):
    service.endpoints = {"history"} | endpoints
    with serving(MAPS) as run:
        train(run, "US", ago_s=8.9 * DAY_S)
        train(run, "US")
        run.finish("done")
    assert priced(run) == [old, (400, "Electricity Maps")]


def reply(**changes):
    hour = {"carbonIntensity": 100, "datetime": time.strftime("%Y-%m-%dT%H:00:00.000Z", time.gmtime())}
    return json.dumps({"zone": changes.pop("zone", "US"), "history": [hour | changes]}).encode()


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        *[(status, TOKEN.encode(), f"HTTP {status}") for status in (302, 400, 401, 403, 404, 429, 500, 503)],
        (200, b"<html>" + TOKEN.encode(), "not JSON"),
        pytest.param(200, b"[" * 200_000, "not JSON", id="deep"),
        pytest.param(200, b" " * (client.MAX_REPLY_BYTES + 1), "over 4 MiB", id="long"),
        (200, b"null", "names no zone"),
        (200, {"zone": "DE"}, "another zone"),
        (200, {"emissionFactorType": "direct"}, "no usable value"),
        *[(200, {"carbonIntensity": value}, "no usable value") for value in (None, -1, 1e9, float("nan"), "9", True)],
    ],
)
def test_a_bad_reply_gives_a_label_and_a_cause_but_never_the_token(serving, service, caplog, status, body, cause):
    service.fault = status, {"Location": f"{service.url}/elsewhere"}, reply(**body) if isinstance(body, dict) else body
    with serving(MAPS) as run:
        train(run, "US")
        run.finish("done")
    assert priced(run) == [(US_MEAN, FAILED)]
    assert cause in caplog.text
    assert len(service.requests) == 1
    assert TOKEN not in caplog.text
    assert not any(TOKEN.encode() in path.read_bytes() for path in run.folder.path.rglob("*") if path.is_file())


def test_a_silent_service_times_out(service, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT_S", 0.05)
    service.is_open.clear()
    with pytest.raises(FeedError, match="no reply within"):
        Client(service.url).get("intensity")


@pytest.mark.parametrize("header", [lambda: "600", lambda: formatdate(time.time() + 600, usegmt=True)])
def test_retry_after_holds_back_every_place(serving, service, monkeypatch, header):
    monkeypatch.setattr(feed, "FIRST_RETRY_S", 0.001)
    service.fault = 429, {"Retry-After": header()}, b""
    with serving(MAPS) as run:
        for country in "US", "FR":
            train(run, country)
        until(lambda: [label for _, label in live(run)] == [FAILED] * 2)
        time.sleep(0.1)  # long enough for several retries, were the header ignored
    assert len(service.requests) == 1


def test_devices_cannot_make_it_ask_for_any_number_of_zones(serving, service, monkeypatch):
    monkeypatch.setattr(feed, "MAX_AREAS", 3)
    with serving(MAPS) as run:
        for number in range(30):
            train(run, "US", f"US-Z{number}")
        train(run, "FR")
        run.finish("done")
    assert [grams for grams, _ in priced(run)] == [400] * 30 + [30]
    assert len(service.requests) == 5


@pytest.mark.parametrize("token", ["", f"{TOKEN}\nHost: x", f"Bearer {TOKEN}"])
def test_an_unusable_token_is_refused_before_the_run_begins(serving, monkeypatch, tmp_path, token):
    monkeypatch.setenv("FEDWATT_ELECTRICITY_MAPS_TOKEN", token)
    with pytest.raises(FedwattError, match="FEDWATT_ELECTRICITY_MAPS_TOKEN") as error:
        serving(MAPS)
    assert TOKEN not in str(error.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "url", ["http://feed.invalid", "ftp://localhost", "https://a:b@localhost", "localhost", "http://["]
)
def test_an_unsafe_address_is_refused_without_a_request(monkeypatch, url):
    monkeypatch.setenv("FEDWATT_NESO_URL", url)
    with pytest.raises(FedwattError, match="FEDWATT_NESO_URL is not a safe address"):
        client.base_url("FEDWATT_NESO_URL", "")


def test_plain_http_does_not_go_through_a_proxy(service, monkeypatch):
    with standing_in(monkeypatch) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        Client(service.url, {"auth-token": TOKEN}).get("v4/carbon-intensity/history", zone="FR")
    assert (len(service.requests), proxy.requests) == (1, [])


@pytest.mark.parametrize("hours", [-48, -47.99, -1, 0, 23.99, 24])
def test_neso_is_asked_in_two_parts_around_new_year(hours):
    now_s = datetime(2025, 1, 1, tzinfo=timezone.utc).timestamp() + hours * 3600
    slots = {slot for part in Neso().fetch("London", now_s - DAY_S, now_s) for slot in part}
    assert slots >= set(range(int(now_s // 1800) - 48, int(now_s // 1800) + 96))


def test_a_zones_value_goes_before_a_countrys_and_a_series_before_the_feed(serving, tmp_path):
    now_s = int(time.time())
    (tmp_path / "us.csv").write_text(f"time,g_per_kwh\n{now_s - 3600},555\n{now_s + 3600},555\n")
    with serving(MAPS, {"intensity": f"US={tmp_path}/us.csv"}) as run:
        for zone in None, "US-CAL-CISO", "US-NOWHERE":
            train(run, "US", zone)
        run.finish("done")
    assert priced(run) == [(555, None), (250, "Electricity Maps"), (555, "time series, for the whole country")]


@pytest.mark.parametrize(("name", "country"), [("neso", "GB"), (MAPS, "FR")])
def test_a_plan_waits_for_the_forecast_and_follows_it(serving, service, monkeypatch, name, country):
    monkeypatch.setattr(scheduler, "GATHER_S", 0)
    start_s = time.time() // 3600 * 3600
    service.forecast = lambda place, unix_s: 20 if start_s + 5 * 3600 <= unix_s < start_s + 7 * 3600 else 300
    service.is_open.clear()
    with serving(name, schedule={}) as run:
        device, events = replace(DEVICE, country=country), []
        planner = scheduler.Scheduler(run, {"a": device}, events.append, Calendar())
        assert not planner.admits("a", Hello(device))
        assert (planner.tick(), events) == ([], [])
        service.is_open.set()
        until(planner.tick)
        [day] = day_goals(run.task, run.prices, [device], 1, start_s, [0.0] * 48).values()
    assert day.g_per_kwh[4:] == (300,) * 6 + (20,) * 4 + (300,) * 34


def test_only_a_served_task_that_asks_contacts_the_feed(serving, service, lab):
    with serving(None) as run:
        train(run, "GB")
        run.finish("done")
    assert priced(run) == [(GB_MEAN, None)]
    plain = lab.simulate(simulation={"devices": 4, "countries": "GB"})
    with_feed = lab.simulate(lab.run.name, simulation={"devices": 4, "countries": "GB"}, carbon={"feed": "neso"})
    assert with_feed["co2e_g"] == plain["co2e_g"] == summarise(lab.run, method="android")["co2e_g"]
    with pytest.raises(FedwattError, match=r"simulation does not use carbon\.feed"):
        lab.simulate(carbon={"feed": "neso"}, schedule={"window_hours": 2})
    assert not service.requests


KEYS = ["data", "from", "intensity", "actual", "forecast", "history", "datetime", "carbonIntensity", "regionid"]
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.datetimes().map(datetime.isoformat)
JSON = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS), inner), max_leaves=8)


@given(JSON, LEAVES, LEAVES)
def test_any_reply_gives_only_possible_values(anything, when, value):
    periods = [anything, {"from": when, "intensity": {"actual": value, "forecast": anything}}]
    hours = [anything, {"datetime": when, "carbonIntensity": value}]
    found = [national_readings(anything), national_readings({"data": periods}), regional_readings(anything, 1)]
    found.append(regional_readings({"data": [{"regionid": 1, "data": periods}]}, 1))
    found.append(hourly_readings({"zone": "FR", "history": hours}, "history", "FR"))
    with suppress(FeedError):
        found.append(hourly_readings(anything, "history", "FR"))
    assert all(0 <= reading.g_per_kwh <= 5000 for readings in found for reading in readings.values())

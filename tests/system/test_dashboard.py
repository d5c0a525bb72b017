"""The dashboard in headless Chromium, and the endpoints beside it."""

import http.client
import json
import os
import re
import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.coordinator.test_schedule import write_grid
from tests.support.fleet import assert_one_message, command
from tests.support.samples import blobs
from tests.support.sysfs import BATTERY, RESTING_LAPTOP, lay_out
from tests.support.waiting import until

MARKUP = "</td><img src=x onerror=document.title='owned'> {{7*7}} a/b#c=1"
OFFLINE = [f"--disable-{part}" for part in ("gpu", "quic", "background-networking", "component-update", "sync")]


@pytest.fixture
def browser(tmp_path):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not program or not driver:
        pytest.skip("chromium and chromedriver are not installed")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (
        "--headless",
        f"--user-data-dir={tmp_path}/profile",
        "--no-first-run",
        *OFFLINE,
        *["--no-sandbox"] * (os.geteuid() == 0),
    ):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    # With the driver named, Selenium downloads nothing and reports nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        opened.set_window_size(1200, 900)
        yield opened


def text_of(browser, selector):
    return browser.execute_script("return document.querySelector(arguments[0])?.innerText ?? ''", selector)


def count_of(browser, selector):
    return browser.execute_script("return document.querySelectorAll(arguments[0]).length", selector)


def fetch(port, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as reply:
        return reply.status, reply.read().decode()


def test_the_live_page_follows_a_run_and_a_device_that_is_unplugged(fleet, mosquitto, browser):
    root = lay_out(fleet.folder / "laptop", RESTING_LAPTOP)
    for name, seed in ("a", 0), ("laptop", 1), ("test", 2):
        fleet.data(name, *blobs(100, seed))
    work = {"local": {"steps": 2000, "lr": 0.001}, "devices": {"laptop": {"steps": 10**9}}}
    fleet.task(
        **work, server={"mode": "async", "aggregation_goal": 1, "max_staleness": 10**6}, stop={"max_versions": 10**6}
    )
    fleet.agent("a", "--device-model", MARKUP, "--country", "FR")
    laptop = fleet.agent("laptop", "--root", root, "--require", "charging")
    coordinator = fleet.serve("--dashboard", "127.0.0.1:0")
    coordinator.says("version 2")
    port = int(re.search(r"dashboard is at http://127\.0\.0\.1:(\d+)/", coordinator.output)[1])

    browser.get(f"http://127.0.0.1:{port}/")
    shown = int(text_of(browser, "#version"))
    until(lambda: int(text_of(browser, "#version")) > shown)
    until(lambda: re.search(r"laptop\s+training", text_of(browser, "#devices")))
    until(lambda: "training on" in laptop.output)
    lay_out(root, {f"{BATTERY}/status": "Discharging"})
    laptop.says("stopping the session: on battery")
    until(lambda: "idle: on battery" in text_of(browser, "#devices"))
    [session] = fleet.sessions("laptop")
    assert (session["outcome"], session["detail"], session["imputed"]) == ("dropped", "on battery", 0)
    assert MARKUP in text_of(browser, "#devices")
    assert (browser.title, count_of(browser, "img")) == ("fedwatt: run", 0)
    assert count_of(browser, "svg.curve polyline") == 2
    assert count_of(browser, "#timeline rect.compute") > 1
    assert "France" in text_of(browser, "#carbon")
    assert "At its recent pace" in text_of(browser, "#budget")
    assert browser.get_log("browser") == []

    families = text_string_to_metric_families(fetch(port, "/metrics")[1])
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert samples["fedwatt_version",] == samples["fedwatt_sessions", "accepted"] > shown
    assert samples["fedwatt_devices", "idle"] == samples["fedwatt_broker_connected",] == 1
    assert samples["fedwatt_co2e_grams", "client_compute"] > 0
    assert fetch(port, "/", "POST")[0] == 405
    assert fetch(port, "/run.db")[0] == 404
    assert fetch(port, "/", Host="rebound.example")[0] == 403
    assert fetch(port, "/healthz")[0] == 200
    doctor = command("fedwatt-agent", "doctor", "--broker", fleet.url, "--json")
    assert {"name": "coordinator", "status": "ok"}.items() <= json.loads(doctor.stdout)["checks"][-1].items()
    mosquitto.kill()
    until(lambda: fetch(port, "/healthz")[0] == 503)
    coordinator.terminate()
    coordinator.ends(130)
    until(lambda: browser.execute_script("return !document.getElementById('stale').hidden"))


def test_the_file_shows_the_same_and_loads_nothing(lab, browser):
    write_grid(lab.folder / "grid.csv", {2, 3, 4})
    simulation = {"devices": 60, "countries": ["FR", "IN"], "dropout": 0.2}
    keys = {"schedule": {}, "carbon": {"intensity": "grid.csv"}, "stop": {"max_versions": 20, "max_co2e_g": 50}}
    report = lab.simulate(simulation=simulation, **keys)
    page = lab.folder / "run.html"
    assert command("fedwatt", "report", lab.run, "--html", page).returncode == 0
    browser.get(page.as_uri())
    assert text_of(browser, "#accuracy") == f"{report['metrics']['accuracy']:.4f}"
    assert float(text_of(browser, "#co2e").split()[0]) == pytest.approx(report["co2e_g"]["total"], rel=0.01)
    assert "simulated" in text_of(browser, "#state")
    assert count_of(browser, "#schedule rect") == 48 * len(report["schedule"]) > 0
    assert count_of(browser, "#timeline rect.upload") > 0
    assert "it dropped out" in text_of(browser, "#problems")
    assert "of 50" in text_of(browser, "#budget")
    assert count_of(browser, "script, [src], link:not([href^='data:'])") == 0
    assert browser.get_log("browser") == []
    browser.set_window_size(500, 900)
    assert browser.execute_script("return document.body.scrollWidth <= innerWidth")


def test_a_run_that_has_only_begun_has_a_page_and_bad_options_a_message(fleet):
    fleet.task()
    coordinator = fleet.serve("--dashboard", "0")
    coordinator.says("version 0")
    port = int(re.search(r"http://127\.0\.0\.1:(\d+)/", coordinator.output)[1])
    assert "None has checked in" in until(lambda: (reply := fetch(port, "/"))[0] == 200 and reply[1])
    for address in str(port), "127.0.0.1:port":
        assert_one_message(command("fedwatt", "dashboard", fleet.run, "--listen", address), "HOST:PORT")
    assert_one_message(command("fedwatt", "report", fleet.run, "--html", fleet.folder / "no/page.html"), "no/page.html")

"""The inventory, dashboard, backup and pruning of a real service, with real agents and headless Chromium."""

import time
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.inventory.recorder import Recorder
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.report.formatting import figure
from fedwatt_wire.messages import Hello
from tests.support.ledgers import KILOWATT
from tests.support.samples import blobs
from tests.support.service import Service
from tests.support.waiting import until
from tests.system.test_dashboard import MARKUP, fetch

SERVER = {"mode": "async", "aggregation_goal": 1, "optimizer": "adam", "lr": 0.001}


def test_a_live_service_is_shown_backed_up_and_pruned_and_goes_on_elsewhere_after_a_kill(fleet, browser):
    def devices():
        return {device["name"]: device for device in fleet.operate("devices", "--dir", service.folder)}

    for seed, name in enumerate(("a", "b", "test")):
        fleet.data(name, *blobs(100, seed))
    service = Service(fleet)
    process = service.start("--dashboard", "127.0.0.1:0", "--aggregators", 1)
    fleet.agent("a", "--device-model", MARKUP)
    fleet.start("fedwatt-agent", "run", "--id", "b", "--data", "notes=b.npz", "--state", "state-b", "--tag", "lab")
    port = browser.open_dashboard_of(process)
    service.submit("long", priority=3, local={"steps": 300}, server=SERVER, stop={"max_versions": 10**6})
    browser.shows("#tasks", r"long\s+running.*default\s+3\s+[1-9]\d* of 1,000,000")
    assert MARKUP in browser.shows("#devices tbody", r"b\s+lacks .*notes\s+lab", r"a\s+(training for long|ready)\s+now")
    browser.shows("#aggregators", r"serving\s+the service's\s+[01] of")
    assert browser.accessibility_faults() == []
    assert (browser.driver.title, browser.count("img"), browser.errors()) == ("fedwatt: dir", 0, [])

    families = text_string_to_metric_families(fetch(port, "/metrics")[1])
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert (
        samples["fedwatt_tasks", "running"]
        == samples["fedwatt_devices", "idle"]
        == samples["fedwatt_aggregators",]
        == 1
    )
    assert samples["fedwatt_task_co2e_grams", "long"] > 0
    assert [fetch(port, path)[0] for path in ("/healthz", "/runs/long/healthz")] == [200, 200]
    assert {fetch(port, path)[0] for path in ("/runs/no/", "/runs/../", "/runs/%00/", "/runs/long/run.db")} == {404}
    assert {fetch(port, path, Host="rebound.example")[0] for path in ("/", "/runs/long/", "/metrics")} == {403}
    assert fetch(port, "/", "POST")[0] == 405
    browser.click("#tasks a")
    shown = int(browser.shows("#version", r"\d"))
    until(lambda: int(browser.text("#version")) > shown)
    browser.open(browser.find("#state a").get_attribute("href"))

    fleet.operate("prune", "--dir", service.folder, "--keep", 0, "--models")
    version = fleet.operate("backup", "--dir", service.folder, "--out", "backup")["runs"]["long"]
    [saved] = service.rows("long", "SELECT sha256 FROM versions WHERE version = ?", version)
    process.kill()
    process.wait()
    killed_unix_s = time.time()
    browser.shows("#state", "Not connected")
    quiet = devices()["b"]
    assert (quiet["state"], quiet["sessions"]) == ("offline", 0)
    assert quiet["last_contact_unix_s"] == pytest.approx(killed_unix_s, abs=20)

    fleet.operate("restore", "backup", "--dir", "moved")
    service = Service(fleet, "moved")
    service.start("--dashboard", "off")
    until(lambda: (service.task("long")["version"] or 0) > version)
    assert service.rows("long", "SELECT sha256 FROM versions WHERE version = ?", version) == [saved]
    service.process.terminate()
    service.process.ends()
    [cost] = [row for row in summarise(service.folder / "runs/long")["devices"] if row["device"] == "a"]
    listed, _ = devices().values()
    assert (listed["sessions"], listed["co2e_g"]) == (cost["sessions"], pytest.approx(cost["co2e_g"]))

    browser.open_dashboard_of(fleet.start_offline("fedwatt", "dashboard", "moved", "--listen", "127.0.0.1:0"))
    browser.shows("#state", "The service is not running")
    assert browser.text("#energy") == f"{figure(summarise(service.folder / 'runs/long')['energy_j'])} J"
    for width_px, scheme in (1280, "light"), (390, "dark"):
        browser.emulate(width_px, scheme)
        assert browser.accessibility_faults() == []
        assert browser.run("return document.documentElement.scrollWidth") <= width_px

    recorder = Recorder(ServiceFolder(service.folder))
    for number in range(120):
        recorder.changed(f"phone-{number:03}", Hello(replace(KILOWATT, model=f"Pixel {number % 2}")), "ready")
    recorder.write()
    browser.shows("#devices .count", "1 to 50 of 122")
    browser.find("[name=search]").send_keys("pixel 1\n")
    browser.shows("#devices .count", "1 to 50 of 60")
    browser.click("#next")
    browser.shows("#devices", "51 to 60 of 60", "phone-119")

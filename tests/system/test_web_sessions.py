"""However a session of the browser library ends, the ledger and the device's totals agree."""

from contextlib import suppress

import numpy as np
import psutil
import pytest

from fedwatt_coordinator.engine.events import UNANSWERED
from tests.support.browser import Browser
from tests.support.tab import Tab
from tests.support.waiting import is_gone, until
from tests.support.web_world import X, Y, world_in

# Headless Chromium is always visible, charging and on an unknown network, so these stand in for its readings.
READINGS = """
const battery = Object.assign(new EventTarget(), {charging: true});
navigator.getBattery = async () => battery;
globalThis.set = (key, value) => {
  const [target, event] = {
    charging: [battery, "chargingchange"],
    type: [navigator.connection, "change"],
    visibilityState: [document, "visibilitychange"],
  }[key];
  Object.defineProperty(target, key, {value, configurable: true});
  target.dispatchEvent(new Event(event));
};"""

# The page misses every message of the kinds in `value`, as if it had been closed just before.
MISSING = """
const {SessionLogic} = await import("/web/src/protocol/session.js"), {handle} = SessionLogic.prototype;
SessionLogic.prototype.handle = function (event, now_s) {
  return value.includes(event.kind) ? [] : handle.call(this, event, now_s);
};"""
# Start the agent, and stop it as soon as its status has the fields in `value`.
STOPPING_AT = """
const isThere = () => Object.entries(value).every(([field, wanted]) => agent.status[field] === wanted);
await agent.start();
await new Promise((resolve) => agent.addEventListener("change", () => isThere() && resolve()));
await agent.stop();"""


@pytest.fixture
def own_world(browser, tmp_path, mlp_bundle):
    """A world whose browser has its profile in `tmp_path`, and may be killed."""
    with world_in(browser, tmp_path, mlp_bundle) as world:
        yield world


def test_each_interruption_ends_its_session_and_reaches_the_ledger(own_world, tmp_path, request):
    world, tab, fleet = own_world, own_world.tab, own_world.fleet
    world.serve(1)
    tab.start(isHeld=True, approved="later")
    until(lambda: tab.run("return tab.answers.length"))
    tab.run("agent.retry(); tab.answers[1](false); tab.answers[0](true)")  # the answer to the last question counts
    assert (tab.status["state"], tab.status["cause"]) == ("blocked", "declined")
    until(lambda: "idle: declined: " in str(fleet.rows("SELECT state FROM devices")))
    assert not fleet.sessions("phone")
    tab.run("tab.approved = true; agent.retry()")

    # The browser is killed in mid-session. Chromium keeps a large value in a file of its own, and those are lost too.
    tab.reaches(phase="compute")
    tab.with_store("await store.put('model/latest', crypto.getRandomValues(new Uint8Array(2 ** 16)), 'strict')")
    processes = psutil.Process(tab.browser.driver.service.process.pid).children(recursive=True)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    until(lambda: all(map(is_gone, processes)))
    files = [path for path in tmp_path.glob("profile/*/IndexedDB/*.blob/**/*") if path.is_file()]
    assert files
    for path in files:
        path.unlink()
    tab = Tab(Browser(tmp_path / "profile"), world.site)
    request.addfinalizer(tab.browser.close)
    tab.run(READINGS)
    [identity] = tab.run("return library.joined()")
    tab.start(identity=identity, url="/data/phone.npz", isHeld=True, require=["charging", "unmetered"])
    tab.run("agent.holdsScreen = true")

    tab.reaches(phase="compute")
    tab.run("set('visibilityState', 'hidden')")
    tab.reaches(state="blocked", cause="hidden")
    _, hidden = world.logged(2)
    assert (hidden["outcome"], hidden["detail"]) == ("dropped", "its page is hidden")
    assert hidden["screen_s"] >= hidden["compute_s"] > 0
    tab.run("set('charging', false); set('type', 'cellular'); set('visibilityState', 'visible')")
    tab.reaches(cause="battery")
    tab.run("set('charging', true)")
    tab.reaches(cause="metered")
    until(lambda: fleet.rows("SELECT state FROM devices") == [{"state": "idle: on a metered network"}])
    tab.run("agent.require = []; tab.release()")

    tab.reaches(state="finished")
    assert [row["device_outcome"] for row in world.logged(3)] == ["died", "dropped", "completed"]
    world.assert_totals_are_the_ledgers(tab)


@pytest.mark.parametrize("then", ["stop", "reload and stop", "reload and settle", "lease ends", "coordinator restarts"])
def test_a_session_that_no_page_began_costs_nothing_and_is_not_left_open(world, then):
    tab, fleet = world.tab, world.fleet
    coordinator = world.serve(1, server={"concurrency": 1, "session_timeout_s": 1 if then == "lease ends" else 600})
    tab.run(MISSING, ["assign"])
    tab.start()
    until(lambda: fleet.sessions("phone"))
    if then != "stop":
        tab.stored_keys()  # waits for the writes that have begun
        tab.reload()
        if then == "lease ends":
            until(lambda: "timed_out" in fleet.outcomes())
        elif then == "coordinator restarts":
            coordinator.kill()
            coordinator.wait()
            world.serve(1)
        tab.create()
        tab.run(MISSING, ["assign"])
        if then == "reload and settle":
            tab.run("await agent.settle()")
        else:
            tab.run(STOPPING_AT, {"state": "waiting", "reason": "Waiting for this device's turn."})
    tab.stop()
    query = "SELECT DISTINCT imputed, outcome = 'running' AS is_open, energy_j, co2e_g FROM sessions"
    until(lambda: fleet.rows(query) == [{"imputed": 0, "is_open": 0, "energy_j": 0, "co2e_g": 0}], 20)


def test_settling_delivers_the_last_pages_log_and_takes_no_work(world):
    tab = world.tab
    world.serve(1)
    tab.run(MISSING, ["receipt"])
    tab.start(isHeld=True)
    tab.reaches(phase="compute")
    tab.reload()
    tab.create()
    tab.run("await agent.settle()")
    world.logged(1)
    [row] = world.fleet.sessions("phone")
    tab.reaches(state="stopped", energy_j=pytest.approx(row["energy_j"]))
    assert row["energy_j"] > 0
    attempts = world.network.attempts
    tab.run("await agent.settle()")
    assert world.network.attempts == attempts


@pytest.mark.parametrize("lost", ["release", "write"])
def test_a_round_counts_when_the_page_is_reloaded_just_as_it_ends(world, lost):
    tab, fleet = world.tab, world.fleet
    coordinator = world.serve(2)
    # The second session is held back, so that it is open when the next page goes on with the first one's upload.
    script = """
        const {SessionLogic} = await import("/web/src/protocol/session.js"), {handle} = SessionLogic.prototype;
        SessionLogic.prototype.handle = function (event, now_s) {
          const isMissed = event.kind === value || (event.kind === "assign" && event.body.version > 0);
          return isMissed ? [] : handle.call(this, event, now_s);
        };
        const {Store} = await import("/web/src/device/store.js"), {put, delete: remove} = Store.prototype;
        const unlessLost = (write) => function (key, stored, ...rest) {
          tab.isLost ||= key === "journal" && stored.totals.sessions > 0;
          return tab.isLost ? new Promise(() => {}) : write.call(this, key, stored, ...rest);
        };
        Object.assign(Store.prototype, {put: unlessLost(put), delete: unlessLost(remove)});"""
    tab.run(script, lost)
    tab.start()
    until(lambda: len(fleet.sessions("phone")) == 2 and (lost == "release" or tab.status["sessions"]))
    assert fleet.sessions("phone")[0]["imputed"], "the ledger must not have a round that the journal lacks"
    assert "delta" in tab.stored_keys()
    tab.reload()
    tab.start()
    coordinator.ends()
    # If the page is slow to come back, the assignment that it missed is withdrawn and made again.
    begun = [row for row in fleet.sessions("phone") if row["detail"] != UNANSWERED]
    assert [row["device_outcome"] for row in begun] == ["completed"] * 2
    world.assert_totals_are_the_ledgers(tab)


def test_an_ended_lease_unfit_data_a_second_tab_and_a_revocation(world):
    tab, fleet, driver = world.tab, world.fleet, world.tab.browser.driver
    np.savez(fleet.folder / "secret.npz", x=X, y=Y + 31330)
    coordinator = world.serve(1000, server={"concurrency": 1, "session_timeout_s": 1})
    tab.start(isHeld=True, url="/data/secret.npz")
    [late] = world.logged(1)
    assert (late["outcome"], late["device_outcome"]) == ("timed_out", "timed_out")
    coordinator.terminate()
    coordinator.wait()

    coordinator = world.serve(1000)
    tab.run("tab.release()")
    assert "3133" in tab.reaches(cause="unsuitable")["reason"]
    until(lambda: "failed" in fleet.outcomes())
    assert "3133" not in str([row["detail"] for row in fleet.sessions("phone")])
    tab.run("tab.url = '/data/phone.npz'; agent.retry()")
    until(lambda: tab.status["sessions"] > 0)
    coordinator.terminate()
    coordinator.wait()

    first = driver.current_window_handle
    driver.switch_to.new_window("window")
    other = Tab(tab.browser, world.site)
    other.start(identity=world.identity, url="/data/phone.npz")
    other.reaches(state="blocked", cause="other_tab")
    second = driver.current_window_handle
    driver.switch_to.window(first)
    tab.stop()
    assert not tab.run("return tab.seen.some((status) => status.cause === 'replaced')")
    sessions = tab.status["sessions"]
    driver.switch_to.window(second)
    assert other.reaches(state="waiting")["sessions"] == sessions

    world.web.revoke("phone")
    assert "revoked" in other.reaches(state="refused", cause="revoked")["reason"]
    attempts = world.network.attempts
    other.run("dispatchEvent(new Event('online')); agent.retry(); await new Promise((done) => setTimeout(done, 500))")
    assert world.network.attempts == attempts

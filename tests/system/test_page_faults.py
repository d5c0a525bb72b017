"""Whatever interrupts the page, the person gets a plain message, nothing is lost, and the ledger is right."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from tests.support.phones import page_fleet
from tests.support.relay import Relay
from tests.support.samples import blobs
from tests.support.waiting import until
from tests.support.web import WEB

LONG_RUN = {"local": {"steps": 3000, "lr": 0.001}, "server": {"concurrency": 1}, "stop": {"max_versions": 1000}}
ROOM_FOR_NO_MODEL_BYTES = 80_000
TRANSFORM = """
import fedwatt

class Same(fedwatt.DeviceTransform):
    def apply(self, delta, session):
        return delta
"""


@pytest.fixture
def fleet(tmp_path, mlp_bundle):
    with page_fleet(tmp_path, mlp_bundle.folder) as fleet:
        fleet.data("a", *blobs(100, 0))
        fleet.task(**LONG_RUN)
        yield fleet


def start_training(fleet, phone, link):
    phone.visit(link)
    phone.pick_file(fleet.folder / "a.npz")
    phone.tap("Start training")


def begins_to_learn(phone):
    """Wait until a session is early in its steps, so that what the test does next interrupts it."""
    script = "return reason.innerText.startsWith('Learning') && phase.value > 0 && phase.value < 0.3"
    until(lambda: phone.run(script))


def goes_on(phone):
    phone.shows("#state", "Training")
    rounds = phone.rounds()
    until(lambda: phone.rounds() > rounds)


def test_training_goes_on_after_a_reload_a_hidden_page_and_a_lost_network(fleet):
    fleet.serve()
    phone = fleet.phone("a")
    start_training(fleet, phone, fleet.link("a"))
    goes_on(phone)
    assert phone.holds_screen()
    assert phone.run("return device.isPersistent")
    phone.check_screen("training")

    begins_to_learn(phone)
    rounds = phone.rounds()
    phone.driver.refresh()
    phone.sees("a.npz has 100 examples")
    until(lambda: phone.text("#rounds"))  # the totals are read after the data
    assert phone.rounds() >= rounds
    goes_on(phone)

    def is_dropped_when_hidden():
        """On a busy machine the session may end before the window is hidden, so this may take another go."""
        begins_to_learn(phone)
        interrupted = len(fleet.sessions("a")) - 1
        phone.driver.minimize_window()
        phone.sees("when this page is visible again")
        assert not phone.holds_screen()
        until(lambda: fleet.sessions("a")[interrupted]["device_outcome"])
        phone.driver.maximize_window()
        row = fleet.sessions("a")[interrupted]
        return (row["outcome"], row["detail"]) == ("dropped", "its page is hidden")

    until(is_dropped_when_hidden)
    goes_on(phone)
    assert phone.holds_screen()

    begins_to_learn(phone)
    interrupted = fleet.sessions("a")[-1]["session"]
    fleet.relay.cut()
    phone.sees("No connection", "Nothing is lost")
    phone.check_screen("offline")
    fleet.relay.mend()
    phone.run("dispatchEvent(new Event('online'))")
    goes_on(phone)
    until(lambda: fleet.rows("SELECT * FROM sessions WHERE session = ? AND outcome = 'accepted'", interrupted))

    phone.tap("Pause")
    phone.sees("Paused")
    fleet.assert_ledger_matches(phone, "a")
    assert not phone.holds_screen()
    assert set(fleet.outcomes()) <= {"accepted", "dropped", "died"}
    assert all(row["screen_s"] > 0 for row in fleet.sessions("a") if row["outcome"] == "accepted")
    sessions = len(fleet.sessions("a"))
    phone.driver.refresh()
    phone.sees("Paused")
    phone.check_screen("paused")
    assert len(fleet.sessions("a")) == sessions


def test_a_page_that_was_paused_without_a_network_settles_its_totals_when_it_is_next_opened(fleet):
    fleet.serve()
    phone = fleet.phone("a")
    start_training(fleet, phone, fleet.link("a"))
    goes_on(phone)
    phone.stall_in_a_session()
    fleet.relay.cut()
    phone.sees("No connection")
    phone.tap("Pause")
    phone.stored_records()  # waits for the writes that have begun
    phone.open("about:blank")
    fleet.relay.mend()
    phone.open(fleet.relay.url)
    phone.sees("Paused")
    fleet.assert_ledger_matches(phone, "a")


def test_full_storage_the_battery_and_the_network_each_hold_training_until_they_are_lifted(fleet):
    fleet.serve()
    phone, link = fleet.phone("a"), fleet.link("a")
    # Chromium remembers for a while that there was room, so the quota only ever grows here.
    origin = {"origin": fleet.relay.url.rstrip("/")}
    phone.send("Storage.overrideQuotaForOrigin", origin | {"quotaSize": 1})
    phone.visit(link)
    phone.tap("Start training")
    phone.shows("#message", "storage is full")
    assert b"api/join" not in fleet.relay.capture()

    phone.send("Storage.overrideQuotaForOrigin", origin | {"quotaSize": ROOM_FOR_NO_MODEL_BYTES})
    phone.driver.refresh()
    phone.run("device.setCharging(false); device.setNetwork('cellular')")
    phone.pick_file(fleet.folder / "a.npz")
    phone.tap("Start training")
    phone.sees("Waiting for a charger")
    phone.check_screen("on-battery")
    phone.click("#charging")
    phone.sees("Waiting for Wi-Fi")
    assert (fleet.sessions("a"), phone.holds_screen()) == ([], False)
    phone.click("#unmetered")

    phone.shows("#reason", "storage is full")
    fleet.data("larger", *blobs(5000, 1))
    phone.pick_file(fleet.folder / "larger.npz")
    phone.shows("#message", "storage is full")
    phone.sees("a.npz has 100 examples")
    phone.check_screen("storage-full")
    assert "accepted" not in fleet.outcomes()
    phone.send("Storage.overrideQuotaForOrigin", origin)
    phone.pick_file(fleet.folder / "larger.npz")
    phone.sees("larger.npz has 5,000 examples")
    goes_on(phone)

    phone.tap("Pause")
    fleet.assert_ledger_matches(phone, "a")
    phone.driver.refresh()
    phone.sees("Paused")
    assert phone.count(".switch input:checked") == 0


def test_a_link_that_cannot_be_used_says_why_and_spends_nothing(fleet):
    phone, link, used, revoked = fleet.phone("a"), fleet.link("a"), fleet.link("used"), fleet.link("gone")
    fleet.web.join(used)
    fleet.web.revoke("gone")
    phone.visit(fleet.relay.url)
    phone.sees("open the link or scan the QR code")
    phone.check_screen("no-link")

    # From here on, only the fragment changes, which loads no new page.
    expired = fleet.link("old", expires_unix_s=1)
    for bad, cause in (used, "used"), (expired, "expired"), (revoked, "revoked"), (link[:-3], "link"):
        before = phone.text("#notice")
        phone.open(bad)
        until(lambda before=before: phone.text("#notice") != before)
        phone.sees("cannot take part", cause)
        assert phone.buttons("Start training") == []
        phone.check_screen(f"link-{cause}")

    phone.open(link)
    phone.sees("There is no task yet")
    phone.check_screen("no-task")
    history = [entry["url"] for entry in phone.send("Page.getNavigationHistory", {})["entries"]]
    assert not [url for url in history if "#" in url]
    phone.driver.refresh()
    phone.sees("There is no task yet")

    (fleet.folder / "parts.py").write_text(TRANSFORM)
    fleet.task(**LONG_RUN, device_transforms=["parts.py:Same"])
    coordinator = fleet.serve()
    phone.sees("A browser cannot train this task")
    phone.check_screen("unsuitable-task")
    assert phone.buttons("Start training") == []
    coordinator.terminate()

    phone.before_each_page("delete window.DecompressionStream")
    phone.visit(link)
    phone.sees("too old", "has not been used")
    phone.check_screen("old-browser")
    assert phone.driver.current_url == link, "the person must be able to copy it to another browser"
    phone.close()

    with closing(Relay(fleet.web, is_tls=False)) as plain:
        phone = fleet.phone("b", "--host-resolver-rules=MAP page.test 127.0.0.1, MAP * ~NOTFOUND")
        phone.visit(link.replace(fleet.relay.url, plain.url.replace("127.0.0.1", "page.test")))
        phone.sees("not secure", "https://")
        phone.check_screen("insecure")
        assert b"api/" not in plain.capture()

    assert fleet.rows("SELECT * FROM sessions") == []
    assert fleet.web.join(link)["name"] == "a"


def test_a_browser_has_one_membership_until_it_is_revoked_or_leaves(fleet):
    coordinator = fleet.serve()
    phone, first, second = fleet.phone("a"), fleet.link("a"), fleet.link("b")
    phone.visit(first)
    np.savez(fleet.folder / "other.npz", x=np.zeros((20, 3)), y=np.zeros(20))
    fleet.data("few", *blobs(7, 0))
    for name, cause in ("task.toml", "not a sound .npz"), ("other.npz", "does not fit"), ("few.npz", "needs 8"):
        phone.pick_file(fleet.folder / name)
        phone.shows("#message", cause)
    start_training(fleet, phone, first)
    goes_on(phone)

    first_tab = phone.driver.current_window_handle
    phone.driver.switch_to.new_window("window")
    phone.open(first)  # as when the QR code is scanned again
    goes_on(phone)
    assert phone.text("#remark") == ""
    phone.driver.close()
    phone.driver.switch_to.window(first_tab)
    phone.sees("open in another tab")
    phone.check_screen("other-tab")
    phone.tap("Use this tab")
    phone.sees("Training")
    phone.open(second)
    phone.sees("already joined as “a”, so the new link was not used")
    phone.check_screen("second-link")
    phone.tap("Pause")
    fleet.assert_ledger_matches(phone, "a")

    phone.tap("Leave and erase everything")
    phone.check_screen("leave")
    phone.tap("Keep")
    phone.sees("a.npz")
    phone.tap("Leave and erase everything")
    phone.tap("Leave")
    phone.sees("asks you to help", "Choose the file")  # the second link is now on offer
    assert fleet.web.folder.register().revoked == {"a"}
    phone.pick_file(fleet.folder / "a.npz")
    phone.tap("Start training")
    goes_on(phone)

    phone.stall_in_a_session()  # or the session might end before the gateway hears of the revocation
    fleet.web.revoke("b")
    phone.sees("cannot take part", "revoked")
    phone.check_screen("revoked")
    assert not phone.holds_screen()
    coordinator.terminate()
    coordinator.wait()
    *_, last = fleet.sessions("b")  # its log cannot arrive, so the coordinator estimates its cost
    assert (last["imputed"], last["energy_j"] > 0) == (1, True)
    assert last["outcome"] != "running"

    fleet.relay.cut()
    assert phone.stored_records() > 0
    phone.tap("Leave and erase everything")
    phone.tap("Leave")
    phone.sees("You have left", "could not be reached")
    phone.check_screen("left")
    assert phone.stored_records() == 0


def test_a_page_that_was_open_during_an_upgrade_goes_on(fleet, tmp_path, monkeypatch):
    fleet.serve()
    phone = fleet.phone("a")
    phone.visit(fleet.link("a"))
    phone.pick_file(fleet.folder / "a.npz")
    phone.sees("a.npz has 100 examples")

    for part in "page", "src":
        shutil.copytree(WEB / part, tmp_path / "upgraded" / part)
    (tmp_path / "upgraded/src/added.js").touch()
    monkeypatch.setattr("fedwatt_coordinator.gateway.site.web_folder", lambda: tmp_path / "upgraded")
    fleet.web.stop_gateway()
    fleet.web.start_gateway()
    phone.tap("Start training")
    goes_on(phone)
    assert fleet.sessions("a")[0]["outcome"] == "failed"

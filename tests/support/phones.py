"""Chromium as a person's phone on the page, and a fleet for it to join."""

import json
import os
import re
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from tests.support.browser import Browser
from tests.support.fleet import Fleet
from tests.support.gateway import web_fleet
from tests.support.relay import Relay
from tests.support.waiting import until

WIDTH_PX, MIN_TARGET_PX = 390, 44
# Headless Chromium has no screen to keep on, no battery and no radio. Tests set these through `window.device`.
DEVICE = """
const battery = Object.assign(new EventTarget(), {charging: true});
const connection = Object.assign(new EventTarget(), {type: "wifi"});
const locks = new Set();
function request() {
  const lock = Object.assign(new EventTarget(), {released: false, async release() {
    lock.released = true;
    locks.delete(lock);
    lock.dispatchEvent(new Event("release"));
  }});
  locks.add(lock);
  return Promise.resolve(lock);
}
document.addEventListener("visibilitychange", () => document.hidden && locks.forEach((lock) => lock.release()));
Object.defineProperties(navigator, {
  getBattery: {value: async () => battery}, connection: {value: connection}, wakeLock: {value: {request}},
});
if (isSecureContext) navigator.storage.persist = async () => (device.isPersistent = true);
window.device = {
  locks,
  setCharging: (charging) => Object.assign(battery, {charging}).dispatchEvent(new Event("chargingchange")),
  setNetwork: (type) => Object.assign(connection, {type}).dispatchEvent(new Event("change")),
};"""
SMALL_TARGETS = f"""
return [...document.querySelectorAll("button, summary, label")].filter((each) => {{
  const {{width, height}} = each.getBoundingClientRect();
  return width && Math.min(width, height) < {MIN_TARGET_PX};
}}).map((each) => each.outerHTML);"""
STORED_RECORDS = """
const done = arguments[0];
const resultOf = (request) => new Promise((resolve) => request.onsuccess = () => resolve(request.result));
(async () => {
  let records = localStorage.length + sessionStorage.length + (await caches.keys()).length;
  for (const {name} of await indexedDB.databases()) {
    const database = await resultOf(indexedDB.open(name));
    for (const table of database.objectStoreNames) {
      records += await resultOf(database.transaction(table).objectStore(table).count());
    }
    database.close();
  }
  done(records);
})();"""


class Phone(Browser):
    """`taps` counts the person's taps. Picking files counts as one, as the picker is the system's."""

    def __init__(self, folder, flags):
        self._net_log, self.taps = folder.with_suffix(".netlog"), 0
        super().__init__(folder, [*flags, f"--log-net-log={self._net_log}"])
        self.send = self.driver.execute_cdp_cmd
        self.emulate(WIDTH_PX)
        self.before_each_page(f"{{{DEVICE}}}")
        self.act_as("")

    def act_as(self, model):
        """Be an Android phone that names this model, or with "" hides it."""
        hints = {"platform": "Android", "platformVersion": "14", "architecture": "", "model": model, "mobile": True}
        user_agent = "Mozilla/5.0 (Linux; Android 10; K) AppleWebKit/537.36 Chrome/140.0.0.0 Mobile Safari/537.36"
        self.send("Emulation.setUserAgentOverride", {"userAgent": user_agent, "userAgentMetadata": hints})

    def before_each_page(self, script):
        self.send("Page.addScriptToEvaluateOnNewDocument", {"source": script})

    def visit(self, link):
        """Load the page afresh, which opening a link would not do if only its fragment is new."""
        self.open("about:blank")
        self.open(link)

    def sees(self, *patterns):
        return self.shows("main", *patterns)

    def buttons(self, text):
        """Return the buttons with exactly this text that can be tapped now."""
        script = """
            const within = document.querySelector("dialog[open]") ?? document;
            return [...within.querySelectorAll("button:enabled")]
                .filter((each) => each.checkVisibility() && each.innerText === arguments[0]);"""
        return self.run(script, text)

    def tap(self, text):
        [button] = until(lambda: self.buttons(text))
        self.run("arguments[0].scrollIntoView({block: 'center'})", button)
        button.click()
        self.taps += 1

    def pick(self, selector, *paths):
        until(lambda: self.run("return document.querySelector(arguments[0])?.checkVisibility()", selector))
        self.find(selector).send_keys("\n".join(map(str, paths)))
        self.taps += 1

    def pick_file(self, path):
        self.pick("#choose-file input", path)

    def add_photos(self, name, paths):
        self.pick(f'[data-class="{name}"] input[multiple]', *paths)

    def errors(self):
        """Chromium's remark that it has no GPU is left out."""
        return [message for message in super().errors() if "No available adapters" not in message]

    def rounds(self):
        return int(self.text("#rounds") or 0)

    def stall_in_a_session(self):
        """Keep the next session's job from the worker, so that it has its model and then lasts until it is ended."""
        self.run("Worker.prototype.postMessage = ({kind}) => device.isStalled ||= kind === 'session'")
        until(lambda: self.run("return device.isStalled"))

    def holds_screen(self):
        return self.run("return device.locks.size > 0")

    def stored_records(self):
        return self.driver.execute_async_script(STORED_RECORDS)

    def check_screen(self, name):
        """Check the screen in both colour schemes. If FEDWATT_SCREENSHOTS names a folder, save pictures there."""
        for scheme in "dark", "light":
            self.emulate(WIDTH_PX, scheme)
            if folder := os.environ.get("FEDWATT_SCREENSHOTS"):
                self._save_whole_page(Path(folder, f"{name}-{scheme}.png"))
                self.emulate(WIDTH_PX, scheme)
            assert self.accessibility_faults() == []
        assert self.run("return document.documentElement.scrollWidth") <= WIDTH_PX
        assert self.run(SMALL_TARGETS) == []

    def _save_whole_page(self, path):
        height_px = self.run("return document.documentElement.scrollHeight")
        screen = {"width": WIDTH_PX, "height": height_px, "deviceScaleFactor": 1, "mobile": True}
        self.send("Emulation.setDeviceMetricsOverride", screen)
        self.driver.save_screenshot(path)

    def close_and_list_requests(self, origin):
        """Close the browser, and return every URL that an origin's pages and workers asked the network for."""
        self.close()
        lines = [line.rstrip("],\n") for line in self._net_log.open() if f'"initiator":"{origin.rstrip("/")}"' in line]
        return {json.loads(line)["params"].get("url") for line in lines} - {None}


class PageFleet(Fleet):
    """A secured fleet whose page is served over TLS, behind a `relay`."""

    def __init__(self, web, bundle, stack):
        super().__init__(web.home, None, bundle)
        self.web, self.relay, self._stack = web, stack.enter_context(closing(Relay(web))), stack
        self.link = self.relay.link

    def phone(self, name, *flags):
        return self._stack.enter_context(
            closing(Phone(self.folder / f"{name}-profile", [*self.web.chromium_flags, *flags]))
        )

    def assert_ledger_matches(self, phone, name):
        """Once a phone has stopped, the ledger must have its own log of each session, and the totals that it shows."""

        def matches():
            rows = self.rows("SELECT * FROM sessions WHERE device = ?", name)
            if not rows or any(row["imputed"] or row["outcome"] == "running" for row in rows):
                return False
            rounds = sum(row["device_outcome"] == "completed" for row in self.sessions(name))
            shown = phone.rounds(), _amount(phone.text("#energy"), "Wh") * 3600, _amount(phone.text("#co2e"), "g")
            expected = rounds, sum(row["energy_j"] for row in rows), sum(row["co2e_g"] for row in rows)
            return shown == pytest.approx(expected, rel=0.05) and shown[0] == rounds

        try:
            until(matches, 30)
        except AssertionError:
            rows = self.rows("SELECT outcome, device_outcome, imputed, energy_j, co2e_g, detail FROM sessions")
            shown = [phone.text(f"#{part}") for part in ("state", "rounds", "energy", "co2e")]
            raise AssertionError("\n".join(map(str, [shown, *rows]))) from None


def _amount(text, unit):
    number, milli = re.fullmatch(rf"([\d.,]+)\s(m?){unit}", text).groups()
    return float(number.replace(",", "")) * (1e-3 if milli else 1)


@contextmanager
def page_fleet(home, bundle, samples=None):
    if not Browser.is_installed():
        pytest.skip("chromium and chromedriver are not installed")
    with ExitStack() as stack:
        fleet = PageFleet(stack.enter_context(web_fleet(home, samples=samples)), bundle, stack)
        stack.callback(lambda: print(fleet.output))  # shown if the test failed
        yield stack.enter_context(closing(fleet))

"""Headless Chromium and Firefox, for the pages that fedwatt makes."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

from tests.support.waiting import until

AXE = Path(__file__).parents[2] / "node_modules/axe-core/axe.min.js"
OFFLINE = [f"--disable-{part}" for part in ("quic", "background-networking", "component-update", "sync")]
SOFTWARE_WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]


class Browser:
    def __init__(self, profile, flags=(), has_webgpu=False):
        """`flags` are further ones for Chromium. With `has_webgpu`, it has a GPU that is emulated in software."""
        from selenium import webdriver

        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        flags = ["--headless", f"--user-data-dir={profile}", "--no-first-run", only_loopback, *OFFLINE, *flags]
        flags += SOFTWARE_WEBGPU if has_webgpu else ["--disable-gpu"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        for flag in flags:
            options.add_argument(flag)
        # With the driver named, Selenium downloads nothing and reports nothing.
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
        self.open, self.close, self.run = self.driver.get, self.driver.quit, self.driver.execute_script
        self.driver.set_script_timeout(120)  # a script may wait for a coordinator to start
        self.emulate(1280)

    @staticmethod
    def is_installed():
        return shutil.which("chromium") and shutil.which("chromedriver")

    def emulate(self, width_px, scheme="light"):
        """Act as a screen of this width. A narrow one is a phone, with a touch screen."""
        is_phone, send = width_px < 600, self.driver.execute_cdp_cmd
        screen = {"width": width_px, "height": 844, "deviceScaleFactor": 1, "mobile": is_phone}
        send("Emulation.setDeviceMetricsOverride", screen)
        send("Emulation.setTouchEmulationEnabled", {"enabled": is_phone})
        send("Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]})

    def open_dashboard_of(self, process):
        """Open the page whose address a process logs, and return its port."""
        process.says("dashboard is at")
        port = int(re.search(r"dashboard is at http://127\.0\.0\.1:(\d+)/", process.output)[1])
        self.open(f"http://127.0.0.1:{port}/")
        return port

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def click(self, selector):
        self.run("arguments[0].scrollIntoView({block: 'center'})", element := self.find(selector))
        element.click()

    def text(self, selector):
        return self.run("return document.querySelector(arguments[0])?.innerText ?? ''", selector)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(each => each.innerText)", selector)

    def count(self, selector):
        return self.run("return document.querySelectorAll(arguments[0]).length", selector)

    def shows(self, selector, *patterns):
        """Wait until an element's text has all of the patterns, and return it."""
        text = None

        def has_all():
            nonlocal text
            text = self.text(selector)
            return all(re.search(pattern, text) for pattern in patterns)

        try:
            until(has_all)
        except AssertionError:
            raise AssertionError(f"{selector} lacks {patterns}: {text!r}") from None
        return text

    def errors(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def accessibility_faults(self):
        """Return what axe finds, whatever its impact, as (rule, elements)."""
        self.driver.execute_cdp_cmd("Runtime.evaluate", {"expression": AXE.read_text()})
        found = self.driver.execute_async_script("axe.run().then(result => arguments[0](result.violations))")
        return [(fault["id"], [node["html"][:200] for node in fault["nodes"][:3]]) for fault in found]


# Firefox looks up no names, so it reaches only the addresses that a test gives it.
FIREFOX_OFFLINE = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "browser.shell.checkDefaultBrowser": False,
    "browser.aboutwelcome.enabled": False,
}


class Firefox:
    """It has no driver, so it can only open a page, which must post what it finds. See `tests.support.web.Site`."""

    def __init__(self, profile):
        self._profile, self._process = Path(profile), None
        self._profile.mkdir(parents=True, exist_ok=True)
        lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in FIREFOX_OFFLINE.items())
        (self._profile / "user.js").write_text("".join(lines))

    @staticmethod
    def program():
        return shutil.which("firefox-esr") or shutil.which("firefox")

    def open(self, url):
        self.close()
        command = [self.program(), "--headless", "--no-remote", "--profile", self._profile, url]
        environment = os.environ | {"HOME": str(self._profile), "MOZ_CRASHREPORTER_DISABLE": "1"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(command, env=environment, start_new_session=True, **quiet)

    def close(self):
        if self._process:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None

"""The browser library's `Agent` in a tab of Chromium, and a network between it and its server that can fail."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from tests.support.waiting import until

RUN = """
const [done] = [...arguments].slice(-1), value = arguments[0];
import("/web/src/index.js").then(async (library) => { %s }).then(
  (result) => done({result}), (error) => done({error: {name: error.name, message: error.message, ...error}}));"""


class PageError(Exception):
    def __init__(self, name, message, reason=None, **_):
        super().__init__(f"{name}: {message}")
        self.reason = reason


class Tab:
    """The current tab of a `Browser`, on the empty page of a `tests.support.web.Site`."""

    def __init__(self, browser, site):
        self.browser, self._site, self._options = browser, site, {}
        browser.open(site.url)

    def run(self, script, value=None):
        """Run the body of an async function, which sees `library`, `value`, `agent` and `tab`. Return its result."""
        outcome = self.browser.driver.execute_async_script(RUN % script, value)
        if "error" in outcome:
            raise PageError(**outcome["error"])
        return outcome.get("result")

    def create(self, **options):
        """Make the agent, with these options laid over the last ones. edge_agent/web/test/support/tab.js has them."""
        self._options |= options
        self.run("await (await import('/web/test/support/tab.js')).create(value)", self._options)

    def start(self, **options):
        self.create(**options)
        self.run("await agent.start()")

    def stop(self):
        self.run("await agent.stop()")

    def reload(self):
        self.browser.driver.refresh()

    @property
    def status(self):
        return self.browser.run("return agent.status")

    def reaches(self, **fields):
        """Wait until the status has these fields, and return it."""
        try:
            return until(lambda: fields.items() <= (status := self.status).items() and status)
        except AssertionError:
            raise AssertionError(f"{self.status} lacks {fields}; {self.browser.errors()}") from None

    def predict(self):
        """Return the agent's predictions for its own examples."""
        return self.run("return agent.predict(await tab.examples())")

    def with_store(self, script):
        """Run a script that also sees the agent's `store`."""
        opening = """
            const {Store} = await import("/web/src/device/store.js");
            const store = new Store(`fedwatt ${value.user} ${value.broker}`);"""
        return self.run(f"{opening} try {{ {script} }} finally {{ await store.close(); }}", self._options["identity"])

    def databases(self):
        return self.run("return (await indexedDB.databases()).map(({name}) => name)")

    def stored_keys(self):
        return self.with_store("return await store.keys('')")


class Network:
    """Passes connections on to the loopback address in a `url`. Its own `url` takes that one's place.

    `fail_after` makes it go down in mid-transfer. While it `is_down`, it hangs up on every connection.
    """

    def __init__(self, url):
        self._port, self._listener = urlsplit(url).port, socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._port}", f":{self._listener.getsockname()[1]}")
        self.is_down, self.attempts, self._sockets = False, 0, []
        self.passed_bytes, self._limits = {"up": 0, "down": 0}, {}
        threading.Thread(target=self._accept, daemon=True).start()

    def fail_after(self, direction, size_bytes):
        """Go down once so many more bytes have passed "up" or "down"."""
        self._limits[direction] = self.passed_bytes[direction] + size_bytes

    def fail(self):
        self.is_down = True
        self._limits.clear()
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.fail()
        self._listener.shutdown(socket.SHUT_RDWR)
        for each in self._listener, *self._sockets:
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.attempts += 1
                if self.is_down:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += near, far
                for ends in (near, far, "up"), (far, near, "down"):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, direction):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
                self.passed_bytes[direction] += len(data)
                if self.passed_bytes[direction] >= self._limits.get(direction, float("inf")):
                    self.fail()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

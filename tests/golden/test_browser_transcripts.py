"""Holds the browser agent to the exchanges that the Python agent recorded in `transcripts/`.

Both must send the same messages in the same order, and get the same answers. `comparable` leaves out only what the
protocol lets a client decide.
"""

import json
from contextlib import closing

import pytest

from tests.golden.data import BUNDLES
from tests.golden.exchanges import CASES, RECORDINGS
from tests.golden.listener import Listener, kind_of, transcript_of
from tests.golden.recordings import assert_same
from tests.support.brokers import free_port
from tests.support.fleet import Fleet
from tests.support.tab import Tab
from tests.support.web import Site

# A browser states no watts, has no sensors and makes no plans. It shuffles with another generator, so its losses and
# scores differ. It fetches the files for prediction with the first session's, so its downloads do too.
OWN_VALUES = {"loss", "cross_entropy", "correct", "parts", "runtime", "download_bytes", "upload_bytes"}
OWN_FIELDS = {"power", "standby", "time_zone", "day", "is_in_window", "sensor", "screen_s", "energy_j", "co2e_g"}
OWN_FIELDS |= {"is_imputed", "measured_download_j", "measured_compute_j", "measured_upload_j"}


class BrowserFleet(Fleet):
    """A fleet whose one agent is the library in a tab."""

    def __init__(self, folder, url, tab, web_socket_url):
        super().__init__(folder, url, BUNDLES / "stateful")
        self._tab, self._web_socket_url = tab, web_socket_url

    def agent(self, name, *_):
        identity = {"name": name, "fleet": "default", "broker": self._web_socket_url, "user": name, "password": "any"}
        self._tab.start(identity=identity, url=f"/data/{name}.npz", device={"model": "Pixel 7", "country": "fr"})
        return self

    def terminate(self):
        self._tab.stop()

    def ends(self):
        assert self._tab.status["state"] == "stopped"


def normalised(value, key=""):
    """Drop the fields that are a client's own, and those at a default, which it may leave out."""
    if isinstance(value, dict):
        fields = {inner: normalised(item, inner) for inner, item in value.items() if inner not in OWN_FIELDS}
        return {inner: item for inner, item in fields.items() if item}
    if key.endswith("_s") and key != "lease_s":
        return None  # JavaScript writes a time of 0 as a whole number, which the listener does not replace
    return "<own>" if key in OWN_VALUES and value is not None else value


def comparable(transcript):
    """Return each direction's messages. Those that transfer the bundle's files are a set of their own."""
    found = {"bundle": set()}
    for direction in "up", "down":
        found[direction] = []
        for message in transcript[direction]:
            if kind_of(message) == "hello" and message["body"].get("idle") == "stopped":
                continue  # only a browser sends this before its bye
            if kind_of(message) in ("want", "chunk") and not message["body"]["sha256"].startswith("<"):
                found["bundle"].add(json.dumps(message, sort_keys=True))
            else:
                found[direction].append(message | {"body": normalised(message["body"])})
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "rejected_and_failed"])  # that one has no agent
def test_a_browser_has_the_recorded_exchange(tmp_path, start_mosquitto, shared_browser, name):
    port = free_port()
    broker = start_mosquitto(
        f"allow_anonymous true\nlistener {port} 127.0.0.1\nprotocol websockets\nsocket_domain ipv4"
    )
    with (
        Site(data=tmp_path) as site,
        closing(Listener(broker.port)) as listener,
        closing(BrowserFleet(tmp_path, broker.url, Tab(shared_browser, site), f"ws://127.0.0.1:{port}/")) as fleet,
    ):
        found = comparable(transcript_of(CASES[name](fleet, listener))[0])
    golden = comparable(json.loads((RECORDINGS / f"{name}.json").read_text()))

    graph = json.loads((BUNDLES / "stateful/manifest.json").read_text())["files"]["evaluate.onnx"]["sha256"]
    assert all(graph in message for message in found.pop("bundle") ^ golden.pop("bundle"))
    assert_same(found, golden)

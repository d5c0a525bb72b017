"""A service whose devices and aggregators are on other brokers: over a bridge, and in a cluster of another make."""

import re
import subprocess
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from fedwatt_coordinator.daemon.folder import is_service_folder
from fedwatt_coordinator.fleet.authority import PEM, Authority
from fedwatt_wire.broker import tls_from_files
from fedwatt_wire.identity import Identity
from tests.support.brokers import free_port
from tests.support.fleet import TRAINING, Fleet, assert_one_message, command
from tests.support.nats import NatsCluster
from tests.support.samples import blobs
from tests.support.secured import Client
from tests.support.service import Service
from tests.support.tap import Tap
from tests.support.waiting import until

GUIDE = (Path(__file__).parents[2] / "docs/how-to/link-brokers.md").read_text()
FILES = dict(re.findall(r"```ini\n# (\S+)\n(.*?)```", GUIDE, re.DOTALL))
TASK = {"server": {"concurrency": 2, "aggregation_goal": 2, "session_timeout_s": 10}}


class Training:
    """A service's task that runs until `finish`, on the devices a and b, through the aggregator east."""

    def __init__(self, fleet):
        for seed, name in enumerate(["a", "b", "test"]):
            fleet.data(name, *blobs(200, seed))
        self.fleet, self.service = fleet, Service(fleet)
        self.service.start("--remote-aggregators")
        until(lambda: is_service_folder(self.service.folder))
        self.service.submit("first", stop={"max_versions": 10**6}, **TASK)

    @property
    def version(self):
        return len(self.service.rows("first", "SELECT * FROM versions")) - 1

    def advance(self):
        """Wait until two more updates of each device have been accepted."""
        before = self._accepted()
        until(lambda: all(self._accepted()[name] >= before[name] + 2 for name in "ab"), 120)

    def finish(self):
        self.service.api.pause("first")
        self.service.submit("first", replace=True, stop={"max_versions": self.version + 2}, **TASK)
        if self.service.task("first")["state"] == "paused":
            self.service.api.resume("first")
        report = self.fleet.operate("report", self.service.reaches("first", "finished")["run"])
        assert report["metrics"]["accuracy"] > 0.9
        assert self._accepted().total() == self.service.rows("first", "SELECT sum(updates) n FROM versions")[0]["n"]
        aggregated = self.service.rows("first", "SELECT DISTINCT device FROM sessions WHERE outcome = 'aggregated'")
        assert aggregated == [{"device": "_aggregator-east"}]
        self.service.process.terminate()
        self.service.process.ends()
        assert "Traceback" not in self.fleet.output + self.service.logs

    def _accepted(self):
        rows = self.service.rows("first", f"SELECT device FROM {TRAINING} AND outcome = 'accepted'")
        return Counter(row["device"] for row in rows)


@contextmanager
def using(fleet, url):
    """Give another broker to the processes that the block starts."""
    own, fleet.url = fleet.url, url
    yield
    fleet.url = own


def start_site(folder, start_mosquitto):
    """Start the site's broker of the guide, with its files in `folder`."""
    folder.mkdir()
    authority = Authority.create("site")
    (folder / "ca.crt").write_bytes(authority.certificate.public_bytes(PEM))
    (folder / "broker.pem").write_bytes(authority.issue("site broker", ["127.0.0.1"]).pem())
    (folder / "access.acl").write_text(FILES["access.acl"])
    (folder / "passwords").write_text("_bridge:PASSWORD\n_aggregator-east:PASSWORD\nb:PASSWORD\nc:PASSWORD\n")
    subprocess.run(["mosquitto_passwd", "-U", folder / "passwords"], check=True)
    return start_mosquitto(FILES["mosquitto.conf"].replace("/etc/site", str(folder)).replace("listener 8883", ""))


def test_it_trains_over_the_guides_bridge_and_through_its_outage(tmp_path, start_mosquitto, mlp_bundle):
    site, ca = start_site(tmp_path / "site", start_mosquitto), tmp_path / "site/ca.crt"
    with closing(Tap(site.port)) as line, closing(Fleet(tmp_path, None, mlp_bundle.folder)) as fleet:
        [url] = fleet.operate("init", "--host", "127.0.0.1", "--port", free_port())["brokers"]
        bridge = FILES["site.conf"].replace("site.example:8883", line.url.removeprefix("mqtt://"))
        (tmp_path / "fleet/broker/conf.d/site.conf").write_text(bridge.replace("/etc/site", str(ca.parent)))
        fleet.start("fedwatt", "broker").says("Mosquitto serves")
        fleet.operate("enroll", "a", "d")  # the bridge must outlast the reload that follows
        training = Training(fleet)
        fleet.agent("a")
        with using(fleet, f"mqtts://b:PASSWORD@127.0.0.1:{site.port}"):
            far_agent = fleet.agent("b", "--ca", ca)
        with using(fleet, f"mqtts://_aggregator-east:PASSWORD@127.0.0.1:{site.port}"):
            fleet.start("fedwatt", "aggregator", "--id", "east", "--state", "east", "--ca", ca)
        training.advance()
        line.cut()
        until(lambda: "No aggregator is alive" in training.service.logs)
        line.mend()
        training.advance()
        training.finish()
        assert "lost the broker" not in fleet.output

        coordinator = Client(url, Identity.load(tmp_path / "fleet/coordinator.fedwatt").tls)
        near = Client(url, Identity.load(tmp_path / "d.fedwatt").tls)
        far = Client(f"mqtts://c:PASSWORD@127.0.0.1:{site.port}", tls_from_files(ca, None, None))
        far_agent.kill()
        coordinator.heard_before("up/b/bye")
        # Each of these would come again if the bridge sent it back. The order of a client's messages is kept.
        for sender, receiver, path in (near, far, "peer/c/d"), (far, near, "peer/d/c"), (near, far, "peer/c/d"):
            sender.say(f"{path}/first", f"{path}/last")
            assert receiver.heard_before(f"{path}/last") == [f"{path}/first"]
        far.say("up/a/posing", "up/c/last")
        assert not {"up/b/bye", "up/a/posing"} & {*coordinator.heard_before("up/c/last")}
        for each in coordinator, near, far:
            each.paho.disconnect()


@pytest.mark.skipif(not NatsCluster.program(), reason="needs nats-server on PATH or in FEDWATT_NATS")
def test_it_trains_through_a_nats_cluster_with_each_kind_of_client_on_another_node(tmp_path, mlp_bundle):
    with (
        closing(NatsCluster(tmp_path, 3)) as cluster,
        closing(Fleet(tmp_path, cluster.urls[0], mlp_bundle.folder)) as fleet,
    ):
        cluster.await_ready()
        training = Training(fleet)
        fleet.agent("a")
        with using(fleet, cluster.urls[1]):
            far_agent = fleet.agent("b")
        with using(fleet, cluster.urls[2]):
            fleet.start("fedwatt", "aggregator", "--id", "east", "--state", "east")
        training.advance()
        far_agent.kill()
        far_agent.wait()
        with using(fleet, cluster.urls[2]):
            fleet.agent("b")
        training.advance()
        training.finish()
        dotted = command("fedwatt", "aggregator", "--id", "x.y", "--state", tmp_path / "x", "--broker", fleet.url)
        assert_one_message(dotted, "--id or --fleet has a dot")

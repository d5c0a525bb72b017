"""The browser library in Chromium, on a site of its own, under a real gateway, broker and coordinator."""

from contextlib import closing, contextmanager
from dataclasses import dataclass

import pytest

from tests.support.fleet import Fleet
from tests.support.gateway import WebFleet, web_fleet
from tests.support.samples import blobs
from tests.support.tab import Network, Tab
from tests.support.waiting import until
from tests.support.web import Site

X, Y = blobs(200, 0)


@dataclass
class World:
    """One device, "phone", which has joined `web` by `link` and reaches it through `network`."""

    web: WebFleet
    fleet: Fleet
    site: Site
    network: Network
    tab: Tab
    link: str
    identity: dict

    def serve(self, versions, **keys):
        keys = {"local": {"steps": 2}, "server": {"concurrency": 1}, "stop": {"max_versions": versions}} | keys
        self.fleet.task(**keys)
        return self.fleet.serve("--dashboard", "off")

    def logged(self, count):
        """Wait until so many of the device's sessions have its log, and return them."""
        until(lambda: sum(not row["imputed"] for row in self.fleet.sessions("phone")) >= count)
        return self.fleet.sessions("phone")[:count]

    def assert_totals_are_the_ledgers(self, tab):
        until(lambda: not self.fleet.rows("SELECT * FROM sessions WHERE imputed"))
        [totals] = self.fleet.rows("SELECT SUM(energy_j) AS energy_j, SUM(co2e_g) AS co2e_g FROM sessions")
        totals = {figure: pytest.approx(total) for figure, total in totals.items()}
        tab.reaches(**totals, sessions=self.fleet.outcomes()["accepted"], is_imputed=True)


@contextmanager
def world_in(browser, tmp_path, mlp_bundle):
    with (
        web_fleet(tmp_path, is_tls=False) as web,
        closing(Fleet(tmp_path, None, mlp_bundle.folder)) as fleet,
        closing(Network(web.url)) as network,
        Site(data=tmp_path) as site,
    ):
        fleet.data("phone", X, Y)
        origin = {"origin": site.url.rstrip("/"), "storageTypes": "all"}  # an earlier test's site may have had the port
        browser.driver.execute_cdp_cmd("Storage.clearDataForOrigin", origin)
        tab, link = Tab(browser, site), web.link("phone").replace(web.url, network.url)
        identity = tab.run("return library.join(value)", link)
        tab.create(identity=identity, url="/data/phone.npz")
        yield World(web, fleet, site, network, tab, link, identity)
    print(fleet.output)  # shown if the test failed

"""The demo's browsers: a page and a link for each, and a selector that waits for them."""

import logging
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random

import click

from fedwatt.cli.qr import qr_code
from fedwatt_coordinator.algorithms import Candidates
from fedwatt_coordinator.algorithms.builtin.random_selection import RandomSelection
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.page import DEFAULT_PORT, LOOPBACK, Page, checked_host, checked_url
from fedwatt_coordinator.gateway import vendor
from fedwatt_coordinator.gateway.certificate import trial_certificate
from fedwatt_coordinator.gateway.service import Gateway
from fedwatt_wire.broker import Broker
from fedwatt_wire.files import lock_folder

log = logging.getLogger(__name__)

OPERATOR = "fedwatt demo"


@dataclass(frozen=True)
class Browsers:
    """How many browsers the demo waits for, and how they reach its page.

    By default that is on loopback. With a `host`, it is served at that address with a certificate of its own. With a
    `url`, a tunnel or proxy brings that address to the `port` on loopback.
    """

    count: int = 0
    host: str | None = None
    url: str | None = None
    port: int | None = None
    prints_to_stderr: bool = False  # so that standard output can hold only JSON

    @property
    def names(self) -> list[str]:
        return [f"browser-{number}" for number in range(1, self.count + 1)]

    @contextmanager
    def serving(self, folder: Path, fleet: str, broker: Broker) -> Iterator[FleetFolder]:
        """Serve the page for the length of a `with` block. Each browser's sample is the file NAME.npz in `folder`."""
        fleet_folder, page = FleetFolder(folder / "fleet"), self._page(folder / "page.pem")
        vendor.ensure()
        # The fleet folder only admits the browsers. Its own broker is never started, so that port stays closed.
        fleet_folder.init(fleet, [LOOPBACK], 8883, None, page)
        gateway = Gateway(fleet_folder, broker, samples=lambda name: folder / f"{name}.npz")
        with lock_folder(fleet_folder.path, "another demo is using it"), gateway.running(must_serve=True):
            yield fleet_folder

    def invite(self, fleet_folder: FleetFolder) -> None:
        """Print a link and a QR code for each browser, and say how a phone reaches them."""
        for name, link in fleet_folder.issue_links(self.names).items():
            click.echo(f"\n{qr_code(link)}\n{name}: {link}\n", err=self.prints_to_stderr)
        page = fleet_folder.register().page
        assert page
        if page.is_local:
            port = page.address[1]
            log.info(
                "only this machine can open those links. For a phone on your network, add --host with this machine's "
                "address; for one on USB, run `adb reverse tcp:%d tcp:%d`; for a tunnel, add --page-url",
                *(port, port),
            )
        elif self.host:
            log.info("the page's certificate is the demo's own, so a browser will warn of it; a tunnel avoids that")
        log.info('waiting until "Start training" is pressed in %s', " and ".join(self.names))

    def _page(self, certificate: Path) -> Page:
        """Return the page's settings. For a `host`, write a new certificate and its key into that file."""
        if self.url:
            return Page(checked_url(self.url), OPERATOR, self.port)
        port = self.port or _free_port()
        if self.host is None:
            return Page(f"http://{LOOPBACK}:{port}/", OPERATOR)
        host = checked_host(self.host)
        certificate.write_bytes(trial_certificate([host]))
        return Page(f"{Broker('https', host, port)}/", OPERATOR, certificate=str(certificate))


def _free_port() -> int:
    """Return the usual port if it is free, as browsers cache the runtime for each port. Otherwise return any."""
    try:
        probe = socket.create_server((LOOPBACK, DEFAULT_PORT))
    except OSError:
        probe = socket.create_server((LOOPBACK, 0))
    with probe:
        return int(probe.getsockname()[1])


class AfterBrowsers(RandomSelection):
    """Selects no device until the browsers called `names` are all ready. After that, the run goes on without any."""

    def __init__(self, names: Collection[str]) -> None:
        self._awaited = set(names)

    def select(self, candidates: Candidates, count: int, rng: Random) -> list[str]:
        if not all(name in candidates for name in self._awaited):
            return []
        self._awaited.clear()
        return super().select(candidates, count, rng)

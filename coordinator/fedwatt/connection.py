"""Finds a coordinator's broker, and starts it if it belongs to a fleet folder.

A fleet folder is what `fedwatt init` makes: a fleet's certificate authority and the configuration of its Mosquitto.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from fedwatt.extras import require
from fedwatt_agent.cli.access import Access
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import Broker
from fedwatt_wire.files import is_locked, lock_folder
from fedwatt_wire.topics import Topics

if TYPE_CHECKING:
    from fedwatt_coordinator.fleet.folder import FleetFolder

DEFAULT_FOLDER = Path("fleet")
MAX_LOCAL_AGGREGATORS = 64


def open_folder(path: Path | None) -> "FleetFolder":
    """Return the fleet folder at `path`, or the default one."""
    require("coordinator")
    from fedwatt_coordinator.fleet.folder import FleetFolder

    return FleetFolder(path or DEFAULT_FOLDER)


def uses_folder(access: Access, fleet_dir: Path | None) -> bool:
    """Return whether `coordinating` would use a fleet folder."""
    return fleet_dir is not None or (not access.broker and (DEFAULT_FOLDER / "fleet.json").exists())


def starts_broker(access: Access, fleet_dir: Path | None) -> bool:
    """Return whether `coordinating` would start a fleet folder's Mosquitto."""
    if access.broker or not uses_folder(access, fleet_dir):
        return False
    return not is_locked(open_folder(fleet_dir).broker_folder)


@contextmanager
def coordinating(
    access: Access, fleet_dir: Path | None
) -> Iterator[tuple[Broker, Topics, Callable[[], Collection[str]]]]:
    """Yield the broker, the fleet's MQTT topics, and a function that lists the revoked devices.

    `access` holds the user's connection options, such as --broker. A fleet folder is used if `fleet_dir` names one, or
    if ./fleet exists and `access` names no broker. The folder is then locked for the length of the block. Its Mosquitto
    runs for that time too, unless it is running already or `access` names another broker. So do a registrar,
    which enrols devices by their codes and renews their certificates, and the gateway for browsers.
    """
    if not uses_folder(access, fleet_dir):
        yield *access.route(), tuple  # without a fleet folder no device is revoked, and `tuple()` is empty
        return
    folder = open_folder(fleet_dir)
    from fedwatt_coordinator.fleet.registrar import Registrar
    from fedwatt_coordinator.fleet.supervisor import Supervisor
    from fedwatt_coordinator.gateway.service import Gateway

    route = access.route(folder.coordinator())
    # Two coordinators would share one certificate, and evict each other from the broker.
    with (
        lock_folder(folder.path, "another coordinator is serving this fleet; stop it first"),
        Supervisor(folder).running() if starts_broker(access, fleet_dir) else nullcontext(),
        Registrar(folder, access.broker).running(),
        Gateway(folder, access.broker).running(),
    ):
        yield *route, lambda: _revoked(folder)


def aggregating(
    number: int, parent: Path, access: Access, folder: "FleetFolder | None"
) -> AbstractContextManager[None]:
    """Run `number` aggregators on this machine for the length of a `with` block, with their folders in `parent`.

    Enter it only once the fleet is claimed, or they would take the place of another coordinator's aggregators.
    """
    if not 0 <= number <= MAX_LOCAL_AGGREGATORS:
        raise FedwattError(f"aggregators must be from 0 to {MAX_LOCAL_AGGREGATORS}, not {number}")
    require("coordinator")
    from fedwatt_coordinator.aggregator.local import local_aggregators

    return local_aggregators(number, parent, access, folder)


def _revoked(folder: "FleetFolder") -> Collection[str]:
    """Return the revoked devices. A run asks every few seconds, and must not end because the folder is unreadable."""
    try:
        return folder.register().revoked
    except (FedwattError, OSError):
        return ()

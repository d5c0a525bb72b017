"""Tells commands in other processes whether the page is served with its current settings, and if not, why not."""

import time
from contextlib import suppress

from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.page import Page
from fedwatt_wire import FedwattError
from fedwatt_wire.files import is_locked
from fedwatt_wire.schema import to_json

STATE_FILE = "applied"  # the settings as a line of JSON, followed by the error if they could not be served
APPLY_WITHIN_S, POLL_S = 10.0, 0.05


def save(folder: FleetFolder, page: Page, error: str = "") -> None:
    path, data = folder.gateway_folder / STATE_FILE, f"{to_json(page)}\n{error}".encode()
    with suppress(OSError):  # a full disk must not stop the page
        if not path.exists() or path.read_bytes() != data:
            folder.write(path, data)


def clear(folder: FleetFolder) -> None:
    (folder.gateway_folder / STATE_FILE).unlink(missing_ok=True)


def await_gateway(folder: FleetFolder) -> bool:
    """Wait until the page is served as the register says. Return False if nothing is running that would serve it.

    Raise `FedwattError` with the gateway's own message if it cannot.
    """
    deadline_s, page = time.monotonic() + APPLY_WITHIN_S, folder.register().page
    while page and any(map(is_locked, (folder.gateway_folder, folder.broker_folder, folder.path))):
        with suppress(FileNotFoundError):
            settings, _, error = (folder.gateway_folder / STATE_FILE).read_text("utf-8").partition("\n")
            if settings == to_json(page) and is_locked(folder.gateway_folder):
                if error:
                    raise FedwattError(error)
                return True
        if time.monotonic() > deadline_s:
            raise FedwattError("the running `fedwatt broker` or `fedwatt serve` does not serve the page; restart it")
        time.sleep(POLL_S)
    return False

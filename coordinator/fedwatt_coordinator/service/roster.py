"""The online devices of one run, and what each says of itself."""

import time

from fedwatt_coordinator.dispatch.notices import OFFLINE
from fedwatt_coordinator.store.database import Database
from fedwatt_wire.messages import Device


class Roster:
    """Tracks the devices that are `online`, and their `states`. Only changes are written to the database."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self.online: dict[str, Device] = {}
        self.states: dict[str, str] = {}
        self._spells: dict[str, int | None] = {}  # each online device's row in the table `presence`
        db.mark_all_offline()  # the devices of a resumed run must check in again

    def check_in(self, name: str, device: Device, state: str) -> None:
        """Record a device's check-in."""
        is_changed = self.online.get(name) != device
        if is_changed:
            if name in self._spells:
                self._db.end_presence(self._spells[name], time.time())
            self._spells[name] = self._db.begin_presence(name, device, time.time())
        if is_changed or self.states[name] != state:
            self._db.set_device(name, device, state, time.time())
        self.online[name], self.states[name] = device, state

    def leave(self, name: str, state: str = OFFLINE, silent_s: float = 0.0) -> None:
        """Record that a device is no longer online, with `state` as the reason. It was last heard `silent_s` ago."""
        if device := self.online.pop(name, None):
            del self.states[name]
            self._db.set_device(name, device, state, time.time() - silent_s)
            self._db.end_presence(self._spells.pop(name), time.time() - silent_s)

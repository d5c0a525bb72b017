"""The devices that have checked in, and what each says of itself."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile

from fedwatt_coordinator.engine.pool import SILENCE_S
from fedwatt_coordinator.store.database import Database
from fedwatt_wire.messages import Device

# States of a device, as the dashboard shows them. A revoked device has lost its certificate, and a window is the part
# of the day in which a green schedule lets a device train.
READY, OFFLINE, REVOKED, OUTSIDE_WINDOW = "ready", "offline", "revoked", "outside its window"
MAX_ONLINE = 100_000  # bounds the memory that check-ins can take


class Roster:
    """Tracks the devices that are online, and the state of each.

    Only changes are written to the database, as each device checks in several times a minute.
    """

    def __init__(self, db: Database) -> None:
        self._db = db
        self.online: dict[str, Device] = {}
        # Each online device's state and the time of its last check-in, the oldest first.
        self._last: OrderedDict[str, tuple[str, float]] = OrderedDict()
        self._spells: dict[str, int | None] = {}  # each online device's row in the table `presence`
        db.mark_all_offline()  # the devices of a resumed run must check in again

    def check_in(self, name: str, device: Device, state: str, now_s: float) -> bool:
        """Record a device's check-in. Return False, and record nothing, if `MAX_ONLINE` others are online.

        `now_s` is on the same clock as in `silent`, and serves only to notice silence. The database gets Unix time.
        """
        if name not in self.online and len(self.online) >= MAX_ONLINE:
            return False
        last_state, _ = self._last.pop(name, (None, None))
        is_changed = self.online.get(name) != device
        if is_changed:
            if name in self._spells:
                self._db.end_presence(self._spells[name], time.time())
            self._spells[name] = self._db.begin_presence(name, device, time.time())
        if is_changed or last_state != state:
            self._db.set_device(name, device, state, time.time())
        self.online[name], self._last[name] = device, (state, now_s)
        return True

    def leave(self, name: str, state: str = OFFLINE, silent_s: float = 0.0) -> None:
        """Record that a device is no longer online, with `state` as the reason. It was last heard `silent_s` ago."""
        if device := self.online.pop(name, None):
            del self._last[name]
            self._db.set_device(name, device, state, time.time() - silent_s)
            self._db.end_presence(self._spells.pop(name), time.time() - silent_s)

    @property
    def states(self) -> Iterator[str]:
        """The state of each online device."""
        return (state for state, _ in self._last.values())

    def silent(self, now_s: float) -> dict[str, float]:
        """Return the devices that have not checked in for `SILENCE_S`, each with the seconds since it did."""
        silences_s = ((name, now_s - heard_s) for name, (_, heard_s) in self._last.items())
        return dict(takewhile(lambda silence: silence[1] >= SILENCE_S, silences_s))

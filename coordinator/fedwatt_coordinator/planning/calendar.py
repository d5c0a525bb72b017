"""The day of a green schedule, which all of a service's tasks share, as a device has only one window a day.

A service keeps it in the folder `day`, so that it outlasts each task and the service itself. Only the holder of that
folder's lock may change the day. A task holds the lock for the whole of an I-EPOS plan, so plans run one at a time.
"""

import logging
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fedwatt_coordinator.planning.days import DAY_S
from fedwatt_epos.windows import SLOT_S, SLOTS
from fedwatt_wire import FedwattError
from fedwatt_wire.files import is_locked, lock_folder, write_atomically
from fedwatt_wire.manifest import Array
from fedwatt_wire.messages import Name
from fedwatt_wire.planning import Slots
from fedwatt_wire.schema import Count, PositiveCount, SchemaError, from_json, to_json

log = logging.getLogger(__name__)

DAY_FOLDER, DAY_FILE = "day", "day.json"


@dataclass(frozen=True)
class FleetDay:
    """One day's schedule so far. By default it is one that ended long ago.

    Attributes:
        name: A random name, by which a device shows that its window is for this day.
        max_devices: The lowest `schedule.max_devices` of the tasks that have been served on this day, if any has one.
        cap: The limit on devices at once that the latest plan had, or 0 before the first.
        taken: How many devices train in each half hour, by the dataset, tags and capabilities that their task needs.
    """

    name: Name = "none"
    start_unix_s: float = 0.0
    max_devices: PositiveCount | None = None
    cap: Count = 0
    taken: dict[str, Slots] = field(default_factory=dict)

    @property
    def is_over(self) -> bool:
        """Whether it has ended, or lies well ahead as the clock was wrong when it began."""
        return not -SLOT_S < time.time() - self.start_unix_s < DAY_S

    @property
    def total(self) -> Array:
        """How many devices train in each half hour, for all tasks together."""
        return self.total_without(None)

    def total_without(self, device_filter: str | None) -> Array:
        """Return `total` without the devices under one key of `taken`."""
        return sum((np.array(slots) for key, slots in self.taken.items() if key != device_filter), np.zeros(SLOTS))

    @classmethod
    def starting_now(cls) -> "FleetDay":
        return cls(secrets.token_hex(6), time.time() // SLOT_S * SLOT_S)


class Calendar:
    """Keeps the day of a task that has the fleet to itself. It is lost with the task, which then plans anew."""

    def __init__(self) -> None:
        self._day = FleetDay()

    def read(self) -> FleetDay:
        return self._day

    def write(self, day: FleetDay) -> None:
        self._day = day

    def lock(self) -> bool:
        """Take the right to `write`, and return whether that was free."""
        return True

    def unlock(self) -> None:
        """Give that right up, if it is held."""


class ServiceCalendar(Calendar):
    """Keeps the day of the service in `service_dir`."""

    def __init__(self, service_dir: Path) -> None:
        self._folder = service_dir / DAY_FOLDER
        self._folder.mkdir(exist_ok=True)
        self._lock: BinaryIO | None = None

    def read(self) -> FleetDay:
        try:
            return from_json((self._folder / DAY_FILE).read_bytes(), FleetDay)
        except FileNotFoundError:
            return FleetDay()
        except SchemaError as error:
            log.warning("%s: %s; the windows are planned anew", self._folder / DAY_FILE, error)
            return FleetDay()

    def write(self, day: FleetDay) -> None:
        write_atomically(self._folder / DAY_FILE, to_json(day).encode())

    def lock(self) -> bool:
        if not is_locked(self._folder):  # or `lock_folder` would wait a while
            with suppress(FedwattError):
                self._lock = lock_folder(self._folder, "another task is planning")
        return self._lock is not None

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

"""The updates that an aggregator holds for one run. Their files' names say all that a restart needs to know."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from fedwatt_wire.aggregators import Order
from fedwatt_wire.files import holds
from fedwatt_wire.frozen import Location
from fedwatt_wire.messages import Blob


@dataclass
class Held:
    """An update. One from before a restart is not `is_checked` at first, as a power cut may have damaged its file."""

    session: str
    file: Location
    is_checked: bool = True

    def is_intact(self) -> bool:
        self.is_checked = self.is_checked or holds(self.file.path, self.file.blob)
        return self.is_checked


class Spool:
    """Keeps updates in `folder`, and takes over those that are there. `held` has them by their placements' numbers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.held: dict[int, Held] = {}
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            match path.name.split("_", 2):
                case [number, sha256, session] if number.isdecimal():
                    file = Location(Blob(sha256, path.stat().st_size), path)
                    self.held[int(number)] = Held(session, file, is_checked=False)
                case _:
                    path.unlink()

    def draft(self, order: Order) -> Path:
        """Return the file for an upload that is not yet whole."""
        return self._folder / f"{order.number}.part"

    def keep(self, order: Order, delta: Blob) -> None:
        """Hold an upload that has passed the checks."""
        path = self.draft(order).rename(self._folder / f"{order.number}_{delta.sha256}_{order.session}")
        self.held[order.number] = Held(order.session, Location(delta, path))

    def find(self, sha256: str) -> Location | None:
        return next((each.file for each in self.held.values() if each.file.blob.sha256 == sha256), None)

    def retain(self, numbers: Container[int]) -> None:
        """Delete all updates but those with these numbers."""
        for number in [each for each in self.held if each not in numbers]:
            self.held.pop(number).file.path.unlink(missing_ok=True)

"""Keeps a task's copies of its `carbon.intensity` files up to date, as a user replaces a forecast every day.

The copies are what the run reads, so it goes on with the last values if an original is deleted, or on another machine.
"""

import json
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fedwatt_wire.files import write_atomically

ORIGINALS_FILE = "originals.json"
CHECK_EVERY_S = 3.0


class Originals:
    """The files that the copies in a task's folder of `inputs` follow."""

    def __init__(self, inputs: Path) -> None:
        self._inputs, self._stamps = inputs, dict[str, tuple[int, int, int]]()

    def note(self, originals: Mapping[str, Path]) -> None:
        """Record the original of each copy, whose path starts from the folder of inputs."""
        (self._inputs / ORIGINALS_FILE).write_text(json.dumps({copy: str(path) for copy, path in originals.items()}))

    def refresh(self) -> None:
        """Copy the originals that have changed. One that is missing, empty or unreadable is left out."""
        originals: dict[str, str] = {}
        with suppress(OSError, ValueError):
            originals = json.loads((self._inputs / ORIGINALS_FILE).read_bytes())
        for copy, original in originals.items():
            with suppress(OSError):
                status, path = Path(original).stat(), self._inputs / copy
                stamp = status.st_ino, status.st_mtime_ns, status.st_size
                if status.st_size and self._stamps.get(copy) != stamp:
                    if (data := Path(original).read_bytes()) != path.read_bytes():
                        write_atomically(path, data)
                    self._stamps[copy] = stamp

    def follow(self) -> None:
        """Refresh now, and every few seconds until this process ends."""

        def keep_refreshing() -> None:
            while True:
                time.sleep(CHECK_EVERY_S)
                self.refresh()

        if (self._inputs / ORIGINALS_FILE).exists():
            self.refresh()
            threading.Thread(target=keep_refreshing, name="originals", daemon=True).start()

"""Makes backups and prunings of one service take turns, so that none deletes what another is about to copy."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from fedwatt_coordinator.daemon.folder import ServiceFolder


@contextmanager
def upkeep_turn(folder: ServiceFolder) -> Iterator[None]:
    descriptor = os.open(folder.runs, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)

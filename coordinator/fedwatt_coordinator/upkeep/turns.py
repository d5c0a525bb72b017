"""Makes backups, prunings and restores take turns, so that none deletes what another is about to copy."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def turn_at(folder: Path) -> Iterator[None]:
    """Wait until no other process has its turn at a folder, and keep them out for a `with` block."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Make a private folder for a `with` block, in place of any that a killed command has left. Call it in a turn."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(0o700)
    try:
        yield path
    finally:
        shutil.rmtree(path)

"""The temporary folder in which a backup is written, or unpacked."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Make a private folder for a `with` block, in place of any that a killed command has left.

    Call it within `taking_turns`, or it could delete the folder of a command that is still running.
    """
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(0o700)
    try:
        yield path
    finally:
        shutil.rmtree(path)

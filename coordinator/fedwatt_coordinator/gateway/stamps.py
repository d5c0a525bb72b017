"""Tells cheaply whether a file has changed."""

from pathlib import Path


def stamp_of(path: Path) -> object:
    """Return a value that changes when the file is written, replaced or removed."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns, stat.st_size

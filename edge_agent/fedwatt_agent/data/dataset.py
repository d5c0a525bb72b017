"""A data file checked against a model, as a source of batches."""

import math
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fedwatt_agent.data.npz import DataError, Header, read_blocks, read_headers
from fedwatt_wire.manifest import Array, Column, Labels, Manifest

MAX_IN_MEMORY_BYTES = 8 * 2**20


class _RowsInMemory:
    def __init__(self, header: Header, blocks: Iterable[Array]) -> None:
        self._rows = np.concatenate(list(blocks)).reshape(header.shape[0], -1)

    def take(self, rows: Array) -> Array:
        return self._rows.take(rows, axis=0)

    def close(self) -> None:
        pass


class _RowsOnDisk:
    """A nameless copy that is read row by row. A memory map would count toward the agent's memory."""

    def __init__(self, header: Header, blocks: Iterable[Array], scratch: Path | None) -> None:
        self._dtype, self._width = header.dtype, math.prod(header.shape[1:])
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._file.writelines(block.data for block in blocks)
        self._file.flush()

    def take(self, rows: Array) -> Array:
        batch = np.empty((len(rows), self._width), self._dtype)
        for into, row in zip(batch, rows.tolist(), strict=True):
            self._file.seek(row * into.nbytes)
            self._file.readinto(into.data)
        return batch

    def close(self) -> None:
        self._file.close()


def _find(headers: dict[str, Header], column: Column) -> Header:
    names = [column.name] if column.name in headers else [n for n in headers if n.lower() == column.name.lower()]
    if len(names) != 1:
        raise ValueError(f"it has no array {column.name!r}, only {', '.join(map(repr, headers)):.200}; rename one")
    header = headers[names[0]]
    if header.dtype.kind not in "biuf":
        raise ValueError(f"{column.name} holds text or objects ({header.dtype}); encode them as numbers")
    # A missing or extra dimension of size 1 changes no value's meaning.
    if not header.shape or [n for n in header.shape[1:] if n != 1] != [n for n in column.shape if n != 1]:
        wanted = ", ".join(map(str, ("N", *column.shape)))
        raise ValueError(
            f"{column.name} has shape {header.shape}, but the model takes ({wanted}); "
            "reshape it, or export the model for this data"
        )
    return header


def _checked(block: Array, column: Column, labels: Labels | None) -> Array:
    with np.errstate(all="ignore"):
        values = block.astype(column.dtype, copy=False)
    if not (np.isfinite(values if values.dtype.kind == "f" else block) | (column.allows_nan and np.isnan(block))).all():
        raise ValueError(f"{column.name} holds NaN, infinity or values too large for it; mend or drop those rows")
    if values.dtype.kind != "f" and (values != block).any():
        raise ValueError(
            f"{column.name} holds {block[values != block][0]}, but the model takes {column.dtype}; "
            "convert it as you did the model's example"
        )
    if column.limit and (stray := values[(values < 0) | (values >= column.limit)]).size:
        raise ValueError(
            f"{column.name} holds {stray[0]}, but the model looks it up in a table of {column.limit} rows; renumber it"
        )
    if labels:
        stray = values[((values < 0) | (values >= labels.classes)) & (values != labels.ignored)]
        if stray.size:
            raise ValueError(
                f"{column.name} holds the label {stray[0]}, but the model has {labels.classes} classes; "
                f"number them from 0 to {labels.classes - 1}"
            )
    return block


class Dataset:
    """Raises `DataError` unless every value of the file suits the model. Large arrays go to `scratch`."""

    def __init__(self, path: Path, manifest: Manifest, scratch: Path | None = None) -> None:
        self._columns = manifest.columns
        self._sources: list[_RowsInMemory | _RowsOnDisk] = []
        found = read_headers(path)
        try:
            headers = [_find(found, column) for column in self._columns]
            counts = {column.name: header.shape[0] for column, header in zip(self._columns, headers, strict=True)}
            self.size = min(counts.values())
            if self.size != max(counts.values()):
                raise ValueError(f"its arrays differ in length, {counts}; give each one row per example")
            if self.size < manifest.min_batch:
                raise ValueError(f"it has {self.size} examples; the model needs {manifest.min_batch} or more")
            for column, header in zip(self._columns, headers, strict=True):
                labels = manifest.labels if column is manifest.target else None
                blocks = (_checked(block, column, labels) for block in read_blocks(path, header))
                is_small = header.size_bytes <= MAX_IN_MEMORY_BYTES
                self._sources.append(
                    _RowsInMemory(header, blocks) if is_small else _RowsOnDisk(header, blocks, scratch)
                )
        except ValueError as error:
            self.close()
            raise DataError(f"{path} does not fit the model: {error}") from None

    def take(self, rows: Array) -> list[Array]:
        """A batch, in the model's types and shapes."""
        return [
            source.take(rows).astype(column.dtype, copy=False).reshape(len(rows), *column.shape)
            for source, column in zip(self._sources, self._columns, strict=True)
        ]

    def close(self) -> None:
        for source in self._sources:
            source.close()

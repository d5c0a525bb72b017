"""Lets an interrupted simulation resume.

Theory of operation
-------------------
A simulation is deterministic, and nearly all its time goes on computing arrays. So the state of the engine, the clock
and the virtual devices is never stored. A checkpoint has only:

- the journal (`journal.py`): what each costly step gave, apart from its arrays;
- the arrays that are in use at that moment: the weights that sessions train from, the state of the parts that
  aggregate, waiting deltas, residuals and local tensors;
- its position, which is the number of pauses so far. The simulator pauses before each event that it handles.

To resume, the simulation runs again from time 0, and takes the journal's entries in place of the costly steps. That
rebuilds the ledger and all other state. At the checkpoint's position it checks that the clock and the CO2e are as they
were, loads the arrays, and goes on for real.

A checkpoint is written on a stop, and otherwise as often as a small share of the time allows, so a simulation of a few
seconds writes none. Its header is replaced last, in one step, and has the hashes of the other two files.
"""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fedwatt_coordinator.algorithms import Part
from fedwatt_coordinator.algorithms.state import load_state, save_state
from fedwatt_coordinator.simulation.journal import DIVERGED, ReplayError
from fedwatt_coordinator.simulation.simulated_run import SimulatedRun
from fedwatt_coordinator.simulation.spool import Spool
from fedwatt_coordinator.simulation.unsaved import UnsavedData
from fedwatt_wire import FedwattError
from fedwatt_wire.files import blob_at, holds, write_atomically
from fedwatt_wire.manifest import Array, Tensor
from fedwatt_wire.messages import Blob
from fedwatt_wire.schema import SchemaError, parse_json, structure, to_json
from fedwatt_wire.tensor_bytes import bytes_of

log = logging.getLogger(__name__)

CHECKPOINT_FORMAT = 1
HEADER_FILE, JOURNAL_FILE, ARRAYS_FILE = "simulation.json", "simulation.journal", "simulation.{}.arrays"
MIN_INTERVAL_S = 2.0
MAX_TIME_SHARE = 0.03  # of the real time, for writing checkpoints
_DAMAGED = "its checkpoint is damaged"
# The parts that a replay calls as usual, so that it rebuilds their state.
_REPLAYED_ROLES = ("server.mode", "server.selector", "privacy.rounds", "callbacks")


@dataclass(frozen=True)
class _Header:
    """A checkpoint's description. `inputs` and `stop` identify the task and its files.

    The file of `arrays` has those of `parts_state`, then the weights of the `versions`, then those of any centralised
    baseline, then what each of the `spools` holds under these names. `scaling` is the state of masking's scale.
    """

    format: int
    inputs: str
    stop: str
    position: int
    now_s: float
    co2e_g: float
    journal: Blob
    arrays: Blob
    parts_state: str
    parts_bytes: int
    versions: tuple[int, ...]
    has_baseline: bool
    spools: tuple[tuple[str, ...], ...]
    scaling: tuple[float, ...]


class Checkpoints:
    """Writes and reads the checkpoint of a `run`, whose deltas, residuals and local tensors are in the three `spools`.

    `now_s` reads the virtual clock. If the folder has a checkpoint of this task, creating this starts the replay.
    `stack` closes its files.
    """

    def __init__(
        self, run: SimulatedRun, spools: Sequence[Spool], now_s: Callable[[], float], stack: ExitStack
    ) -> None:
        self._run, self._spools, self._now_s, self._folder = run, spools, now_s, run.folder.checkpoint(0).parent
        self._position, self._due_s = 0, time.monotonic() + MIN_INTERVAL_S
        self._journal_hash, self._journal_bytes = hashlib.sha256(), 0
        self._written_at = 0  # the position of the checkpoint in the folder
        self._resuming: _Header | None = None
        self._unsaved = UnsavedData(self._parts() if run.is_resumable else {})
        run.journal.is_recording = run.is_resumable
        try:
            self._resuming = self._read(stack)
        except ReplayError as error:
            self.give_up(error)

    def give_up(self, error: ReplayError) -> None:
        """Delete a checkpoint that cannot be resumed, and say so."""
        log.warning("%s: the interrupted simulation starts again, as %s", self._run.folder.path, error)
        self.delete()
        self._journal_hash, self._journal_bytes = hashlib.sha256(), 0

    def delete(self) -> None:
        for path in self._folder / HEADER_FILE, self._folder / JOURNAL_FILE, *self._arrays_files():
            path.unlink(missing_ok=True)

    def pause(self) -> None:
        """Count a pause between two events. End the replay if this is its position, or write a checkpoint if due."""
        self._position += 1
        if self._resuming:
            if self._position == self._resuming.position:
                self._restore(self._resuming)
        elif time.monotonic() >= self._due_s:
            self._write()

    def write_last(self) -> None:
        """Write a checkpoint of the last pause, and none after it. No array may have changed since that pause."""
        self._write()
        self._run.journal.is_recording = False

    def _write(self) -> None:
        run, began_s = self._run, time.monotonic()
        # Waiting masked updates could not be unmasked after a resume, as the simulated keepers get new keys.
        deltas, *_ = self._spools
        has_masked_updates = run.task.privacy and run.task.privacy.masking and deltas.names()
        if not run.journal.is_recording or has_masked_updates or self._position == self._written_at:
            return
        if changed := self._unsaved.first_change():
            self._end_writing(f"{changed} has changed, and only what a part keeps in self.state is stored")
            return
        try:
            self._write_files()
        except OSError as error:
            self._end_writing(str(error))
            if self._written_at != self._position:
                (self._folder / ARRAYS_FILE.format(self._position)).unlink(missing_ok=True)
        ended_s = time.monotonic()
        self._due_s = ended_s + max(MIN_INTERVAL_S, (ended_s - began_s) / MAX_TIME_SHARE)

    def _end_writing(self, cause: str) -> None:
        """Write no more checkpoints, and say so. Any earlier one can still be resumed."""
        log.warning("%s: it can write no more checkpoints to resume from (%s)", self._run.folder.path, cause)
        self._run.journal.is_recording = False

    def _write_files(self) -> None:
        run, arrays_path = self._run, self._folder / ARRAYS_FILE.format(self._position)
        lines = run.journal.new_lines()
        with (self._folder / JOURNAL_FILE).open("ab") as file:
            file.truncate(self._journal_bytes)  # a crash may have left entries that no header covers
            _write_durably(file, [lines])
        self._journal_hash.update(lines)
        self._journal_bytes += len(lines)

        parts_state, parts_arrays = save_state(self._parts())
        baseline = run.baseline.weights if run.baseline else None
        names = [spool.names() for spool in self._spools]

        def arrays() -> Iterator[Array]:
            yield from parts_arrays
            for weights in *run.weights_in_use.values(), baseline or []:
                yield from weights
            for spool, kept in zip(self._spools, names, strict=True):
                for name in kept:
                    yield from spool.read(name)

        with arrays_path.open("wb") as file:
            _write_durably(file, map(bytes_of, arrays()))
        header = _Header(
            CHECKPOINT_FORMAT,
            run.inputs_sha256,
            to_json(run.task.stop),
            self._position,
            self._now_s(),
            run.co2e_g,
            Blob(self._journal_hash.hexdigest(), self._journal_bytes),
            blob_at(arrays_path),
            parts_state,
            sum(array.nbytes for array in parts_arrays),
            tuple(run.weights_in_use),
            bool(baseline),
            tuple(map(tuple, names)),
            run.protection.scaling.state if run.protection and run.protection.scaling else (),
        )
        write_atomically(self._folder / HEADER_FILE, to_json(header).encode())
        self._written_at = self._position
        for path in set(self._arrays_files()) - {arrays_path}:
            path.unlink()

    def _read(self, stack: ExitStack) -> _Header | None:
        """Check the folder's checkpoint, and start the replay. Return its header, or None if there is none."""
        run, path = self._run, self._folder / HEADER_FILE
        if not path.exists():
            return None
        try:
            keys = parse_json(path.read_bytes())
            if isinstance(keys, dict) and keys.get("format", CHECKPOINT_FORMAT) != CHECKPOINT_FORMAT:
                raise FedwattError(f"{path}: its format is not {CHECKPOINT_FORMAT}; upgrade fedwatt, or delete it")
            header = structure(keys, _Header)
        except SchemaError:
            raise ReplayError(_DAMAGED) from None
        if (header.inputs, header.stop) != (run.inputs_sha256, to_json(run.task.stop)):
            raise ReplayError("its task or files have changed")
        if not run.is_resumable:
            raise ReplayError("a part is given as an object, whose code may have changed")
        arrays_path, journal_path = self._folder / ARRAYS_FILE.format(header.position), self._folder / JOURNAL_FILE
        if not (holds(arrays_path, header.arrays) and journal_path.is_file()):
            raise ReplayError(_DAMAGED)
        os.truncate(journal_path, header.journal.size_bytes)
        journal = stack.enter_context(journal_path.open("rb"))
        while block := journal.read(2**18):
            self._journal_hash.update(block)
        if self._journal_hash.hexdigest() != header.journal.sha256:
            raise ReplayError(_DAMAGED)
        self._journal_bytes, self._written_at = header.journal.size_bytes, header.position
        journal.seek(0)
        self._arrays = stack.enter_context(arrays_path.open("rb"))
        self._arrays.seek(header.parts_bytes)
        run.stored_weights = {version: self._next(run.bundle.manifest.weights) for version in header.versions}
        run.journal.replay(journal)
        log.info("resuming from version %d", max(header.versions))
        return header

    def _restore(self, header: _Header) -> None:
        """End the replay: check that it has come to the checkpoint's state, and load the arrays."""
        run = self._run
        run.end_replay()
        if (self._now_s(), run.co2e_g) != (header.now_s, header.co2e_g):
            raise ReplayError(DIVERGED)
        load_state(self._parts(), header.parts_state, Path(self._arrays.name))
        if run.baseline:
            run.baseline.weights = self._next(run.bundle.manifest.weights) if header.has_baseline else None
        for spool, names in zip(self._spools, header.spools, strict=True):
            spool.keep_only(())
            for name in names:
                spool.put(name, self._next(spool.tensors))
        if run.protection and run.protection.scaling:
            run.protection.scaling.state = header.scaling
        self._arrays.close()
        self._resuming, self._due_s = None, time.monotonic() + MIN_INTERVAL_S
        if run.terms and run.terms.mechanism and run.terms.mechanism.theta and run.latest.version:
            log.warning("the noise buffers are not stored, so they start afresh; the guarantee holds, at some accuracy")

    def _next(self, tensors: Sequence[Tensor]) -> list[Array]:
        """Read the next arrays of the checkpoint."""
        return [
            np.fromfile(self._arrays, np.dtype(tensor.dtype).newbyteorder("<"), tensor.size).reshape(tensor.shape)
            for tensor in tensors
        ]

    def _parts(self) -> Mapping[str, Part]:
        return {role: part for role, part in self._run.parts.by_role.items() if not role.startswith(_REPLAYED_ROLES)}

    def _arrays_files(self) -> list[Path]:
        return list(self._folder.glob(ARRAYS_FILE.format("*")))


def _write_durably(file: BinaryIO, blocks: Iterable[bytes | memoryview]) -> None:
    file.writelines(blocks)
    file.flush()
    os.fsync(file.fileno())

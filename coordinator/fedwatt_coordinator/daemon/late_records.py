"""Keeps the ledgers of the runs that have no process: those that are finished, paused, cancelled or failed.

A device keeps a session's usage record until it has the receipt, which may be long after the run has ended. The record
is entered in that run's ledger, and only then receipted. A thread does that, as the service's own must not wait.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from fedwatt_coordinator.service.usage_records import UsageRecords
from fedwatt_coordinator.store.connection import explaining_damage
from fedwatt_coordinator.store.database import Database
from fedwatt_coordinator.store.prices import Prices
from fedwatt_coordinator.store.reading import reading, stamp_of, stored_task
from fedwatt_wire import FedwattError
from fedwatt_wire.files import lock_folder
from fedwatt_wire.manifest import MANIFEST_FILE, parse_manifest
from fedwatt_wire.messages import Log, Receipt
from fedwatt_wire.rate_limited_log import RateLimitedLog

log = logging.getLogger(__name__)

MAX_WAITING = 10_000  # any further records are dropped, and their devices send them again
BATCH_EVERY_S = 1.0
MAX_KEPT_S = 30.0  # how long a record waits for its task's process to end

_Key = tuple[str, str]  # a device and a session
_Receipts = dict[_Key, Receipt]


@contextmanager
def _ledger(path: Path) -> Iterator[Database]:
    """Lock a run and yield its database, with no session open. It is committed when the block ends."""
    with reading(path) as reader:
        carbon = stored_task(reader).carbon
    # The series is not needed, as a session keeps the carbon intensity that it was given when it started.
    with (
        lock_folder(path, "it is in use"),
        explaining_damage(path),
        closing(Database(path, Prices(carbon, reads_series=False), is_durable=True)) as db,
    ):
        db.interrupt_running("the coordinator died")
        yield db
        db.commit()


def close_sessions(path: Path) -> None:
    """Mark the sessions that a killed process has left open in a run as interrupted, and its devices as offline."""
    with suppress(FedwattError, OSError), _ledger(path) as db:  # it may have died before it made the run
        db.mark_all_offline()


class LateRecords:
    """Takes usage records for the runs in the folder `runs`. `work` and `receipts` are for the service's thread."""

    def __init__(self, runs: Path) -> None:
        self._runs, self._warn = runs, RateLimitedLog(log).warn
        self._waiting: dict[_Key, tuple[Log, float]] = {}  # with when each came
        self._unclosed: set[Path] = set()
        self._ids: dict[Path, tuple[list[int], str]] = {}  # of the runs, each with the stamp at which it was read
        self._executor = ThreadPoolExecutor(1, "late records")
        self._batch: Future[_Receipts] | None = None
        self._next_batch_s = 0.0

    @property
    def is_busy(self) -> bool:
        """Whether the thread may be about to lock a run, so that no task's process should start."""
        return self._batch is not None

    def add(self, device: str, record: Log) -> None:
        if len(self._waiting) < MAX_WAITING:
            self._waiting[device, record.session] = record, time.monotonic()

    def close_sessions(self, path: Path) -> None:
        """Have the sessions that a killed process has left open in the run at `path` marked as interrupted."""
        self._unclosed.add(path)

    def work(self, served: Collection[Path]) -> None:
        """Hand what has come to the thread, unless it is busy. It leaves the runs that are `served` alone."""
        now_s = time.monotonic()
        if self._batch or now_s < self._next_batch_s or not (self._waiting or self._unclosed):
            return
        records = {key: record for key, (record, _) in self._waiting.items()}
        self._batch = self._executor.submit(self._enter_all, records, self._unclosed - {*served}, {*served})
        self._waiting = {key: each for key, each in self._waiting.items() if now_s - each[1] < MAX_KEPT_S}
        self._unclosed = set()

    def receipts(self) -> list[tuple[str, Receipt]]:
        """Return the receipts of the records that have been committed since the last call, with their devices."""
        if self._batch is None or not self._batch.done():
            return []
        receipts, self._batch, self._next_batch_s = self._batch.result(), None, time.monotonic() + BATCH_EVERY_S
        self._waiting = {key: each for key, each in self._waiting.items() if key not in receipts}
        return [(device, receipt) for (device, _), receipt in receipts.items()]

    def close(self) -> None:
        self._executor.shutdown()

    def _enter_all(self, records: dict[_Key, Log], unclosed: set[Path], served: set[Path]) -> _Receipts:
        """Enter the records in their ledgers. Those of another folder's runs stay with their devices."""
        paths = self._paths_by_id()
        by_path: defaultdict[Path, dict[_Key, Log]] = defaultdict(dict)
        for key, record in records.items():
            if record.run in paths:
                by_path[paths[record.run]][key] = record
        for path in unclosed:
            close_sessions(path)
        receipts: _Receipts = {}
        for path in by_path.keys() - served:
            try:
                receipts |= self._enter(path, by_path[path])
            except Exception as error:  # one damaged run must not end the service
                self._warn("late", f"{path} cannot take usage records now, so their devices keep them ({error})")
        return receipts

    def _enter(self, path: Path, records: dict[_Key, Log]) -> _Receipts:
        manifest = parse_manifest((path / "bundle" / MANIFEST_FILE).read_bytes())
        with _ledger(path) as db:
            run = db.run()
            ledger = UsageRecords(db, db.task(), manifest, lambda session, _, what: db.add_intervention(session, what))
            ours = {key: record for key, record in records.items() if record.run == run["id"]}
            for (device, _), record in ours.items():
                ledger.enter(device, record, run["elapsed_s"])
            return {key: ledger.receipt(key[0], record) for key, record in ours.items()}

    def _paths_by_id(self) -> dict[str, Path]:
        """Find the runs. One that has changed is read again, as its folder may now hold a new task's run."""
        known, self._ids = self._ids, {}
        for path in sorted(self._runs.glob("*"), reverse=True):  # so that "x" prevails over its copy "x-copy"
            stamp, (known_stamp, run_id) = stamp_of(path), known.get(path, (None, ""))
            with suppress(FedwattError, OSError):
                if stamp != known_stamp:
                    with reading(path) as db:
                        run_id = db.execute("SELECT id FROM run").fetchone()["id"]
                self._ids[path] = stamp, run_id
        return {run_id: path for path, (_, run_id) in self._ids.items()}

"""The thread that trains, so that the agent keeps answering the network meanwhile."""

import hashlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from queue import SimpleQueue

from fedwatt_agent.data import DataError, Dataset, Examples, hold_out
from fedwatt_agent.data.dataset import MAX_IN_MEMORY_BYTES
from fedwatt_agent.data.images import PhotoChangedError
from fedwatt_agent.data.padding import row_lengths
from fedwatt_agent.data.source import Arrays, Source, fetch, fingerprint
from fedwatt_agent.data.text.batches import bundled_tokenizer, check_first_text
from fedwatt_agent.data.text.token_store import TokenStore
from fedwatt_agent.device.final_model import ModelStore
from fedwatt_agent.device.local_store import LocalStore
from fedwatt_agent.device.memory import MemoryLimits
from fedwatt_agent.runtimes import Trainer
from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.row_caches import RowCaches
from fedwatt_agent.service.trainers import Trainers
from fedwatt_agent.training import row_floor
from fedwatt_agent.training.accumulation import UnevenSharesError
from fedwatt_agent.training.client_session import ClientSession
from fedwatt_agent.training.feed import Feed
from fedwatt_agent.training.loop import Progress, TrainingError
from fedwatt_agent.training.personalising import personalise
from fedwatt_agent.training.scoring import Evaluator, warn_once
from fedwatt_agent.training.step_memory import TooLittleMemoryError
from fedwatt_agent.training.transforms import DeviceTransform
from fedwatt_common.cpu_time import ThreadClock
from fedwatt_privacy.fixed_point import Contribution
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import read_tensors
from fedwatt_wire.compression import decode, encoded_bytes, view
from fedwatt_wire.files import blob_of
from fedwatt_wire.frozen import load_frozen
from fedwatt_wire.identity import Identity
from fedwatt_wire.manifest import EVAL_GRAPH, Array, Manifest
from fedwatt_wire.messages import Assign, Blob, LocalConfig, Offer, Stale
from fedwatt_wire.privacy import Ticket
from fedwatt_wire.tensor_bytes import bytes_of
from fedwatt_wire.topics import DEFAULT_FLEET

log = logging.getLogger(__name__)

MAX_READINGS = 3  # of a folder of photos that keeps changing during one session
# An idle agent keeps what it has loaded for this many times the CPU time that loading took, and at least `MIN_KEEP_S`.
# So loading again keeps a core busy for at most a twentieth of the pause before it.
KEEP_PER_LOADING, MIN_KEEP_S = 20, 10.0


def _row_terms(assign: Assign) -> object:
    """Return the settings that decide how many rows a session uses. Under a schedule, the rate differs each time."""
    local = assign.recipe
    return local.batch_size, local.steps, local.epochs, local.holdout, assign.only_scores


class Job(ClientSession):
    """A session on the training thread, with its tensors in the agent's state folder.

    The agent's thread reads `progress`, `runtime`, `stepping_s`, `prefix_rows` and `cpu_s` meanwhile, and sets
    `is_cancelled` and `stale`.

    Under error feedback, what compression lost from a session's delta, the residual, is kept in the file
    `residual-SESSION.bin`, and a later session adds it to its own delta.
    """

    def __init__(self, worker: "Worker", assign: Assign) -> None:
        super().__init__(worker.device, assign, worker.cache.manifest(assign), worker.transforms)
        self._worker, self.result = worker, Future[Offer]()
        self.runtime, self.is_cancelled = "", False
        self.stale: Stale | None = None
        self._ticket: Ticket | None = None
        self.stepping_s = self._stepping_since_s = self.cpu_s = 0.0
        self.prefix_rows: int | None = None
        self._scored_prefix_rows = 0  # the rows that went through the prefix before the first step

    def resolve(self) -> None:
        """Run the session, and put its offer or its error into `result`. Call it on the training thread."""
        try:
            self.result.set_result(self.execute())
        except BaseException as error:
            self.result.set_exception(error)

    def execute(self) -> Offer:
        """Load the data and run the session."""
        self._clock = ThreadClock(self._worker.runtimes.threads)
        self._stop_if_cancelled()
        if not self.assign.uses_data:
            return self._keep_final_model(None, None)
        source = self._worker.fetch_data()
        try:
            return self._run_within_memory(source)
        except GraphError as error:
            raise DataError(f"{source} does not fit the model: {error}") from None
        finally:
            self.cpu_s = self._clock.update()

    def _run_within_memory(self, source: Path | Arrays) -> Offer:
        """Run the session. If it runs out of memory or cannot be split, start over with another plan, or decline."""
        trainers = self._worker.trainers
        while True:
            try:
                return self._run_on(source)
            except UnevenSharesError as error:
                log.info("%s", error)
                trainers.stop_splitting(self.assign)
                continue
            except MemoryError:
                log.warning("an allocation failed, so the session starts again with less memory, if it can")
            if not trainers.plan_for_less(self.assign):  # out here, the error no longer holds on to the trainer
                raise TooLittleMemoryError("declined: it ran out of memory before it could train; free some")

    def _run_on(self, source: Path | Arrays) -> Offer:
        """Run the session. If its owner changes or removes a photo meanwhile, read the folder again and start over."""
        worker, assign, whole = self._worker, self.assign, self.split.manifest
        for _ in range(MAX_READINGS):
            try:
                self._training, self._held_out = worker.split_data(source, assign, whole, self._checkpoint)
                with worker.feed(whole, assign.recipe, self._checkpoint) as feed:
                    self._feed, self.manifest = feed, feed.manifest
                    training = feed.for_training(self._training, assign.recipe, assign.seed)
                    held_out = self._held_out and feed.for_scoring(self._held_out)
                    if assign.final:
                        return self._keep_final_model(training, held_out)
                    return replace(self.run(training, held_out, worker.min_rows), ticket=self._ticket)
            except PhotoChangedError as error:
                log.info("%s", error)
                worker.close_data()
        raise TrainingError("its data kept changing during the session")

    def _longest(self, data: Examples | None) -> int | None:
        """Return the length of the longest row, if the graphs that run leave that free."""
        return int(row_lengths(self.split.manifest, data).max()) if data and self.manifest.max_length else None

    def _checkpoint(self) -> None:
        """Update the CPU time, and raise `CancelledError` if the job has been cancelled."""
        self.cpu_s = self._clock.update()
        self._stop_if_cancelled()

    def _keep_final_model(self, data: Examples | None, held_out: Examples | None) -> Offer:
        """Store the model of a delivery with any personal one, and return the empty offer that says so."""
        weights, scores = None, None
        if personal := self.assign.personal:
            weights, scores = personalise(self, personal, data, held_out, self._worker.min_rows)
            self._stop_if_cancelled()
        self._worker.models.keep(self.assign, self.split.manifest, self._worker.cache, weights)
        self.cpu_s = self._clock.update()
        return Offer(self.assign.session, blob_of(b""), personal=scores)

    def open_evaluator(self) -> Evaluator:
        from fedwatt_agent.runtimes.onnx import OnnxEvaluator

        cache, threads = self._worker.cache, self._worker.runtimes.threads
        graph = cache.path(self.manifest.files[EVAL_GRAPH])
        return OnnxEvaluator(graph, load_frozen(self.manifest, cache.folder), threads)

    def scoring_budget_bytes(self) -> int:
        return self._worker.trainers.scoring_budget_bytes(
            self.assign, self._feed, partial(self._longest, self._held_out)
        )

    def open_trainer(self) -> Trainer:
        data = self._training
        rows = max(data.size, self.assign.recipe.batch_size) if self.hides_data else data.size
        trainer = self._worker.trainers.open(self.assign, self._feed, rows, partial(self._longest, data))
        self.runtime, self._stepping_since_s = trainer.label, time.monotonic()
        if features := self._feed.features:
            self._scored_prefix_rows = features.computed_rows
        return trainer

    def read_weights(self, *, writable: bool) -> Iterable[Array]:
        encoding, path = self.assign.compression.download, self._worker.cache.path(self.assign.weights)
        return decode(self.manifest, encoding, path.open("rb")) if writable else view(self.manifest, encoding, path)

    def read_residual(self) -> Iterable[Array]:
        """Return the residual of the session `assign.residual_of`, or nothing if its file is missing or cut short."""
        path = self._residual_path(self.assign.residual_of)
        is_whole = path.is_file() and path.stat().st_size == encoded_bytes(self.split.shared, "none")
        return read_tensors(self.split.shared.weights, path) if is_whole else ()

    def keep_residual(self, lost: Array) -> None:
        """Append what compression `lost` from one tensor to this session's residual."""
        with self._residual_path(self.assign.session).open("ab") as file:
            file.write(bytes_of(lost))

    def read_local(self) -> list[Array]:
        return self._local_store().read()

    def keep_local(self, tensors: Sequence[Array]) -> None:
        self._local_store().write(tensors)

    def store_delta(self, changes: Iterator[Array]) -> Blob:
        """Write the encoded delta to its file, and return its hash and size.

        First delete every stored residual except the one that this session adds to its delta.
        """
        delta_path, digest = self._worker.delta_path, hashlib.sha256()
        for path in set(delta_path.parent.glob("residual-*.bin")) - {self._residual_path(self.assign.residual_of)}:
            path.unlink()
        encode = self._masked if self.assign.privacy and self.assign.privacy.masking else self.encode
        # Overwrite in place: ext4 flushes a file that was emptied and filled again, which wears a phone's flash.
        delta_path.touch()
        with delta_path.open("r+b") as file:
            for data in encode(changes):
                file.write(data)
                digest.update(data)
            return Blob(digest.hexdigest(), file.truncate())  # cuts off any old tail, and returns the new size

    def _masked(self, changes: Iterator[Array]) -> Iterator[memoryview]:
        """Return the bytes of the masked delta, and keep its ticket for the offer."""
        from fedwatt_privacy import tickets, upload  # these need `cryptography`, which is an extra

        worker, assign, shared, done = self._worker, self.assign, self.split.shared, self.progress
        received = self.split.shared_of(self.read_weights(writable=False)) if shared.buffers else iter(())
        buffers = list(islice(received, len(shared.parameters), None))
        stale = self.stale or Stale(assign.session, 0, assign.scale)
        given = Contribution(list(changes), buffers, done.examples, done.loss, stale.staleness, stale.scale)
        signer = tickets.Signer.parse(worker.identity.path.read_bytes()) if worker.identity else None
        binding = tickets.Binding.of_session(worker.fleet, self.device, assign, shared)
        self._ticket, blocks = upload.mask(shared, given, binding, signer)
        return map(bytes_of, blocks)

    def report(self, progress: Progress) -> None:
        """Update the counters that the agent's thread reads. Raise `CancelledError` if the job has been cancelled."""
        self.progress, self.stepping_s = progress, time.monotonic() - self._stepping_since_s
        if features := self._feed.features:
            self.prefix_rows = features.computed_rows - self._scored_prefix_rows
        self._checkpoint()

    def _stop_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise CancelledError

    def _local_store(self) -> LocalStore:
        return LocalStore(self._worker.delta_path.parent, self.assign.run, self.split)

    def _residual_path(self, session: str | None) -> Path:
        return self._worker.delta_path.with_name(f"residual-{session}.bin")


class Worker:
    """Runs one `Job` at a time, and keeps the loaded graph and data between jobs for as long as they stay the same."""

    def __init__(
        self,
        device: str,
        source: Source,
        cache: Cache,
        folder: Path,
        runtimes: RuntimeSelection,
        min_rows: int,
        transforms: Mapping[str, DeviceTransform],
        limits: MemoryLimits | None = None,
    ) -> None:
        self.fleet = DEFAULT_FLEET  # the tickets of masked updates are bound to this, and signed by any `identity`
        self.identity: Identity | None = None
        self.device, self.source, self.cache, self.delta_path = device, source, cache, folder / "delta.bin"
        self.runtimes, self.min_rows, self.transforms = runtimes, min_rows, transforms
        self.models, self._row_caches = ModelStore(folder), RowCaches(cache, runtimes)
        self.trainers = Trainers(cache, runtimes, limits or MemoryLimits())
        self._reading_s = 0.0  # the CPU time of the longest reading of the data
        # Caches of one entry, as (key, value). A value is reused while its key stays the same.
        self._data: tuple[object, Dataset] | None = None
        self._tokens: tuple[object, TokenStore] | None = None
        self._failure: tuple[object, FedwattError] | None = None
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        # A daemon thread and not a `ThreadPoolExecutor`, for which Python would wait before it lets an app exit.
        self._thread = threading.Thread(target=self._run_jobs, name="training", daemon=True)
        self._thread.start()

    def submit(self, assign: Assign, on_done: Callable[[], None]) -> Job:
        """Queue a session whose files are all in the cache. `on_done` is called on the training thread."""
        job = Job(self, assign)
        job.result.add_done_callback(lambda _: on_done())
        self._jobs.put(job.resolve)
        return job

    def screen(self, assign: Assign) -> None:
        """Raise if the session is sure to fail on this data, to use fewer rows than --min-rows, or to lack memory.

        The agent calls this before it downloads the model, which spares a download that would be wasted.
        """
        # `split_data` remembers its last failure under one of two keys. Data that does not fit the model fails every
        # session, so its key is `data_key` alone. Too few rows depends on the session's settings as well.
        if failure := self._failure:
            data_key = assign.manifest, fingerprint(self.source)  # slow for a large folder, so only after a failure
            if failure[0] in (data_key, (data_key, _row_terms(assign))):
                raise failure[1].with_traceback(None)
        if not assign.only_scores:
            self._check_source(self.source)
            manifest = self.cache.manifest(assign)
            row_floor.check_steps(assign.recipe, manifest.min_batch, self.min_rows)
            check_first_text(self.source, manifest)
        self.trainers.screen(assign, self.cache.manifest(assign))

    def _check_source(self, source: Source) -> None:
        """Raise if the data is surely too short or unreadable. Its owner may have deleted it, so its caches go too."""
        try:
            row_floor.check_source(source, self.min_rows)
        except (DataError, row_floor.DeclinedError):
            self._row_caches.erase_removed(None)
            raise

    def close(self) -> None:
        """Wait for the current job, which the caller has cancelled, and release the data."""
        self._jobs.put(None)
        self._thread.join()
        self.close_data()
        self._close_tokens()

    def fetch_data(self) -> Path | Arrays:
        """Return the data for one session."""
        if callable(self.source) and self._data and isinstance(self._data[1].source, Arrays):
            self.close_data()  # free the copy of the function's last arrays before making the next
        return fetch(self.source)

    def split_data(
        self, source: Path | Arrays, assign: Assign, manifest: Manifest, checkpoint: Callable[[], None]
    ) -> tuple[Examples, Examples | None]:
        """Return the rows to train on and the rows to score, both subject to the row floor.

        Too few to train on raise `DeclinedError`. Too few to score are left out, as their score would reveal them.
        """
        if callable(self.source) and not assign.only_scores:  # `screen` could not see this data
            self._check_source(source)
        data_key = assign.manifest, fingerprint(source)
        try:
            if self._data is None or self._data[0] != data_key:
                self.close_data()
                start_s = time.thread_time()
                self._data = data_key, self._read_data(source, manifest, checkpoint)
                self._reading_s = max(self._reading_s, time.thread_time() - start_s)
                self._row_caches.erase_removed(self._data[1])
            training, held_out = hold_out(self._data[1], assign.recipe.holdout, manifest.min_batch)
            if not assign.only_scores:
                row_floor.check_data(self._data[1], training, manifest, assign.recipe, self.min_rows)
        except DataError as error:
            self._row_caches.erase_removed(None)
            self._failure = data_key, DataError(str(error))  # a copy, as its traceback would keep the data alive
            raise
        except row_floor.DeclinedError as error:
            self._failure = (data_key, _row_terms(assign)), error
            raise
        if held_out and not row_floor.has_rows(held_out, manifest, self.min_rows):
            warn_once(f"sending no score, as local.holdout holds out fewer rows than --min-rows ({self.min_rows})")
            return training, None
        return training, held_out

    def _read_data(self, source: Path | Arrays, manifest: Manifest, checkpoint: Callable[[], None]) -> Dataset:
        """Read the data. The tokens of texts are kept for the next reading, even if this one is cancelled."""
        scratch, memory_bytes = self.delta_path.parent, MAX_IN_MEMORY_BYTES if isinstance(source, Path) else math.inf
        if self._tokens is None or self._tokens[0] != (manifest, memory_bytes):
            self._close_tokens()
            self._tokens = (manifest, memory_bytes), TokenStore(memory_bytes, scratch)
        tokenizer = bundled_tokenizer(manifest, lambda name: self.cache.path(manifest.files[name]))
        try:
            return Dataset(source, manifest, scratch, memory_bytes, checkpoint, tokenizer, self._tokens[1])
        except (DataError, OSError):  # after a full disk, the store may hold half a text
            self._close_tokens()
            raise

    def _close_tokens(self) -> None:
        tokens, self._tokens = self._tokens, None
        if tokens:
            tokens[1].close()

    def feed(
        self, manifest: Manifest, local: LocalConfig, checkpoint: Callable[[], None]
    ) -> AbstractContextManager[Feed]:
        """Open the caches of the data that `split_data` has loaded, for one session."""
        assert self._data
        return self._row_caches.feed(manifest, self._data[1], local, checkpoint)

    @property
    def keep_s(self) -> float:
        """For how long to keep what is loaded when no session follows."""
        loading_s = self._reading_s + self.trainers.loading_s + self._row_caches.computing_s
        return max(MIN_KEEP_S, KEEP_PER_LOADING * loading_s)

    def unload(self) -> None:
        """Give the memory of the trainer, the data and their caches back to the system, after any current job."""
        self._jobs.put(self._unload)

    def _unload(self) -> None:
        has_trained = self.trainers.loading_s > 0
        self.close_data()
        self._close_tokens()
        self._reading_s = 0.0
        self._row_caches.unload()
        self.trainers.unload()
        if has_trained:
            log.info("no session has followed, so the agent gave its memory back")

    def _run_jobs(self) -> None:
        while work := self._jobs.get():  # until `close` queues None
            work()

    def close_data(self) -> None:
        if self._data:
            self._data[1].close()
        self._data = None

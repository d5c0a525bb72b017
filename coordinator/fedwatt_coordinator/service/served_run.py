"""A run on real devices. Each version is on disk before it counts, so the run can be resumed after any crash."""

import logging
import secrets
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from fedwatt_agent.device.cores import big_cores
from fedwatt_coordinator.aggregation.model import GlobalModel
from fedwatt_coordinator.aggregation.sums import read_upload
from fedwatt_coordinator.algorithms import Update, Version
from fedwatt_coordinator.algorithms.builtin.private_rounds import OUT_OF_DEVICES
from fedwatt_coordinator.algorithms.state import load_state, save_state
from fedwatt_coordinator.engine.stopping import CALLBACK_REASON, target_reason
from fedwatt_coordinator.feeds.choice import service_named
from fedwatt_coordinator.feeds.feed import Feed
from fedwatt_coordinator.privacy.budget import Budget
from fedwatt_coordinator.run.base import Run
from fedwatt_coordinator.run.offload import Offload, run_here
from fedwatt_coordinator.run.starting import starting_weights
from fedwatt_coordinator.service.private_state import PrivateState
from fedwatt_coordinator.service.revisions import Revisions
from fedwatt_coordinator.store.grids import Location
from fedwatt_coordinator.store.prices import MAX_WARNED_PLACES
from fedwatt_coordinator.task.loading import dotted_keys, stored_form
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle, read_tensors
from fedwatt_wire.compression import encode_in_pieces
from fedwatt_wire.files import blob_at, blob_of, holds, write_pieces
from fedwatt_wire.manifest import MANIFEST_FILE, WEIGHTS_FILE, Array
from fedwatt_wire.messages import Blob, Device, Ending, Usage
from fedwatt_wire.tensor_bytes import bytes_of

log = logging.getLogger(__name__)

# A run resumes only with the same values for these keys and tables, as they say what its versions mean.
# "the bundle" is not a key: `_open` adds it to the changed keys if the bundle's manifest differs.
_FIXED = (
    *("the bundle", "start_from", "dataset", "seed"),
    *("local", "server", "device_transforms", "personal.local", "privacy"),
)
# These keys of [server] may change all the same. Like the stop rules, they only decide how the run goes on.
_MAY_CHANGE = (
    "server.concurrency",
    "server.aggregation_goal",
    "server.max_staleness",
    "server.session_timeout_s",
    "server.max_norm_ratio",
    "server.max_weight_ratio",
)


def _is_fixed(key: str, task: Task) -> bool:
    if task.privacy and key == "server.aggregation_goal":  # the noise was planned for it
        return True
    return (key in _FIXED or key.partition(".")[0] in _FIXED) and key not in _MAY_CHANGE


def _changed_keys(old_task: Task, new_task: Task) -> list[str]:
    """Return the keys whose values differ, such as "server.lr". The bundle is left to be compared by its contents."""
    old, new = dotted_keys(old_task), dotted_keys(new_task)
    changed = [key for key in new | old if old.get(key) != new.get(key) and key not in ("bundle", "simulation")]
    # A task file's `local.steps = "auto"` is stored as `auto_steps`. Report it by the name that the user wrote.
    return list(dict.fromkeys("local.steps" if key == "auto_steps" else key for key in changed))


def fixed_changes(old_task: Task, new_task: Task) -> list[str]:
    """Return the keys that differ, of those that a run must keep once it has a version."""
    return [key for key in _changed_keys(old_task, new_task) if _is_fixed(key, new_task)]


class ServedRun(Run):
    """Creates the run in `out`, or resumes it at its last committed version.

    A run that `stays_finished` is opened only to send out its final model. It is not trained, scored or changed.
    """

    id: str
    had_finished: bool  # whether a stop rule had ended the run before it was opened this time
    # The limit on versions, time or CO2e that ended the run earlier, if the task still has the same limits.
    spent_limit: str | None = None
    download: tuple[Blob, Path]  # the latest weights, as devices get them
    private_state: PrivateState | None = None  # set under [privacy]
    budget: Budget | None = None  # set in a service, whose folder is `service_dir`

    def __init__(
        self,
        task: Task,
        out: Path,
        offload: Offload = run_here,
        name: str | None = None,
        service_dir: Path | None = None,
        *,
        stays_finished: bool = False,
    ) -> None:
        self.name, self.stays_finished = name, stays_finished  # the name is the task's, in a service
        self._uncovered: set[Location] = set()  # the places that `warn_if_uncovered` has warned of
        if task.privacy and task.privacy.masking and not task.privacy.keepers:
            raise FedwattError(
                "privacy.masking needs keepers; run `fedwatt keeper` on two machines of other operators, and list what "
                '`fedwatt keeper --show` prints there as keepers = ["NAME:KEY", "NAME:KEY"] under [privacy]'
            )
        # This comes first, so that a missing token is refused before the folder is touched.
        service = task.carbon.feed and service_named(task.carbon.feed, with_forecasts=bool(task.schedule))
        super().__init__(replace(task, simulation=None), out, big_cores(), offload, is_durable=True)
        self.service_dir, self._revisions = service_dir, None
        if service_dir:
            self.budget = self._resources.enter_context(closing(Budget(service_dir, task, self.id, out)))
        if service:
            feed = self._resources.enter_context(closing(Feed(service)))
            self._revisions = self._resources.enter_context(closing(Revisions(feed, self.db)))
            self.prices.follow(feed, self._revisions.take_news)
            self._revisions.take_news()  # before any new session, so that the first requests reach back to old gaps

    def finish(self, reason: str | None) -> None:
        if not self.stays_finished:
            super().finish(reason)
        if self.private_state and reason:
            self.private_state.erase_noise(self.latest.version)
        if self._revisions:
            self._revisions.finish(is_interrupted=reason is None)

    @property
    def is_masked(self) -> bool:
        return bool(self.task.privacy and self.task.privacy.masking)

    @cached_property
    def manifest_download(self) -> tuple[Blob, Path]:
        """The hash, size and path of the manifest that devices download, in a form that every release can read."""
        data, path = self.bundle.manifest_for_devices(), self.folder.scratch / MANIFEST_FILE
        path.write_bytes(data)
        return blob_of(data), path

    def record(self, session: str, device: Device, usage: Usage, ending: Ending | None = None) -> None:
        """Enter a session's `usage` in the ledger, and price it.

        With an `ending`, it is from the device's usage record. Without, it is the coordinator's estimate.
        """
        self.db.record(session, device, usage, ending)

    def warn_if_uncovered(self, device: Device) -> None:
        """Warn if the task's series of carbon intensity has no value for the device now, once for each such gap."""
        location = Location.of(device)
        value = self.prices.value_at(location, time.time())
        # A value with a label is from a feed or stands in for a zone, and gets its warning where it is chosen.
        if not self.task.carbon.intensity or value.from_series or value.source:
            self._uncovered.discard(location)
        elif location not in self._uncovered and len(self._uncovered) < MAX_WARNED_PLACES:
            self._uncovered.add(location)
            log.warning("carbon.intensity has no value for %s now, so the yearly mean prices those sessions", location)

    def read_spooled(self, session: str) -> Iterator[Array]:
        """Read the change to each tensor from the temporary file that holds a session's upload.

        A masked upload is one array, of its words.
        """
        encoding, path = self.task.compression.upload, self.folder.spool(session)
        return read_upload(self.split.shared, encoding, path, is_masked=self.is_masked)

    def _open(self, source: Bundle) -> None:
        """Begin a new run, or resume the one in the folder after checking that the task still fits it.

        Sessions that were open when the coordinator last died are marked as interrupted. If [carbon] has changed, the
        whole ledger is priced again.
        """
        if self.db.run() is None:
            self.db.create_run(id=secrets.token_hex(8), created_unix_s=time.time())
        row = self.db.run()
        if row["simulation"]:
            raise FedwattError(f"{self.folder.path}: it holds a simulation; choose a new folder for --out")
        old_task = self.db.task() if row["task"] else self.task
        changed = _changed_keys(old_task, self.task)
        if self.stays_finished and (changed or not row["stop_reason"]):
            raise FedwattError(f"{self.folder.path}: its final model is not sent again, as its task has been replaced")
        if old_task.carbon != self.task.carbon:
            self.db.price_again(use_series=any(key.startswith("carbon.intensity") for key in changed))
        latest = self.db.version()
        self.id, self.elapsed_s, self.server_cpu_s = row["id"], row["elapsed_s"], row["server_cpu_s"]
        self.had_finished = bool(row["stop_reason"])
        self.db.interrupt_running("the coordinator died")
        self.db.update_run(task=stored_form(self.task), stop_reason=row["stop_reason"] if self.stays_finished else None)
        version, plan, state = latest.version if latest else 0, self.db.plan(), PrivateState(self.folder.path, self.id)
        if plan:
            state.refuse_older_copy(version)
            self.folder.delete_checkpoints(after=version)
        self.private_state = state if self.task.privacy else None
        # Until an update is accepted there is nothing to keep but the ledger, so any task may take the folder. The same
        # task keeps its privacy plan once a device has trained, though, as that has charged its account for the plan.
        keeps_plan = plan and not changed and self.db.devices() and self.folder.has_bundle(source)
        if latest and (version or keeps_plan or state.committed_set(version)):
            self.bundle, self.latest = self.folder.open_bundle(), latest
            if self.bundle.manifest_blob != source.manifest_blob:
                changed.insert(0, "the bundle")
            self._refuse_fixed_changes(old_task, changed)
            self._resume(old_task, changed, row["stop_reason"])
        else:
            self._begin_afresh(source, latest)

    def _begin_afresh(self, source: Bundle, latest: Version | None) -> None:
        """Begin at version 0, in place of any `latest` version 0 of an earlier task."""
        weights = starting_weights(self.task, source)
        self.db.update_run(privacy=None)
        self.folder.set_aside_checkpoints(after=0)
        self.folder.check_model(source.manifest, source.initial_weights(), latest.sha256 if latest else None)
        self._begin(self.folder.keep_bundle(source), weights)

    def _refuse_fixed_changes(self, old_task: Task, changed: list[str]) -> None:
        """Raise if any of the `changed` keys is one that a resumed run must keep."""
        if fixed := [key for key in changed if _is_fixed(key, self.task)]:
            hint = ""
            if self.task.personal and "local.holdout" in fixed:  # [personal] changes its default
                hint = f" (state local.holdout = {old_task.local.holdout:g})"
            raise FedwattError(
                f"{self.folder.path}: this run was started with another task ({', '.join(fixed)} changed); "
                f"undo the change{hint} to resume it, or choose a new folder for --out"
            )

    def _resume(self, old_task: Task, changed: list[str], stop_reason: str | None) -> None:
        """Go on from the latest version. `stop_reason` is why the run ended last time, if a stop rule ended it."""
        self._restore()
        self._restore_privacy()
        has_same_limits = (old_task.stop, old_task.carbon) == (self.task.stop, self.task.carbon)
        was_limit = stop_reason not in (target_reason(self.task.stop), CALLBACK_REASON, OUT_OF_DEVICES)
        if self.stays_finished or (self.had_finished and has_same_limits and was_limit):
            self.spent_limit = stop_reason  # even if late usage records have brought the CO2e under budget
        self.folder.set_aside_checkpoints(after=self.latest.version)
        self.folder.check_model(self.bundle.manifest, self.model.weights, self.latest.sha256)
        if old_task.eval_data and not self.task.eval_data:  # drop its old scores, or they would pass for devices'
            self._set_eval_data_metrics({})
        news = f", with another {', '.join(changed)}" if changed else ""
        log.info("resuming at version %d%s", self.latest.version, news)
        if self.task.local.lr_schedule != "constant" and "stop.max_versions" in changed:
            lr = self.task.local.lr * self.parts.context.lr_factor()
            log.warning("local.lr_schedule now ends at the new stop.max_versions, so the rate goes on from %.3g", lr)

    def _restore_privacy(self) -> None:
        """Follow the stored privacy plan, if there is one, and load the noise buffers of the latest version."""
        if not (self.protection and self.private_state and (plan := self.db.plan())):
            return
        self.protection.follow(plan)
        if mechanism := self.parts.mechanism:
            self.private_state.restore_noise(mechanism.noise, self.latest.version, had_finished=self.had_finished)

    def _restore(self) -> None:
        """Load the latest version or, if its checkpoint is damaged, drop that version and load the one before."""
        damaged = self._load(self.latest)
        if damaged is None:
            return
        if self.stays_finished:
            raise FedwattError(f"{damaged}: missing or damaged, so the final model cannot be sent again; restore it")
        if self.task.privacy:  # making that version again would spend its budget twice, and keepers would refuse
            raise FedwattError(f"{damaged}: missing or damaged; under [privacy] the run cannot go back, so restore it")
        self.db.drop_version(self.latest.version)
        before = self.db.version()
        if before is None or self._load(before):  # `_load` returns a path if it fails
            raise FedwattError(
                f"{damaged}: missing or damaged, like the checkpoint before it; "
                "restore one, or choose a new folder for --out"
            )
        log.warning("%s is missing or damaged, so the run falls back to version %d", damaged, before.version)
        self.latest, self.had_finished = before, False

    def _load(self, version: Version) -> Path | None:
        """Load a checkpoint into the model and the parts. Return None, or the path of a missing or damaged file."""
        manifest, number = self.bundle.manifest, version.version
        weights_path, state_path = self.folder.checkpoint(number), self.folder.checkpoint(number, "optimizer")
        blob = Blob(version.sha256, manifest.files[WEIGHTS_FILE].size_bytes)
        if not holds(weights_path, blob):
            return weights_path
        state_sha256 = blob_at(state_path).sha256 if state_path.is_file() else ""
        if version.optimizer_sha256 not in ("", state_sha256):
            return state_path
        load_state(self.parts.by_role, self.db.parts_state(number), state_path)
        weights = list(read_tensors(manifest.weights, weights_path))
        self.model = GlobalModel(self.parts.context, weights, number, self.split)
        self.download = self._write_download(self.model.weights, number, blob)
        return None

    def _keep(self, weights: list[Array], version: int, versions_in_use: Collection[int]) -> tuple[str, str]:
        """Write a version's checkpoint, and delete those no longer needed. Return the hashes of weights and state.

        The "optimizer" file holds the arrays in the state of all parts, and the database holds the rest of that state.
        """
        self.folder.retire_model()  # the model file of an earlier finish is about to be out of date
        state_json, state_arrays = save_state(self.parts.by_role)

        def write_checkpoint() -> tuple[Blob, str, tuple[Blob, Path]]:
            self.folder.prune_checkpoints(version - 1, versions_in_use)
            blob = self._write(version, "weights", map(bytes_of, weights))
            state_sha256 = self._write(version, "optimizer", map(bytes_of, state_arrays)).sha256 if state_arrays else ""
            if self.private_state:
                self.private_state.prepare_commit(version)
            return blob, state_sha256, self._write_download(weights, version, blob)

        # Version 0 is written before any device is served, so there is nothing to keep answering.
        blob, state_sha256, self.download = self.offload(write_checkpoint) if version else write_checkpoint()
        self.db.set_parts_state(version, state_json)
        return blob.sha256, state_sha256

    def _commit(self, updates: Sequence[Update], sha256: str, optimizer_sha256: str) -> None:
        super()._commit(updates, sha256, optimizer_sha256)
        if self.private_state:
            self.private_state.finish_commit(self.latest.version)

    def _write(self, version: int, suffix: str, pieces: Iterable[bytes | memoryview]) -> Blob:
        return write_pieces(self.folder.checkpoint(version, suffix), pieces)

    def _write_download(self, weights: list[Array], version: int, uncompressed: Blob) -> tuple[Blob, Path]:
        """Return the file that devices download: the checkpoint itself, or a compressed copy that is written here."""
        encoding = self.task.compression.download
        if encoding == "none":
            return uncompressed, self.folder.checkpoint(version)
        pieces = encode_in_pieces(self.bundle.manifest, encoding, weights)
        return self._write(version, encoding, pieces), self.folder.checkpoint(version, encoding)

"""A run on a virtual fleet. Its costly steps go through a journal, so that it can be replayed without them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal
from weakref import WeakValueDictionary

from fedwatt_coordinator.aggregation.pipeline import Step
from fedwatt_coordinator.aggregation.sums import ReadChanges
from fedwatt_coordinator.algorithms import Update
from fedwatt_coordinator.algorithms.parts import is_built_in
from fedwatt_coordinator.algorithms.state import save_state
from fedwatt_coordinator.engine.events import Aggregate, Committed
from fedwatt_coordinator.engine.stopping import HOPELESS
from fedwatt_coordinator.run.base import Run
from fedwatt_coordinator.run.evaluation import EvalData, Metrics
from fedwatt_coordinator.run.offload import run_here
from fedwatt_coordinator.run.starting import starting_weights
from fedwatt_coordinator.simulation.baseline import CentralisedBaseline
from fedwatt_coordinator.simulation.inputs import fingerprint
from fedwatt_coordinator.simulation.journal import Aggregation, Journal, refuse_reading
from fedwatt_coordinator.store.model_file import MODEL_FILE
from fedwatt_coordinator.task.loading import part_choices, stored_form
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.compression import as_received
from fedwatt_wire.files import blob_of
from fedwatt_wire.manifest import Array
from fedwatt_wire.messages import Usage
from fedwatt_wire.tensor_bytes import pack

# Which results a simulation writes. "brief" leaves out a model.onnx with a large frozen base, as a sweep would write it
# for every run. With "none" the folder gets only the ledger, which is all that the tuner's pilots need.
Keeping = Literal["all", "brief", "none"]


class _UnknownWeights(Mapping[str, Array]):
    """What parts see of a replayed version's weights. A part that reads or keeps them ends the replay."""

    def __getitem__(self, name: str) -> Array:
        refuse_reading()

    def __iter__(self) -> Iterator[str]:
        refuse_reading()

    def __len__(self) -> int:
        refuse_reading()


class SimulatedRun(Run):
    """The versions and ledger of a simulation, in the run folder `out`.

    It always starts from version 0, though its `journal` may then replay versions. An earlier simulation in the folder
    is replaced only if it had the same task and files, or had no result: it made no version, did not finish, or was
    given up.
    """

    received: list[Array]  # the latest weights as devices get them, after any lossy compression
    start_unix_s: float  # the date and time at which the virtual clock reads 0
    baseline: CentralisedBaseline | None = None  # if set before `start`, it is scored beside each version
    inputs_sha256: str  # the fingerprint of the task and its files
    replay_keeper_work: Callable[[Usage], None]  # set if updates are masked

    def __init__(self, task: Task, out: Path, keeping: Keeping = "all", eval_data: EvalData | None = None) -> None:
        self._keeping, self.journal = keeping, Journal()
        # The fingerprint cannot cover the code of a part that is an object. Callbacks do not change the result.
        is_named = all(isinstance(choice, str) for choice in part_choices(replace(task, callbacks=())))
        self.is_resumable = is_named and keeping != "none"
        self.weights_in_use: dict[int, list[Array]] = {}  # of the latest version, and of those that sessions train from
        self.stored_weights: dict[int, list[Array]] = {}  # during a replay, the checkpoint's `weights_in_use`
        self._unknown_weights = WeakValueDictionary[int, _UnknownWeights]()  # those that something still refers to
        self.keeper_work: list[Usage] = []  # on the round that is being aggregated
        if task.schedule and not task.carbon.intensity:
            raise FedwattError("a simulation does not use carbon.feed; give [schedule] a series in carbon.intensity")
        # Score on one thread, and do slow work on the calling thread, as nothing else needs attention meanwhile.
        super().__init__(task, out, 1, run_here, is_durable=False, eval_data=eval_data)
        self.prices.warns = keeping != "none"  # or each of the tuner's pilots would repeat the warnings

    def _open(self, source: Bundle) -> None:
        """Clear the folder of an earlier simulation, or refuse to, and make version 0 from the bundle `source`."""
        # `row["simulation"]` is the hash of the task and files of the stored simulation. A real run has none.
        row, latest, inputs_sha256 = self.db.run(), self.db.version(), fingerprint(self.task)
        self.inputs_sha256 = inputs_sha256
        if row and not row["simulation"]:
            raise FedwattError(f"{self.folder.path}: it holds a real run; choose a new folder for --out")
        # A run that did not finish has no stop reason, and is treated like one that was given up.
        has_result = latest and latest.version and not (row["stop_reason"] or HOPELESS).startswith(HOPELESS)
        if has_result and row["simulation"] != inputs_sha256:
            raise FedwattError(f"{self.folder.path}: it holds another simulation; choose a new folder for --out")
        weights = starting_weights(self.task, source)
        self.db.clear()
        # A model file that is not the earlier simulation's own is set aside, so that the next line cannot delete it.
        self.folder.check_model(source.manifest, source.initial_weights(), latest.sha256 if latest else None)
        (self.folder.path / MODEL_FILE).unlink(missing_ok=True)
        self.folder.remove_derived()
        self.start_unix_s = self.prices.start_unix_s or 0.0
        if self.task.simulation and self.task.simulation.start:
            start = datetime.fromisoformat(self.task.simulation.start)
            self.start_unix_s = start.replace(tzinfo=start.tzinfo or timezone.utc).timestamp()
        self.db.create_run(
            id=inputs_sha256[:16],
            created_unix_s=self.start_unix_s,
            task=stored_form(self.task),
            simulation=inputs_sha256,
        )
        self._begin(source if self._keeping == "none" else self.folder.keep_bundle(source), weights)

    def aggregate(self, batch: Aggregate, read: ReadChanges, versions_in_use: Collection[int]) -> Committed:
        if not self.journal.is_replaying:
            return super().aggregate(batch, read, versions_in_use)
        version = self.latest.version + 1
        done = self.journal.recall_aggregation(version)
        for usage in done.keeper_work:
            self.replay_keeper_work(usage)
        if not (self.task.privacy and self.task.privacy.masking):
            self.parts.context.online_devices = batch.online_devices
            if self._evaluation and self.task.is_judged_on_eval_data:
                self.parts.context.held_out_loss = refuse_reading
        if done.counted and not self.task.privacy:  # as the pipeline does
            self.parts.selector.observe(list(done.counted))
        # Nothing trains from a version that the checkpoint lacks, so any weights can stand in for it.
        step = Step(self.stored_weights.get(version, self.model.weights), list(done.counted), list(done.rejected))
        return super().make_version(step, versions_in_use)

    def end_replay(self) -> None:
        """Go over to running the costly steps. Raise `ReplayError` if the replay is not complete and true."""
        if self._unknown_weights:  # a part has kept them to read later, perhaps after the run
            refuse_reading()
        self.journal.end_replay()
        self.stored_weights = {}

    def make_version(self, step: Step, versions_in_use: Collection[int]) -> Committed:
        work, self.keeper_work = self.keeper_work, []
        self.journal.note_aggregation(self.latest.version + 1, Aggregation(step.counted, step.rejected, work))
        return super().make_version(step, versions_in_use)

    def _lacks_weights(self, version: int) -> bool:
        return self.journal.is_replaying and version not in self.stored_weights

    def _commit(self, updates: Sequence[Update], sha256: str, optimizer_sha256: str) -> None:
        if self._lacks_weights(self.model.version):
            self.parts.context.weights = self._unknown_weights[self.model.version] = _UnknownWeights()
        super()._commit(updates, sha256, optimizer_sha256)

    def _write_results(self, *, is_brief: bool) -> None:
        if self._keeping != "none":
            super()._write_results(is_brief=is_brief or self._keeping == "brief")

    def _keep(self, weights: list[Array], version: int, versions_in_use: Collection[int]) -> tuple[str, str]:
        """Keep a new version in memory only. Return the hash of its weights, and an empty hash for the parts' state."""
        # Call `save_state` only so that it raises, as `serve` would, if a user's part cannot be checkpointed.
        save_state({role: part for role, part in self.parts.by_role.items() if not is_built_in(part)})
        encoding = self.task.compression.download
        if not self._lacks_weights(version):
            self.received = as_received(self.bundle.manifest, encoding, weights)
        self.weights_in_use = {old: kept for old, kept in self.weights_in_use.items() if old in versions_in_use}
        self.weights_in_use[version] = self.received if encoding == "none" else weights  # the former saves a copy
        return self.journal.weights_sha256(version, lambda: blob_of(pack(weights)).sha256), ""

    def _score(self) -> Metrics:
        return self.journal.scores(self.latest.version, self._score_both)

    def _score_both(self) -> Metrics:
        """Score the latest version on held-out data, and also the centralised baseline if there is one."""
        metrics = super()._score()
        if self.baseline and self._evaluation:
            weights = self.baseline.weights  # None once it has diverged
            central = self._evaluation.score(weights) if weights else dict.fromkeys(metrics)
            metrics |= {f"centralised_{name}": value for name, value in central.items()}
        return metrics

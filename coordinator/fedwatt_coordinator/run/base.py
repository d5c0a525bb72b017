"""A run's state: its model, its versions and its ledger of sessions. It knows nothing of how updates travel.

`Run.aggregate` makes a version in five stages:

1. The pipeline combines the updates into new weights.
2. The checkpoint is written.
3. The version's row and its sessions' outcomes commit to the database together. From here on, the version counts.
4. The version is scored.
5. The callbacks see it.

The driver, which is the MQTT service or the simulator, calls these methods as the engine asks. All stages but the third
can be slow. They go through the driver's `offload` function, so that the service can run them on another thread while
it keeps answering devices. Only the driver's own thread uses the database.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedwatt_agent.training.augmentation import check_augmentation
from fedwatt_common.logs import event
from fedwatt_coordinator.aggregation.model import GlobalModel
from fedwatt_coordinator.aggregation.pipeline import Pipeline, Step
from fedwatt_coordinator.aggregation.sums import ReadChanges
from fedwatt_coordinator.aggregation.uploads import Aggregators, Uploads
from fedwatt_coordinator.algorithms import Context, Update, Version
from fedwatt_coordinator.algorithms.builtin.outlier_guard import MIN_FOR_MEDIAN
from fedwatt_coordinator.algorithms.builtin.private_rounds import BUDGET_SPENT
from fedwatt_coordinator.algorithms.parts import Parts
from fedwatt_coordinator.engine.events import Aggregate, Committed
from fedwatt_coordinator.engine.stopping import CALLBACK_REASON
from fedwatt_coordinator.run.evaluation import EvalData, Evaluation, Metrics
from fedwatt_coordinator.run.metric_checks import check_metrics, warn_of_missing_class
from fedwatt_coordinator.run.offload import AbandonedError, Offload
from fedwatt_coordinator.run.protection import Protection
from fedwatt_coordinator.run.scores import Scores
from fedwatt_coordinator.store.connection import checked_latest_version, explaining_damage
from fedwatt_coordinator.store.database import Database
from fedwatt_coordinator.store.folder import RunFolder
from fedwatt_coordinator.store.prices import Prices
from fedwatt_coordinator.tables.schema_file import write_schema
from fedwatt_coordinator.task.metric_names import without_classes
from fedwatt_coordinator.task.personal import split_of
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import Array
from fedwatt_wire.privacy import Terms

log = logging.getLogger(__name__)

DOMINANT_SHARE = 0.75  # a device with more than this share of a version's weight gets a warning in the log
SCHEMA_FILE = "model.schema.toml"  # written beside a model that was trained on CSV tables
LOST_DETAIL = "its update was lost with its aggregator"


def headline(version: Version) -> str:
    """Return the log line that sums up a version: its scores, its updates and the CO2e so far."""
    metrics = {"train loss": version.train_loss, **without_classes(version.metrics)}
    figures = [f"{name} {value:.4f}" for name, value in metrics.items() if value is not None]
    if version.updates:
        figures.append(f"{version.updates} updates, {version.co2e_g:.3g} g CO2e so far")
    return f"version {version.version}: {', '.join(figures) or 'initial weights'}"


def _train_loss(updates: Sequence[Update]) -> float | None:
    """Return the mean of the losses that devices stated, weighted by their examples."""
    stated = [(update.loss, update.examples) for update in updates if update.loss is not None]
    total = sum(examples for _, examples in stated)
    return sum(loss * (examples / total) for loss, examples in stated) if total else None


class Run(ABC):
    """The base of a served and a simulated run, which differ only in how they open and what they keep of each version.

    Args:
        task: What to train.
        out: The run folder.
        threads: The number of threads for scoring on `eval_data`.
        offload: Runs the slow stages.
        is_durable: Whether the database must survive a crash, so that the run can be resumed.
        eval_data: The task's `eval_data`, if it is loaded already.
    """

    bundle: Bundle
    model: GlobalModel
    latest: Version
    aggregators: Aggregators | None = None  # set if other processes hold the updates

    def __init__(
        self,
        task: Task,
        out: Path,
        threads: int,
        offload: Offload,
        *,
        is_durable: bool,
        eval_data: EvalData | None = None,
    ) -> None:
        self.task, self.offload = task, offload
        self.elapsed_s = self.server_cpu_s = 0.0
        self.open_co2e_g = 0.0  # the CO2e of sessions that are not in the database yet; only the simulator sets it
        source = Bundle.open(Path(task.bundle))
        self.split = split_of(task.personal, source.manifest)
        self.prices, self.parts = Prices(task.carbon), Parts(Context(task, self.split.shared))
        check_metrics(task, source, self.parts.metrics)
        check_augmentation(source.manifest, task.local)
        self.protection = Protection(self, task.privacy) if task.privacy else None
        self._intervened, self._dominant = set[str](), set[str]()  # the devices already warned about
        self._scores = Scores(task, self.parts.metrics, has_local_tensors=bool(self.split.local))
        self._evaluation = None
        with explaining_damage(out), ExitStack() as stack:
            if task.eval_data:
                self._evaluation = Evaluation(source, Path(task.eval_data), self.parts.metrics, threads, eval_data)
                stack.callback(self._evaluation.close)
            self.folder = stack.enter_context(closing(RunFolder(out)))
            self.folder.refuse_unknown_weights(checked_latest_version(out))
            self.db = stack.enter_context(closing(Database(out, self.prices, is_durable=is_durable)))
            self.folder.prepare()
            self.folder.check_previous_model(source, self.db.has_version)
            self.parts.context.scratch_folder = str(self.folder.scratch)
            self._open(source)
            # Earlier scores, for the stop rule's moving average. The newest are left out, as `start` returns those.
            self.history = self.db.all_metrics()[: -1 - self._scores.lag]
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    @property
    def co2e_g(self) -> float:
        """All the emissions that are known or estimated so far. They count towards `stop.max_co2e_g`."""
        return float(self.db.sessions_co2e_g + self.open_co2e_g + self.prices.server_co2e_g(self.server_cpu_s))

    @property
    def certain_co2e_g(self) -> float:
        """`co2e_g` without the estimates that stand in for missing usage records. Only a feed can lower it."""
        return float(self.db.logged_co2e_g + self.open_co2e_g + self.prices.server_co2e_g(self.server_cpu_s))

    @property
    def terms(self) -> Terms | None:
        """The privacy terms of its sessions, once they are planned."""
        return self.protection.plan.terms if self.protection and self.protection.plan else None

    def committed(self) -> Committed:
        """Return the engine's event for the latest version, with the scores that became known when it was made."""
        scored = self._scored_version()
        awaits_scores = self._scores.awaits_devices(self.latest)
        reason = BUDGET_SPENT if self.protection and self.protection.rounds.is_spent else None
        return Committed(self.latest.version, scored.metrics if scored else {}, awaits_scores, stop_reason=reason)

    def as_shown(self, version: Version) -> Version:
        """Return a version as the log and progress bars show it.

        If the devices' scores decide and the version has none yet, it is shown with those of the version before.
        """
        before = self.db.version(version.version - 1) if self._scores.lag else None
        return replace(version, metrics={**before.metrics, **version.metrics}) if before else version

    def save_clocks(self) -> None:
        """Write the run's elapsed time, and the coordinator's CPU time and energy, to the database."""
        self.db.update_run(elapsed_s=self.elapsed_s)
        self.save_server_cost()

    def save_server_cost(self) -> None:
        self.db.update_run(server_cpu_s=self.server_cpu_s, server_j=self.prices.server_j(self.server_cpu_s))

    def start(self) -> Committed:
        """Score the version from which the run starts or resumes, and return the engine's first event.

        A resumed run is scored again, as the held-out data may have changed and the stop rules must not judge an old
        score.
        """
        if self._evaluation:
            self._set_eval_data_metrics(self.offload(self._score))
        if self.task.is_judged_on_eval_data:
            warn_of_missing_class(self.task, self.latest.metrics, self.parts.metrics)
        return self._call_callbacks(self._scored_version())

    def aggregate(self, batch: Aggregate, read: ReadChanges, versions_in_use: Collection[int]) -> Committed:
        """Make the next version, unless every update is rejected or lost, and return the answer for the engine.

        `read` gives a session's changes to the weights. `versions_in_use` are those that devices still train from,
        whose files and buffers must be kept.
        """
        context, protection = self.parts.context, self.protection
        if protection and protection.settings.masking:
            uploads = Uploads(context, read, self.aggregators)
            return self.make_version(protection.masked_step(batch.updates, uploads), versions_in_use)
        pipeline = Pipeline(self.parts, self.model, batch.updates, read, self.aggregators)
        context.online_devices = batch.online_devices
        if (evaluation := self._evaluation) and self.task.is_judged_on_eval_data:
            context.held_out_loss = lambda updates: evaluation.loss_on_sample(pipeline.preview(updates))
        min_updates = protection.plan.min_devices if protection and protection.plan else 1
        return self.make_version(self.offload(lambda: pipeline.run(min_updates)), versions_in_use)

    def make_version(self, step: Step, versions_in_use: Collection[int]) -> Committed:
        """Record what became of a round's updates, and take the new weights through the stages after the first."""
        self._record_exceptions(step)
        suspects = tuple(dict.fromkeys(update.device for update in step.rejected))
        unused = tuple(update.device for update in (*step.lost, *step.too_few))
        if not step.counted:
            # No version was made. The scores are left out, so that the stop rules do not count them twice.
            return replace(self.committed(), metrics={}, suspects=suspects, unused=unused)
        if not self.protection:
            self._warn_of_dominance(step.counted)
        self._add_device_metrics(step.counted)

        hashes = self._keep(step.weights, self.model.version + 1, versions_in_use)
        self.model.advance(step.weights, versions_in_use)
        self._commit(step.counted, *hashes)
        if self.protection:
            self.protection.rounds.record(update.device for update in step.counted)
        if self._evaluation and self.latest.version % self.task.eval_every == 0:
            self._set_eval_data_metrics(self.offload(self._score))
        return replace(self._call_callbacks(self._scored_version()), suspects=suspects, unused=unused)

    def intervene(self, session: str, device: str, what: str) -> None:
        """Record what was done to a session's update or usage record, and log the first case of each device."""
        self.db.add_intervention(session, what)
        if device not in self._intervened:
            self._intervened.add(device)
            extra = event("intervention", device=device, session=session)
            log.warning("%s: %s; the report counts any further cases", device, what, extra=extra)

    def add_scores(self, updates: Sequence[Update]) -> None:
        """Record the scores from the final round, in which devices score the last version and do not train."""
        self._add_device_metrics(updates)
        for update in updates:
            self.db.settle(update.session, "scored", "")

    def finish(self, reason: str | None) -> None:
        """Score the last version if that is still to do, write the results, and record why the run stopped.

        `reason` is None if the run was interrupted, rather than finished.
        """
        with suppress(AbandonedError):
            if self._evaluation and not self._scores.has_eval_data(self.latest):
                self._set_eval_data_metrics(self.offload(self._score))
            if self._scores.lag and reason:  # the callbacks have been one version behind, so show them the last one
                self._call_callbacks(self.latest)
        if self.bundle.manifest.table:
            write_schema(self.bundle.manifest.table, self.folder.path / SCHEMA_FILE)
        self._write_results(is_brief=not reason)  # an interrupted run should end quickly
        self.db.interrupt_running("the run stopped")
        self.db.update_run(stop_reason=reason)
        self.save_clocks()
        self.db.commit()

    def _write_results(self, *, is_brief: bool) -> None:
        """Write the latest version's files. This is not offloaded, so that a stop cannot cut it short."""
        self.folder.write_results(self.bundle, self.model.weights, self.latest.sha256, is_brief=is_brief)

    @abstractmethod
    def _open(self, source: Bundle) -> None:
        """Set `bundle`, `model` and `latest`: by calling `_begin` for a new run, or from the folder to resume one."""

    @abstractmethod
    def _keep(self, weights: list[Array], version: int, versions_in_use: Collection[int]) -> tuple[str, str]:
        """Store what this kind of run keeps of a new version. Return the SHA-256 of its weights and of parts' state."""

    def _begin(self, bundle: Bundle, weights: list[Array]) -> None:
        """Make version 0 from these starting weights."""
        self.bundle, self.model = bundle, GlobalModel(self.parts.context, weights, 0, self.split)
        self._commit((), *self._keep(self.model.weights, 0, ()))

    def _record_exceptions(self, step: Step) -> None:
        """Record the interventions in a round, and the outcome of each session whose update did not count."""
        for update in (*step.rejected, *step.counted):
            if update.intervention:
                self.intervene(update.session, update.device, update.intervention)
        for update in step.rejected:
            self.db.settle(update.session, "rejected", update.rejection)
        for update in step.lost:
            self.db.settle(update.session, "discarded", LOST_DETAIL)
        for update in step.too_few:
            self.db.settle(update.session, "discarded", "too few updates were left for privacy.min_devices")
        if step.lost:
            outcome = "is made from the rest" if step.counted else "has to be trained again"
            log.warning(
                "an aggregator lost %d of the updates, so version %d %s",
                len(step.lost),
                self.model.version + 1,
                outcome,
            )

    def _warn_of_dominance(self, updates: Sequence[Update]) -> None:
        """Warn once of a device that far outweighs the rest. It may be honest, but only held-out data could tell."""
        # A `max_weight_ratio` of 0 means that the user has switched off the limit on claimed examples.
        if self.task.is_judged_on_eval_data or len(updates) < MIN_FOR_MEDIAN or not self.task.server.max_weight_ratio:
            return
        heaviest = max(updates, key=lambda update: update.weight)
        if heaviest.weight > DOMINANT_SHARE and heaviest.device not in self._dominant:
            self._dominant.add(heaviest.device)
            problem = f"the examples that it claims make it {heaviest.weight:.0%} of a version"
            fix = "lower server.max_weight_ratio"
            if not self.split.local:
                fix = f"add eval_data to have its updates checked, or {fix}"
            log.warning("%s: %s; %s", heaviest.device, problem, fix)

    def _scored_version(self) -> Version | None:
        """Return the newest version whose scores the stop rules judge.

        If only devices score, that is the version before the latest, or None at version 0. This holds even after the
        final round, in which devices score the last version once a stop rule is met. Otherwise a finished run that is
        served again would judge that extra score, and might find its target no longer met and train on.
        """
        return self.db.version(self.latest.version - 1) if self._scores.lag else self.latest

    def _call_callbacks(self, version: Version | None) -> Committed:
        """Show the callbacks a version, and return the event for the engine. A callback returns True to stop."""
        if version and self.parts.callbacks:
            answers = self.offload(lambda: [callback(version) for callback in self.parts.callbacks])
            if any(answer is True or answer is np.True_ for answer in answers):
                return replace(self.committed(), stop_reason=CALLBACK_REASON)
        return self.committed()

    def _score(self) -> Metrics:
        assert self._evaluation
        return self._evaluation.score(self.model.weights)

    def _set_metrics(self, metrics: Metrics) -> None:
        """Replace all of the latest version's scores, in memory and in the database."""
        self.latest = replace(self.latest, metrics=metrics)
        self.db.add_version(self.latest, ())

    def _set_eval_data_metrics(self, metrics: Metrics) -> None:
        """Replace the latest version's scores on `eval_data`, and keep those that came from devices.

        They are committed at once, so that a crash cannot undo a score that the log or a callback has been shown.
        """
        self._set_metrics(self._scores.with_eval_data(self.latest, metrics))
        self.db.commit()

    def _add_device_metrics(self, updates: Sequence[Update]) -> None:
        """Add the scores that came with the updates to the latest version's metrics."""
        if self.task.local.holdout:
            self._set_metrics(self._scores.with_devices(self.latest, updates))

    def _commit(self, updates: Sequence[Update], sha256: str, optimizer_sha256: str) -> None:
        """Record the model's current version in the database, and make it `latest`.

        Its checkpoint is on disk already, so a crash leaves either this version or the one before complete. The two
        hashes are those from `_keep`: despite its name, `optimizer_sha256` covers the state of all parts.
        """
        self.latest = Version(
            version=self.model.version,
            sha256=sha256,
            optimizer_sha256=optimizer_sha256,
            elapsed_s=self.elapsed_s,
            server_cpu_s=self.server_cpu_s,
            co2e_g=self.certain_co2e_g,
            updates=len(updates),
            examples=float(sum(update.examples for update in updates)),
            train_loss=_train_loss(updates),
            metrics={},
        )
        self.db.add_version(self.latest, updates)
        self.save_clocks()
        self.db.commit_version()

"""A run's durable state: the model, its versions and the ledger. It knows nothing of how updates travel."""

import json
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from fedwatt_coordinator import aggregation, estimates
from fedwatt_coordinator.engine.events import Update
from fedwatt_coordinator.evaluation import Evaluation, Metrics
from fedwatt_coordinator.settings import Task
from fedwatt_coordinator.store.database import Database, Version
from fedwatt_coordinator.store.folder import RunFolder
from fedwatt_coordinator.store.prices import Prices
from fedwatt_power.pricing import co2e_g
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle, read_tensors
from fedwatt_wire.files import holds
from fedwatt_wire.manifest import WEIGHTS_FILE, Array
from fedwatt_wire.messages import Blob, Device, Ending, Usage
from fedwatt_wire.schema import from_json, to_json

# Like the stop rules, these decide how a run goes on, not what its stored figures mean.
_MAY_CHANGE = ("concurrency", "aggregation_goal", "session_timeout_s")


def _changed_keys(old_task: str, new_task: str) -> list[str]:
    old, new = json.loads(old_task), json.loads(new_task)
    changed = ["seed"] if old["seed"] != new["seed"] else []
    for section in "local", "server":
        changed += [f"{section}.{k}" for k, v in old[section].items() if k not in _MAY_CHANGE and v != new[section][k]]
    return changed


class Run:
    """Creates the run in `out`, or takes it up at its last committed version."""

    def __init__(self, task: Task, out: Path) -> None:
        self.task = task
        source = Bundle.open(Path(task.bundle))
        has = {"loss": True, "accuracy": source.manifest.labels, "perplexity": source.manifest.has_perplexity}
        if task.stop.target is not None and not has[task.stop.metric]:
            raise FedwattError(f'{source.folder}: this model has no {task.stop.metric}; set stop.metric = "loss"')
        self._prices = Prices(task.carbon)
        with ExitStack() as stack:
            self._evaluation = Evaluation(source, Path(task.eval_data), task.stop.metric) if task.eval_data else None
            if self._evaluation:
                stack.callback(self._evaluation.close)
            self.folder = RunFolder(out)
            stack.callback(self.folder.close)
            self.db = Database(out, self._prices)
            stack.callback(self.db.close)
            self.folder.prepare()
            self._open(source)
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    @property
    def co2e_g(self) -> float:
        server_g = co2e_g(self._prices.server_j(self.server_cpu_s), self._prices.server_grid.g_per_kwh)
        return float(self.db.sessions_co2e_g + server_g)

    @property
    def weights_blob(self) -> Blob:
        return Blob(self.latest.sha256, self.bundle.manifest.files[WEIGHTS_FILE].size_bytes)

    def record(self, session: str, device: Device, usage: Usage, ending: Ending | None = None) -> None:
        if ending == "died":
            usage = estimates.with_last_moments(usage, self.db.usage(session))
        self.db.record(session, device, usage, ending)

    def save_clocks(self) -> None:
        server_j = self._prices.server_j(self.server_cpu_s)
        self.db.update_run(elapsed_s=self.elapsed_s, server_cpu_s=self.server_cpu_s, server_j=server_j)

    def aggregate(self, updates: Sequence[Update]) -> None:
        """Make the next version from spooled updates."""
        manifest = self.bundle.manifest
        delta = aggregation.mean_delta(manifest, ((self.folder.spool(u.session), u.examples) for u in updates))
        weights = aggregation.apply_delta(manifest, self._weights, delta, self.task.server.lr)
        del delta
        self._commit(self.latest.version + 1, weights, updates)
        for update in updates:
            self.folder.spool(update.session).unlink()

    def finish(self, reason: str | None) -> None:
        self.folder.write_model(self.bundle, self._weights, self.latest.version)
        self.db.update_run(stop_reason=reason)
        self.save_clocks()
        self.db.commit()

    def _open(self, source: Bundle) -> None:
        if self.db.run() is None:
            self.db.create_run(id=secrets.token_hex(8), created_unix_s=time.time())
        row = self.db.run()
        if row["task"] and from_json(row["task"], Task).carbon != self.task.carbon:
            self.db.price_again()
        latest = self.db.latest_version()
        self.id: str = row["id"]
        self.elapsed_s: float = row["elapsed_s"]
        self.server_cpu_s: float = row["server_cpu_s"]
        self.db.settle_abandoned()
        self.db.update_run(task=to_json(self.task), stop_reason=None)
        # Until an update is accepted there is nothing to keep but the ledger, so any task may take the folder.
        if latest is None or latest.version == 0:
            self.bundle = self.folder.keep_bundle(source)
            self._commit(0, source.initial_weights(), ())
            return
        self.bundle, self.latest = Bundle.open(self.folder.path / "bundle"), latest
        changed = ["the bundle"] if self.bundle.manifest_blob != source.manifest_blob else []
        if changed := changed + _changed_keys(row["task"], to_json(self.task)):
            raise FedwattError(
                f"{self.folder.path}: this run was started with another task ({', '.join(changed)} changed); "
                "undo the change to resume it, or choose a new folder for --out"
            )
        checkpoint = self.folder.checkpoint(latest.version)
        if not holds(checkpoint, self.weights_blob):
            raise FedwattError(f"{checkpoint}: missing or damaged; restore it, or choose a new folder for --out")
        self._weights = list(read_tensors(self.bundle.manifest.weights, checkpoint))
        # The held-out data may have changed, and the stop rules must not judge an old score.
        self.latest = replace(latest, metrics=self._score(self._weights))
        self.db.add_version(self.latest, ())

    def _score(self, weights: Sequence[Array]) -> Metrics:
        return self._evaluation.score(weights) if self._evaluation else {}

    def _commit(self, number: int, weights: list[Array], updates: Sequence[Update]) -> None:
        """The checkpoint is on disk before the row that names it, so a crash leaves one version or the other."""
        metrics = self._score(weights)
        blob = self.folder.write_checkpoint(number, weights)
        examples = float(sum(update.examples for update in updates))
        losses = [update.loss * (update.examples / examples) for update in updates if update.loss is not None]
        train_loss = sum(losses) if updates and len(losses) == len(updates) else None
        self.latest = Version(
            number, blob.sha256, self.elapsed_s, self.co2e_g, len(updates), examples, train_loss, metrics
        )
        self._weights = weights
        self.db.add_version(self.latest, (update.session for update in updates))
        self.save_clocks()
        self.db.commit()
        self.folder.prune_checkpoints(number)

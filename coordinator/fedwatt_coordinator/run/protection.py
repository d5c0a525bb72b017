"""What a served and a simulated run share for [privacy]: making and following the plan, and unmasking each round."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedwatt_coordinator.aggregation.pipeline import Pipeline, Step
from fedwatt_coordinator.aggregation.uploads import LostError, Uploads
from fedwatt_coordinator.algorithms import Update
from fedwatt_coordinator.algorithms.builtin.private_rounds import PrivateRounds
from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.privacy.plan import Plan
from fedwatt_coordinator.privacy.planning import check_model, make_plan
from fedwatt_coordinator.privacy.scaling import Scaling
from fedwatt_coordinator.run.starting import earlier_mu
from fedwatt_coordinator.run.unmasking import AskKeepers, MaskedSet, Unmasker
from fedwatt_coordinator.task.privacy import Privacy
from fedwatt_privacy.fixed_point import to_mean, word_count
from fedwatt_wire.files import blob_of
from fedwatt_wire.keepers import Request
from fedwatt_wire.messages import Device, Usage
from fedwatt_wire.schema import to_json

if TYPE_CHECKING:
    from fedwatt_coordinator.run.base import Run

log = logging.getLogger(__name__)


class Protection:
    """The privacy of one `run`, whose task has these `settings`. Creating it raises if the model cannot be protected.

    Attributes:
        rounds: The run's round policy, which enforces the limits on participation.
        plan: None until the size of the fleet is known, or a stored plan is followed.
        unmasker: None until the run has keepers to ask.
        scaling: None unless updates are masked without noise.
    """

    def __init__(self, run: "Run", settings: Privacy) -> None:
        check_model(settings, run.split.shared)
        assert isinstance(run.parts.policy, PrivateRounds)
        self._run, self.settings, self.rounds = run, settings, run.parts.policy
        self.plan: Plan | None = None
        self.unmasker: Unmasker | None = None
        self.scaling: Scaling | None = None

    @property
    def scale(self) -> float | None:
        """For masking without noise, the scale at which updates are to become integers now."""
        return self.scaling.scale if self.scaling else None

    def make_plan(self, devices: int, keepers: tuple[str, ...] = (), available: int = 0) -> Plan:
        """Plan for a fleet of this size, as `planning.make_plan` does, and store and follow that plan."""
        run = self._run
        plan = make_plan(run.task, run.split.shared, devices, keepers, available)
        plan = replace(plan, earlier_mu=earlier_mu(run.task))
        run.db.update_run(privacy=to_json(plan))
        run.db.commit()
        self.follow(plan)
        return plan

    def follow(self, plan: Plan) -> None:
        """Give a plan to the parts that carry it out."""
        self.plan, parts = plan, self._run.parts
        self.rounds.follow(plan, self._run.db.participations())
        if parts.mechanism:
            parts.mechanism.follow(plan)
        if plan.terms.masking and not plan.terms.mechanism:
            self.scaling = Scaling(plan.terms.masking)
        if plan.server_lr is not None:
            parts.optimizer.lr = plan.server_lr

    def use_keepers(self, ask: AskKeepers, set_path: Path | None = None) -> Unmasker:
        """Unmask updates from now on by asking the keepers. With a `set_path`, each set is first committed there."""
        assert self.plan
        run, terms = self._run, self.plan.terms
        manifest = blob_of(run.bundle.manifest_for_devices()).sha256
        base = Request("check", run.db.run()["id"], manifest, terms, word_count(run.split.shared, terms), 0)
        self.unmasker = Unmasker(base, ask, run.offload, set_path)
        return self.unmasker

    def masked_step(self, updates: Sequence[Update], uploads: Uploads) -> Step:
        """Unmask the updates whose tickets the keepers take. If those are too few, they are all discarded.

        Updates can be lost only before their set is committed, so the keepers never release masks for two sets.
        """
        assert self.plan
        assert self.unmasker
        run, version = self._run, self._run.latest.version + 1
        faults = self.unmasker.check(version, updates)
        kept = [update for update in updates if update.session not in faults]
        rejected = [
            replace(update, rejection=cause, intervention=f"a keeper refused its update, as {cause}")
            for update in updates
            if (cause := faults.get(update.session)) is not None
        ]
        lost: list[Update] = []
        while len(kept) >= self.plan.min_devices:
            try:
                masked = self.unmasker.commit(version, kept, uploads)
            except LostError as error:
                kept, gone = error.split(kept)
                lost += gone
            else:
                return replace(self.unmasked_step(masked), rejected=rejected, lost=lost)
        return Step(run.model.weights, [], rejected, lost, too_few=kept)

    def unmasked_step(self, masked: MaskedSet) -> Step:
        """Return the step that a committed set makes."""
        assert self.unmasker
        run, total = self._run, self.unmasker.unmask(masked)
        shared, terms = run.split.shared, masked.request.terms
        mean = to_mean(shared, terms, total, run.model.shared[len(shared.parameters) :])
        if mean and self.scaling:
            self.scaling.observe(mean)
        if mean and mean.lowered:
            problem = f"{mean.lowered} of its updates were too large to mask at their full weight, and counted for less"
            log.warning("version %d: %s; later ones have more room", masked.request.version, problem)
        pipeline = Pipeline(run.parts, run.model, masked.updates, read=lambda _: ())
        step: Step = run.offload(lambda: pipeline.run_unmasked(mean))
        return step

    def add_keeper_session(self, lease: Lease, unix_s: float, device: Device, usage: Usage, refusal: str = "") -> None:
        """Enter a keeper's work on one request in the ledger, as a session that lasted until the lease's deadline."""
        self._run.db.add_server_session(lease, unix_s, device, usage, "failed" if refusal else "unmasked", refusal)

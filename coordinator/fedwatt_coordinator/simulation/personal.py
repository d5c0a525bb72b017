"""Has each simulated device make its personal model from the final one, and works out what that costs."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

from fedwatt_agent.training.row_floor import DEFAULT_MIN_ROWS, has_rows
from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.simulation.hardware import SessionModel
from fedwatt_coordinator.simulation.simulated_run import SimulatedRun
from fedwatt_coordinator.simulation.spool import Spool
from fedwatt_coordinator.simulation.trainers import Job, Trainers
from fedwatt_coordinator.simulation.training import Result
from fedwatt_coordinator.simulation.world import Member
from fedwatt_coordinator.task.personal import for_final_model
from fedwatt_wire.messages import Usage


class Personaliser:
    """Runs the personal part of deliveries. `local` holds the devices' local tensors. The personal weights are dropped.

    Unlike training sessions, these apply the default row floor: a score of a few rows would only blur the spread.
    """

    def __init__(self, run: SimulatedRun, trainers: Trainers, local: Spool, model: SessionModel) -> None:
        personal = for_final_model(run.task.personal, run.split, run.task.local)
        assert personal
        self._run, self._trainers, self._local, self._model, self._personal = run, trainers, local, model, personal
        self._started: dict[str, Future[Result]] = {}  # by device

    def personalise(self, leases: Sequence[Lease], at: int, members: Mapping[str, Member]) -> tuple[Result, Usage]:
        """Return how the session `leases[at]` ends, and its usage apart from the download. Start those that follow."""
        lease, member = leases[at], members[leases[at].device]
        result = self._run.journal.personalised(lease, lambda: self._train(leases, at, members))
        held_rows = member.held.size if member.held and self._has_held_rows(member) else 0
        usage = self._usage(
            member, held_rows, has_local=lease.device in self._local, trains=bool(result.progress.steps)
        )
        return result, replace(usage, examples=result.progress.examples, loss=result.progress.loss)

    def _train(self, leases: Sequence[Lease], at: int, members: Mapping[str, Member]) -> Result:
        trainers, weights = self._trainers, self._run.model.weights
        for lease in leases[at + len(self._started) : at + trainers.ahead]:
            self._started[lease.device] = trainers.start(self._job(lease, members[lease.device]), weights)
        if future := self._started.pop(leases[at].device, None):
            return trainers.wait(future)
        return trainers.run(self._job(leases[at], members[leases[at].device]), weights)

    def _job(self, lease: Lease, member: Member) -> Job:
        return Job(lease, (), list(self._local.read(lease.device)), self._personal, self._has_held_rows(member))

    def _has_held_rows(self, member: Member) -> bool:
        return bool(member.held and has_rows(member.held, self._run.bundle.manifest, DEFAULT_MIN_ROWS))

    def expected_usage(self, name: str, member: Member) -> Usage:
        """Return about the usage that `personalise` would give now, without reading any data."""
        has_local = name in self._local
        held_rows = member.held.size if member.held and member.held.size >= DEFAULT_MIN_ROWS else 0
        trains = not (has_local and self._personal.only_if_untrained)
        return self._usage(member, held_rows, has_local=has_local, trains=trains)

    def _usage(self, member: Member, held_rows: int, *, has_local: bool, trains: bool) -> Usage:
        trained = self._personal.fine_tuning if trains else None
        # The global model is scored, and so is the result of each step that changes it.
        scorings = 1 + len([step for step in (has_local, trained) if step])
        usage = self._model.usage(
            member.hardware,
            trained,
            member.data.size,
            scorings * held_rows,
            lengths=member.lengths,
            has_bundle=member.fetched is not None,
            uncached=replace(member.uncached, held=member.uncached.held / scorings),  # only the first fills the cache
        )
        return replace(usage, download_s=0.0, download_bytes=0, upload_s=0.0, upload_bytes=0)

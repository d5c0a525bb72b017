"""Estimates what a real device will spend on its personal model, for the CO2e budget."""

from fedwatt_agent.training.loop import planned
from fedwatt_coordinator.run.base import Run
from fedwatt_coordinator.task.personal import for_final_model
from fedwatt_wire.messages import Usage


class PersonalWork:
    """Scales each device's last training session to the steps and scorings of its personal model.

    A device that has not trained is taken to be like the mean of those that have.
    """

    def __init__(self, run: Run) -> None:
        personal = for_final_model(run.task.personal, run.split, run.task.local)
        assert personal
        self._run, self._fine_tuning, self._only_if_untrained = run, personal.fine_tuning, personal.only_if_untrained
        # The global model is scored, and so is the result of each step that changes it.
        self._scorings = 1 + len([step for step in (personal.local, personal.fine_tuning) if step])
        self._rows: dict[str, int] = {}
        self._estimates: dict[str, Usage] = {}
        self._as_newcomer: dict[str, tuple[float, float]] = {}  # compute and CPU seconds, had it not trained before
        self._total_s = self._total_cpu_s = 0.0  # the sums of those
        for device, session in run.db.last_training_sessions().items():
            self.note_usage(device, run.db.usage(session))

    @property
    def is_known(self) -> bool:
        """Whether any device has trained, without which there is no estimate."""
        return bool(self._estimates)

    def note_rows(self, device: str, rows: int) -> None:
        """Note how many rows a device has. The ledger knows only how many it used, which may be fewer."""
        self._rows[device] = rows

    def note_usage(self, device: str, usage: Usage) -> None:
        """Base a device's estimate on the `usage` of a session in which it trained."""
        if not ((usage.batched or usage.stepping_s) and usage.compute_s):
            return
        scoring_s, stepping_s = self._scorings * max(usage.compute_s - usage.stepping_s, 0.0), 0.0
        if self._fine_tuning and not usage.batched:  # under [privacy] that is withheld, so go by the task's steps
            steps = self._fine_tuning.steps, self._run.task.local_config_for(device).steps
            stepping_s = usage.stepping_s * (steps[0] / steps[1] if steps[0] and steps[1] else 1)
        elif self._fine_tuning:
            rows, min_batch = max(self._rows.get(device, 0), usage.examples, 1), self._run.bundle.manifest.min_batch
            stepping_s = usage.stepping_s * planned(rows, self._fine_tuning, min_batch).batched / usage.batched
        newcomer = self._scaled(usage, scoring_s + stepping_s)
        self._estimates[device] = self._scaled(usage, scoring_s) if self._only_if_untrained else newcomer
        old_s, old_cpu_s = self._as_newcomer.get(device, (0.0, 0.0))
        self._as_newcomer[device] = newcomer.compute_s, newcomer.cpu_s
        self._total_s += newcomer.compute_s - old_s
        self._total_cpu_s += newcomer.cpu_s - old_cpu_s

    def of(self, device: str) -> Usage:
        """Return the estimate for one device."""
        count = max(len(self._estimates), 1)
        return self._estimates.get(device) or Usage(compute_s=self._total_s / count, cpu_s=self._total_cpu_s / count)

    def _scaled(self, usage: Usage, compute_s: float) -> Usage:
        """Return the compute phase of `usage`, as if it lasted `compute_s` or until its lease ended."""
        factor = min(compute_s, self._run.task.server.session_timeout_s) / usage.compute_s
        return Usage(
            compute_s=factor * usage.compute_s,
            cpu_s=factor * usage.cpu_s,
            sensor=usage.sensor,
            measured_compute_j=usage.measured_compute_j and factor * usage.measured_compute_j,
        )

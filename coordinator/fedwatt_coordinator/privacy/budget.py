"""Keeps one task of a service within the fleet's total epsilon, and enters its run in the service's account.

A run is charged to a device before its first session there. But a run must count its devices earlier, to plan its
noise. So under a total, it places a *hold* for its charge on each device that it counts, and no other run can spend
that part of the budget. A hold lapses when its run is no longer served, which the lock on the run's folder shows.
"""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from fedwatt_coordinator.privacy.totals import Charge, Totals
from fedwatt_coordinator.task.settings import Task
from fedwatt_privacy.accounting import DEFAULT_DELTA, is_within, mu_for, total_epsilon
from fedwatt_wire import FedwattError
from fedwatt_wire.files import is_locked


def mu_of_task(task: Task) -> float:
    """Return the most mu that one run of a task can have, or 0 if it has no differential privacy."""
    if not (task.privacy and task.privacy.epsilon):
        return 0.0
    return mu_for(task.privacy.epsilon, task.privacy.delta or DEFAULT_DELTA)


def runs_of(task: Task) -> int:
    """Return how many runs a task with differential privacy has. It cannot repeat without end."""
    return (task.repeat and task.repeat.times) or 1


def _epsilon_of(task: Task, runs: int) -> float:
    return total_epsilon([mu_of_task(task) * runs**0.5])


def check_task(task: Task, max_epsilon: float | None) -> None:
    """Raise if a task would break the fleet's total even on a device that has spent nothing."""
    if max_epsilon is None:
        return
    total = f"the fleet's total of {max_epsilon:g}"
    if not mu_of_task(task):
        raise FedwattError(
            f"a task without privacy.epsilon would break {total}, as nothing bounds what it reveals; add [privacy] "
            "with an epsilon, or start the service with --max-epsilon none"
        )
    if not is_within(epsilon := _epsilon_of(task, 1), max_epsilon):
        raise FedwattError(
            f"a run spends epsilon {epsilon:.3g} at delta {DEFAULT_DELTA:g}, above {total}; lower privacy.epsilon"
        )
    if not is_within(epsilon := _epsilon_of(task, runs_of(task)), max_epsilon):
        raise FedwattError(
            f"its {runs_of(task):,} runs together spend epsilon {epsilon:.3g}, above {total}; lower repeat.times or "
            "privacy.epsilon"
        )


def spending_of(task: Task, others: Mapping[str, Task], runs_done: int = 0) -> str | None:
    """Say what privacy a task costs, given a service's `others` by name. Return None if no guarantee is concerned.

    Its first `runs_done` runs are left out, as they may have had other settings.
    """
    sentences = []
    if mu_of_task(task) and (count := runs_of(task) - runs_done) > 0:
        runs = f"Its {count:,} {'remaining ' if runs_done else ''}runs together spend" if count > 1 else "It spends"
        epsilon = _epsilon_of(task, count)
        sentences.append(f"{runs} epsilon {epsilon:.3g} at delta {DEFAULT_DELTA:g} on each device that takes part.")
        if runs_done:
            sentences.append("That adds to what its earlier runs have spent, which `fedwatt devices` shows.")
    for name, other in others.items():
        if other.dataset == task.dataset and bool(mu_of_task(other)) != bool(mu_of_task(task)):
            sentences.append(
                f"Of this task and {name}, only one has privacy.epsilon, so nothing bounds what the two together "
                "reveal of a dataset that trains both."
            )
            break
    return " ".join(sentences) or None


class Budget:
    """The share of the run called `run`, which is served from `folder`, in the account of a service.

    Attributes:
        max_epsilon: The fleet's total, if it has one.
        refused: The devices that the total keeps out of this run, each with the reason.
    """

    def __init__(self, service_dir: Path, task: Task, run: str, folder: Path) -> None:
        self._totals, self._run, self._folder = Totals(service_dir), run, os.fsencode(folder.absolute())
        self._mu, self.max_epsilon = mu_of_task(task), self._totals.max_epsilon
        self._charge = Charge("", run, self._mu, "") if self._mu else Charge("", "", 0.0, task.dataset)
        self.refused: dict[str, str] = {}
        self._admitted: set[str] = set()
        self._rivals: defaultdict[bytes, set[str]] = defaultdict(set)  # refused devices, by the folder of a holder
        self._charged: set[str] = set()
        self._unsaved: list[Charge] = []
        # Holds that an earlier process left would count again now that the folder is locked, even above a lower total.
        with self._totals.transaction() as db:
            db.execute("DELETE FROM holds WHERE run = ? OR folder = ?", (run, self._folder))

    def close(self) -> None:
        self._totals.close()

    def refusal(self, device: str) -> str:
        """Return why the run may not use a device, or else place a hold on it and return ""."""
        if self.max_epsilon is not None and device not in self._admitted and device not in self.refused:
            self._decide(device, self.max_epsilon)
        return self.refused.get(device, "")

    def reconsidered(self) -> set[str]:
        """Return the refused devices on which another run's hold has lapsed, and forget their refusal."""
        lapsed = [folder for folder in self._rivals if not _is_served(folder)]
        return {device for folder in lapsed for device in self._rivals.pop(folder) if self.refused.pop(device, None)}

    def charge(self, device: str) -> None:
        """Charge the run to a device that has no `refusal`. Call `save` before it is told to train."""
        if device not in self._charged:
            self._charged.add(device)
            self._unsaved.append(self._charge._replace(device=device))

    def save(self) -> None:
        if self._unsaved:
            self._totals.add(self._unsaved)
            self._unsaved = []

    def _decide(self, device: str, limit: float) -> None:
        """Admit or refuse a device, in one transaction, so that two runs cannot both take the rest of its budget."""
        with self._totals.transaction() as db:
            runs = {(self._run, self._mu), *db.execute("SELECT run, mu FROM charges WHERE device = ?", [device])}
            holds = db.execute("SELECT run, mu, folder FROM holds WHERE device = ?", [device]).fetchall()
            rivals = []
            for run, mu, folder in holds:
                if _is_served(folder):
                    runs.add((run, mu))
                    rivals.append(folder)
                else:
                    db.execute("DELETE FROM holds WHERE device = ? AND run = ?", (device, run))
            epsilon = total_epsilon(mu for _, mu in runs)
            if is_within(epsilon, limit):
                db.execute("REPLACE INTO holds VALUES (?, ?, ?, ?)", (device, self._run, self._mu, self._folder))
                self._admitted.add(device)
                return
        runs_meant = "this run and the others that count on it" if rivals else "this run"
        self.refused[device] = (
            f"{runs_meant} would bring its epsilon to {epsilon:.3g}, above the fleet's total of {limit:g}"
        )
        for folder in rivals:
            self._rivals[folder].add(device)


def _is_served(folder: bytes) -> bool:
    return is_locked(Path(os.fsdecode(folder)))

"""Prices the final model's delivery to every simulated device, as `serve` sends it to every device online."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from fedwatt_agent.data.text.batches import tokenizer_files
from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.run import personal_scores
from fedwatt_coordinator.run.delivery import delivery_lease, personal_tag
from fedwatt_coordinator.run.delivery_budget import DeliveryBudget
from fedwatt_coordinator.simulation.hardware import busy_s
from fedwatt_coordinator.simulation.personal import Personaliser
from fedwatt_coordinator.simulation.presence import plan_windows
from fedwatt_coordinator.simulation.simulated_run import SimulatedRun
from fedwatt_coordinator.simulation.world import World
from fedwatt_epos.windows import SLOT_S
from fedwatt_wire.messages import Device, Usage

Pricing = Callable[[Device, Usage, float], dict[str, Any]]  # gives a session's joules and CO2e at a Unix time


class SimulatedDeliveries:
    """Adds the deliveries to the ledger. With a `personaliser`, devices also make their personal models."""

    def __init__(self, run: SimulatedRun, world: World, price: Pricing, personaliser: Personaliser | None) -> None:
        self._run, self._world, self._price, self._personaliser = run, world, price, personaliser
        data = run.task.simulation.data if run.task.simulation else ()
        reads_text = any(tokenizer_files(Path(path), run.bundle.manifest) for path in data)
        self.budget, self._numbers = DeliveryBudget(run, reads_text=reads_text), count(1)

    def expect(self, name: str, now_s: float) -> None:
        """Enter in the budget what it would cost to give this device the final model at `now_s`."""
        member, unix_s = self._world.members[name], self._run.start_unix_s + now_s
        has_bundle = member.fetched is not None
        download = self._download(name, self.budget.size_bytes(has_bundle=has_bundle))
        work = self._personaliser.expected_usage(name, member) if self._personaliser else None
        self.budget.expect(name, member.hardware.device, unix_s, download, work, has_bundle=has_bundle)

    def expect_all(self, now_s: float) -> None:
        for name in self._world.members:
            self.expect(name, now_s)

    def deliver(self, is_stopped: Callable[[], bool]) -> bool:
        """Carry out the deliveries, which do not count in the run's duration. Return whether all are done.

        They begin as the run stops, but under a green schedule each device works on its data only in its next window.
        The work is broken off once the simulation `is_stopped`.
        """
        run, members, budget = self._run, self._world.members, self.budget
        if budget.is_limited:
            self.expect_all(run.elapsed_s)  # at the carbon intensity of this moment
        budget.close_training()
        for name in sorted(members, key=lambda name: members[name].fetched is None):  # those that trained go first
            budget.admit(name)
        budget.warn_of_shortfall()
        starts_s, leases, downloads = self._personal_starts_s(), list[Lease](), list[Usage]()
        for name, member in members.items():
            if is_stopped():
                return False
            if budget.admit(name) == "nothing":
                continue
            size_bytes = budget.size_bytes(has_bundle=member.fetched is not None)
            if member.fetched == run.latest.version and run.task.compression.download == "none":
                size_bytes -= budget.weights_bytes
            download, start_s = self._download(name, size_bytes), starts_s.get(name)
            # A device that cannot work on its data at once gets the plain model first, if that is of use to it.
            if start_s != run.elapsed_s and not (run.split.local and member.fetched is None):
                self._record(self._lease(name, run.elapsed_s), download)
                download = Usage()
            if start_s is not None:
                leases.append(self._lease(name, start_s))
                downloads.append(download)
        return self._personalise(leases, downloads, is_stopped)

    def _personal_starts_s(self) -> dict[str, float]:
        """Return when each device that will make a personal model starts on that."""
        run, now_s = self._run, self._run.elapsed_s
        names = [name for name in self._world.members if self._personaliser and self.budget.admit(name) == "all"]
        if not (names and run.task.schedule):
            return dict.fromkeys(names, now_s)
        windows = plan_windows(run, self._world, now_s // SLOT_S * SLOT_S)
        return {name: max(windows[name][0], now_s) for name in names if windows[name][1] > now_s}

    def _personalise(self, leases: list[Lease], downloads: list[Usage], is_stopped: Callable[[], bool]) -> bool:
        """Run and record the sessions in which devices make their personal models. Return whether all are done."""
        personaliser, tag = self._personaliser, personal_tag(self._run)
        if not (personaliser and tag):
            return True
        for at, (lease, download) in enumerate(zip(leases, downloads, strict=True)):
            if is_stopped():
                return False
            result, work = personaliser.personalise(leases, at, self._world.members)
            if result.offer and result.offer.personal:
                personal_scores.record(self._run, tag, lease.device, result.offer.personal)
            usage = replace(work, download_s=download.download_s, download_bytes=download.download_bytes)
            self._record(lease, usage, result.fault)
        return True

    def _download(self, name: str, size_bytes: int) -> Usage:
        hardware = self._world.members[name].hardware
        download_s = hardware.transfer_s(size_bytes, hardware.downlink_bps)
        return Usage(download_s=download_s, download_bytes=size_bytes, runtime="simulated")

    def _lease(self, name: str, start_s: float) -> Lease:
        return delivery_lease(self._run, "s", next(self._numbers), name, start_s, 0)

    def _record(self, lease: Lease, usage: Usage, fault: str | None = None) -> None:
        device, unix_s = self._world.members[lease.device].hardware.device, self._run.start_unix_s + lease.started_s
        ending = {"ended_s": lease.started_s + busy_s(usage), "outcome": "delivered", "device_outcome": "completed"}
        if fault:
            ending |= {"outcome": "failed", "device_outcome": "failed", "detail": fault}
        self._run.db.add_ended_session(lease, unix_s, device, usage, **ending, **self._price(device, usage, unix_s))

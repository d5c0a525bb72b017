"""Enters the aggregators' work for a run in its ledger."""

import time
from dataclasses import dataclass, replace
from itertools import count

from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.service.estimates import MAX_CORES
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.store.session_kinds import AGGREGATED, AGGREGATOR_MARK
from fedwatt_wire.aggregators import Work
from fedwatt_wire.messages import Device, Power, Usage

# An aggregator's work is entered at the first new version after the shorter time, or else after the longer.
MIN_ENTRY_S, MAX_ENTRY_S = 5.0, 300.0
MAX_BYTES_PER_S = 10**10  # beyond any real connection


@dataclass
class _Account:
    """One aggregator's `latest` totals, and the totals that were `entered` at `since_s` and `version`."""

    machine: Device | None
    latest: Work
    entered: Work
    since_s: float
    version: int


class Costs:
    """Each entry is a session with the CPU time and bytes since the last. `instance` is the coordinator's name."""

    def __init__(self, run: ServedRun, instance: str) -> None:
        self._run, self._instance, self._numbers = run, instance, count(1)
        self._accounts: dict[str, _Account] = {}
        self._started_s = run.elapsed_s

    def note(self, address: str, machine: Device | None, work: Work, now_s: float) -> None:
        """Take in an aggregator's totals. They start from 0 when it restarts, and a late report's are ignored."""
        key = f"{address}/{work.start}"
        account = self._accounts.setdefault(
            key, _Account(machine, Work(work.start), Work(work.start), now_s, self._run.latest.version)
        )
        most_s = now_s - self._started_s + 1  # a false claim could spend the CO2e budget
        is_possible = (
            work.cpu_s < MAX_CORES * most_s and work.download_bytes + work.upload_bytes < MAX_BYTES_PER_S * most_s
        )
        if is_possible and work.cpu_s >= account.latest.cpu_s:
            account.latest = work

    def enter(self, now_s: float, *, is_last: bool = False) -> None:
        """Enter the work that is due."""
        version = self._run.latest.version
        for key, account in self._accounts.items():
            wait_s = MAX_ENTRY_S if account.version == version else MIN_ENTRY_S
            if account.latest != account.entered and (is_last or now_s - account.since_s >= wait_s):
                session = f"{self._instance}{AGGREGATOR_MARK}{next(self._numbers)}"
                self._enter(Lease(session, key.partition("/")[0], account.version, 0, account.since_s, now_s), account)
                account.entered, account.since_s, account.version = account.latest, now_s, version

    def _enter(self, lease: Lease, account: _Account) -> None:
        new, old = account.latest, account.entered
        usage = Usage(compute_s=new.cpu_s - old.cpu_s, cpu_s=new.cpu_s - old.cpu_s)
        if account.machine:  # otherwise it is on the coordinator's machine, whose own traffic is not priced either
            download_bytes, upload_bytes = new.download_bytes - old.download_bytes, new.upload_bytes - old.upload_bytes
            usage = replace(usage, download_bytes=max(download_bytes, 0), upload_bytes=max(upload_bytes, 0))
        unix_s = time.time() - (lease.deadline_s - lease.started_s)
        self._run.db.add_server_session(lease, unix_s, account.machine or self._own_machine(), usage, AGGREGATED)

    def _own_machine(self) -> Device:
        """Return a description by which a CPU second costs what one of the coordinator's does."""
        core_w = max(self._run.prices.server_j(1.0), 1e-9)
        power = Power((core_w, core_w), core_w, core_w, "imputed", "imputed")
        return Device("the coordinator's machine", self._run.task.carbon.server_country or None, 1, power)

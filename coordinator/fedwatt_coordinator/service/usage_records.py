"""Enters devices' usage records in a run's ledger. That needs only its database, so the run need not be served."""

from collections.abc import Callable
from dataclasses import replace

from fedwatt_coordinator.service import estimates
from fedwatt_coordinator.service.lookup import priced
from fedwatt_coordinator.store.database import Database
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.manifest import Manifest
from fedwatt_wire.messages import Log, Receipt, UnpricedDevice, Usage


class UsageRecords:
    """The usage records of one run. `intervene(session, device, what)` is told of each that is not believed."""

    def __init__(
        self, db: Database, task: Task, manifest: Manifest, intervene: Callable[[str, str, str], None]
    ) -> None:
        self._db, self._timeout_s, self._intervene = db, task.server.session_timeout_s, intervene
        self._files_bytes = sum(blob.size_bytes for blob in manifest.files.values())
        self._screen_s = db.screen_totals_s()  # as far as they are believed

    def enter(self, device: str, record: Log, now_s: float) -> bool:
        """Replace a session's estimated cost with that from its record, and return whether that was done.

        Only a session's first record counts, and only if its claims are possible. `now_s` is on the run's clock.
        """
        if not (row := self._db.session(record.session, device)):
            return False
        # A delivery of the final model has no fixed lease, but lasts for as long as it makes progress.
        lease_s = max(self._timeout_s, (row["ended_s"] or now_s) - row["started_s"])
        if estimates.is_impossible(record.usage, lease_s, self._files_bytes):
            self._intervene(record.session, device, "its usage record was impossible, so the estimate stands")
            return False
        if not row["imputed"]:
            return False
        usage = self._with_possible_screen_time(device, record.usage, now_s)
        if record.outcome == "died":  # the record lacks its last moments
            usage = estimates.with_last_moments(usage, self._db.usage(record.session))
        self._db.record(record.session, priced(record.device), usage, record.outcome)
        return True

    def receipt(self, device: str, record: Log) -> Receipt:
        """Return the answer to a usage record. A device that cannot price its own sessions is told the cost."""
        if not isinstance(record.device, UnpricedDevice) or not (row := self._db.session(record.session, device)):
            return Receipt(record.session)
        is_imputed = bool(row["imputed"]) or priced(record.device).power.cpu_basis == "imputed"
        return Receipt(record.session, row["energy_j"], row["co2e_g"], is_imputed)

    def _with_possible_screen_time(self, device: str, usage: Usage, now_s: float) -> Usage:
        """Keep a device's total time with a lit screen within the run's, or a false claim could spend the budget."""
        if not usage.screen_s:
            return usage
        before_s = self._screen_s.get(device, 0.0)
        self._screen_s[device] = min(before_s + usage.screen_s, max(before_s, now_s))
        return replace(usage, screen_s=self._screen_s[device] - before_s)

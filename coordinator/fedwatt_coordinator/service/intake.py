"""Checks what devices send about their sessions, and keeps each session's row in the ledger up to date."""

from collections.abc import Callable
from dataclasses import replace

from fedwatt_coordinator.aggregation.checks import RejectedError, check_offer, check_private_offer, measure_norms
from fedwatt_coordinator.engine import events
from fedwatt_coordinator.service.estimates import is_impossible
from fedwatt_coordinator.service.lookup import priced
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.service.sessions import Session, Sessions
from fedwatt_wire.messages import Chunk, Log, Offer, Receipt, UnpricedDevice, Usage

EngineEvent = events.Delivered | events.Failed | None  # the event for the engine, if a message leads to one
# A session's outcome, by the ending that its device's usage record states. Any other ending counts as "dropped".
_VERDICTS: dict[str, events.Verdict] = {"timed_out": "timed_out", "failed": "failed"}


class Intake:
    """Handles the three things that a device sends in a session. Each may give an event for the engine.

    First comes the offer, which announces the update and states its size, examples and steps. Then come the chunks of
    the update, and last its usage record (the `Log` message), with the time, bytes and energy that the session took.
    A `session.device` or `record.device` is the device's description; its name is `session.lease.device`.
    """

    def __init__(self, run: ServedRun, sessions: Sessions, now_s: Callable[[], float]) -> None:
        self._run, self._sessions, self._now_s = run, sessions, now_s
        self._last_completed: dict[str, Usage] = {}  # from the record of each device's last completed session
        self._screen_s = run.db.screen_totals_s()  # as far as they are believed

    def impute(self, session: Session) -> None:
        """Estimate the session's cost from what the coordinator has seen, until its usage record comes."""
        usage = session.seen.impute(session.device, self._last_completed.get(session.lease.device), self._now_s())
        self._run.record(session.lease.session, session.device, usage)

    def offer(self, session: Session, offer: Offer) -> EngineEvent:
        """Check an offer's claims, and start to fetch its update. A repeated offer is ignored."""
        if session.seen.offer is not None:
            return None
        run, now_s = self._run, self._now_s()
        session.seen.saw_offer(offer, now_s)
        manifest, encoding, lease = run.split.shared, run.task.compression.upload, session.lease
        try:
            if run.terms:
                session.update = check_private_offer(
                    manifest, encoding, run.terms, lease, offer, session.assign.weights
                )
            else:
                session.update = check_offer(manifest, encoding, lease, offer, now_s)
        except RejectedError as error:
            return events.Failed(offer.session, "rejected", str(error))
        if session.lease.only_scores:
            return events.Delivered(session.update)
        self._sessions.begin_upload(session, offer, run.folder.claim_spool(offer.session))
        return None

    def chunk(self, session: Session, chunk: Chunk) -> EngineEvent:
        """Store a chunk, and check the update once it is whole."""
        upload, update = self._sessions.receive(session, chunk, self._now_s()), session.update
        if upload is None or update is None:
            return None
        try:
            if not upload.is_intact():
                raise RejectedError("the delta does not match its hash")
            if update.entry:  # it is masked, so there is nothing more to check
                return events.Delivered(update)
            norms = measure_norms(self._run.split.shared, self._run.read_spooled(update.session))
        except RejectedError as error:
            return events.Failed(update.session, "rejected", str(error))
        return events.Delivered(replace(update, norms=norms))

    def log(self, device: str, record: Log) -> EngineEvent:
        """Replace a session's estimated cost with that from its usage record, unless its claims are impossible.

        The device has finished with the session, so this returns `Failed`. The engine ignores that if
        the session has already delivered or ended, which is the usual case.
        """
        run = self._run
        if not (row := run.db.session(record.session, device)):
            return None
        if session := self._sessions.get(device, record.session):
            self.impute(session)
        files_bytes = sum(blob.size_bytes for blob in run.bundle.manifest.files.values())
        # A delivery of the final model has no fixed lease, but lasts for as long as it makes progress.
        lease_s = max(run.task.server.session_timeout_s, (row["ended_s"] or self._now_s()) - row["started_s"])
        if is_impossible(record.usage, lease_s, files_bytes):
            run.intervene(record.session, device, "its usage record was impossible, so the estimate stands")
        elif row["imputed"]:  # only a session's first record counts
            usage = self._with_possible_screen_time(device, record.usage)
            run.record(record.session, priced(record.device), usage, record.outcome)
            if record.outcome == "completed":
                self._last_completed[device] = record.usage
        return events.Failed(record.session, _VERDICTS.get(record.outcome, "dropped"), record.detail)

    def receipt(self, device: str, record: Log) -> Receipt:
        """Return the answer to a usage record. A device that cannot price its own sessions is told the cost."""
        if not isinstance(record.device, UnpricedDevice) or not (row := self._run.db.session(record.session, device)):
            return Receipt(record.session)
        is_imputed = bool(row["imputed"]) or priced(record.device).power.cpu_basis == "imputed"
        return Receipt(record.session, row["energy_j"], row["co2e_g"], is_imputed)

    def _with_possible_screen_time(self, device: str, usage: Usage) -> Usage:
        """Keep a device's total time with a lit screen within the run's, or a false claim could spend the budget."""
        if not usage.screen_s:
            return usage
        before_s = self._screen_s.get(device, 0.0)
        self._screen_s[device] = min(before_s + usage.screen_s, max(before_s, self._now_s()))
        return replace(usage, screen_s=self._screen_s[device] - before_s)

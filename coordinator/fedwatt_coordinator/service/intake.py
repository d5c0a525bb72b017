"""Checks what devices send about their sessions, and keeps each session's row in the ledger up to date."""

from collections.abc import Callable
from dataclasses import replace

from fedwatt_coordinator.aggregation.checks import RejectedError, check_offer, check_private_offer
from fedwatt_coordinator.dispatch.notices import STOPPED
from fedwatt_coordinator.engine import events
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.service.sessions import Arrival, Session, Sessions
from fedwatt_coordinator.service.usage_records import UsageRecords
from fedwatt_wire.messages import Hello, Log, Offer, Receipt, UnpricedDevice, Usage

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
        self._records = UsageRecords(run.db, run.task, run.bundle.manifest, run.intervene)
        self._owed = run.db.owed_logs()  # kept here, so that a check-in need not search the ledger

    def impute(self, session: Session) -> None:
        """Estimate the session's cost from what the coordinator has seen, until its usage record comes."""
        usage = session.seen.impute(session.device, self._last_completed.get(session.lease.device), self._now_s())
        if usage != session.estimate:
            session.estimate = usage
            self._run.record(session.lease.session, session.device, usage)
        self._owed.setdefault(session.lease.device, set()).add(session.lease.session)

    def unbegun(self, device: str, hello: Hello) -> list[Log]:
        """Return an empty usage record for each session that a browser's check-in shows it never to have begun.

        An assignment is lost if its page is closed or paused just then. A browser stores a session before it asks for
        any file, and sends its records before it checks in, so none will come for that one. A session that is still
        open is left for the browser to take up, unless that has stopped.
        """
        if not isinstance(hello.device, UnpricedDevice) or hello.run != self._run.id:
            return []
        records, owed = [], self._owed.get(device, set())
        for name in sorted(owed - {hello.session}):
            if session := self._sessions.get(device, name):
                if hello.idle != STOPPED:
                    continue
                self.impute(session)
            owed.discard(name)
            row = self._run.db.session(name, device)
            if row and row["imputed"] and not row["download_bytes"] and not row["upload_bytes"]:
                records.append(Log(self._run.id, name, hello.device, Usage(), "dropped", "it never began the session"))
        return records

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
        self._sessions.begin_upload(session, offer.delta)
        return None

    def arrival(self, arrival: Arrival) -> EngineEvent:
        """Take in an update whose bytes have come and have been checked."""
        update = arrival.session.update
        assert update
        if arrival.rejection:
            return events.Failed(update.session, "rejected", arrival.rejection)
        return events.Delivered(replace(update, norms=arrival.norms) if arrival.norms else update)

    def log(self, device: str, record: Log) -> EngineEvent:
        """Replace a session's estimated cost with that from its usage record, unless its claims are impossible.

        The device has finished with the session, so this returns `Failed`. The engine ignores that if
        the session has already delivered or ended, which is the usual case.
        """
        if not self._run.db.session(record.session, device):
            return None
        if session := self._sessions.get(device, record.session):
            self.impute(session)
        if self._records.enter(device, record, self._now_s()) and record.outcome == "completed":
            self._last_completed[device] = record.usage
        self._owed.get(device, set()).discard(record.session)
        return events.Failed(record.session, _VERDICTS.get(record.outcome, "dropped"), record.detail)

    def receipt(self, device: str, record: Log) -> Receipt:
        return self._records.receipt(device, record)

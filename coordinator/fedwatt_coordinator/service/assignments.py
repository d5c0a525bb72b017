"""Opens and closes training sessions as the engine decides: their messages, files and rows in the ledger."""

import time
from collections.abc import Callable
from dataclasses import replace

from fedwatt_coordinator.engine.events import End, Lease
from fedwatt_coordinator.engine.timeouts import timeout_detail
from fedwatt_coordinator.service.delivery import Deliveries
from fedwatt_coordinator.service.estimates import ObservedUsage
from fedwatt_coordinator.service.intake import Intake
from fedwatt_coordinator.service.private_serving import PrivateServing
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.service.sessions import Session, Sessions
from fedwatt_coordinator.task.personal import for_training
from fedwatt_wire.envelope import Message
from fedwatt_wire.frozen import Location, locations
from fedwatt_wire.messages import Assign, Device, Hello, Release


class Assignments:
    """`send` queues a message for a device. `private` is set under [privacy]."""

    def __init__(
        self,
        run: ServedRun,
        sessions: Sessions,
        intake: Intake,
        deliveries: Deliveries,
        private: PrivateServing | None,
        send: Callable[[str, Message], None],
    ) -> None:
        self._run, self._sessions, self._intake = run, sessions, intake
        self._deliveries, self._private, self._send = deliveries, private, send
        self._bundle_files = locations(run.bundle.manifest, run.bundle.folder)
        self._transforms = tuple(transform.name for transform in run.parts.device_transforms)
        self._personal = for_training(run.task.personal, run.split)

    def start(self, lease: Lease, device: Device, hello: Hello) -> None:
        """Open a session, enter it in the ledger, and send its assignment to the agent that sent `hello`."""
        run = self._run
        assign = Assign(
            run=run.id,
            session=lease.session,
            version=lease.version,
            manifest=run.manifest_download[0],
            weights=run.download[0],
            recipe=lease.local,
            seed=lease.seed,
            lease_s=lease.deadline_s - lease.started_s,
            compression=run.task.compression,
            residual_of=lease.residual_of,
            only_scores=lease.only_scores,
            instance=hello.instance,
            transforms=self._transforms,
            statistics=run.parts.device_statistics,
            personal=self._personal,
            dataset=run.task.dataset,
            task=run.name,
        )
        if self._private:
            assign = self._private.with_terms(assign, lease.device)
        if run.budget:
            run.budget.charge(lease.device)
            assign = replace(assign, max_epsilon=run.budget.max_epsilon)
        # The device may download these files, by hash. A blob describes a file, and `run.manifest_download` and
        # `run.download` are the (blob, path) of the manifest and of the latest weights.
        own = {blob.sha256: Location(blob, path) for blob, path in (run.manifest_download, run.download)}
        seen = ObservedUsage(lease.started_s, is_in_doubt=hello.serial is not None)
        session = Session(lease, assign, device, self._bundle_files | own, seen)
        self._sessions.add(session)
        run.db.add_session(lease, time.time())
        run.warn_if_uncovered(session.device)
        self._intake.impute(session)
        if session.is_served:
            self._send(lease.device, assign)

    def end(self, end: End) -> End:
        """Close a session that will not contribute, and free its upload's file. Return its outcome as recorded."""
        lease = end.lease
        session = self._sessions.get(lease.device, lease.session)
        if session and end.verdict == "timed_out":
            timeout_s, is_online = self._run.task.server.session_timeout_s, session.seen.left_s is None
            end = replace(end, detail=timeout_detail(session.seen.phase, timeout_s, is_online=is_online))
            self._deliveries.doubt(lease.device)
        elif session and end.verdict in ("discarded", "interrupted") and session.seen.left_s is not None:
            # The round or the run closed without it. That is routine for a slow device, but this one is lost.
            end = replace(end, verdict="dropped", detail="it went offline in mid-session")
        self._run.db.settle(lease.session, end.verdict, end.detail)
        self.release(lease, end.verdict, end.detail)
        self._sessions.free(lease.session)
        return end

    def release(self, lease: Lease, verdict: str, detail: str) -> None:
        """Close a session if it is still open, estimate its cost one last time, and tell its device the `verdict`."""
        if session := self._sessions.remove(lease):
            self._intake.impute(session)
            self._run.db.end_session(lease.session, self._run.elapsed_s)
            if session.seen.phase != "download":
                self._deliveries.note_bundle(lease.device, session.seen.offer)
            self._send(lease.device, Release(lease.session, verdict, detail))

    def repeat_release(self, device: str, name: str) -> None:
        """Tell a device again how the session called `name` ended, as the device has shown that it missed that."""
        row = self._run.db.session(name, device)
        outcome, detail = (row["outcome"], row["detail"]) if row else ("unknown", "")
        # A session that is closed but still "running" in the ledger has an update that awaits the next version.
        verdict = "received" if outcome in ("running", "accepted", "scored", "delivered") else outcome
        self._send(device, Release(name, verdict, detail))

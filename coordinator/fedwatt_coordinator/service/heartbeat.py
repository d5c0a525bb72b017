"""Writes the coordinator's heartbeat to the run's database."""

import time
from dataclasses import replace

from fedwatt_coordinator.dispatch.ports import FleetPort
from fedwatt_coordinator.engine import Engine, events
from fedwatt_coordinator.run.delivery_budget import DeliveryBudget
from fedwatt_coordinator.service.roster import Roster
from fedwatt_coordinator.service.sessions import Sessions
from fedwatt_coordinator.store.database import Database
from fedwatt_coordinator.store.heartbeat import BEAT_EVERY_S, Activity, Phase
from fedwatt_wire.schema import to_json

SAMPLE_EVERY_S = 0.5  # how often it looks for a change, which it writes without waiting for the next beat
MAX_LOST_NAMES = 3


class HeartbeatWriter:
    """Samples what the coordinator is doing, and records it. The caller commits."""

    def __init__(
        self, db: Database, engine: Engine, port: FleetPort, roster: Roster, sessions: Sessions, budget: DeliveryBudget
    ) -> None:
        self._db, self._engine, self._port = db, engine, port
        self._roster, self._sessions, self._budget = roster, sessions, budget
        self._phase: Phase | None = None
        self._since_unix_s, self._has_devices = time.time(), False
        self._failures, self._last_failure = 0, ""
        self.hold = ""  # see `Activity`
        self._written: Activity | None = None
        self._sampled_s = self._written_s = time.monotonic()

    def count(self, action: events.Release | events.End) -> None:
        """Count the sessions that have failed since one last gave an update."""
        if isinstance(action, events.Release):
            self._failures = 0
        elif action.verdict in events.FAILURES:
            self._failures += 1
            self._last_failure = f"{action.lease.device}: {action.detail or action.verdict.replace('_', ' ')}"

    def enter(self, phase: Phase) -> None:
        """Note the phase that the coordinator is in. Being idle counts only from when a device could have trained."""
        had_devices, self._has_devices = self._has_devices, len(self._engine.pool) > 0
        if phase != self._phase or (phase == "idle" and self._has_devices and not had_devices):
            self._phase, self._since_unix_s = phase, time.time()

    def beat(self, *, is_urgent: bool = False) -> None:
        """Write a heartbeat if one is due, if something has changed, or if it `is_urgent`."""
        now_s = time.monotonic()
        if now_s - self._sampled_s < SAMPLE_EVERY_S and self._written and not is_urgent:
            return
        self._sampled_s, activity = now_s, self._sample()
        if is_urgent or activity != self._written or now_s - self._written_s >= BEAT_EVERY_S:
            self._written, self._written_s = activity, now_s
            silent_s = max(now_s - self._port.status.heard_s, 0.0)
            self._db.set_heartbeat(time.time(), to_json(replace(activity, silent_s=silent_s)))

    def _sample(self) -> Activity:
        sessions = list(self._sessions)
        lost = [session.lease.device for session in sessions if session.seen.left_s is not None]
        return Activity(
            phase=self._phase or "idle",
            since_unix_s=self._since_unix_s,
            broker=self._port.status.address,
            is_connected=self._port.status.is_online,
            online=len(self._roster.online),
            ready=len(self._engine.pool),
            backed_off=len(list(self._engine.pool.backed_off)),
            sessions=len(sessions),
            lost=len(lost),
            lost_names=tuple(lost[:MAX_LOST_NAMES]),
            failures=self._failures,
            last_failure=self._last_failure,
            reserve_g=self._budget.reserve_g,
            hold=self.hold,
            aggregator_hold=self._sessions.hold,
        )

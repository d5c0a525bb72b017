"""Works out how long each simulated training session takes and what it costs, and enters that in the ledger."""

import functools
from typing import Any

from fedwatt_coordinator.engine.events import End, Lease
from fedwatt_coordinator.engine.timeouts import timeout_detail
from fedwatt_coordinator.simulation.hardware import Jitter, SessionModel, busy_s, cut_short, phase_after
from fedwatt_coordinator.simulation.sessions import SimulatedSession
from fedwatt_coordinator.simulation.simulated_run import SimulatedRun
from fedwatt_coordinator.simulation.training import Result
from fedwatt_coordinator.simulation.world import World
from fedwatt_wire.messages import Device, Ending, Usage

# What a device would log for each of the engine's verdicts on a session. For any other it would log "cancelled".
_ENDINGS: dict[str, Ending] = {"timed_out": "timed_out", "failed": "failed", "rejected": "failed", "dropped": "dropped"}


class SessionCosts:
    """Prices the sessions of a `run` on the devices of a `world`, and tracks what each device has cached since.

    Attributes:
        model: Gives a session's usage from its device's hardware.
        cached_figures: Returns the joules and CO2e of a device's usage at a Unix time, as columns of the ledger.
    """

    def __init__(self, run: SimulatedRun, world: World) -> None:
        self._run, self._world, self._task = run, world, run.task
        task, data = run.task, run.task.simulation.data if run.task.simulation else ()
        self.model = SessionModel(world.bundle, task.local, task.compression, task.personal, data, run.terms)
        self.cached_figures = functools.lru_cache(maxsize=20_000)(self._figures)

    def session_for(self, lease: Lease, jitter: Jitter) -> SimulatedSession:
        """Return the session of a new lease, with its duration and cost for the case that it runs to its end."""
        member = self._world.members[lease.device]
        usage = self.model.usage(
            member.hardware,
            None if lease.only_scores else lease.local,
            member.data.size,
            member.held.size if member.held else 0,
            lengths=member.lengths,
            has_bundle=member.fetched is not None,
            has_weights=member.fetched == lease.version,
            uncached=member.uncached,
            jitter=jitter,
        )
        *_, lag_s = jitter
        # Without a time series the price does not depend on the time, so a device's sessions share one cache entry.
        unix_s = self._run.start_unix_s + lease.started_s if self._task.carbon.intensity else 0.0
        figures = self.cached_figures(member.hardware.device, usage, unix_s)
        return SimulatedSession(lease, member, self._run.received, usage, figures, max(busy_s(usage) + lag_s, 1e-6))

    def record_delivered(self, session: SimulatedSession, result: Result, now_s: float) -> None:
        """Enter a session that has delivered. It stays "running" until its update goes into a version or is refused."""
        session.member.usual = session.usage  # green schedules estimate the device's watts from this
        self._run.server_cpu_s += self._world.server.update_cpu_s
        done = {} if self._task.privacy else {"examples": result.progress.examples, "loss": result.progress.loss}
        ending = {"ended_s": now_s, "outcome": "running", "device_outcome": "completed", **done}
        self._record(session, session.usage, session.figures | ending)

    def record_cut_short(self, session: SimulatedSession, end: End, now_s: float) -> str:
        """Enter a session that the engine has ended, at the cost of the work done so far. Return the cause."""
        started_s, detail = session.lease.started_s, end.detail
        after_s = now_s - started_s
        if end.verdict == "timed_out":
            detail = timeout_detail(phase_after(session.usage, after_s), self._task.server.session_timeout_s)
        if end.verdict == "failed":  # training failed, so nothing was uploaded
            after_s = session.usage.download_s + session.usage.compute_s
        usage, logged = cut_short(session.usage, after_s), _ENDINGS.get(end.verdict, "cancelled")
        figures = self._figures(session.member.hardware.device, usage, self._run.start_unix_s + started_s)
        ending = {"ended_s": now_s, "outcome": end.verdict, "detail": detail, "device_outcome": logged}
        self._record(session, usage, figures | ending)
        return detail

    def _record(self, session: SimulatedSession, usage: Usage, columns: dict[str, Any]) -> None:
        """Add a session to the ledger, with the `usage` that it got through and further `columns`."""
        lease, run = session.lease, self._run
        if usage.download_bytes == session.usage.download_bytes:  # the download finished, so the version is cached
            session.member.fetched = lease.version
        if self._world.bundle.manifest.prefix and usage.compute_s:  # even a session that is cut short fills the cache
            member, done = session.member, usage.compute_s / session.usage.compute_s
            member.uncached = member.uncached.after(lease.local, member.data.size, usage.batched, done)
        unix_s, device = run.start_unix_s + lease.started_s, session.member.hardware.device
        usage = usage.without_counts() if self._task.privacy else usage
        run.db.add_ended_session(lease, unix_s, device, usage, **columns)

    def _figures(self, device: Device, usage: Usage, unix_s: float) -> dict[str, Any]:
        return self._run.prices.figures(vars(usage) | {"imputed": False}, device, unix_s)

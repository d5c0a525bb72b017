"""The steps that [privacy] adds to serving a run: counting the fleet, planning, setting terms, and waiting."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from fedwatt_coordinator.algorithms.builtin.private_rounds import OUT_OF_DEVICES
from fedwatt_coordinator.dispatch.notices import READY
from fedwatt_coordinator.engine.events import Committed, Interrupted, Lease
from fedwatt_coordinator.privacy.planning import devices_to_start, wanted_goal
from fedwatt_coordinator.privacy.statement import announce
from fedwatt_coordinator.report.formatting import counted
from fedwatt_coordinator.run.protection import Protection
from fedwatt_coordinator.service.keepers import RemoteKeepers, WaitUntil
from fedwatt_coordinator.service.progress import QUIET_S, log
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_wire.messages import DECLINED, Assign, Stale

# The fleet counts as complete once no new device has checked in for this long, or longer if it is short of the goal.
GATHER_S, SHORT_GATHER_S = 10.0, 30.0


class PrivateServing:
    """Prepares a run with [privacy] for its first session, gives each session its terms, and says what it waits for.

    Attributes:
        keepers: The link to the run's keepers, of which there are none without masking.
        hold: A sentence on why the run stands still, or "" if privacy is not the cause.
    """

    def __init__(
        self, run: ServedRun, protection: Protection, instance: str, now_s: Callable[[], float], wait_until: WaitUntil
    ) -> None:
        self._run, self._protection, self._now_s, self._wait_until = run, protection, now_s, wait_until
        self.keepers, self.hold = RemoteKeepers(run, protection, instance, now_s, wait_until), ""
        self._capable: set[str] = set()
        self._grew_s = self._active_s = now_s()

    def count(self, device: str) -> None:
        """Note a device that could do the task, whether or not it may train now."""
        if device in self._capable:
            return
        self._capable.add(device)
        self._grew_s = self._now_s()
        if (plan := self._protection.plan) and plan.epsilon and len(self._capable) == 2 * plan.devices + 1:
            problem = (
                f"the fleet is now over twice the {counted(plan.devices, 'device')} that the noise was planned for"
            )
            log.warning("%s; a new run with privacy.devices would need less", problem)

    def keep_counting(self) -> None:
        """Note that more devices are on their way, however few of them this task can use."""
        self._grew_s = self._now_s()

    def start(self) -> Committed | None:
        """Prepare the run. If that completes a version which a crash had cut short, return the engine's event."""
        run, protection, state, committed = self._run, self._protection, self._run.private_state, None
        assert state
        if (plan := protection.plan) is None:
            plan = protection.make_plan(protection.settings.devices or self._count_fleet(), protection.settings.keepers)
            if run.parts.mechanism:
                state.restore_noise(run.parts.mechanism.noise, run.latest.version)
        announce(plan, log)
        if plan.terms.masking:
            unmasker = protection.use_keepers(self.keepers.ask, state.set_path)
            if masked := state.committed_set(run.latest.version):
                committed = run.make_version(protection.unmasked_step(masked), ())
            else:  # find a keeper that is missing or will refuse, before any device spends energy
                unmasker.check(run.latest.version + 1)
        protection.rounds.is_paused = False
        return committed

    def with_terms(self, assign: Assign, device: str) -> Assign:
        """Return a training session's assignment with the privacy terms under which `device` is to work."""
        participations = self._protection.rounds.participations_of(device)
        return replace(assign, privacy=self._run.terms, participations=participations, scale=self._protection.scale)

    def stale_notices(self, leases: Iterable[Lease]) -> list[tuple[str, Stale]]:
        """Return what to tell the devices in mid-session of a new version. Only a masked update is weighted by them."""
        if not self._protection.settings.masking:
            return []
        version, scale = self._run.latest.version, self._protection.scale
        return [(lease.device, Stale(lease.session, version - lease.version, scale)) for lease in leases]

    def watch(self, is_stalled: bool, states: Collection[str]) -> Interrupted | None:
        """Bring `hold` up to date, and return the event that ends the run if it has waited in vain.

        The run `is_stalled` if ready devices get no work. `states` are those of the online devices.
        """
        if not is_stalled or self._protection.rounds.is_paused:
            self._active_s = self._now_s()
        self._update_hold()
        return Interrupted(OUT_OF_DEVICES) if self._has_waited_in_vain(states) else None

    def _update_hold(self) -> None:
        """Work out `hold`, and log it when it changes."""
        now_s, plan, hold = self._now_s(), self._protection.plan, ""
        if silent := self.keepers.silent:
            hold = f"Waiting for the keeper {silent[0]}; the run goes on once its `fedwatt keeper` answers."
        elif plan is None:
            hold = (
                f"Counting the devices for [privacy], until at least {devices_to_start(self._run.task):,} have checked "
                f"in and no more come for {self._gather_s:g} s; privacy.devices would state their number."
            )
            if self._run.budget and self._run.budget.refused:
                hold += " Some do not count, as this run would take them past the fleet's total epsilon."
        elif now_s - self._active_s > QUIET_S:
            version = self._run.latest.version
            hold = (
                f"Version {version + 1} waits for more of the {counted(plan.devices, 'device')} that it was planned "
                f"for. It needs {counted(plan.min_devices, 'update')}, and each online device has given one, is held "
                "back by the limits on participation, or is idle or declines, as the dashboard shows."
            )
            if version:
                hold += f" To end the run here, stop it, and serve it again with stop.max_versions = {version}."
        if hold and hold != self.hold:
            log.info("%s", hold)
        self.hold = hold

    def _has_waited_in_vain(self, states: Collection[str]) -> bool:
        """Return whether to end a run whose missing devices seem gone for good.

        It waits as long again as it had run, and at least `session_timeout_s`. It never gives up while an online device
        is only idle, or while a fleet whose size the task states is not all online.
        """
        # `QUIET_S` lets a round with enough updates close first, which it does after `session_timeout_s`.
        patience_s = max(self._run.task.server.session_timeout_s + QUIET_S, self._active_s)
        if self._now_s() - self._active_s < patience_s:
            return False
        is_known = (state == READY or state.startswith((f"idle: {DECLINED}", "lacks ")) for state in states)
        return len(states) >= (self._protection.settings.devices or 0) and all(is_known)

    @property
    def _gather_s(self) -> float:
        return GATHER_S if len(self._capable) >= wanted_goal(self._run.task) else SHORT_GATHER_S

    def _count_fleet(self) -> int:
        """Wait for the devices to check in, and return their number.

        Enrolled devices that stay away are left out. Too low a count only costs noise, whereas with too high a count
        the limits would leave rounds that nobody may fill.
        """
        needed = devices_to_start(self._run.task)
        self._wait_until(lambda: len(self._capable) >= needed and self._now_s() - self._grew_s >= self._gather_s)
        return len(self._capable)

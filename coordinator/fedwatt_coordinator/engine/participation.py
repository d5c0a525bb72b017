"""Participation quotas for a green schedule, in which each device may train only in its own daily window.

Without quotas, the devices with the earliest windows would make all of the run's versions, and the model would never
see the others' data.
"""

from collections.abc import Sequence

ROUNDING = 1e-9  # allows for floating-point error when sums of fractions are compared


class ParticipationQuota:
    """Each day, every device may make an equal share of the versions that are left.

    Participation is counted in versions: one of five updates that make a version counts as a fifth.
    """

    def __init__(self) -> None:
        self._days = self._devices = 0  # the days that have begun, and the devices that share today's versions
        self._versions_left = 0.0  # the versions that the devices still within their quota share between them
        self._made: dict[str, float] = {}  # each device's participation today, in versions
        self._over_quota: set[str] = set()

    @property
    def has_covered_fleet(self) -> bool:
        """Whether every device has trained, or has had a day in which to."""
        return self._days > 1 or len(self._made) >= self._devices

    def plan(self, devices: int, versions_left: int, is_new_day: bool) -> None:
        """Set the number of devices that share today's versions.

        A new day resets the counts, and shares out `versions_left`, the versions that the run has yet to make. Within a
        day, that argument is ignored.
        """
        if is_new_day:
            self._days, self._versions_left, self._made, self._over_quota = self._days + 1, versions_left, {}, set()
        self._devices = devices

    def add(self, devices: Sequence[str], versions: float) -> None:
        """Credit each of the `devices` with the fraction `versions` of a version, and mark those now at their quota."""
        for device in devices:
            self._made[device] = self._made.get(device, 0) + versions
            if device in self._over_quota:
                self._versions_left -= versions
        quota = self._versions_left / max(self._devices - len(self._over_quota), 1)
        # While some devices have not trained yet, a device stops as soon as one more update would take it past the
        # quota. That leaves something for the others.
        margin = versions - ROUNDING if len(self._made) < self._devices else ROUNDING
        for device in devices:
            if device not in self._over_quota and self._made[device] + margin >= quota:
                self._over_quota.add(device)
                self._versions_left -= self._made[device]

    def take_back(self, device: str, versions: float) -> None:
        """Undo the credit for an update that did not enter its version after all."""
        if device not in self._made:  # a new day has begun since
            return
        if device in self._over_quota:
            self._over_quota.remove(device)
            self._versions_left += self._made[device]
        self._made[device] -= versions
        if self._made[device] < ROUNDING:
            del self._made[device]

    def allows(self, device: str, is_target_met: bool) -> bool:
        """Return whether the device may train.

        Normally it may until it has used its quota. `is_target_met` says that the model has reached the task's
        `stop.target`. If so, on the first day, only the devices that have not trained yet may train, while there are
        any. Once all devices have used their quotas, any may, so that the run can finish.
        """
        if len(self._over_quota) >= self._devices:
            return True
        return device not in (self._made if is_target_met and not self.has_covered_fleet else self._over_quota)

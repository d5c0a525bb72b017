"""The limits on how often a device takes part in a run, on which differential privacy rests."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fedwatt_wire.privacy import Mechanism


@dataclass
class Participations:
    """For each device, how many versions its updates have entered, and the last of those.

    What counts is the version that an update enters, not the one that it was trained from. So the same limits serve
    synchronous and asynchronous runs, and an update that is discarded costs nothing.
    """

    counts: dict[str, int] = field(default_factory=dict)
    last_versions: dict[str, int] = field(default_factory=dict)

    def obstacle(self, device: str, version: int, mechanism: Mechanism | None) -> str:
        """Return why the device may not enter `version`, or "" if it may. Without a `mechanism`, it may enter once."""
        if device not in self.counts:
            return ""
        if mechanism and self.counts[device] >= mechanism.max_participations:
            return f"it has taken part {self.counts[device]} times, which is the limit"
        if version - self.last_versions[device] < (mechanism.min_separation if mechanism else 1):
            return f"it took part in version {self.last_versions[device]}, which is too recent"
        return ""

    def held_back(self, version: int, mechanism: Mechanism | None) -> set[str]:
        """Return the devices that may not enter `version`."""
        return {device for device in self.counts if self.obstacle(device, version, mechanism)}

    def add(self, devices: Iterable[str], version: int) -> None:
        for device in devices:
            self.counts[device] = self.counts.get(device, 0) + 1
            self.last_versions[device] = version

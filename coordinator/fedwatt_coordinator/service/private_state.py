"""What a served run with [privacy] must keep across restarts, beside its database: its noise and its committed set.

The noise buffers reveal the noise, and users share run folders. So the buffers are kept in the user's state folder,
under the run's name. That also shows when a run folder has been replaced by an older copy.
"""

import logging
from pathlib import Path

from fedwatt_agent.cli.options import default_state_root
from fedwatt_coordinator.privacy.noise import CorrelatedNoise
from fedwatt_coordinator.privacy.noise_store import NoiseStore
from fedwatt_coordinator.run.unmasking import SET_FILE, MaskedSet
from fedwatt_wire import FedwattError
from fedwatt_wire.topics import check_name

log = logging.getLogger(__name__)

RESTORED_FILE = "restored"  # in the folder of a run from a backup, until it goes on


class PrivateState:
    """The state of the run called `run_id`, whose folder is `folder`."""

    def __init__(self, folder: Path, run_id: str) -> None:
        self._folder, self.set_path = folder, folder / SET_FILE
        self._store = NoiseStore(default_state_root() / "_noise" / check_name("the run's id", run_id))
        self._noise: CorrelatedNoise | None = None  # set if the coordinator adds the noise

    def mark_restored(self) -> None:
        """Note that the run comes from a backup, so that it goes on only where its noise shows it to be the latest."""
        (self._folder / RESTORED_FILE).touch()

    def obstacle(self, version: int) -> str:
        """Return why going on from `version` could spend the budget a second time, with the fix, or "" if it cannot."""
        stored = self._store.versions()
        if version in stored:
            return ""
        if max(stored, default=0) > version:
            return (
                f"it is at version {version}, but this run has reached version {min(stored)}; going on from an older "
                "copy would spend the privacy budget twice, so restore the latest one"
            )
        if (self._folder / RESTORED_FILE).exists():
            return (
                f"it was restored at version {version}, and would spend the privacy budget twice if the original went "
                f"further; stop that, and move its {self._store.folder} to this machine, or submit a new task"
            )
        return ""

    def refuse_older_copy(self, version: int) -> None:
        """Raise if there is an `obstacle`."""
        if obstacle := self.obstacle(version):
            raise FedwattError(f"{self._folder}: {obstacle}")
        (self._folder / RESTORED_FILE).unlink(missing_ok=True)

    def restore_noise(self, noise: CorrelatedNoise, version: int, *, had_finished: bool = False) -> None:
        """Take charge of the run's `noise`, and give it the buffers that it had at `version`."""
        self._noise = noise
        if not self._store.read_into(noise.buffers, version):
            if version and not had_finished:
                log.warning(
                    "%s lacks this run's noise buffers, so they start afresh; the guarantee holds, at some accuracy",
                    self._store.folder,
                )
            self._store.write(version, None)
        self._store.keep_only(version)

    def committed_set(self, version: int) -> MaskedSet | None:
        """Return the set that was committed for the version after `version`, if there is one."""
        masked = MaskedSet.read(self.set_path) if self.set_path.exists() else None
        return masked if masked and masked.request.version == version + 1 else None

    def prepare_commit(self, version: int) -> None:
        """Store the buffers of a version that is about to commit."""
        if self._noise:
            self._store.write(version, self._noise.buffers)

    def finish_commit(self, version: int) -> None:
        """Delete what was needed only until `version` had committed."""
        self.set_path.unlink(missing_ok=True)
        if self._noise:
            self._store.keep_only(version)

    def erase_noise(self, version: int) -> None:
        """Erase the buffers of a run that has finished at `version`."""
        if self._noise:
            self._store.write(version, None)

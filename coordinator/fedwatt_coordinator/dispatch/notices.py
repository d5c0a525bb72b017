"""What a task tells the dispatcher of itself, and what the dispatcher tells a task."""

from dataclasses import dataclass

from fedwatt_wire import capabilities
from fedwatt_wire.link import Received
from fedwatt_wire.messages import DEFAULT_DATASET, Hello

# States of a device, as the dashboard shows them. A revoked device has lost its certificate, and a window is the part
# of the day in which a green schedule lets a device train.
READY, OFFLINE, REVOKED, OUTSIDE_WINDOW = "ready", "offline", "revoked", "outside its window"
STOPPED = "stopped"  # the `idle` of a browser's last `Hello`, after which it takes no assignment


@dataclass(frozen=True)
class Interest:
    """Which devices a task wants.

    Attributes:
        run: The id of the task's run.
        name: The task's name in a service, or None under `serve`.
        priority: Of the tasks that wait for a device, the one with the highest gets it.
        dataset: A device must hold this dataset, have all of `tags`, and have the capabilities in `requires`.
        needs: The capabilities that the task's training takes, as `capabilities.missing` names them. A device that
            lacks one is still shown to the task, as it may be able to use the final model.
        keepers: The names of the task's mask keepers, which use a device's topics but never check in.
        is_scheduled: Whether devices train only in their windows of a green schedule.
    """

    run: str
    name: str | None = None
    priority: int = 0
    dataset: str = DEFAULT_DATASET
    tags: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    keepers: tuple[str, ...] = ()
    is_scheduled: bool = False

    def mismatch(self, hello: Hello) -> str:
        """Return what a device must have to be one of this task's, such as "the tag lab", or "" if it is one."""
        if self.dataset not in hello.datasets:
            return "data without a name" if self.dataset == DEFAULT_DATASET else f"the dataset {self.dataset}"
        missing = [f"the tag {tag}" for tag in self.tags if tag not in hello.tags]
        return ", ".join(missing + capabilities.lacking(hello.capabilities, self.requires))


@dataclass(frozen=True, slots=True)
class Left:
    """A device is no longer there for the task, with `state` as the reason. It was last heard `silent_s` ago.

    While its name `is_contested`, a new agent waits to take that over, so the device may be back in a moment. One
    that `is_unanswered` has not answered a probe, so no session of its should be waited for unless that has begun.
    """

    device: str
    state: str = OFFLINE
    silent_s: float = 0.0
    is_contested: bool = False
    is_unanswered: bool = False


@dataclass(frozen=True, slots=True)
class Restarted:
    """A new agent process has taken over a device's name."""

    device: str


@dataclass(frozen=True, slots=True)
class Turn:
    """A device that the task waited for is free. The task must reserve it, keep it, or pass it on."""

    device: str


Notice = Received | Left | Restarted | Turn

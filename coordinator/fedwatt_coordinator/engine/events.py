"""The events that a driver gives the engine, and the actions that the engine returns.

A driver is the code that connects the engine to a fleet: the MQTT service, or the simulator.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from fedwatt_coordinator.algorithms import Update
from fedwatt_wire.messages import LocalConfig

# The ways in which a session can end without contributing to a version. "discarded" means that its round or the run
# closed without it, or that it became too stale. "failed" means that the device could not train, "dropped" that a
# training condition ceased to hold or the agent stopped, and "interrupted" that the coordinator stopped.
Verdict = Literal["discarded", "timed_out", "rejected", "failed", "dropped", "interrupted"]
UNANSWERED = "it did not answer its assignment"
FAILURES = ("rejected", "failed", "dropped", "timed_out")  # the verdicts that show a fault of the device or its link


@dataclass(frozen=True)
class Lease:
    """A device's permission to train from one version until a deadline. Each lease is one session.

    Attributes:
        local: The settings for the device's local training.
        residual_of: With compressed uploads, a device keeps each update's quantisation error (the residual) and adds it
            to its next update. This names the earlier session whose residual is to be added, if any.
        only_scores: Whether the device only scores the version on its held-out rows, and does not train.
    """

    session: str
    device: str
    version: int
    seed: int
    started_s: float
    deadline_s: float
    local: LocalConfig = field(default_factory=LocalConfig)
    residual_of: str | None = None
    only_scores: bool = False


# Events


@dataclass(frozen=True)
class CheckedIn:
    """The device is online and able to train."""

    device: str


@dataclass(frozen=True)
class Left:
    """The device is offline, or cannot train now. A session that it is in keeps its lease."""

    device: str


@dataclass(frozen=True)
class Restarted:
    """A new agent process has taken over the device's name."""

    device: str


@dataclass(frozen=True)
class Freed:
    """A device that another task had is free for this one."""

    device: str


@dataclass(frozen=True)
class Delivered:
    """A session's update has arrived whole, and has passed the checks."""

    update: Update


@dataclass(frozen=True)
class Failed:
    """A session has ended without an update."""

    session: str
    verdict: Verdict
    detail: str


@dataclass(frozen=True)
class Unanswered:
    """A session's device had gone before its assignment came."""

    session: str


@dataclass(frozen=True)
class Gathering:
    """Many more devices are about to check in, so a first round that is short of them should wait."""


@dataclass(frozen=True)
class Committed:
    """A version is stored and scored. This is the first event of a run, and the answer to `Aggregate`.

    Attributes:
        version: The latest version. If every update was rejected, it is the same as before.
        metrics: The scores that became known with it.
        awaits_scores: Whether devices have yet to score the version on their held-out rows.
        suspects: The devices whose updates were rejected.
        stop_reason: Set if a callback asks to stop the run.
        unused: The device of each update that was left out through no fault of its own, as when its aggregator died.
    """

    version: int
    metrics: Mapping[str, float | None]
    awaits_scores: bool = False
    suspects: tuple[str, ...] = ()
    stop_reason: str | None = None
    unused: tuple[str, ...] = ()


@dataclass(frozen=True)
class Planned:
    """News from a green schedule: `devices` is how many have a training window for today, or are planning one.

    `is_new_day` is true for the first such news of a day. It resets the count of the versions that each device made.
    """

    devices: int
    is_new_day: bool


@dataclass(frozen=True)
class Tick:
    """Time has passed, and the run has emitted `co2e_g` so far.

    The engine starts sessions only on a tick. So a driver sends one after other events, and at `Engine.wake_s`.
    `room` is the most sessions that the driver could serve on top of those that are open, if there is a limit.
    """

    co2e_g: float
    room: int | None = None


@dataclass(frozen=True)
class Interrupted:
    """The driver ends the run. With a `reason` the run counts as finished, and without one it can be resumed."""

    reason: str | None = None


# Actions


@dataclass(frozen=True)
class Start:
    """Have the device begin this session."""

    lease: Lease


@dataclass(frozen=True)
class Release:
    """Tell the device that its update has arrived. Keep the update for `Aggregate`, unless an `End` follows."""

    lease: Lease


@dataclass(frozen=True)
class End:
    """The session will not contribute to the model. Its device is backed off for `backoff_s`."""

    lease: Lease
    verdict: Verdict
    detail: str = ""
    backoff_s: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class Aggregate:
    """Make a version from these updates, and answer with `Committed`.

    `online_devices` is how many devices were ready to train when the round closed. Parts read it from their context.
    """

    updates: tuple[Update, ...]
    online_devices: int = field(default=1, compare=False)


@dataclass(frozen=True)
class AddScores:
    """Record the scores of these sessions, which only scored the last version."""

    updates: tuple[Update, ...]


@dataclass(frozen=True)
class Finish:
    """The run is over. `reason` is the stop rule that was met, or None if the run was interrupted."""

    reason: str | None


FleetEvent = CheckedIn | Left | Restarted | Freed | Gathering
Event = FleetEvent | Delivered | Failed | Unanswered | Committed | Planned | Tick | Interrupted
Action = Start | Release | End | Aggregate | AddScores | Finish

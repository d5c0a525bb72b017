"""The values that parts are given: an update, the open round, the devices to select from, and a version."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from typing import Any

import numpy as np

from fedwatt_wire import FedwattError
from fedwatt_wire.blocks import blocks_of
from fedwatt_wire.keepers import Entry
from fedwatt_wire.manifest import Array
from fedwatt_wire.messages import Score

Tensors = Mapping[str, Array]  # by the tensor's name
Norms = tuple[float, float, float]  # of the parameters, the floating-point buffers and the integer buffers


def squared_norm(array: Array) -> float:
    """Return the sum of the squares, or infinity if a value is not finite or the sum would overflow float32."""
    total = 0.0
    for values in blocks_of(array):  # a longer float32 sum would lose accuracy
        block = values.ravel() if values.dtype == np.float32 else values.astype(np.float64)
        total += float(np.einsum("i,i", block, block))  # a dot product that does not warn of overflow
    return total if total < 1e38 else math.inf


@dataclass(frozen=True)
class Update:
    """The result of one device's training session. It is immutable: its methods return a changed copy.

    Attributes:
        session: The session's name, which is unique in the run.
        device: The device's name.
        examples: The number of distinct examples that the device trained on.
        loss: Its mean training loss, or None if that is not known.
        steps: The number of local training steps.
        rows: The number of training examples that the device has, whether or not it used them all.
        stepping_s: The time that the training steps took, without loading and transfers.
        score: How the downloaded weights did on the device's held-out rows, if the task sets `local.holdout`.
        norms: The L2 norms of the changes that it sent: to the parameters, to floating-point buffers such as
            BatchNorm's statistics, and to integer buffers.
        staleness: The number of versions that were made while it trained.
        weight: Its share of the version. The weights that an aggregator is given for one version sum to 1.
        scale: The factor by which transforms have multiplied its change. `delta` and `norm` include it.
        has_buffers: Whether its changes to the buffers count.
        rejection: Why the update is left out of the version. It is empty unless the update was rejected.
        intervention: A note for the report on what the coordinator did to the update, such as shrinking it.
        entry: Under `privacy.masking`, its ticket for the keepers.
        read_unscaled: Reads the name and change of one parameter at a time, before `scale`. It takes less memory than
            `delta`, but its arrays must be neither changed nor kept.
    """

    session: str
    device: str
    examples: int
    loss: float | None
    steps: int = 1
    rows: int = 0
    stepping_s: float = 0.0
    score: Score | None = None
    norms: Norms = (0.0, 0.0, 0.0)
    staleness: int = 0
    weight: float = 1.0
    scale: float = 1.0
    # The outlier guard clears `has_buffers` to keep a suspect update out of the new buffers.
    has_buffers: bool = True
    rejection: str = ""
    intervention: str = ""
    entry: Entry | None = field(default=None, repr=False)
    read_unscaled: Callable[[], Iterable[tuple[str, Array]]] = field(default=tuple, repr=False, compare=False)

    def __deepcopy__(self, _memo: object) -> "Update":
        """Make a shallow copy. A deep one would copy the whole run, through `read_unscaled`."""
        return copy(self)

    @cached_property
    def delta(self) -> dict[str, Array]:
        """The change to each trainable parameter, by name. It is read on first use, and is then yours to keep."""
        return {name: np.asarray(change * np.float32(self.scale)) for name, change in self.read_unscaled()}

    @property
    def norm(self) -> float:
        """The L2 norm of `delta`, which is known without reading it."""
        return abs(self.scale) * self.norms[0]

    def scaled(self, factor: float) -> "Update":
        """Return the update with its delta multiplied by `factor`. Unless `delta` was read, nothing is copied."""
        edited = self.with_edits()
        return edited if factor == 1 else replace(edited, scale=edited.scale * factor)

    def with_delta(self, delta: Tensors) -> "Update":
        """Return the update with another delta, which has an array for every parameter."""
        shapes = {name: change.shape for name, change in self.read_unscaled()}
        delta = {name: np.asarray(delta.get(name, ()), np.float32) for name in shapes}
        if wrong := [name for name, shape in shapes.items() if delta[name].shape != shape]:
            raise FedwattError(f"an update's new delta needs an array of shape {shapes[wrong[0]]} for {wrong[0]}")
        norm = sum(map(squared_norm, delta.values())) ** 0.5
        return replace(self, read_unscaled=delta.items, scale=1.0, norms=(norm, *self.norms[1:]))

    def with_edits(self) -> "Update":
        """Return the update with any changes that were made in place to its `delta`, which a copy would lose."""
        # `delta` is a cached property, so it is in `vars` only once somebody has read it.
        return self.with_delta(self.delta) if "delta" in vars(self) else self

    def with_note(self, note: str) -> "Update":
        """Return the update with a note, which the log and the report show as an intervention."""
        return replace(self.with_edits(), intervention=f"{self.intervention}; {note}" if self.intervention else note)

    def rejected(self, reason: str) -> "Update":
        """Return the update marked to be left out. Its session ends as rejected, and its device is backed off."""
        return replace(self, rejection=reason)


@dataclass
class Round:
    """The work towards the next version.

    Attributes:
        deadline_s: When the round closes at the latest, on the run's clock.
        started: How many sessions each device has begun in this round.
        updates: The updates that have arrived.
        longest_session_s: The duration of the slowest session among those updates.
        last_update_s: When the last of them joined the round.
    """

    deadline_s: float
    started: Counter[str] = field(default_factory=Counter)
    updates: list[Update] = field(default_factory=list)
    longest_session_s: float = 0.0
    last_update_s: float = 0.0


class Candidates(Sequence[str]):
    """The names of the devices that could start a session now, in alphabetical order."""

    def __init__(self, online: Sequence[str], is_free: Callable[[str], bool]) -> None:
        self._online, self._is_free = online, is_free

    @cached_property
    def _names(self) -> list[str]:
        return list(filter(self._is_free, self._online))

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: Any) -> Any:
        return self._names[index]

    def sample(self, count: int, rng: Random) -> list[str]:
        """Return up to `count` names at random.

        In a large fleet most devices are free, so trying a few at random is far quicker than listing all of them.
        """
        drawn: dict[str, None] = {}  # a set that keeps its order
        # Give up after 20 tries for each name, or once listing all the free devices would be about as quick.
        for _ in range(min(20 * count, len(self._online) // 2)):
            device = rng.choice(self._online)
            if self._is_free(device):
                drawn[device] = None
                if len(drawn) == count:
                    return list(drawn)
        rest = [device for device in self._names if device not in drawn]
        return [*drawn, *rng.sample(rest, min(count - len(drawn), len(rest)))]


@dataclass(frozen=True)
class Version:
    """One state of the global model, as the run records it.

    Attributes:
        version: Its number. Version 0 has the bundle's initial weights.
        sha256: The hash of its weights.
        optimizer_sha256: The hash of the arrays in the state of all parts, of which the server optimiser is the usual
            one. It is "" if no arrays are stored.
        elapsed_s: When it was made, in seconds on the run's clock. That clock stands still while a served run is
            stopped, and is virtual in a simulation.
        server_cpu_s: The coordinator's CPU time until then.
        co2e_g: The run's emissions until then. A served run leaves out sessions whose usage records had not yet come.
        updates: The number of updates that made it.
        examples: The total number of examples that those updates were trained on.
        train_loss: The mean of their training losses, weighted by their examples.
        metrics: Its scores on held-out data, by name. It is empty if the version was not scored, and a score that is
            not finite is None.
    """

    version: int
    sha256: str
    optimizer_sha256: str
    elapsed_s: float
    server_cpu_s: float
    co2e_g: float
    updates: int
    examples: float
    train_loss: float | None
    metrics: Mapping[str, float | None]

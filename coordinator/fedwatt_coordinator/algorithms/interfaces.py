"""The kinds of part, in the order in which they act on a version.

RoundPolicy        how many devices train, and when their updates make a version
Selector           which devices train
(DeviceTransform)  changes an update on the device; it is in `fedwatt_agent.training.transforms`
ServerTransform    changes or rejects updates on the coordinator
Weighting          how much each update counts
Aggregator         combines the updates into one delta
ServerOptimizer    turns that delta into a step of the global model
Metric             scores the new version
Callback           sees the version, and may stop the run

Every part here inherits `context`, its view of the run, and `state`, a dict that is saved with each version and put
back when the run resumes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Sequence
from random import Random
from typing import Any

from fedwatt_coordinator.algorithms.part import Part
from fedwatt_coordinator.algorithms.records import Candidates, Round, Tensors, Update, Version
from fedwatt_wire.manifest import Array
from fedwatt_wire.messages import Score


class RoundPolicy(Part, ABC):
    """Decides how many devices train, and when their updates make a version. Chosen by `server.mode`.

    A round opens with its first session or update. Times are seconds on the run's clock.

    Attributes:
        max_duration_s: A round closes this long after it opened, with the updates that it has.
        max_staleness: How many versions a session may fall behind before it is stopped. With 0, closing a round stops
            every session.
        buffer_size: Set this if every version takes the same number of updates, as in FedBuff. Updates then count
            equally by default, and one that is rejected does not make the others count for more.
    """

    max_duration_s: float = math.inf
    max_staleness: int = 0
    buffer_size: int | None = None

    @abstractmethod
    def vacancies(self, round: Round, working: int, now_s: float) -> int:
        """Return how many more devices should start now. `working` counts those that are online and in a session."""

    @abstractmethod
    def is_full(self, round: Round) -> bool:
        """Return whether the round closes now. This is asked whenever an update arrives."""

    def is_exhausted(self, round: Round, backed_off: Iterable[str]) -> bool:
        """Return whether to close a round that is not full. This is asked while no session is under way.

        `backed_off` names the devices that are online, but must wait after a failure.
        """
        return False

    def idle_deadline_s(self, round: Round) -> float:
        """Return when to close a round that is not full, if by then no session is under way. By default, never."""
        return math.inf

    def excluded(self, round: Round) -> Container[str]:
        """Return the devices that may not start now, besides those that are in a session."""
        return ()


class Selector(Part, ABC):
    """Chooses which devices train. Chosen by `server.selector`.

    Attributes:
        needs_enough_candidates: Set it to False if `select` copes with a `count` above the number of candidates, which
            may be 0. That spares the coordinator from counting them, which is slow in a large fleet.
    """

    needs_enough_candidates = True

    @abstractmethod
    def select(self, candidates: Candidates, count: int, rng: Random) -> Iterable[str]:
        """Return the names of up to `count` of the `candidates`. Use `rng`, so that the task's seed fixes the result.

        By default there are at least `count` candidates, and at least one. If you return fewer, you are soon asked
        again. This must be quick, as the coordinator waits for it.
        """

    def observe(self, updates: Sequence[Update]) -> None:
        """Learn from the updates that are making a version, such as their devices' losses."""


class ServerTransform(Part):
    """Changes or rejects updates before weighting, or changes their aggregate. Listed in `server.transforms`."""

    def apply(self, updates: list[Update]) -> Iterable[Update]:
        """Return a version's updates as they should count. See `Update.scaled`, `with_delta` and `rejected`."""
        return updates

    def apply_to_aggregate(self, delta: dict[str, Array]) -> Tensors:
        """Return the aggregator's result as the server optimiser should get it, for instance with noise added."""
        return delta


class Weighting(Part, ABC):
    """Decides how much each update counts. Chosen by `server.weighting`."""

    @abstractmethod
    def weight(self, update: Update) -> float:
        """Return a number from 0 up. The numbers of a version's updates are then divided by their sum."""


class Aggregator(Part, ABC):
    """Combines the updates of a version into one delta. Chosen by `server.aggregator`.

    It gets the updates one at a time, in order of device name, so that it need not hold them all in memory.

    Attributes:
        is_robust: Set this for a rule that relies on most devices being honest. Updates then count equally by default,
            and in async mode a device adds only one to each version.
    """

    is_robust: bool = False

    @abstractmethod
    def add(self, update: Update) -> None:
        """Take in one update. It has `device`, `weight`, and `delta`, which maps each parameter's name to an array."""

    @abstractmethod
    def result(self) -> Tensors:
        """Return the combined delta by parameter name. The next version starts afresh.

        Empty the attributes that `add` has filled. If you empty none of them, that is done for you, with a warning.
        Keep whatever must last across versions in `state`.
        """

    def for_buffers(self) -> "Aggregator | None":
        """Return a new aggregator for buffers, such as BatchNorm's statistics, or None for their weighted mean."""
        return None


class ServerOptimizer(Part, ABC):
    """Turns the aggregated delta into a step of the global model. Chosen by `server.optimizer`."""

    @abstractmethod
    def step(self, name: str, delta: Array) -> Array:
        """Return what to add to one parameter. `delta` is in float64, and points downhill like a negative gradient."""


class Metric(Part, ABC):
    """A score of each version on held-out data. Listed in `metrics`. Define `add` or `add_score`, and `result`.

    Attributes:
        name: Its name in reports and in `stop.metric`. By default it is the class's name in lower case.
    """

    name: str = ""

    def add(self, outputs: Any, targets: Array) -> None:
        """Take in a batch of `eval_data`: the model's output (an array, or a tuple of several), and the labels."""

    def add_score(self, score: Score) -> None:
        """Take in the loss and label counts of some rows: of all `eval_data`, or of one device's held-out rows."""

    @abstractmethod
    def result(self) -> float | None:
        """Return the metric of all that was added, and empty what was collected, ready for the next version."""


class Callback(Part, ABC):
    """Sees each version, and may stop the run. Listed in `callbacks`. Without `state`, a plain function will do."""

    @abstractmethod
    def __call__(self, version: Version) -> bool | None:
        """Return True to stop the run.

        It is called once a version's metrics are known, starting with the version from which the run starts or resumes.
        """

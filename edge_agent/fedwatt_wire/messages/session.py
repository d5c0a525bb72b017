"""The messages of one session, from its assignment to the receipt for its usage record."""

from dataclasses import dataclass

from fedwatt_wire.messages.chunks import Blob
from fedwatt_wire.messages.hardware import Device, UnpricedDevice
from fedwatt_wire.messages.names import DEFAULT_DATASET, Name
from fedwatt_wire.messages.recipe import Compression, LocalConfig, Personalisation
from fedwatt_wire.messages.results import Ending, PersonalScores, Score, Usage
from fedwatt_wire.privacy import Scale, Terms, Ticket
from fedwatt_wire.schema import Amount, Count, PositiveAmount, Text, omit_if_default
from fedwatt_wire.statistics import Statistic

SNAPSHOT_EVERY_S = 3.0  # how often a device stores its running session's usage record, and repeats its offer


@dataclass(frozen=True)
class Assign:
    """The coordinator gives a device a session: train this `version` of the weights within `lease_s` seconds.

    `recipe` is the local training config, and `transforms` names the device transforms to apply to the delta, in order.
    For error feedback, `residual_of` names the earlier session whose rounding errors are to be added to the delta. With
    `only_scores`, the device scores its held-out rows and does not train.

    The broker delivers this message to any agent with the device's name. If `instance` is set, only the agent that
    sent that token in its `Hello` may take the session.

    With `final`, the session is a delivery: the run has ended, and the device keeps these weights under that tag.

    With `privacy`, the device protects its update as those terms say, and sends no other figure from its data.
    `participations` is the number of versions that its updates have entered so far. `scale` replaces that of masking
    without noise. `max_epsilon` is the fleet's limit on each device's total over all runs.

    The device uses only the `dataset` of that name. `task` is the task's name in a fleet service, which its repeats
    share.
    """

    run: Name
    session: Name
    version: Count
    manifest: Blob
    weights: Blob
    recipe: LocalConfig
    seed: Count
    lease_s: PositiveAmount
    compression: Compression = Compression()  # noqa: RUF009 (it is frozen)
    residual_of: Name | None = None
    only_scores: bool = False
    instance: Name | None = None
    transforms: tuple[Name, ...] = ()
    statistics: tuple[Statistic, ...] = ()  # what to add to the score of the held-out rows
    final: Name | None = None
    personal: Personalisation | None = None  # set if the task has a [personal] table
    privacy: Terms | None = None
    participations: Count | None = None
    scale: Scale | None = None
    dataset: Name = DEFAULT_DATASET
    task: Name | None = None
    max_epsilon: PositiveAmount | None = None

    @property
    def uses_data(self) -> bool:
        """Whether the device works on its data, which it does only under its training conditions."""
        return not self.final or bool(self.personal and self.personal.uses_data)


omit_if_default(
    Assign,
    *("statistics", "final", "transforms", "personal", "dataset", "task"),
    *("privacy", "participations", "scale", "max_epsilon"),
)


@dataclass(frozen=True)
class Offer:
    """A device has finished training, and has a delta for the coordinator to download.

    The device has `rows` training rows, of which it used `examples`. `loss` is the mean over its steps, which took
    `stepping_s` in all. `score` is how the received weights did on its held-out rows, before training.
    """

    session: Name
    delta: Blob
    examples: Count = 0
    steps: Count = 0
    loss: float | None = None
    rows: Count = 0
    stepping_s: Amount = 0.0
    score: Score | None = None
    personal: PersonalScores | None = None  # only for the final model
    ticket: Ticket | None = None  # only for a masked delta


omit_if_default(Offer, "personal", "ticket")


@dataclass(frozen=True)
class Stale:
    """The coordinator has made `staleness` versions since a masked session began.

    A device weights its own update before it masks it, and so must be told. `scale` is as in `Assign`.
    """

    session: Name
    staleness: Count
    scale: Scale | None = None


@dataclass(frozen=True)
class Release:
    """The coordinator ends a session. `verdict` is "received" if the delta arrived and passed the checks."""

    session: Name
    verdict: Name
    detail: Text = ""


@dataclass(frozen=True)
class Log:
    """A device's usage record for a finished session."""

    run: Name
    session: Name
    device: Device | UnpricedDevice
    usage: Usage
    outcome: Ending
    detail: Text = ""


@dataclass(frozen=True)
class Receipt:
    """The coordinator has stored a session's `Log`, so the device may delete its copy.

    An `UnpricedDevice` is also told what the session cost, and whether its processor's watts were imputed.
    """

    session: Name
    energy_j: float | None = None
    co2e_g: float | None = None
    is_imputed: bool | None = None


omit_if_default(Receipt, "energy_j", "co2e_g", "is_imputed")

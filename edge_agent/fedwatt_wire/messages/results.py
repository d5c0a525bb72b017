"""What a device reports about a session: its scores, and what it used."""

from dataclasses import dataclass, replace
from typing import Literal

from fedwatt_wire.schema import Amount, Count, SchemaError, Text, omit_if_default
from fedwatt_wire.statistics import ClassCounts, ErrorSums

MAX_TRANSFER_GAP_S = 20.0  # the time of one chunk at 50 kbit/s; a longer gap means that the transfer paused
RADIO_TAIL_S = 0.5  # how long a radio stays powered after its last packet
# How a session ended, as the device saw it. "dropped" means that the device gave up, for example when it was unplugged.
# "died" means that the agent was killed.
Ending = Literal["completed", "cancelled", "timed_out", "failed", "dropped", "died"]


@dataclass(frozen=True)
class Score:
    """How a model did on held-out data: of `count` labels, it predicted `correct` rightly.

    `loss` and the mean `cross_entropy` are None if unknown or not finite. The "parts" of a loss are its intermediate
    values, such as its numerator and denominator. `from_parts` says that the loss was computed from those, as the
    manifest's `scoring` describes; older agents average their batches' losses instead. `parts` holds them if the
    coordinator can combine them across devices.

    `class_counts` and `errors` are set only if one of the task's metrics needs them.
    """

    count: Count = 0
    correct: Count = 0
    loss: float | None = None
    cross_entropy: float | None = None
    from_parts: bool = False
    parts: tuple[float, ...] | None = None
    class_counts: ClassCounts | None = None
    errors: ErrorSums | None = None

    def __post_init__(self) -> None:
        if self.correct > self.count:
            raise SchemaError("has more correct labels than labels")


omit_if_default(Score, "class_counts", "errors")


@dataclass(frozen=True)
class PersonalScores:
    """How the final model did on one device's held-out rows. Each score is None if the device has too few of them.

    `as_received` is that of the global model. `with_local` is with the device's local tensors, if it has any, and
    `fine_tuned` is after fine-tuning, if there was any. `undone` says why the device did not keep that model.
    `lacks_memory` says that it could not train one.
    """

    as_received: Score | None = None
    with_local: Score | None = None
    fine_tuned: Score | None = None
    undone: Literal["diverged", "worse"] | None = None
    lacks_memory: bool = False  # a field of its own, as an earlier coordinator drops an offer with an unknown `undone`


omit_if_default(PersonalScores, "lacks_memory")


@dataclass(frozen=True)
class Usage:
    """The work that a session did, and the time, bytes and energy that it took.

    `examples` counts each row once, and `batched` counts it each time that it is in a batch. `loss` is the mean over
    steps. `stepping_s` is the part of `compute_s` that the training steps took. `prefix_rows` counts the rows that
    those steps took through a frozen prefix, as their features were not cached. It is None without such a cache.

    `waiting_s` is the time in none of download, compute and upload, such as a pause in a transfer. `sensor` names the
    power sensors behind the `measured_` joules, which are None where nothing was measured. `screen_s` is for how long
    the client has kept the screen lit since its previous record, and so includes the time between the sessions.
    """

    download_s: Amount = 0.0
    compute_s: Amount = 0.0
    upload_s: Amount = 0.0
    waiting_s: Amount = 0.0
    cpu_s: Amount = 0.0
    download_bytes: Count = 0
    upload_bytes: Count = 0
    examples: Count = 0
    steps: Count = 0
    batched: Count = 0
    stepping_s: Amount = 0.0
    loss: float | None = None
    runtime: Text = ""
    sensor: Text = ""
    measured_download_j: Amount | None = None
    measured_compute_j: Amount | None = None
    measured_upload_j: Amount | None = None
    prefix_rows: Amount | None = None  # in a simulation it is an expected value, and so no whole number
    screen_s: Amount = 0.0

    def without_counts(self) -> "Usage":
        """Return the usage as it is reported under privacy terms: with no figure that comes from the data."""
        return replace(self, examples=0, steps=0, batched=0, loss=None, prefix_rows=None)


omit_if_default(Usage, "prefix_rows", "screen_s")


def radio_s(gap_s: float) -> float:
    """Return for how many seconds the radio was powered during a gap between two chunks.

    That is all of a short gap. In a long one the transfer had paused, and the radio stayed on only briefly.
    """
    return gap_s if gap_s <= MAX_TRANSFER_GAP_S else RADIO_TAIL_S

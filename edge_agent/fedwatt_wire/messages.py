"""The messages that devices and the coordinator exchange for training. `docs/protocol.md` is the specification.

A session goes like this:

    coordinator                     device
    Call (to all)       ->
                        <-          Hello
    Assign              ->          downloads the files, and trains
                        <-          Offer
    downloads the delta
    Release             ->
                        <-          Log
    Receipt             ->

In a download, the receiver sends `Want` and the sender answers with `Chunk`s. The classes before `Call` are not
messages, but values that messages contain.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from fedwatt_wire.privacy import Scale, Terms, Ticket
from fedwatt_wire.schema import (
    Amount,
    ConflictError,
    Count,
    PositiveAmount,
    PositiveCount,
    Rule,
    SchemaError,
    Sha256,
    Text,
    between,
    choose_by_key,
    matching,
    omit_if_default,
)
from fedwatt_wire.statistics import ClassCounts, ErrorSums, Statistic

CHUNK_BYTES = 120 * 1024  # larger chunks cost less CPU time, but some brokers take no packet over 128 kB
MAX_WANTED_CHUNKS = 32  # in one `Want`
MAX_BLOB_BYTES = 2**32
HELLO_EVERY_S = 20.0
SNAPSHOT_EVERY_S = 3.0  # how often a device stores its running session's usage record, and repeats its offer
MAX_TRANSFER_GAP_S = 20.0  # the time of one chunk at 50 kbit/s; a longer gap means that the transfer paused
RADIO_TAIL_S = 0.5  # how long a radio stays powered after its last packet
DECLINED = "declined: "  # starts the `idle` of a device whose owner rules out the current run
MAX_CAPABILITIES, MAX_CAPABILITY_CHARS = 128, 80

NAME = matching(
    "[A-Za-z0-9][A-Za-z0-9._-]{0,63}", "1 to 64 letters, digits, '.', '_' or '-', starting with a letter or digit"
)
Name = Annotated[str, NAME]
Watts = Annotated[float, Rule("above 0 and at most 10,000", lambda watts: 0 < watts <= 10_000)]
# `Spread` and `Basis` are explained in the docstring of `Power`.
Spread = tuple[Annotated[float, between(0, 1)], Annotated[float, between(1, 100)]]
Country = Annotated[str, matching("[A-Z]{2}", "an ISO 3166 alpha-2 code")]
Threads = Annotated[int, between(1, 1024)]
Basis = Literal["profile", "imputed"]
Encoding = Literal["none", "fp16", "int8"]
Beta = Annotated[float, Rule("from 0 to below 1", lambda beta: 0 <= beta < 1)]
DEFAULT_LR = {"sgd": 0.05, "adamw": 0.001}  # by `LocalConfig.optimizer`
# How a session ended, as the device saw it. "dropped" means that the device gave up, for example when it was unplugged.
# "died" means that the agent was killed.
Ending = Literal["completed", "cancelled", "timed_out", "failed", "dropped", "died"]
_FEW_CHUNKS = Rule(f"at most {MAX_WANTED_CHUNKS} numbers", lambda chunks: len(chunks) <= MAX_WANTED_CHUNKS)
# One rule for the whole list is cheaper to check than a rule for each name, and devices say hello often.
_FEW_SHORT_NAMES = Rule(
    f"at most {MAX_CAPABILITIES} names of at most {MAX_CAPABILITY_CHARS} characters",
    lambda names: len(names) <= MAX_CAPABILITIES and max(map(len, names), default=0) <= MAX_CAPABILITY_CHARS,
)


@dataclass(frozen=True)
class Blob:
    """A reference to a file by its content: its hash and its size."""

    sha256: Sha256
    size_bytes: Annotated[int, between(0, MAX_BLOB_BYTES)]


@dataclass(frozen=True)
class Power:
    """A device's power model, in watts.

    `cpu_w[k]` is the draw with k busy cores. `rx_w` and `tx_w` are the radio's draw while it receives and transmits. A
    basis says whether the figures come from the device's own power profile or are imputed (estimated). A spread is the
    two factors that give the figures' likely range: (0.5, 2) means from half to double.

    `paper_w` is the watts of (CPU, receiving, transmitting) by the formula of Yousefpour et al., "Green Federated
    Learning", which a user may choose instead.
    """

    cpu_w: Annotated[tuple[Watts, ...], Rule("2 to 1,025 values", lambda curve: 2 <= len(curve) <= 1025)]
    rx_w: Watts
    tx_w: Watts
    cpu_basis: Basis
    radio_basis: Basis
    cpu_spread: Spread = (1.0, 1.0)
    radio_spread: Spread = (1.0, 1.0)
    paper_w: tuple[Watts, Watts, Watts] | None = None


@dataclass(frozen=True)
class Standby:
    """What a device draws while it is switched on and idle. `basis` and `spread` are as in `Power`."""

    watts: Watts
    basis: Basis
    spread: Spread = (1.0, 1.0)


@dataclass(frozen=True)
class Device:
    """What a device tells the coordinator about its hardware and location, so that its sessions can be priced.

    `zone` names its electricity grid, where that is smaller than its country.
    """

    model: Text
    country: Country | None
    threads: Threads
    power: Power
    memory_bytes: Count = 0  # 0 if unknown
    zone: Text | None = None
    standby: Standby | None = None


omit_if_default(Device, "zone", "standby")


@dataclass(frozen=True)
class UnpricedDevice:
    """What a client that cannot know its watts, such as a browser, says in place of a `Device`.

    The coordinator looks its `model` up. Without a `country`, that follows from the `time_zone`, such as Europe/Paris.
    """

    model: Text
    country: Country | None
    threads: Threads
    memory_bytes: Count = 0
    zone: Text | None = None
    time_zone: Text | None = None


choose_by_key("power", Device, UnpricedDevice)


@dataclass(frozen=True)
class LocalConfig:
    """How a device trains in one session. Without `steps` it runs `epochs` passes over the data, by default one.

    `proximal_mu` is FedProx's coefficient. `holdout` is the share of its rows that a device scores instead of training
    on. `lr` defaults to 0.05 for SGD and to 0.001 for AdamW, whose `beta1`, `beta2` and `eps` default as in PyTorch.
    `clip_norm` limits the L2 norm of each step's gradient. `flip` mirrors half of the training pictures, and `crop`
    is the largest share of a picture's area that a random crop cuts away.

    The coordinator applies `lr_schedule` and `warmup_versions` itself, and sends each session the resulting `lr`. Every
    other key is also a capability; see `fedwatt_wire.capabilities` before adding one.
    """

    batch_size: PositiveCount = 32
    steps: PositiveCount | None = None
    epochs: PositiveCount | None = None
    lr: Amount = math.nan  # stands for the optimiser's default, which `__post_init__` fills in
    momentum: Annotated[float, between(0, 1)] = 0.0
    weight_decay: Amount = 0.0
    proximal_mu: Amount = 0.0
    holdout: Annotated[float, between(0, 0.9)] = 0.0
    optimizer: Literal["sgd", "adamw"] = "sgd"
    beta1: Beta | None = None
    beta2: Beta | None = None
    eps: Annotated[float, between(1e-30, 1)] | None = None
    clip_norm: PositiveAmount | None = None
    flip: bool = False
    crop: Annotated[float, between(0, 0.9)] = 0.0
    lr_schedule: Literal["constant", "cosine", "linear"] = "constant"
    warmup_versions: Count = 0

    def __post_init__(self) -> None:
        if self.steps and self.epochs:
            raise SchemaError("has both steps and epochs; keep one")
        if math.isnan(self.lr):
            object.__setattr__(self, "lr", DEFAULT_LR[self.optimizer])
        if self.optimizer == "adamw" and self.momentum:
            raise ConflictError('momentum has no effect with optimizer = "adamw"; drop it, or set beta1')
        for key in "beta1", "beta2", "eps":
            if self.optimizer != "adamw" and getattr(self, key) is not None:
                raise ConflictError(f'{key} has no effect unless optimizer = "adamw"; set that, or drop it')

    @property
    def needs_gradients(self) -> bool:
        """Whether a step needs more than the SGD that is built into the graphs; see `fedwatt_agent.optimizers`."""
        return self.optimizer != "sgd" or self.clip_norm is not None


omit_if_default(
    LocalConfig, "optimizer", "beta1", "beta2", "eps", "clip_norm", "lr_schedule", "warmup_versions", "flip", "crop"
)


@dataclass(frozen=True)
class Compression:
    """How deltas (`upload`) and weights (`download`) are encoded for transfer.

    With `error_feedback`, a device keeps what rounding lost from a delta, the residual, and adds it to its next delta.
    """

    upload: Encoding = "none"
    download: Encoding = "none"
    error_feedback: bool = True

    @property
    def keeps_residual(self) -> bool:
        """Whether a device carries rounding errors over to its next session. float16 loses too little to need that."""
        return self.error_feedback and self.upload == "int8"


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
class Personalisation:
    """What a session does for the device's personal model.

    `local` has the positions, in the manifest's weights, of the tensors that stay on the device. `fine_tuning` is how
    it trains the final model for itself. With `only_if_untrained`, it does so only if it has no local tensors yet.
    A delivery `uses_data` if the device is to score and fine-tune. Otherwise it only puts its local tensors in.
    """

    local: tuple[Count, ...] = ()
    fine_tuning: LocalConfig | None = None
    only_if_untrained: bool = False
    uses_data: bool = False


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


@dataclass(frozen=True)
class Call:
    """The coordinator names its run and asks devices to check in."""

    run: Name


@dataclass(frozen=True)
class Hello:
    """A device checks in. It names the last run that it heard of, and the session that it is in, if any.

    `idle` says why the device cannot train now, such as "on battery", and is empty if it can. Under a green schedule,
    `day` names the planned day for which the device has a training window, and `is_in_window` says whether that window
    is open now.

    `instance` is a random token for one start of the agent, which tells apart two agents with the same name.
    `capabilities` lists what the device can do; see `fedwatt_wire.capabilities`. An older agent sends none, which
    stands for a fixed set.

    `final` is the tag of the final model that the device keeps. While it `is_metered`, it is not sent another.
    """

    device: Device | UnpricedDevice
    run: Name | None = None
    session: Name | None = None
    idle: Text = ""
    day: Name | None = None
    is_in_window: bool = False
    instance: Name | None = None
    capabilities: Annotated[tuple[str, ...], _FEW_SHORT_NAMES] | None = None
    final: Name | None = None
    is_metered: bool = False


omit_if_default(Hello, "final", "is_metered")


@dataclass(frozen=True)
class Bye:
    """A device has gone offline. The broker also sends this for a device whose connection dies, as its MQTT will."""


@dataclass(frozen=True)
class Refusal:
    """The coordinator will not work with this `instance` of a device, as another agent holds its name."""

    instance: Name
    detail: Text = ""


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
    without noise.
    """

    run: Name
    session: Name
    version: Count
    manifest: Blob
    weights: Blob
    recipe: LocalConfig
    seed: Count
    lease_s: PositiveAmount
    compression: Compression = Compression()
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

    @property
    def uses_data(self) -> bool:
        """Whether the device works on its data, which it does only under its training conditions."""
        return not self.final or bool(self.personal and self.personal.uses_data)


omit_if_default(Assign, "statistics", "final", "transforms", "personal", "privacy", "participations", "scale")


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


@dataclass(frozen=True)
class Want:
    """The receiver of a file asks for some of its chunks, by their indices."""

    sha256: Sha256
    chunks: Annotated[tuple[Count, ...], _FEW_CHUNKS]


@dataclass(slots=True)  # not frozen, as a frozen dataclass takes three times as long to create
class Chunk:
    """One piece of a file: up to `CHUNK_BYTES` bytes, from offset `index` x `CHUNK_BYTES`."""

    sha256: str
    index: int
    data: bytes


@dataclass(frozen=True)
class Claim:
    """A message between coordinators, which keeps two of them from serving one fleet.

    A coordinator that is starting sends it with `serving=False`. Any that already serves the fleet answers with
    `serving=True`. `instance` is the sender's random token.
    """

    instance: Name
    serving: bool


TrainingMessage = Call | Hello | Bye | Refusal | Assign | Stale | Offer | Release | Log | Receipt | Want | Chunk | Claim

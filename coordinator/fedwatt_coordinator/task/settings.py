"""The keys of a task, with their types, limits and defaults. Each class is one table of a task file.

[server], [simulation], [personal], [privacy] and [repeat] have modules of their own, which work in the same way.

docs/reference/task-file.md explains each key. A key's limits are in its annotation: a `Rule` pairs a test with the
words for its error message, and `OneOrMore` takes a single value or a list. `@validated` enforces them whenever a class
is constructed, after passing the arguments through the class's `_normalise`, if it has one. `__post_init__` then checks
keys against each other.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from fedwatt_coordinator.task.metric_names import ALWAYS_REPORTED, BUILT_IN_METRICS, higher_is_better, in_lower_case
from fedwatt_coordinator.task.personal import DEFAULT_HOLDOUT, Personal
from fedwatt_coordinator.task.privacy import Privacy, check_private, with_private_defaults
from fedwatt_coordinator.task.repeat import Repeat
from fedwatt_coordinator.task.server import Server
from fedwatt_coordinator.task.simulation import Simulation
from fedwatt_coordinator.task.validation import validated
from fedwatt_coordinator.task.values import FileName, OwnParts, part_rule
from fedwatt_power import PowerError, find_country
from fedwatt_power.model import Method
from fedwatt_power.pricing import NETWORK_NJ_PER_BIT, SERVER_CORE_W, SERVER_PUE
from fedwatt_wire.messages import DEFAULT_DATASET, Compression, LocalConfig, Name
from fedwatt_wire.schema import (
    Amount,
    ConflictError,
    Count,
    OneOrMore,
    PositiveAmount,
    PositiveCount,
    Rule,
    SchemaError,
    Text,
    between,
    matching,
    omit_if_default,
)

# The keys of [carbon] that describe the columns and unit of an intensity file.
SERIES_LAYOUT_KEYS = ("intensity_time_column", "intensity_value_column", "intensity_unit")
Capability = Annotated[str, matching(r"[\w.-]{1,80}", 'a capability, such as "runtime.executorch"')]


@validated
@dataclass(frozen=True)
class DeviceOverride:
    """[devices.NAME]: one device's amount of local training, in place of that under [local]."""

    steps: PositiveCount | None = None
    epochs: PositiveCount | None = None

    def __post_init__(self) -> None:
        if bool(self.steps) == bool(self.epochs):
            raise SchemaError("needs either steps or epochs")


@validated
@dataclass(frozen=True)
class Stop:
    """[stop]: when the run ends."""

    metric: Text = "accuracy"
    target: float | None = None
    smoothing: Annotated[float, Rule("above 0 and at most 1", lambda alpha: 0 < alpha <= 1)] | None = None
    patience: PositiveCount | None = None
    max_versions: PositiveCount = 100
    max_hours: PositiveAmount = 48.0
    max_co2e_g: PositiveAmount | None = None
    maximise: bool | None = None
    deliver: bool = True  # whether devices are then sent the final model

    @staticmethod
    def _normalise(keys: dict[str, Any]) -> dict[str, Any]:
        """Accept any letter case for the metrics that every run has. `Task` does so for the other built-in ones."""
        name = str(keys.get("metric")).lower()
        return keys | {"metric": name} if name in ALWAYS_REPORTED else keys

    @property
    def is_maximised(self) -> bool:
        """Whether a higher value of the metric is better."""
        return bool(higher_is_better(self.metric)) if self.maximise is None else self.maximise

    def __post_init__(self) -> None:
        if self.metric in ALWAYS_REPORTED:
            self.check_built_in()

    def check_built_in(self) -> None:
        """Check the other keys against a metric that is known to be built in."""
        if self.maximise not in (None, higher_is_better(self.metric)):
            raise ConflictError(f"maximise is only for a metric of your own, not for {self.metric}; drop it")
        if higher_is_better(self.metric) and self.target is not None and not 0 <= self.target <= 1:
            raise SchemaError(f"target {self.target:g} is no {self.metric}; give a fraction, such as 0.85")


@validated
@dataclass(frozen=True)
class Carbon:
    """[carbon]: the assumptions under which energy becomes CO2e."""

    method: Method = "android"
    intensity: OneOrMore[FileName] = ()
    server_country: str | None = None
    server_core_w: Amount = SERVER_CORE_W
    server_pue: Annotated[float, between(1, 10)] = SERVER_PUE
    network_nj_per_bit: Amount = NETWORK_NJ_PER_BIT
    intensity_time_column: str | None = None
    intensity_value_column: str | None = None
    intensity_unit: str | None = None
    feed: Literal["neso", "electricity_maps"] | None = None

    def __post_init__(self) -> None:
        try:  # a country may be given by name, and is kept as its code
            object.__setattr__(self, "server_country", self.server_country and find_country(self.server_country).code)
        except PowerError as error:
            raise SchemaError(str(error)) from None
        for key in SERIES_LAYOUT_KEYS:
            if getattr(self, key) is not None and not self.intensity:
                raise ConflictError(f"{key} has no effect without an intensity file; give one, or drop it")


@validated
@dataclass(frozen=True)
class Schedule:
    """[schedule]: each device trains in one window a day, when the grid is clean."""

    window_hours: Annotated[float, between(0.5, 24)] = 2.0
    max_devices: PositiveCount | None = None
    min_devices: PositiveCount | None = None

    def __post_init__(self) -> None:
        if self.max_devices and (self.min_devices or 0) > self.max_devices:
            raise ConflictError("min_devices is above max_devices; lower it")


@validated
@dataclass(frozen=True)
class Task:
    """The top level of a task file: what to train, how, and when to stop. Users meet it as `fedwatt.Task`."""

    bundle: FileName
    eval_data: FileName | None = None
    eval_every: PositiveCount = 1
    seed: Count = 0
    local: LocalConfig = field(default_factory=LocalConfig)
    devices: dict[Name, DeviceOverride] = field(default_factory=dict)
    server: Server = field(default_factory=Server)
    compression: Compression = field(default_factory=Compression)
    stop: Stop = field(default_factory=Stop)
    carbon: Carbon = field(default_factory=Carbon)
    schedule: Schedule | None = None
    simulation: Simulation | None = None
    auto_steps: bool = False  # set by local.steps = "auto"; see `_normalise`
    device_transforms: OwnParts = ()
    metrics: OneOrMore[Annotated[Any, part_rule(*BUILT_IN_METRICS)]] = ()
    callbacks: OwnParts = ()
    start_from: FileName | None = None  # a run, an adapter or a safetensors file with the weights of version 0
    personal: Personal | None = None
    privacy: Privacy | None = None
    # Which devices take part: those that have the dataset, all the tags and all the further capabilities.
    dataset: Name = DEFAULT_DATASET
    tags: OneOrMore[Name] = ()
    requires: OneOrMore[Capability] = ()
    priority: Annotated[int, between(-(10**6), 10**6)] = 0  # in a service, the higher gets a device first
    repeat: Repeat | None = None

    @staticmethod
    def _normalise(keys: dict[str, Any]) -> dict[str, Any]:
        """Read `local.steps = "auto"` as `auto_steps`, and apply the defaults of [personal] and [privacy]."""
        if keys.get("privacy") is not None:
            keys = with_private_defaults(keys)
        elif keys.get("personal") is not None and isinstance(keys.get("local", {}), dict):
            keys = keys | {"local": {"holdout": DEFAULT_HOLDOUT} | keys.get("local", {})}
        local = keys.get("local")
        if isinstance(local, dict) and str(local.get("steps")).lower() == "auto":
            return keys | {"local": local | {"steps": None}, "auto_steps": True}
        return keys

    def __post_init__(self) -> None:
        # Devices state their datasets and tags in lower case.
        object.__setattr__(self, "dataset", self.dataset.lower())
        object.__setattr__(self, "tags", tuple(map(str.lower, self.tags)))
        self._resolve_metrics()
        if self.privacy:
            check_private(self, self.privacy)
            # A residual would carry one session's data into the next, past its clipping.
            object.__setattr__(self, "compression", replace(self.compression, error_feedback=False))
        if self.auto_steps and (self.local.epochs or self.local.steps):
            raise SchemaError('local: has both steps = "auto" and epochs; keep one')
        if self.local.warmup_versions >= self.stop.max_versions:
            raise ConflictError(
                f"local.warmup_versions = {self.local.warmup_versions} would last the whole run; "
                f"set it below stop.max_versions, which is {self.stop.max_versions}"
            )
        if self.server.fednova and self.local.proximal_mu and self.local.needs_gradients:
            raise ConflictError(
                "server.fednova can correct for local.proximal_mu only under SGD without local.clip_norm; drop one"
            )
        if self.stop.target is not None and self.privacy and not self.is_judged_on_eval_data:
            raise ConflictError("under [privacy], stop.target needs eval_data and no personal.local; or drop it")
        if self.stop.target is not None and self.eval_data is None and not self.local.holdout:
            raise SchemaError("stop.target needs eval_data or local.holdout to be measured on; add one")
        if self.stop.target is not None and not self.is_judged_on_eval_data and not self.local.holdout:
            raise ConflictError("with personal.local, only the devices can measure stop.target; raise local.holdout")
        if self.schedule and not self.carbon.intensity and not self.carbon.feed:
            raise SchemaError("[schedule] needs a time series in carbon.intensity to follow, or carbon.feed; add one")
        if self.simulation and self.simulation.centralised and self.eval_data is None:
            raise SchemaError("simulation.centralised needs eval_data to be scored on; add it")

    def _resolve_metrics(self) -> None:
        """Accept the names of built-in metrics in any letter case, and check the stop rule's metric.

        A user's own metric may have a built-in name, which shows only once it is loaded. So a run checks the rest.
        """
        metrics = tuple(in_lower_case(each) if isinstance(each, str) else each for each in self.metrics)
        object.__setattr__(self, "metrics", metrics)
        if all(each in BUILT_IN_METRICS for each in metrics):
            object.__setattr__(self, "stop", replace(self.stop, metric=in_lower_case(self.stop.metric)))
            if higher_is_better(self.stop.metric) is None:
                names = " or ".join(map(repr, (*BUILT_IN_METRICS, "recall_CLASS")))
                raise SchemaError(f"stop.metric: must be {names} or a metric of your own, not {self.stop.metric!r}")
            self.stop.check_built_in()
        elif self.stop.maximise is None and higher_is_better(self.stop.metric) is None:
            raise SchemaError(f"stop: say whether more {self.stop.metric} is better, with maximise = true or false")

    @property
    def is_judged_on_eval_data(self) -> bool:
        """Whether the stop rules and the outlier guard go by `eval_data`.

        With local tensors they do not: the coordinator's model has those untrained, so it is not what devices use.
        """
        return self.eval_data is not None and not (self.personal and self.personal.local)

    def local_config_for(self, device: str) -> LocalConfig:
        """Return the local training config of one device, with its override if it has one."""
        return replace(self.local, **vars(self.devices[device])) if device in self.devices else self.local


# Stored simulations and sweeps are found by a hash of their task's JSON, which a new key must not change. So keys
# that were added later are left out of the JSON while they have their default values.
omit_if_default(Server, "selector", "transforms")
omit_if_default(Carbon, "feed")
omit_if_default(Simulation, "zones")
omit_if_default(Stop, "deliver", "maximise")
omit_if_default(
    Task,
    *("start_from", "device_transforms", "metrics", "callbacks", "personal", "privacy"),
    *("dataset", "tags", "requires", "priority", "repeat"),
)

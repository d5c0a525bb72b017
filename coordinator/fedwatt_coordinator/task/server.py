"""[server]: how devices are selected, and how their updates become versions."""

from dataclasses import dataclass
from typing import Annotated, Any

from fedwatt_coordinator.task.validation import validated
from fedwatt_coordinator.task.values import Decay, OwnParts, part_rule
from fedwatt_wire.schema import ConflictError, Count, PositiveAmount, PositiveCount, Rule, between

DEFAULT_CONCURRENCY = 10
# How many times the median an update's norm, or its claimed number of examples, may be.
Ratio = Annotated[float, Rule("at least 1, or 0 for no bound", lambda ratio: ratio == 0 or ratio >= 1)]
# Keys that apply only to some server optimisers, each with those that it applies to.
OPTIMIZER_KEYS = {"momentum": ["momentum"], **{key: ["adam", "yogi"] for key in ("beta1", "beta2", "tau")}}
# The keys of [server] that choose a part of the algorithm, each with the built-in names that it accepts.
BUILT_IN_PARTS = {
    "mode": ("sync", "async"),
    "selector": ("random",),
    "weighting": ("examples", "equal"),
    "aggregator": ("mean", "median", "trimmed_mean"),
    "optimizer": ("sgd", "momentum", "adam", "yogi"),
}


@validated
@dataclass(frozen=True)
class Server:
    """[server]: how devices are selected, and how their updates become versions."""

    mode: Annotated[Any, part_rule(*BUILT_IN_PARTS["mode"])] = "sync"
    concurrency: PositiveCount | None = None
    aggregation_goal: PositiveCount | None = None
    max_staleness: Count | None = None
    optimizer: Annotated[Any, part_rule(*BUILT_IN_PARTS["optimizer"])] = "sgd"
    lr: Annotated[float, between(0, 1000)] | None = None
    momentum: Decay | None = None
    beta1: Decay | None = None
    beta2: Decay | None = None
    tau: PositiveAmount | None = None
    weighting: Annotated[Any, part_rule(*BUILT_IN_PARTS["weighting"])] | None = None
    fednova: bool = False
    session_timeout_s: PositiveAmount = 240.0
    aggregator: Annotated[Any, part_rule(*BUILT_IN_PARTS["aggregator"])] = "mean"
    trim: Annotated[float, between(0, 0.5)] | None = None
    max_norm_ratio: Ratio = 10.0
    max_weight_ratio: Ratio = 100.0
    selector: Annotated[Any, part_rule(*BUILT_IN_PARTS["selector"])] = "random"
    transforms: OwnParts = ()

    @staticmethod
    def _normalise(keys: dict[str, Any]) -> dict[str, Any]:
        """Accept the names of built-in parts in any letter case."""
        lowered = {key: str(keys.get(key)).lower() for key in BUILT_IN_PARTS}
        return keys | {key: name for key, name in lowered.items() if name in BUILT_IN_PARTS[key]}

    def __post_init__(self) -> None:
        if self.trim is not None and self.aggregator in ("mean", "median"):
            raise ConflictError('trim has no effect unless aggregator = "trimmed_mean"; set that, or drop it')
        if self.weighting not in (None, "equal") and self.aggregator in ("median", "trimmed_mean"):
            raise ConflictError(f'aggregator = "{self.aggregator}" counts every update alike; drop weighting')
        goal, concurrency = self.aggregation_goal or 0, self.max_concurrent
        if self.mode == "sync" and goal > concurrency:
            raise ConflictError(f"aggregation_goal {goal} is above concurrency {concurrency}; lower it")
        is_built_in = self.optimizer in BUILT_IN_PARTS["optimizer"]
        for key, optimizers in OPTIMIZER_KEYS.items():
            if is_built_in and getattr(self, key) and self.optimizer not in optimizers:
                raise ConflictError(f'{key} has no effect unless optimizer = "{optimizers[0]}"; set that, or drop it')

    @property
    def max_concurrent(self) -> int:
        """How many devices train at once: `concurrency`, or its default."""
        return self.concurrency or max(DEFAULT_CONCURRENCY, self.aggregation_goal or 0)

    @property
    def buffer_size(self) -> int:
        """How many updates make a version in async mode: `aggregation_goal`, or half the concurrency, rounded up."""
        return self.aggregation_goal or (self.max_concurrent + 1) // 2

    @property
    def round_size(self) -> int:
        """How many devices should be online together to make a version. Only a synchronous round needs several."""
        return (self.aggregation_goal or self.max_concurrent) if self.mode == "sync" else 1

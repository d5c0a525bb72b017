"""What a task file can say. `docs/task-file.md` explains each key."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from fedwatt_power.model import Method
from fedwatt_power.pricing import NETWORK_NJ_PER_BIT, SERVER_CORE_W, SERVER_PUE
from fedwatt_wire.messages import Recipe
from fedwatt_wire.schema import Amount, Count, PositiveAmount, PositiveCount, Rule, SchemaError, between

DEFAULT_CONCURRENCY = 10
FileName = Annotated[str, Rule("a path", lambda text: text and "\0" not in text)]


@dataclass(frozen=True)
class Server:
    mode: Literal["sync"] = "sync"
    concurrency: PositiveCount | None = None
    aggregation_goal: PositiveCount | None = None
    optimizer: Literal["sgd"] = "sgd"
    lr: Annotated[float, between(0, 1000)] = 1.0
    session_timeout_s: PositiveAmount = 240.0

    def __post_init__(self) -> None:
        if self.aggregation_goal and self.aggregation_goal > self.slots:
            raise SchemaError(f"aggregation_goal {self.aggregation_goal} is above concurrency {self.slots}; lower it")

    @property
    def slots(self) -> int:
        """The concurrency in force."""
        return self.concurrency or max(DEFAULT_CONCURRENCY, self.aggregation_goal or 0)


@dataclass(frozen=True)
class Stop:
    metric: Literal["accuracy", "loss", "perplexity"] = "accuracy"
    target: float | None = None
    max_versions: PositiveCount = 100
    max_hours: PositiveAmount = 48.0
    max_co2e_g: PositiveAmount | None = None

    def __post_init__(self) -> None:
        if self.metric == "accuracy" and self.target is not None and not 0 <= self.target <= 1:
            raise SchemaError(f"target {self.target:g} is no accuracy; give a fraction, such as 0.85")


@dataclass(frozen=True)
class Carbon:
    method: Method = "android"
    intensity: tuple[FileName, ...] = ()
    server_country: str | None = None
    server_core_w: Amount = SERVER_CORE_W
    server_pue: Annotated[float, between(1, 10)] = SERVER_PUE
    network_nj_per_bit: Amount = NETWORK_NJ_PER_BIT


@dataclass(frozen=True)
class Task:
    bundle: FileName
    eval_data: FileName | None = None
    seed: Count = 0
    local: Recipe = field(default_factory=Recipe)
    server: Server = field(default_factory=Server)
    stop: Stop = field(default_factory=Stop)
    carbon: Carbon = field(default_factory=Carbon)
    simulation: Any = None

    def __post_init__(self) -> None:
        if self.stop.target is not None and self.eval_data is None:
            raise SchemaError("stop.target needs eval_data to be measured on; add it, or drop the target")

"""[simulation]: the virtual fleet, its data and its hardware."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from fedwatt_coordinator.task.validation import validated
from fedwatt_coordinator.task.values import Decay, FileName
from fedwatt_power.model import Link
from fedwatt_wire.schema import Amount, ConflictError, OneOrMore, PositiveCount, Rule, SchemaError, Text, between

MAX_SIMULATED_DEVICES = 2_000_000
MAX_SIMULATED_ROWS = 200_000_000
Rate = Annotated[float, between(1e-6, 10**9)]  # a speed, or a size of memory
Spread = Annotated[float, between(1, 10**6)]  # the fastest device's speed or link rate divided by the slowest's
# Keys that apply only to some partitions, each with those that it applies to.
PARTITION_KEYS = {"alpha": ["dirichlet"], "column": ["column"]}


@validated
@dataclass(frozen=True)
class Radio:
    """[simulation.radio]: an uplink whose rate follows from Shannon's formula."""

    bandwidth_hz: Annotated[float, between(1, 10**12)] = 20e6
    power_w: Annotated[float, between(1e-6, 1000)] = 0.2
    gain_db: OneOrMore[Annotated[float, between(-200, 0)]] = (-100.0,)
    noise_dbm_per_hz: Annotated[float, between(-250, -50)] = -174.0


@validated
@dataclass(frozen=True)
class Simulation:
    """[simulation]: the virtual fleet.

    The values of a list, such as `phones` or `gflops`, go to the devices in turn. If a list is empty, the value is
    fitted to the real runs or benchmarks that `fit` names, or is else a default.
    """

    data: Annotated[OneOrMore[FileName], Rule("one path or more", len)]
    devices: Annotated[int, between(1, MAX_SIMULATED_DEVICES)] | None = None
    partition: Literal["iid", "dirichlet", "moderate", "strong", "column"] | None = None
    alpha: Annotated[float, between(1e-3, 10**6)] | None = None
    column: str | None = None
    examples_per_device: PositiveCount | None = None
    fit: OneOrMore[FileName] = ()
    phones: OneOrMore[str] = ()
    countries: OneOrMore[str] = ()
    link: Link = "wifi"
    gflops: OneOrMore[Rate] = ()
    step_overhead_s: OneOrMore[Amount] = ()
    speed_spread: Spread | None = None
    memory_mb: OneOrMore[Rate] = ()
    uplink_mbps: OneOrMore[Rate] = ()
    downlink_mbps: OneOrMore[Rate] = ()
    radio: Radio | None = None
    link_spread: Spread = 1.0
    latency_s: OneOrMore[Amount] = ()
    dropout: Decay | None = None
    available_hours: OneOrMore[Annotated[float, between(0.01, 24)]] = ()
    available_from_hour: OneOrMore[Annotated[float, between(0, 24)]] = ()
    server_update_cpu_s: Amount | None = None
    server_version_s: Amount | None = None
    start: str | None = None
    centralised: bool = False
    zones: OneOrMore[Text] = ()

    def __post_init__(self) -> None:
        try:
            datetime.fromisoformat(self.start or "2020-01-31")
        except ValueError:
            raise SchemaError("start must be a date like 2020-01-31, perhaps with a time") from None
        for key, (partition,) in PARTITION_KEYS.items():
            if getattr(self, key) is not None and self.partition not in (None, partition):
                raise ConflictError(f'{key} has no effect unless partition = "{partition}"; set that, or drop it')
        if self.split == "column" and (self.column is None or self.alpha or self.examples_per_device):
            raise SchemaError('partition = "column" needs column = "NAME", and neither alpha nor examples_per_device')
        if self.radio and (self.uplink_mbps or not self.radio.gain_db):
            raise SchemaError("radio takes the place of uplink_mbps, and needs a gain_db; keep one of the two")
        # 100 is the default number of devices.
        if (self.devices or 100) * (self.examples_per_device or 0) > MAX_SIMULATED_ROWS:
            raise SchemaError(f"devices x examples_per_device is above {MAX_SIMULATED_ROWS:,}; lower one")

    @property
    def split(self) -> str:
        """How the rows are split: `partition`, or what `column` or `alpha` implies."""
        if self.partition:
            return self.partition
        if self.column is not None:
            return "column"
        return "dirichlet" if self.alpha else "iid"

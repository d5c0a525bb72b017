"""The settings of an agent, from the command line or from Python."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fedwatt_agent.data.source import Source
from fedwatt_agent.device.description import Description
from fedwatt_agent.eligibility.conditions import TrainingConditions
from fedwatt_agent.privacy.demands import Demands
from fedwatt_agent.runtimes.selection import AUTO
from fedwatt_agent.service.cache import DEFAULT_MAX_DISK_MB
from fedwatt_agent.training.row_floor import DEFAULT_MIN_ROWS
from fedwatt_agent.training.transforms import DeviceTransform
from fedwatt_wire.broker import Broker
from fedwatt_wire.topics import Topics


@dataclass(frozen=True)
class AgentSettings:
    """What an `Agent` needs. The fields mirror the options of `fedwatt-agent run`.

    An agent that `is_embedded` shares its process with an app, so it counts only the CPU time of its own work.
    """

    data: Source | Mapping[str, Source]  # the only dataset, or all of them by name
    state: Path  # the folder for the agent's database and cache
    broker: Broker
    topics: Topics
    description: Description  # what the device says of itself, and its energy sensors
    name: str | None = None  # the device's name; with None, the agent makes one up and remembers it in `state`
    runtime: str = AUTO
    provider: str = AUTO  # ONNX Runtime's execution provider, such as "cuda"
    available: tuple[str, ...] = ()  # the local hours for training, such as "22:00-07:00"; empty means any
    conditions: TrainingConditions = field(default_factory=TrainingConditions)
    max_disk_mb: int = DEFAULT_MAX_DISK_MB
    max_memory_mb: int | None = None
    min_rows: int = DEFAULT_MIN_ROWS  # the row floor: the fewest rows from which it sends an update
    transforms: tuple[DeviceTransform, ...] = ()  # those installed; a session applies only the ones its task names
    demands: Demands = field(default_factory=Demands)  # what the owner requires of a run's privacy
    is_embedded: bool = False
    tags: tuple[str, ...] = ()

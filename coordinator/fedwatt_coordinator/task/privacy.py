"""A task's [privacy] table, the defaults that it changes in other tables, and the keys that it rules out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fedwatt_coordinator.task.validation import validated
from fedwatt_wire.privacy import DISTINCT_KEEPERS, KEEPER, MAX_VERSIONS, ClipNorm, Versions, split_addresses
from fedwatt_wire.schema import ConflictError, OneOrMore, PositiveCount, SchemaError, between

if TYPE_CHECKING:
    from fedwatt_coordinator.task.settings import Task

DEFAULT_STEPS = 10  # `local.steps` under differential privacy, where the work must not depend on the amount of data
_NOISE_KEYS = ("delta", "max_participations", "min_separation", "noise")


@validated
@dataclass(frozen=True)
class Privacy:
    """[privacy]: differential privacy at `epsilon`, secure aggregation by `masking`, or both.

    A key that is None is derived when the run starts: see `fedwatt_coordinator.privacy.planning`.
    """

    epsilon: Annotated[float, between(0.01, 10**9)] | None = None
    delta: Annotated[float, between(1e-30, 0.1)] | None = None
    clip_norm: ClipNorm | None = None
    masking: bool = False
    keepers: OneOrMore[str] = ()
    devices: PositiveCount | None = None
    min_devices: PositiveCount | None = None
    max_participations: Versions | None = None
    min_separation: Versions | None = None
    noise: Literal["correlated", "independent"] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "keepers", split_addresses(self.keepers))
        if wrong := [address for address in self.keepers if not KEEPER.holds(address)]:
            raise SchemaError(f"keepers: {wrong[0]!r:.150} is not {KEEPER.meaning}")
        if self.epsilon is None and not self.masking:
            raise SchemaError("needs an epsilon for differential privacy, masking = true, or both")
        for key in _NOISE_KEYS:
            if self.epsilon is None and getattr(self, key) is not None:
                raise ConflictError(f"{key} has no effect without epsilon; give that, or drop it")
        if self.keepers and not self.masking:
            raise ConflictError("keepers has no effect unless masking = true; set that, or drop it")
        if not DISTINCT_KEEPERS.holds(self.keepers):
            raise SchemaError(f"keepers must be {DISTINCT_KEEPERS.meaning}")
        if self.masking and self.min_devices == 1:
            raise ConflictError("a sum of min_devices = 1 would hide nothing; raise it")


def with_private_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    """Return a task's unchecked keys, with the defaults that differential privacy needs in other tables."""
    privacy, local, server = keys.get("privacy"), keys.get("local", {}), keys.get("server", {})
    if not isinstance(privacy, dict):
        raise SchemaError("privacy: must be a table, such as [privacy] with epsilon = 2 under it")
    if privacy.get("epsilon") is None or not (isinstance(local, dict) and isinstance(server, dict)):
        return keys
    if local.get("steps") is None and local.get("epochs") is None:
        local = local | {"steps": DEFAULT_STEPS}
    if "optimizer" not in server and server.get("lr") is None:
        server = server | {"optimizer": "momentum"}
    return keys | {"local": local, "server": server}


def check_private(task: "Task", privacy: Privacy) -> None:
    """Raise `ConflictError` if another key of the task would reveal what [privacy] hides, or cannot work with it."""
    conflicts = {"[privacy]": _conflicts(task, privacy)}
    if privacy.epsilon is not None:
        conflicts["privacy.epsilon"] = _conflicts_with_noise(task)
    for rival, found in conflicts.items():
        for key, cause, fix in found:
            raise ConflictError(f"{key} cannot be used with {rival}, as {cause}; {fix}")


def _conflicts(task: "Task", privacy: Privacy) -> Iterator[tuple[str, str, str]]:
    """Yield each key that is in the way, with the cause and the fix."""
    server, sways = task.server, "it lets one device's update decide how others count"
    if task.local.holdout:
        yield "local.holdout", "a device's scores reveal its rows", "drop it, and score on public eval_data"
    if task.auto_steps:
        yield 'local.steps = "auto"', "it needs each device's rows and steps", "give a number"
    if server.fednova:
        yield "server.fednova", "it needs each device's rows and steps", "drop it"
    if server.aggregator != "mean":
        yield "server.aggregator", sways, "drop it"
    if server.transforms:
        yield "server.transforms", "they see single updates", "use device_transforms, which run before clipping"
    if server.mode not in ("sync", "async"):
        yield "a server.mode of your own", "the run must control who joins each version", 'use "sync" or "async"'
    if server.weighting not in (None, "equal", "examples"):
        yield "a server.weighting of your own", "it sees single updates", "drop it"
    if privacy.masking and task.compression.upload != "none":
        yield "compression.upload", "masking makes an update random bytes", "drop it"
    if privacy.devices and (server.aggregation_goal or 0) > privacy.devices:
        yield f"server.aggregation_goal = {server.aggregation_goal}", "it is above privacy.devices", "lower it"


def _conflicts_with_noise(task: "Task") -> Iterator[tuple[str, str, str]]:
    """Do the same for what only differential privacy rules out."""
    if task.server.weighting == "examples":
        yield 'server.weighting = "examples"', "the weights would depend on the data", "drop it"
    shows_size = "a session's time would show how many rows its device has"
    if not task.local.steps:
        yield "local.epochs", shows_size, "give local.steps in its place"
    for name, override in task.devices.items():
        if override.epochs:
            yield f"devices.{name}.epochs", shows_size, "give steps in its place"
    if task.personal and task.personal.fine_tunes and not task.personal.steps:
        yield "fine-tuning by epochs", shows_size, "give personal.steps"
    if task.repeat and not task.repeat.times:
        yield "a [repeat] without end", "each run spends the epsilon again", "give repeat.times"
    if task.stop.max_versions > MAX_VERSIONS:
        yield f"stop.max_versions above {MAX_VERSIONS:,}", "the noise is planned for every version", "lower it"

"""Times a bundle's training step on this device."""

import statistics
import time
from dataclasses import dataclass, replace

import numpy as np

from fedwatt_agent.device.description import describe_device
from fedwatt_agent.device.memory import MemoryLimits
from fedwatt_agent.runtimes.known_answer import made_up_batch
from fedwatt_agent.runtimes.selection import AUTO, RuntimeSelection
from fedwatt_agent.training.loop import noise_source
from fedwatt_agent.training.step_memory import StepMemory
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle, read_tensors
from fedwatt_wire.manifest import WEIGHTS_FILE
from fedwatt_wire.messages import Device, LocalConfig
from fedwatt_wire.schema import Amount, PositiveAmount, PositiveCount

WARM_UP_STEPS = 3
MIN_STEPS = 5
DEFAULT_LENGTH = 64


@dataclass(frozen=True)
class StepTime:
    """The result of `bench`: the median time of one step and its mean CPU time, over `steps` steps."""

    step_s: PositiveAmount
    cpu_s: Amount
    steps: int
    batch: int
    threads: int
    runtime: str
    operations: PositiveCount  # the arithmetic operations in one step
    device: Device
    length: int | None = None  # of the sequences, if the model leaves that free
    micro_batch: int | None = None  # the rows taken at once, if the whole batch does not fit into memory


def bench(
    bundle: Bundle,
    batch: int,
    threads: int,
    runtime: str = AUTO,
    provider: str = AUTO,
    duration_s: float = 2.0,
    length: int | None = None,
    max_memory_mb: int | None = None,
) -> StepTime:
    """Time a plain SGD step on made-up data, for about `duration_s`. Drawing dropout masks is included.

    `batch` is the number of rows in a step. `provider` is the runtime's backend, such as "cpu" or "cuda". `length`
    is that of the rows, for a model that takes sequences of any length. A step that does not fit into memory is split
    or refused, as in a session.
    """
    manifest = bundle.manifest
    if batch < manifest.min_batch:
        raise FedwattError(f"{bundle.folder}: this model needs --batch {manifest.min_batch} or more")
    if length and not manifest.max_length:
        raise FedwattError(f"{bundle.folder}: this model's rows have a fixed shape; drop --length")
    if length and manifest.max_length and length > manifest.max_length:
        raise FedwattError(f"{bundle.folder}: this model needs --length {manifest.max_length} or less")
    runtimes = RuntimeSelection(threads, runtime, provider)
    # A tiny learning rate does the same arithmetic, and cannot diverge on meaningless data.
    local, chosen = LocalConfig(batch, lr=1e-6), runtimes.runtime(manifest, "sgd", batch)
    # The whole model's graph runs, so there is no prefix to count.
    memory = StepMemory(replace(manifest, prefix=None), manifest, local, chosen)
    plan = memory.plan(MemoryLimits(max_memory_mb).room(), batch, lambda: length or DEFAULT_LENGTH)
    trainer = plan.apply(runtimes.open(chosen, manifest, "sgd", bundle.folder.joinpath, as_used=plan.apply))
    trainer.start(read_tensors(manifest.weights, bundle.folder / WEIGHTS_FILE), local)
    # Use the seed of the bundle's known-answer test, the made-up training case with which devices check a runtime.
    # Export has checked that the model accepts the data of that seed.
    seed = manifest.known_answers["sgd"].seed if manifest.known_answers else 0
    # Keep only the batch's data. Its random inputs, such as dropout masks, are drawn afresh in each step.
    columns = made_up_batch(manifest, batch, seed, length or DEFAULT_LENGTH)[: len(manifest.columns)]
    padded, rng, draw = manifest.length_of(columns), np.random.default_rng(0), noise_source(trainer)

    def step_s() -> float:
        start_s = time.perf_counter()
        trainer.step(columns + draw(manifest.train_noise, batch, rng, padded))
        return time.perf_counter() - start_s

    for _ in range(WARM_UP_STEPS):
        step_s()
    times_s: list[float] = []
    end_s, start_cpu_s = time.perf_counter() + duration_s, time.process_time()
    while time.perf_counter() < end_s or len(times_s) < MIN_STEPS:
        times_s.append(step_s())
    cpu_s = (time.process_time() - start_cpu_s) / len(times_s)
    operations = manifest.train_operations["sgd"].at(padded).of(1, batch)  # for one step of `batch` rows
    device = describe_device(threads, use_sensors=False).device
    median_s, length = statistics.median(times_s), padded if manifest.max_length else None
    return StepTime(
        median_s, cpu_s, len(times_s), batch, threads, trainer.label, operations, device, length, plan.micro_rows
    )

"""Times a bundle's training step on this device."""

import statistics
import time
from dataclasses import dataclass

import numpy as np

from fedwatt_agent.runtimes.onnx import OnnxTrainer
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import SGD_GRAPH, Array, Manifest
from fedwatt_wire.messages import Recipe

WARM_UP_STEPS = 3
MIN_STEPS = 5


@dataclass(frozen=True)
class StepTime:
    step_s: float
    cpu_s: float
    steps: int
    batch: int
    threads: int


def synthetic_batch(manifest: Manifest, size: int, rng: np.random.Generator) -> list[Array]:
    """Values from 0 to 1, which any input accepts, and any class for a classifier's target."""
    batch = []
    for column in manifest.columns:
        shape = (size, *column.shape)
        limit = manifest.labels.classes if manifest.labels and column is manifest.target else 2
        values = rng.random(shape) if column.dtype.startswith("float") else rng.integers(limit, size=shape)
        batch.append(values.astype(column.dtype))
    return batch


def bench(bundle: Bundle, batch: int, threads: int, duration_s: float = 2.0) -> StepTime:
    """The median time of a plain SGD step on synthetic data, and its mean CPU time."""
    if batch < bundle.manifest.min_batch:
        raise FedwattError(f"{bundle.folder}: this model needs --batch {bundle.manifest.min_batch} or more")
    trainer = OnnxTrainer(bundle.folder / SGD_GRAPH, bundle.manifest, bundle.frozen(), threads)
    # A tiny rate does the same arithmetic, and cannot diverge on meaningless data.
    trainer.start(bundle.initial_weights(), Recipe(lr=1e-6))
    data = synthetic_batch(bundle.manifest, batch, np.random.default_rng(0))
    for _ in range(WARM_UP_STEPS):
        trainer.step(data)
    times_s: list[float] = []
    end_s, start_cpu_s = time.perf_counter() + duration_s, time.process_time()
    while (start_s := time.perf_counter()) < end_s or len(times_s) < MIN_STEPS:
        trainer.step(data)
        times_s.append(time.perf_counter() - start_s)
    cpu_s = (time.process_time() - start_cpu_s) / len(times_s)
    return StepTime(statistics.median(times_s), cpu_s, len(times_s), batch, threads)

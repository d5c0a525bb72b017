"""Training and evaluation on stock ONNX Runtime."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path

import numpy as np

from fedwatt_wire.errors import FedwattError
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import Recipe

# ONNX Runtime reads this when it is imported; its API for the same comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort

HYPERPARAMETERS = ("lr", "momentum", "weight_decay")


class GraphError(FedwattError):
    """ONNX Runtime could not load or run a graph. The message may quote values from the data."""


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise GraphError(f"ONNX Runtime failed: {' '.join(str(error).split())}") from None


def _session(graph: Path, threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # The pattern planner keeps a second copy of every intermediate value, for no gain in speed.
    options.enable_mem_pattern = False
    options.log_severity_level = 4
    # A spinning thread burns the battery and would be billed as work.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with _explained():
        return ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _named(prefix: str, arrays: Sequence[Array]) -> dict[str, Array]:
    return {f"{prefix}{index}": array for index, array in enumerate(arrays)}


class OnnxTrainer:
    """Keeps the state inside two IO bindings, so a step copies nothing but its batch."""

    def __init__(self, graph: Path, manifest: Manifest, frozen: Sequence[Array], threads: int) -> None:
        self._session = _session(graph, threads)
        inputs = {value.name for value in self._session.get_inputs()}
        self._weight_names = [f"w{index}" for index in range(len(manifest.weights))]
        tensors = dict(zip(self._weight_names, manifest.weights, strict=True))
        tensors |= {f"m{i}": tensor for i, tensor in enumerate(manifest.parameters) if f"m{i}" in inputs}
        # One buffer bound as both input and output corrupts the weights, so two sets take turns.
        self._states = [
            {name: np.zeros(tensor.shape, tensor.dtype) for name, tensor in tensors.items()} for _ in range(2)
        ]
        self._fixed = {name: np.zeros((), np.float32) for name in HYPERPARAMETERS}
        self._fixed |= _named("f", frozen)
        self._loss = np.zeros((), np.float32)
        self._turn = 0
        self._bindings = [self._session.io_binding() for _ in range(2)]
        with _explained():
            for binding, old, new in zip(self._bindings, self._states, self._states[::-1], strict=True):
                for name, array in (self._fixed | old).items():
                    if name in inputs:
                        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
                for name, array in {"loss": self._loss, **{f"next_{n}": a for n, a in new.items()}}.items():
                    binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def start(self, weights: Iterable[Array], recipe: Recipe) -> None:
        for array, value in zip(self._states[self._turn].values(), chain(weights, repeat(0)), strict=False):
            array[...] = value
        for name in HYPERPARAMETERS:
            self._fixed[name][...] = getattr(recipe, name)

    def step(self, batch: Sequence[Array]) -> float:
        binding = self._bindings[self._turn]
        with _explained():
            for name, array in _named("d", batch).items():
                binding.bind_cpu_input(name, array)
            self._session.run_with_iobinding(binding)
        self._turn ^= 1
        return float(self._loss)

    def weights(self) -> list[Array]:
        return [self._states[self._turn][name] for name in self._weight_names]


class OnnxEvaluator:
    def __init__(self, graph: Path, frozen: Sequence[Array], threads: int) -> None:
        self._session = _session(graph, threads)
        self._inputs = {value.name for value in self._session.get_inputs()}
        self._frozen = _named("f", frozen)

    def run(self, weights: Sequence[Array], batch: Sequence[Array]) -> tuple[float, Array | None]:
        """Return the batch's loss and, for a classifier, the predicted classes."""
        feeds = _named("d", batch) | self._frozen | _named("w", weights)
        with _explained():
            loss, *predicted = self._session.run(None, {name: feeds[name] for name in self._inputs})
        return float(loss), predicted[0] if predicted else None

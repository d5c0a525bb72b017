"""Training and evaluation on stock ONNX Runtime, on the CPU or a GPU.

A graph's inputs are named by a letter and a number: `d0`, `d1`, ... for the batch, `w` for the weights, `m` for
momentum, `f` for frozen tensors, and `p` for the parts of a loss (see `fedwatt_wire.manifest.Scoring`). A training
graph outputs `loss`, and the new values as `next_w0`, `next_m0` and so on. A *provider* is ONNX Runtime's backend for
one kind of hardware.
"""

import base64
import copy
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedwatt_agent.optimizers import GRADIENT_ONLY, Optimizer, optimizer_for
from fedwatt_agent.runtimes import Observe, hyperparameters, proximal_pull
from fedwatt_agent.runtimes.errors import NoGpuError, UnusableError, explained
from fedwatt_agent.runtimes.preflight import installed_release, require_safe_import
from fedwatt_wire.manifest import Array, Manifest, Scoring
from fedwatt_wire.messages import LocalConfig

require_safe_import()
# ONNX Runtime reads this when it is imported; its API for the same comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort  # noqa: E402

T = TypeVar("T")
_LIBRARY = "ONNX Runtime"
_LARGE_INPUT_BYTES = 2**18
SPIN_US = 30  # how long an idle thread waits for the next operator before it sleeps
_CAN_LIMIT_SPIN = (installed_release() or (0, 0)) >= (1, 26)
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "webgpu": "WebGpuExecutionProvider"}
_FIXES = {
    "cuda": "install onnxruntime-gpu in place of onnxruntime, with the CUDA and cuDNN that it needs",
    "webgpu": "install fedwatt[webgpu], libvulkan1 and the GPU's Vulkan driver",
}


def version() -> str:
    return str(ort.__version__)


def installed_providers() -> list[str]:
    """Return the installed execution providers, the likely fastest first. One of them may still fail to start."""
    found = {"cuda": _PROVIDERS["cuda"] in ort.get_available_providers(), "webgpu": find_spec("onnxruntime_ep_webgpu")}
    return [*(name for name, is_there in found.items() if is_there), "cpu"]


def require_provider(provider: str) -> None:
    if provider not in installed_providers():
        raise UnusableError(f"the {provider} provider is not installed; {_FIXES[provider]}")


@functools.cache
def _webgpu_devices() -> list[Any]:
    """Register the WebGPU plugin, once, and return a list of the first GPU that it finds, or an empty list."""
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == _PROVIDERS["webgpu"]][:1]


def _session(
    graph: Path | bytes, threads: int, provider: str = "cpu", constants: Mapping[str, ort.OrtValue] | None = None
) -> ort.InferenceSession:
    """Load a graph on one provider. Raise `UnusableError` rather than let ONNX Runtime fall back to the CPU."""
    require_provider(provider)
    ort.set_default_logger_severity(4)  # log only fatal errors
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # The memory pattern optimisation keeps a second copy of every intermediate value, for no gain in speed.
    options.enable_mem_pattern = False
    # Reuse would hold a dead value's buffer for the next value of its shape. The arena can give it to any value.
    options.enable_mem_reuse = False
    # A thread that busy-waits drains the battery, but waking one takes longer than many operators do. So threads wait
    # only briefly, and only within a run. Where the wait cannot be limited, they sleep at once.
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(_CAN_LIMIT_SPIN)))
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(SPIN_US))
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with explained(_LIBRARY):
        if constants:
            options.add_external_initializers(list(constants), list(constants.values()))
        gpus = _webgpu_devices() if provider == "webgpu" else []
        if gpus:
            options.add_provider_for_devices(gpus, {})
    if provider == "webgpu" and not gpus:
        raise NoGpuError(f"it found no GPU; {_FIXES[provider]}")
    settings = {"use_tf32": "0"} if provider == "cuda" else {}  # TF32 would multiply with only ten bits of precision
    providers = None if gpus else [(_PROVIDERS[provider], settings)]
    with explained(_LIBRARY):
        session = ort.InferenceSession(graph, options, providers=providers, enable_fallback=False)
    # Where a GPU cannot start, ONNX Runtime goes on with the CPU alone.
    if session.get_providers()[0] != _PROVIDERS[provider]:
        raise UnusableError(f"it found no GPU; {_FIXES[provider]}")
    return session


def session_with_constants(
    graph: Path | bytes, constants: Mapping[str, Array], threads: int, provider: str
) -> tuple[ort.InferenceSession, dict[str, ort.OrtValue]]:
    """Load a graph whose file only names its `constants`. Return the session, and the values that must outlive it."""
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in constants.items()}
    return _session(graph, threads, provider, values), values


def _freeing_options() -> ort.RunOptions:
    """Return the options of a run that gives its working memory back to the system when it ends."""
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


def _named(prefix: str, items: Iterable[T]) -> dict[str, T]:
    """Name the items as a graph names its inputs, such as w0, w1, ..."""
    return {f"{prefix}{index}": item for index, item in enumerate(items)}


class LoadedGraph:
    """A training graph from which several trainers can be made in turn, as loading a large one takes a second."""

    def __init__(self, graph: Path, threads: int, provider: str = "cpu") -> None:
        self.session = _session(graph, threads, provider)


class OnnxTrainer:
    """A `Trainer` on ONNX Runtime. Its weights and momentum stay in the provider's memory, which may be a GPU's.

    There are two sets of weights. A step reads one set and writes the other, and `_turn` says which is current. Each
    direction has an IO binding, which ties the graph's inputs and outputs to that memory. So a step copies nothing but
    its batch. With an optimiser on the host, the sets do not take turns: it updates the current one in place.

    Batches of different shapes fragment the arena that holds the working memory. If `is_short_of_memory` is set, the
    arena is emptied whenever the shape changes. That step is then slower, as it has to get its pages again.
    """

    def __init__(
        self,
        graph: Path | LoadedGraph,
        manifest: Manifest,
        frozen: Iterable[Array],
        threads: int,
        provider: str = "cpu",
    ) -> None:
        self.label = f"onnx/{provider}"
        loaded = graph if isinstance(graph, LoadedGraph) else LoadedGraph(graph, threads, provider)
        self._session, self._manifest, self._device = loaded.session, manifest, provider
        self._inputs = {value.name for value in self._session.get_inputs()}
        outputs = {value.name for value in self._session.get_outputs()}
        momenta = {name: each for name, each in _named("m", manifest.parameters).items() if f"next_{name}" in outputs}
        self._tensors = tensors = _named("w", manifest.weights) | momenta
        self._loss = np.zeros((), np.float32)
        self._turn = 0
        self._local: LocalConfig | None = None
        self._pulls: list[tuple[ort.OrtValue, Array]] = []  # each momentum buffer, with FedProx's constant for it
        self._optimizer: Optimizer | None = None  # None while the graph's own SGD does the update
        self._parameters: list[Array] = []  # what it updates: views of the current set, or copies of a GPU's
        self._constants: dict[str, ort.OrtValue] = {}  # a binding does not keep the arrays behind these alive
        self._freeing = _freeing_options()
        self.is_short_of_memory = False
        self._shapes: list[tuple[int, ...]] = []  # of the last batch, while that is set
        with explained(_LIBRARY):
            # One buffer bound as both input and output corrupts the weights, so two sets take turns.
            # Momentum is read only to compute its own next value, so the two sets can share its buffers.
            first = {name: self._allocate(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
            second = _named("w", (self._allocate(tensor.shape, tensor.dtype) for tensor in manifest.weights))
            self._states = [first, first | second]
            self._bindings = [self._session.io_binding() for _ in range(2)]
            for binding, new in zip(self._bindings, self._states[::-1], strict=True):  # each writes to the other set
                binding.bind_output("loss", "cpu", 0, np.float32, (), self._loss.ctypes.data)
                for name in tensors:
                    binding.bind_ortvalue_output(f"next_{name}", new[name])
            for turn in range(2):
                self._bind_state(turn)
        for index, array in enumerate(frozen):
            self._bind_constant(f"f{index}", array)

    def start(self, weights: Iterable[Array], local: LocalConfig) -> None:
        given, state = iter(weights), self._states[self._turn]
        self._pulls.clear()
        self._optimizer, in_graph = None, GRADIENT_ONLY if local.needs_gradients else local
        with explained(_LIBRARY):
            for name, tensor in self._tensors.items():
                array = next(given) if name.startswith("w") else np.zeros(tensor.shape, tensor.dtype)
                state[name].update_inplace(array)
                # Only parameters have momentum: that of w3 is m3. Buffers have none, and get no FedProx term.
                if in_graph.proximal_mu and name.startswith("w") and f"m{name[1:]}" in state:
                    self._pulls.append((state[f"m{name[1:]}"], proximal_pull(local, array)))
            if local.needs_gradients:
                self._parameters = list(islice(self.weights(), len(self._manifest.parameters)))
                self._optimizer = optimizer_for(local, self._parameters)
        if in_graph != self._local:
            self._local = in_graph
            for name, value in hyperparameters(in_graph).items():
                self._bind_constant(name, value)

    def step(self, batch: Sequence[Array], is_last: bool = False) -> float:
        binding = self._bindings[self._turn]
        with explained(_LIBRARY):
            # FedProx's pull towards the received weights enters the step through the momentum: see `proximal_pull`.
            for momentum, pull in self._pulls:
                momentum.update_inplace(np.asarray(momentum.numpy() + pull))
            # If a GPU provider leaves a node to the CPU, binding that node's input copies it. The copy would be out of
            # date by the next step, so bind again each time.
            if self._device != "cpu":
                self._bind_state(self._turn)
            for index, array in enumerate(batch):
                binding.bind_cpu_input(f"d{index}", array)
            if self.is_short_of_memory and (shapes := [array.shape for array in batch]) != self._shapes:
                self._shapes = shapes
                self._empty_arena(binding)
            self._session.run_with_iobinding(binding, self._freeing if is_last else None)
            for index, array in enumerate(batch):
                if array.nbytes > _LARGE_INPUT_BYTES:  # each binding would keep its batch until its next turn
                    binding.bind_cpu_input(f"d{index}", np.empty(0, array.dtype))
            if self._optimizer:
                self._optimize(self._optimizer, is_last)
            else:
                self._turn = 1 - self._turn
        return float(self._loss)

    def weights(self) -> Iterator[Array]:
        return (self._states[self._turn][f"w{index}"].numpy() for index in range(len(self._manifest.weights)))

    def _empty_arena(self, binding: ort.IOBinding) -> None:
        """Give the working memory back. Only the end of a run can do that, so start one that is stopped at once."""
        options = _freeing_options()
        options.terminate = True
        with suppress(Exception):  # it fails for having been stopped, with an error of no particular class
            self._session.run_with_iobinding(binding, options)

    def _optimize(self, optimizer: Optimizer, is_last: bool) -> None:
        """Finish a step in the current set: update its parameters on the host, and take over the graph's buffers."""
        current, written, count = self._states[self._turn], self._states[1 - self._turn], len(self._parameters)
        descents = [current[f"m{index}"].numpy() for index in range(count)]
        optimizer.step(descents, is_last)
        if self._device != "cpu":  # the optimiser has changed copies
            for name, array in (_named("w", self._parameters) | _named("m", descents)).items():
                current[name].update_inplace(array)
        for index in range(count, len(self._manifest.weights)):
            current[f"w{index}"].update_inplace(written[f"w{index}"].numpy())

    def _bind_state(self, turn: int) -> None:
        """Make the set of weights and momentum numbered `turn` the input of that turn's binding."""
        for name in self._inputs & self._tensors.keys():
            self._bindings[turn].bind_ortvalue_input(name, self._states[turn][name])

    def _allocate(self, shape: Sequence[int], dtype: Any) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_shape_and_type(list(shape), np.dtype(dtype), self._device, 0)

    def _bind_constant(self, name: str, array: Array) -> None:
        """Bind an input that stays the same from step to step, if the graph uses it."""
        if name in self._inputs:
            with explained(_LIBRARY):
                # On the CPU this makes no copy, so trainers and evaluators share the frozen tensors.
                if self._device == "cpu":
                    value = ort.OrtValue.ortvalue_from_numpy(array)
                else:
                    value = self._allocate(array.shape, array.dtype)
                    value.update_inplace(array)
                self._constants[name] = value
                for binding in self._bindings:
                    binding.bind_ortvalue_input(name, value)


class SmallGraph:
    """Runs a graph that is part of a manifest, on one thread of the CPU."""

    def __init__(self, graph_base64: str) -> None:
        self._session = _session(base64.b64decode(graph_base64), threads=1)
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Array], options: ort.RunOptions | None = None) -> dict[str, Array]:
        with explained(_LIBRARY):
            return dict(zip(self._outputs, self._session.run(None, inputs, options), strict=True))


_finishing_graph = functools.lru_cache(maxsize=1)(SmallGraph)


def finish(scoring: Scoring, parts: Sequence[Array], options: ort.RunOptions | None = None) -> dict[str, float]:
    """Return the `loss` and, for a classifier, `count`, `correct` and the summed `cross_entropy` of combined parts."""
    # The graph reads a "size" part from an array's shape, so a count n goes in as an empty array of shape (n, 0).
    feeds = [
        np.empty((int(value.item()), 0), np.float32) if part.combine == "size" else np.asarray(value, part.dtype)
        for part, value in zip(scoring.parts, parts, strict=True)
    ]
    results = _finishing_graph(scoring.finish).run(_named("p", feeds), options or _freeing_options())
    return {name: float(value) for name, value in results.items()}


class OnnxEvaluator:
    """Runs a bundle's evaluation graph, given as a file or as its bytes, on the CPU. Several threads may share one."""

    def __init__(self, graph: Path | bytes, frozen: Sequence[Array], threads: int) -> None:
        self._session = _session(graph, threads)
        self._inputs = {value.name for value in self._session.get_inputs()}
        names = [value.name for value in self._session.get_outputs()]
        self._results = [name for name in names if name in ("loss", "predicted")]
        self.model_outputs = [name for name in names if re.fullmatch(r"output\d*", name)]
        self._frozen = _named("f", frozen)
        self._options, self._finish_options = ort.RunOptions(), _freeing_options()
        self._observed: Sequence[str] = ()
        self._observe: Observe | None = None

    def observed(self, names: Sequence[str], observe: Observe) -> "OnnxEvaluator":
        """Return this evaluator, but with each run also fetching the outputs `names` and showing them to `observe`."""
        evaluator = copy.copy(self)
        evaluator._observed, evaluator._observe = names, observe
        return evaluator

    def run(self, weights: Sequence[Array], batch: Sequence[Array]) -> tuple[float, Array | None]:
        """Return the batch's loss and, for a classifier, the predicted classes."""
        loss, *predicted = self._fetch(self._results, weights, batch)
        return float(loss), predicted[0] if predicted else None

    def parts(self, scoring: Scoring, weights: Sequence[Array], batch: Sequence[Array]) -> list[Array]:
        """Return the batch's share of each of `scoring.parts`."""
        return self._fetch([f"p{index}" for index in range(len(scoring.parts))], weights, batch)

    def finish(self, scoring: Scoring, parts: Sequence[Array]) -> dict[str, float]:
        """Return the loss and the other figures of the combined parts."""
        return finish(scoring, parts, self._finish_options)

    def outputs(self, weights: Sequence[Array], batch: Sequence[Array]) -> list[Array]:
        """Return the tensors that the model itself returns. The list is empty if the bundle does not have them."""
        return self._fetch(self.model_outputs, weights, batch) if self.model_outputs else []

    def cancel(self) -> None:
        """Make the current run and all later ones raise `GraphError` at once. Safe from any thread."""
        self._options.terminate = self._finish_options.terminate = True

    def _fetch(self, names: list[str], weights: Sequence[Array], batch: Sequence[Array]) -> list[Array]:
        feeds = _named("d", batch) | self._frozen | _named("w", weights)
        wanted = list(dict.fromkeys([*names, *self._observed]))
        with explained(_LIBRARY):
            arrays = self._session.run(wanted, {name: feeds[name] for name in self._inputs}, self._options)
        values = dict(zip(wanted, arrays, strict=True))
        if self._observe:
            self._observe(values, batch)
        return [values[name] for name in names]

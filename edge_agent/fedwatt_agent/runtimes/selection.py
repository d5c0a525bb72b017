"""Picks the best runtime and provider that this device can train a bundle with, and tests it before use.

A runtime is ONNX Runtime or ExecuTorch. A provider is a runtime's backend for one kind of hardware, such as CUDA.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from fedwatt_agent.runtimes import Trainer, known_answer
from fedwatt_agent.runtimes.errors import GraphError, NoGpuError, OutOfMemoryError, UnusableError
from fedwatt_agent.runtimes.integer_check import require_exact_integers
from fedwatt_agent.runtimes.prefix import PrefixRunner, WholeModel
from fedwatt_agent.runtimes.preflight import require_safe_import
from fedwatt_wire.frozen import load_frozen
from fedwatt_wire.manifest import Array, Manifest, Runtime, StepKind, graph_file

if TYPE_CHECKING:
    from fedwatt_agent.runtimes.onnx import LoadedGraph

log = logging.getLogger(__name__)

AUTO = "auto"
RUNTIMES = (AUTO, "onnx", "executorch")
PROVIDERS = (AUTO, "cpu", "cuda", "webgpu")
# For each runtime, the module that it needs and what to install to get that.
_PACKAGES = {"onnx": ("onnxruntime", "onnxruntime"), "executorch": ("executorch", "fedwatt[executorch]")}
# Loading sets up state that the whole process shares, such as the WebGPU plugin, and a process may have several agents.
_LOADING = threading.Lock()


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def load(
    runtime: Runtime,
    provider: str,
    graph: "Path | LoadedGraph",
    manifest: Manifest,
    frozen: Iterable[Array],
    threads: int,
) -> Trainer:
    """Return a trainer on exactly this runtime and provider, without testing it.

    `frozen` holds the model's tensors that training never changes. Only ONNX Runtime takes a `LoadedGraph`.
    """
    if runtime == "executorch":
        assert isinstance(graph, Path)
        with ExitStack() as stack:
            for name in "torchao", "torch.utils._pytree":  # on import, they warn about parts that we do not use
                logging.getLogger(name).addFilter(_is_error)
                stack.callback(logging.getLogger(name).removeFilter, _is_error)
            from fedwatt_agent.runtimes.executorch import ExecuTorchTrainer
        return ExecuTorchTrainer(graph, manifest, frozen, threads)
    from fedwatt_agent.runtimes.onnx import OnnxTrainer

    return OnnxTrainer(graph, manifest, frozen, threads, provider)


class RuntimeSelection:
    """Chooses among the installed runtimes and providers. Creating it raises if the owner's choice is not installed.

    With "auto", a provider that fails is passed over for the next at once, and a runtime that fails is passed over from
    the next session on. There is no such fallback from a runtime or provider that the owner named.

    `root` is where sysfs is mounted. It is read to find offline Arm cores, which crash older releases of ONNX Runtime.
    """

    def __init__(self, threads: int, runtime: str = AUTO, provider: str = AUTO, root: Path = Path("/")) -> None:
        if provider not in (AUTO, "cpu"):
            if runtime == "executorch":
                raise UnusableError(f"--provider {provider} is for ONNX Runtime; drop --runtime executorch")
            runtime = "onnx"
        self.threads, self._runtime, self._provider, self._root = threads, runtime, provider, root
        self._failed: dict[object, str] = {}  # by a graph file's hash and size, why it could not be trained here
        self._passed: dict[object, str] = {}  # by graph and known-answer case, the provider that passed
        if runtime != AUTO and _not_installed(runtime):
            raise UnusableError(_not_installed(runtime))
        if runtime != "executorch":
            require_safe_import(root)
        if provider not in (AUTO, "cpu"):
            from fedwatt_agent.runtimes.onnx import require_provider

            require_provider(provider)

    @property
    def usable(self) -> list[str]:
        """The runtimes that are installed and that the owner allows."""
        return [name for name in _PACKAGES if self._runtime in (AUTO, name) and not _not_installed(name)]

    def can_score(self) -> bool:
        """Whether ONNX Runtime can be loaded. Scoring needs it, whichever runtime trains."""
        try:
            require_safe_import(self._root)
        except UnusableError:
            return False
        return not _not_installed("onnx")

    def runtime(self, manifest: Manifest, kind: StepKind, batch_size: int) -> Runtime:
        """Return the first of the bundle's runtimes that can train here, or raise `UnusableError` with the reasons.

        This needs only the manifest, so that a device has to download only the chosen runtime's graph. `kind` says
        which of the two training graphs is needed: plain SGD, or SGD with momentum.
        """
        if manifest.quantization and self._provider not in (AUTO, "cpu"):
            raise UnusableError("an int8 bundle runs only on the CPU; drop --provider, or export without --quantize")
        if "onnx" in self.usable:
            require_exact_integers(manifest)
        obstacles = []
        for runtime in manifest.runtimes:
            if self._runtime in (AUTO, runtime):
                obstacle = _not_installed(runtime) or self._failed.get(manifest.files[graph_file(runtime, kind)])
                if runtime == "executorch" and batch_size > (manifest.executorch_max_batch or 0):
                    obstacle = (
                        f"batches of {batch_size} are too large for ExecuTorch; set local.batch_size to "
                        f"{manifest.executorch_max_batch} or less, or export with a higher --max-batch"
                    )
                if not obstacle:
                    return runtime
                obstacles.append(obstacle)
        no_graph = f"the bundle has no graph for {self._runtime}; export it with --runtime {self._runtime}"
        raise UnusableError("; ".join(obstacles) or no_graph)

    def open(
        self,
        runtime: Runtime,
        manifest: Manifest,
        kind: StepKind,
        path_of: Callable[[str], Path],
        prefix: PrefixRunner | None = None,
        as_used: Callable[[Trainer], Trainer] = lambda trainer: trainer,
    ) -> Trainer:
        """Return a trainer on the first provider that reproduces PyTorch's result for the bundle's known-answer test.

        `path_of` returns the path of a bundle's file from its name. The frozen tensors lie in the same folder. If every
        provider fails, raise `UnusableError`, and remember not to choose this graph again.

        With a `prefix`, `manifest` is that of its suffix. The two are tested together, on the same provider.
        `as_used` wraps the trainer for the test as a session will, so that the test takes no more memory. A graph that
        has passed is not tested again when it is loaded again.
        """
        providers = [self._provider] if runtime == "onnx" else ["xnnpack"]  # XNNPACK is ExecuTorch's CPU backend
        if providers == [AUTO]:
            from fedwatt_agent.runtimes.onnx import installed_providers

            providers = ["cpu"] if manifest.quantization else installed_providers()
        graph, whole = graph_file(runtime, kind), prefix.manifest if prefix else manifest
        tested = manifest.files[graph], whole.files[graph], whole.known_answers.get(kind)
        if tested in self._passed:
            providers = providers[providers.index(self._passed[tested]) :]
        for provider in providers:
            try:
                frozen = load_frozen(manifest, path_of(graph).parent)
                with _LOADING:
                    trainer = load(runtime, provider, path_of(graph), manifest, frozen, self.threads)
                if prefix:
                    prefix.use(provider if runtime == "onnx" else "cpu")
                if self._passed.get(tested) != provider:
                    _check_known_answer(
                        WholeModel(prefix, as_used(trainer)) if prefix else as_used(trainer), whole, kind
                    )
                    self._passed[tested] = provider
            except (UnusableError, GraphError, OutOfMemoryError) as error:
                if isinstance(error, OutOfMemoryError) and provider == providers[-1]:
                    raise  # the graph may well work with less
                failure = f"{runtime}/{provider} cannot train this model: {error}"
                if provider != providers[-1]:
                    level = logging.INFO if isinstance(error, NoGpuError) else logging.WARNING
                    log.log(level, "%s; trying the next provider", failure)
            else:
                return trainer
        self._failed[whole.files[graph]] = failure
        raise UnusableError(failure)


def _not_installed(runtime: str) -> str | None:
    """Return the message for a runtime that is not installed, or None if it is."""
    module, package = _PACKAGES[runtime]
    return None if find_spec(module) else f"{module} is not installed; install {package}"


def _check_known_answer(trainer: Trainer, manifest: Manifest, kind: StepKind) -> None:
    """Train on a made-up case, and raise `UnusableError` unless the result is the one that PyTorch gave at export."""
    known = manifest.known_answers.get(kind)
    if known is None:
        log.warning("this bundle has no known-answer case, so %s is not checked", trainer.label)
    elif wrong := known_answer.find_error(manifest, known_answer.solve(trainer, manifest, known), known):
        raise UnusableError(f"it gets {wrong} wrong in the bundle's known-answer case; try another version of it")

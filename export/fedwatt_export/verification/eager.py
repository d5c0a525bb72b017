"""Eager PyTorch behind the same interface as the devices' runtimes, as the reference that runtimes are checked by."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.tracing.noise import ExplicitNoise
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import LocalConfig


class EagerTrainer:
    """Trains the user's model with `torch.optim.SGD`. It implements `fedwatt_agent.runtimes.Trainer`.

    Attributes:
        copied: The names of the model's tensors of which the trainer has its own copy. It shares the others.
        gradient_norm: The L2 norm of the last step's gradient.
    """

    label = "pytorch"
    # `Float64Trainer` overrides these two. The model runs inside the context that `_precision` returns.
    _precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    _copy: Callable[[Tensor], Tensor] = staticmethod(Tensor.clone)  # makes this trainer's copy of each initial tensor

    def __init__(self, spec: ModelSpec, manifest: Manifest) -> None:
        self._spec, self._manifest = spec, manifest
        self.copied = spec.tensors.keys() - spec.read_only

    def start(self, weights: Iterable[Array], config: LocalConfig) -> None:
        """Begin a session from `weights`, with a new optimiser."""
        self._state = self._spec.fresh_state(convert=self._copy)
        self.set_weights(weights)
        self._parameters = [tensor for tensor in self._state.tensors.values() if tensor.requires_grad]
        self._sgd = torch.optim.SGD(self._parameters, config.lr, config.momentum, weight_decay=config.weight_decay)

    def set_weights(self, weights: Iterable[Array]) -> None:
        """Replace the weights within a session, keeping the momentum."""
        for tensor, array in zip(self._manifest.weights, weights, strict=True):
            self._state.tensors[tensor.name].detach().copy_(torch.from_numpy(array))

    def step(self, batch: Sequence[Array], is_last: bool = False) -> float:
        """Train on one batch and return its loss. After a session's last step, the momentum is dropped."""
        with self._state.active(), self._precision():
            loss = self._loss(batch)
            # Naming the parameters skips the gradients of other tensors, such as embeddings set up for checkpointing.
            loss.backward(inputs=self._parameters)
        gradients = {each: each.grad.to_dense() for each in self._parameters if each.grad is not None}
        for parameter, gradient in gradients.items():
            parameter.grad = gradient  # SGD's weight decay takes no sparse gradient
        self.gradient_norm = float(torch.nn.utils.get_total_norm(gradients.values()))
        self._update()
        if is_last:
            self._sgd.state.clear()
        return loss.item()

    def _update(self) -> None:
        """Move the parameters by their gradients, and drop those."""
        self._sgd.step()
        self._sgd.zero_grad()

    def weights(self) -> list[Array]:
        return [self.array(tensor.name) for tensor in self._manifest.weights]

    def array(self, name: str) -> Array:
        """Return the current value of one of the model's tensors."""
        return self._state.tensors[name].detach().contiguous().numpy()

    def evaluate(self, batch: Sequence[Array]) -> float:
        """Return the loss of the initial weights on `batch`, in evaluation mode."""
        with self._spec.fresh_state(training=False, convert=self._copy).active(), self._precision():
            return self._loss(batch).item()

    def _loss(self, batch: Sequence[Array]) -> Tensor:
        """Return the loss on `batch`, which holds the inputs, the target, and then the random numbers to use."""
        count = len(self._manifest.columns)
        columns = [torch.tensor(array) for array in batch[:count]]
        # The mode calls Python for each operator, which makes PyTorch's GRU over a long sequence several times slower.
        with ExplicitNoise(batch[count:]) if batch[count:] else nullcontext():
            return self._spec.run(columns)[0]


def _widened(value: Any) -> Any:
    """Return a float32 tensor, or the type itself, as float64. Anything else stays as it is."""
    if isinstance(value, Tensor) and value.dtype == torch.float32:
        return value.double()
    return torch.float64 if value is torch.float32 else value


class _InFloat64(TorchDispatchMode):
    """Computes in float64 wherever a model asks for float32, as with `.float()` or `torch.zeros()`."""

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or func._schema.is_mutable:  # a wider copy would not share the memory
            return func(*args, **(kwargs or {}))
        return tree_map(_widened, func(*tree_map(_widened, args), **tree_map(_widened, kwargs or {})))


class Float64Trainer(EagerTrainer):
    """Trains in float64, with next to no rounding. Its distance from `EagerTrainer` is PyTorch's own rounding error."""

    _precision = _InFloat64
    _copy = staticmethod(lambda tensor: _widened(tensor.clone()))

    def _loss(self, batch: Sequence[Array]) -> Tensor:
        return super()._loss([array.astype("float64") if array.dtype == "float32" else array for array in batch])

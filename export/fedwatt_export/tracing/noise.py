"""Turns a model's random numbers into inputs of the graph.

Dropout masks and other noise then follow the session's seed, and are the same on every runtime and in PyTorch.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode

from fedwatt_export.errors import ExportError, LengthError
from fedwatt_export.graph import at_most, aten, depends_on_length, insert, size_at
from fedwatt_wire.manifest import Array, Noise

# The two random operators that may remain in a trace, with the manifest's name for each one's distribution.
_KINDS: dict[Any, Any] = {aten.rand.default: "uniform", aten.randn.default: "normal"}
_DEVICE = torch.ops.prim.device.default
DRAWN_SHAPE = "drawn_shape"  # the key, in the `meta` of a random input, of the shape that the model asked for


class ExplicitNoise(TorchDispatchMode):
    """Rewrites each random operator in terms of plain uniform or normal noise.

    The noise comes from the `given` arrays in turn. Without them, as in a trace, it comes from `rand` and `randn`.
    """

    def __init__(self, given: Iterable[Array] | None = None) -> None:
        super().__init__()
        self._given = None if given is None else iter(given)

    def _draw(self, operator: Any, shape: Sequence[int]) -> Any:
        count = math.prod(shape)
        if self._given is not None:
            return torch.from_numpy(next(self._given))[:count].reshape(shape)
        # Where the count depends on the data, as in a packed sequence, devices draw the most that could be needed.
        most = at_most(count)
        if most is count:
            return operator(list(shape))
        torch._check(count <= most)
        return operator([most])[:count].reshape(shape)

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run the operator `func`. PyTorch calls this for every operator while the mode is active."""
        if func is _DEVICE:  # a trace asks this several times for each operator, so it is not passed on
            return args[0].device
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        # `x` is a tensor or a shape. `rest` are the other arguments, such as a probability or a mean, with defaults.
        x, *rest = list(args) + [omitted.default_value for omitted in func._schema.arguments[len(args) :]]
        shape, dtype = (x.shape, x.dtype) if isinstance(x, Tensor) else (x, torch.float32)
        uniform, normal = (partial(self._draw, operator, shape) for operator in _KINDS)
        match name:
            case "native_dropout" if rest[1] is False:  # not in training
                return x.clone(), torch.ones_like(x, dtype=torch.bool)
            case "native_dropout":
                keep = uniform() < 1 - rest[0]
                # The backward pass scales the mask in the same way, so the two share that value.
                return x * (keep.to(x.dtype) * (1 / (1 - rest[0]) if rest[0] < 1 else 0)), keep
            case "rrelu_with_noise" | "rrelu_with_noise_":
                # `slopes` is a tensor that the operator must fill, as the backward pass reads it.
                slopes, low, high, training = rest[:4]
                slope = low + (high - low) * uniform() if training else (low + high) / 2
                result = x * slopes.copy_(torch.where(x > 0, 1, slope))
            case "rand" | "rand_like":
                result = uniform()
            case "randn" | "randn_like":
                result = normal()
            case "randint" | "randint_like":
                bounds, shape = (args[1:], shape) if name == "randint_like" else (args[:-1], args[-1])
                low, high = (0, *bounds)[-2:]
                steps = ((high - low) * self._draw(aten.rand.default, shape)).long().clamp(max=high - low - 1)
                result, dtype = low + steps, dtype if name == "randint_like" else torch.int64
            case "bernoulli" | "bernoulli_":
                # Without a separate probability, `x` itself holds the probabilities.
                result = uniform() < (x if rest[0] is None else rest[0])
            case "uniform_":
                result = rest[0] + (rest[1] - rest[0]) * uniform()
            case "exponential_":
                # The clamp, to the largest float32 below 1, keeps the result above 0.
                result = -(1 - uniform()).clamp(max=1 - 2**-24).log() / rest[0]
            case "normal" if isinstance(x, Tensor):
                mean, std = x.detach(), torch.as_tensor(rest[0]).detach()
                # Each value gets a draw of its own, also where the mean is broadcast.
                result = mean + std * self._draw(aten.randn.default, torch.broadcast_shapes(mean.shape, std.shape))
            case "normal_":
                result = rest[0] + rest[1] * normal()
            case _:
                return func(*args, **kwargs)
        # A trailing underscore marks an in-place operator.
        return x.copy_(result) if name.endswith("_") else result.to(kwargs.get("dtype") or dtype)


def _by_length(node: Any, noise: Noise) -> Noise:
    """Return the entry for noise whose count is a polynomial in the sequences' length, of degree 2 at most."""
    count, lengths = node.meta["val"].numel(), (16, 17, 18)
    # At each length: the values for no rows, and those for each row.
    counts = [[size_at(count, rows, length=length) for rows in (0, 1)] for length in lengths]
    terms = np.linalg.solve(np.vander(lengths, increasing=True), np.diff(counts, prepend=0)).round()
    (fixed, per_example), *by_length = ((int(a), int(b)) for a, b in terms)
    noise = Noise(noise.kind, fixed, per_example, tuple(by_length if any(by_length[1]) else by_length[:1]))
    if any(noise.size(3, length) != size_at(count, 3, length=length) for length in (*range(2, 32), 10**6 + 3)):
        raise LengthError("the number of random values that the model draws is no simple function of the length")
    return noise


def noise_as_inputs(module: GraphModule, after: Node) -> tuple[Noise, ...]:
    """Replace each `rand` and `randn` with a new 1-D input of the graph, placed after the input node `after`.

    Return the manifest's entry for each new input, which tells devices how many random numbers to draw.
    """
    found: list[Noise] = []
    for node in [node for node in module.graph.nodes if node.target in _KINDS]:
        # The count must be a fixed number plus a number for each example. Batch sizes 0 and 1 give those two numbers,
        # and sizes 2 and 3 confirm them.
        sizes = [size_at(node.meta["val"].numel(), batch_size) for batch_size in range(4)]
        noise = Noise(_KINDS[node.target], sizes[0], sizes[1] - sizes[0])
        if sizes != [noise.size(batch_size) for batch_size in range(4)]:
            raise ExportError("the model draws a number of random values that is not in proportion to the batch")
        if depends_on_length(node):
            noise = _by_length(node, noise)
        with module.graph.inserting_after(after):
            after = module.graph.placeholder(f"noise_{len(found)}")
        after.meta["val"] = node.meta["val"].flatten()
        after.meta[DRAWN_SHAPE] = node.meta["val"].shape
        found.append(noise)
        node.replace_all_uses_with(insert(node, aten.reshape.default, after, node.args[0]))
        module.graph.erase_node(node)
    return tuple(found)

"""Traces a function of tensors into a graph of the operators that devices have, with symbolic sizes.

The batch size is always symbolic, and so is the length of sequences if that is free.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import getitem
from typing import Any, get_args
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx import GraphModule
from torch.fx.experimental import symbolic_shapes as shapes
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedwatt_common.user_code import summary
from fedwatt_export.decompositions import operator_decompositions, using_layer_decompositions
from fedwatt_export.decompositions.loops import scan
from fedwatt_export.decompositions.range_checks import RangeChecker
from fedwatt_export.errors import ExportError, LengthError
from fedwatt_export.fake_mode import MemoisingFakeMode
from fedwatt_export.graph import (
    Graph,
    SymbolicSizes,
    depends_on_length,
    has_tag,
    inputs_of,
    numbered,
    with_results,
)
from fedwatt_export.inspection.example import TRACED_BATCH, Example
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.passes.layout import sink_transposes
from fedwatt_export.passes.missing_values import keep_missing_values
from fedwatt_export.passes.one_token import narrow_to_picked_token
from fedwatt_export.passes.range_checks import drop_needless_checks
from fedwatt_export.passes.saturation import PRODUCTS
from fedwatt_export.passes.simplify import simplify
from fedwatt_export.passes.tile_order import keep_tile_order
from fedwatt_export.pretrained.models import untraceable_settings_advice
from fedwatt_export.to_onnx.operators import LOWERINGS
from fedwatt_export.tracing.complex_numbers import split_complex
from fedwatt_export.tracing.layer_attribution import LayerAttribution
from fedwatt_export.tracing.length_lists import tracing_length_lists
from fedwatt_export.tracing.noise import ExplicitNoise, noise_as_inputs
from fedwatt_export.tracing.packed_sequences import tracing_packed_sequences
from fedwatt_export.tracing.recorder import record
from fedwatt_wire.manifest import DType, Noise

# A function that returns the context in which the model can be traced. `trace` passes one to the traced function.
ModelContext = Callable[[], AbstractContextManager[None]]
MAX_BRANCH_BATCH = 512  # branches on the batch size are looked for up to this size
# What PyTorch raises when a trace needs to know the data's values.
_DATA_DEPENDENT = (shapes.GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)
# What all traces of one model share: the results of `_fake_batch` and `_scopes_calling_len`. With the fake batch, they
# share the symbolic sizes and their guards, and the results of operators that an earlier trace has worked out.
_SHARED: WeakKeyDictionary[ModelSpec, tuple[list[Any], list[dict[str, Any]]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Trace:
    """A traced function with all its results, from which the bundle's graphs are taken."""

    module: GraphModule
    noise: tuple[Noise, ...]  # the random tensors, such as dropout masks, that the graph takes as inputs
    data_inputs: int  # how many of the first inputs hold the batch (the model's inputs and target) and its noise
    # At these batch sizes, some Python condition on the size comes out otherwise than it did in the trace. The parity
    # check tries each of them.
    branch_batch_sizes: set[int]
    branch_lengths: set[int]  # the same for the length of sequences
    attribution: LayerAttribution  # which layer called each operator, so that an error can name the layer

    def graph(self, input_names: list[str], outputs: dict[str, int]) -> Graph:
        """Return an optimised graph of the results at the indices in `outputs`, if devices can run it.

        `outputs` maps each output's name to its index among the traced results. `input_names` name the inputs that
        follow the data. Those that the graph does not read are left out.
        """
        module = with_results(self.module, list(outputs.values()))
        self._refuse_unsupported(module)
        sink_transposes(module)
        keep_tile_order(module)
        simplify(module)
        narrow_to_picked_token(module)
        data, inputs = numbered("d", self.data_inputs), []
        for name, node in zip(data + input_names, inputs_of(module), strict=True):
            if node.users or name in data:
                inputs.append(name)
            else:
                module.graph.erase_node(node)
        module.recompile()
        return Graph(module, inputs, list(outputs), self.noise)

    def _refuse_unsupported(self, module: GraphModule) -> None:
        """Refuse an operator or a type that devices lack."""
        for node in module.graph.nodes:
            value = node.meta.get("val")
            gives_tensors = node.op == "call_function" and isinstance(value, Tensor | list | tuple)
            # `LOWERINGS` has the operators that can be converted to ONNX. `getitem` only picks one of several results.
            if gives_tensors and node.target not in (getitem, scan) and node.target not in LOWERINGS:
                layer = self.attribution.origin(node.target)
                error = LengthError if any(map(depends_on_length, node.all_input_nodes)) else ExportError
                raise error(f"{layer} needs the operator {node.target}, which devices lack; use other layers")
            dtype = str(value.dtype).removeprefix("torch.") if isinstance(value, Tensor) else None
            # A float16 value may be stored and looked up, as in a constant table. But it must not be the result of a
            # matrix product or convolution (`PRODUCTS`), or of an element-wise operator.
            is_stored = dtype == "float16" and node.target not in PRODUCTS and not has_tag(node, torch.Tag.pointwise)
            if dtype and dtype not in get_args(DType) and not is_stored:
                raise ExportError(f"the model or its loss computes in {dtype}, which devices lack; keep it in float32")


def _fake_batch(example: Example) -> list[Tensor]:
    """Return a fake copy of a batch, in which only the batch dimension, and any free length, is symbolic.

    A fake tensor has a shape and a type, but no values. PyTorch's own symbolic tracing makes every dimension symbolic,
    but the fast decompositions need fixed shapes.
    """
    sizes = SymbolicSizes()
    mode, fakes = MemoisingFakeMode(sizes), list[Tensor]()
    for tensor, column in zip(example.batch(), example.columns, strict=True):
        dims = [shapes.DimDynamic.STATIC] * tensor.ndim
        dims[0] = shapes.DimDynamic.DUCK  # equal sizes share one symbol
        if column.padding is not None:
            dims[1] = shapes.DimDynamic.DUCK
        fakes.append(mode.from_tensor(tensor, symbolic_context=shapes.StatelessSymbolicContext(dims)))
    length: Any = example.length_of(fakes)
    if length is not None:
        sizes.length, sizes.traced_length, sizes.lengths = length.node.expr, length.node.hint, example.lengths
    return fakes


def _cumulative_batch_norm(norm: Any, x: Tensor) -> Tensor:
    """Run a BatchNorm layer that has momentum=None, whose running statistics are plain averages over all batches.

    PyTorch's own code reads the layer's counter of batches into Python, which cannot be traced.
    """
    mean, variance = torch.zeros_like(norm.running_mean), torch.zeros_like(norm.running_var)
    # In training mode (True) and with a momentum of 1.0, this writes the batch's statistics to `mean` and `variance`.
    y = torch.nn.functional.batch_norm(x, mean, variance, norm.weight, norm.bias, True, 1.0, norm.eps)
    norm.num_batches_tracked += 1
    for running, latest in (norm.running_mean, mean), (norm.running_var, variance):
        running += (latest - running) / norm.num_batches_tracked
    return y


def _scopes_calling_len(spec: ModelSpec) -> list[dict[str, Any]]:
    """Run the model, and return the globals of each file whose code calls the built-in `len` on a tensor.

    `_traceable` gives those files a `len` that keeps the batch size symbolic.
    """
    scopes: dict[int, dict[str, Any]] = {}
    length = Tensor.__len__

    def noting_caller(tensor: Tensor) -> int:
        scope = sys._getframe(1).f_globals
        scopes[id(scope)] = scope
        return int(length(tensor))

    for training in True, False:
        batch = spec.example.cheap_batch()
        with spec.fresh_state(training=training).active(), patch.object(Tensor, "__len__", noting_caller):
            spec.run(batch)
    # A file that defines its own `len` does not call the built-in one, and must keep its own.
    return [scope for scope in scopes.values() if "len" not in scope]


@contextmanager
def _traceable(model: torch.nn.Module, len_scopes: list[dict[str, Any]]) -> Iterator[None]:
    """Replace what would tie the trace to one batch size, to the data's values or to one kernel library."""
    with ExitStack() as stack:
        for scope in len_scopes:  # the built-in `len` must return a plain int, which would fix the batch size
            scope["len"] = lambda value: value.shape[0] if isinstance(value, Tensor) else len(value)
            stack.callback(scope.pop, "len")
        for layer in model.modules():
            is_batch_norm = isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)
            if is_batch_norm and layer.momentum is None and layer.training and layer.track_running_stats:
                stack.enter_context(patch.object(layer, "forward", partial(_cumulative_batch_norm, layer)))
        # This function reads the attention mask's values, only to choose a faster kernel.
        causal = "torch.nn.modules.transformer._detect_is_causal_mask"
        stack.enter_context(patch(causal, lambda mask, is_causal=None, size=None: bool(is_causal)))
        # NNPACK takes batches of 16 or more. That would pass for a branch of the model, and be checked at great cost.
        stack.enter_context(torch.backends.nnpack.flags(enabled=False))
        with torch.backends.mkldnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH):
            yield


def _branch_batch_sizes(sizes: SymbolicSizes, batch: Any) -> set[int]:
    """Return the batch sizes at which the model's Python code could take another branch than in the trace.

    PyTorch records each condition on a size that held in the trace as a *guard*. For each guard on the symbol `batch`
    alone, this finds the smallest size from 2 up at which it is false, if there is one.
    """
    guards = (guard.expr.xreplace({sizes.length: sizes.traced_length}) for guard in sizes.guards)
    conditions = {guard for guard in guards if getattr(guard, "free_symbols", None) == {batch}}
    firsts = (next((n for n in range(2, MAX_BRANCH_BATCH + 1) if not c.xreplace({batch: n})), None) for c in conditions)
    return set(filter(None, firsts))


def _branch_lengths(sizes: SymbolicSizes, batch: Any) -> set[int]:
    """Return, for each guard on the sequences' length, a short length at which it is false, if there is one."""
    found: set[int] = set()
    for condition in {guard.expr for guard in sizes.guards if guard.expr.free_symbols - {batch} == {sizes.length}}:
        assert sizes.lengths
        # There may be too many lengths to try. A condition changes at a small one, or beside a number that it names.
        named = (abs(int(atom)) + step for atom in condition.atoms() if atom.is_Integer for step in (-1, 0, 1))
        tried = (n for n in sorted({*range(MAX_BRANCH_BATCH), *named, sizes.lengths[-1]}) if n in sizes.lengths)
        found.update(islice((n for n in tried if not condition.xreplace({sizes.length: n, batch: TRACED_BATCH})), 1))
    return found


def trace(spec: ModelSpec, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> Trace:
    """Trace `function(tracing, batch, tensors)`, where `tensors` are shaped like `inputs`.

    The function must run the model inside `with tracing():`, which makes the model traceable.
    """
    if spec not in _SHARED:
        _SHARED[spec] = _fake_batch(spec.example), _scopes_calling_len(spec)
    fakes, len_scopes = _SHARED[spec]
    columns, sizes, attribution = len(fakes), fakes[0].fake_mode.shape_env, LayerAttribution(spec.model)
    length: Any = spec.example.length_of(fakes)
    decompositions = operator_decompositions(LOWERINGS)

    @contextmanager
    def tracing() -> Iterator[None]:
        layers = using_layer_decompositions(lambda: attribution.layer)
        with _traceable(spec.model, len_scopes), layers, attribution.following(), ExplicitNoise():
            check = RangeChecker(lambda: attribution.layer)
            with tracing_packed_sequences(check, spec.model.training), tracing_length_lists():
                yield

    def run(*tensors: Tensor) -> list[Tensor]:
        return function(tracing, tensors[:columns], tensors[columns:])

    try:
        module = record(
            run,
            [*fakes, *(tensor.detach().contiguous() for tensor in inputs)],
            decompositions,
            attribution.note_operator,
        )
    except _DATA_DEPENDENT as error:
        cause = "has a branch or shape that depends on the values of the data"
        fix = untraceable_settings_advice(spec.model) or "use masks and torch.where"
        raise ExportError(f"{attribution.layer} {cause}; {fix}") from error
    except Exception as error:
        if sizes.lengths:
            raise LengthError(f"{attribution.layer} cannot be traced for any length ({summary(error)})") from error
        if isinstance(error, ExportError):
            raise ExportError(f"{attribution.layer} cannot be traced: {error}") from error
        raise ExportError(f"{attribution.layer} cannot be traced ({summary(error)}); use other layers") from error
    batch: Any = fakes[0].shape[0]
    # The batch size is no longer a symbol if the traced code forced it to a fixed number.
    if isinstance(batch, int) or batch.node.expr.is_number:
        raise ExportError(
            "the model or its loss loops over the batch, or passes its size to int(), float() or range(); "
            "use the size as it is, or torch.arange"
        )
    if length is not None and length.node.expr != sizes.length:
        raise LengthError("the model loops over the places of a row, or uses their number in Python")

    noise = noise_as_inputs(module, after=inputs_of(module)[columns - 1])
    simplify(module)
    module = split_complex(module, decompositions, attribution.origin)
    drop_needless_checks(module, spec.inputs, spec.labels)
    keep_missing_values(module, spec.example.columns)
    branches = _branch_batch_sizes(sizes, batch.node.expr), _branch_lengths(sizes, batch.node.expr)
    return Trace(module, noise, columns + len(noise), *branches, attribution)

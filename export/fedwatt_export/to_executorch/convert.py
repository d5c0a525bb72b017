"""Converts a traced graph to an ExecuTorch program. To *lower* a node is to write it as calls of that program."""

import math
from collections.abc import Sequence
from functools import partial
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map

from fedwatt_export.decompositions.loops import scan
from fedwatt_export.errors import ExportError
from fedwatt_export.graph import (
    Graph,
    aten,
    inputs_of,
    is_static,
    is_tensor,
    numbered,
    results_of,
    value_of,
    with_results,
)
from fedwatt_export.inspection.example import TRACED_BATCH
from fedwatt_export.passes.saturation import PRODUCTS, amplified_operand, exact_loop, make_saturation_exact
from fedwatt_export.to_executorch import memory, portable
from fedwatt_export.to_executorch.builder import Builder, Contents, Value, size_of
from fedwatt_export.to_executorch.loops import lowered_loop
from fedwatt_export.to_executorch.operators import LOSING_NAN, LOWERINGS, VECTORISED, empty
from fedwatt_export.to_executorch.serialisation import serialised
from fedwatt_wire.manifest import HYPERPARAMETERS, Manifest, PerBatch

MAX_PLANNED_BYTES = 4 * 2**30
DEFAULT_MAX_BATCH = 128
DEFAULT_MAX_SEQUENCES = 32  # the same for a model of free length: the usual local.batch_size
MAX_FOLDED_VALUES = 2**12  # a larger value that depends only on constants is computed in each step, not stored


class Program(NamedTuple):
    """The bytes of a `.pte` file, and what the manifest says about its memory."""

    file: bytes
    row_bytes: int  # the memory that it sets aside, less the weights and momentum, for each row of its largest batch


def planned_batch(needs: PerBatch, max_length: int | None, max_batch: int | None) -> int:
    """Return the largest batch to set memory aside for: the user's `max_batch`, or a default halved until it fits.

    `needs` is a step's memory. Refuse sequences for which that is more than a device can be expected to have.
    """
    if max_batch is None:
        max_batch = DEFAULT_MAX_SEQUENCES if max_length else DEFAULT_MAX_BATCH
        while needs.per_example * max_batch > MAX_PLANNED_BYTES and max_batch > TRACED_BATCH:
            max_batch = max(max_batch // 2, TRACED_BATCH)
    if max_length and needs.per_example * max_batch > MAX_PLANNED_BYTES:
        raise ExportError(
            f"ExecuTorch would set aside about {needs.of(1, max_batch) / 1e9:.3g} GB, for {max_batch} rows of "
            f"{max_length} tokens; lower --max-batch or --max-length, or use --runtime onnx"
        )
    return max_batch


def _inputs(net: Builder, graph: Graph, manifest: Manifest) -> dict[str, Value]:
    """Return the program's inputs, in the order that docs/protocol.md gives. It takes them all, even unread ones.

    The names are d0, d1, ... for the batch and its random numbers, then the hyperparameters, f0, ... for frozen
    tensors, w0, ... for weights, and m0, ... for momentum.
    """
    traced = zip(graph.inputs, map(value_of, inputs_of(graph.module)), strict=True)
    inputs = {name: net.tensor(value.dtype, value.shape) for name, value in traced if name.startswith("d")}
    inputs |= {name: net.tensor(torch.float32, ()) for name in HYPERPARAMETERS}
    # A graph that uses momentum returns its new values as next_m0, next_m1 and so on, one for each parameter.
    velocities = manifest.parameters if "next_m0" in graph.outputs else ()
    for prefix, tensors in ("f", manifest.frozen), ("w", manifest.weights), ("m", velocities):
        inputs |= {f"{prefix}{i}": net.tensor(getattr(torch, t.dtype), t.shape) for i, t in enumerate(tensors)}
    trained = set(numbered("w", len(manifest.parameters)))
    for name in numbered("f", len(manifest.frozen)) + numbered("w", len(manifest.weights)):
        if inputs[name].dtype.is_floating_point:
            inputs[name].contents = Contents.ROUNDED if name in trained else Contents.INFINITY
    for value, column in zip(inputs.values(), manifest.columns, strict=False):
        value.contents = Contents.NAN if column.allows_nan else Contents.PLAIN
    return inputs


def _contents(arguments: Any) -> Contents:
    """Return all that the tensors and numbers among the `arguments` may hold."""
    found = Contents.PLAIN
    for x in tree_leaves(arguments):
        if isinstance(x, Value) and x.data is None:
            found |= x.contents
        elif isinstance(x, Value | float):
            numbers = torch.as_tensor(x.data if isinstance(x, Value) else x)
            found |= Contents.NAN if numbers.isnan().any() else Contents.PLAIN
            found |= Contents.INFINITY if numbers.isinf().any() else Contents.PLAIN
    return found


def _may_be_undefined(node: Node, values: dict[Node, Any]) -> bool:
    """Return whether a node divides by, or takes the logarithm or a root of, a tensor that varies from step to step."""
    operand = amplified_operand(node)
    if not is_tensor(operand) or values[operand].data is not None:
        return False
    is_stored = operand.op == "placeholder" and is_static(*values[operand].shape)  # such as a standard deviation
    return not is_stored


def _lowered(net: Builder, operator: Any, out: Any, args: Any, kwargs: Any) -> Any:
    """Add the calls for one operator, and return its result. `out` has the type and shape of that."""
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Value)]
    is_constant = all(x.data is not None for x in tensors) and not any(isinstance(x, sympy.Basic) for x in leaves)
    is_small = isinstance(out, Value) and is_static(*out.shape) and math.prod(out.shape) <= MAX_FOLDED_VALUES
    if is_constant and is_small and LOWERINGS.get(operator) is not empty:  # which would store this process's memory
        args, kwargs = tree_map(lambda x: x.data if isinstance(x, Value) else x, (args, kwargs))
        return net.constant(operator(*args, **kwargs), out.dtype)
    result = None
    is_vectorised = operator in VECTORISED and not (operator in LOSING_NAN and Contents.NAN in _contents(tensors))
    if is_vectorised and all(net.suits_xnnpack(Value(out.dtype, x.shape)) for x in (out, *tensors)):
        result = VECTORISED[operator](net, out, *args, **kwargs)
    if result is None and operator in LOWERINGS:
        result = LOWERINGS[operator](net, out, *args, **kwargs)
    return portable.call(net, operator, out, *args, **kwargs) if result is None else result


def _lower_node(net: Builder, module: GraphModule, node: Any, values: dict[Node, Any]) -> Any:
    """Return what stands for a node in the program: a tensor, a list of tensors or a size."""
    if node.op == "get_attr":
        tensor = attrgetter(node.target)(module)
        constant = net.constant(tensor, tensor.dtype)
        constant.contents = _contents(constant)
        return constant
    if node.target is getitem:
        return values[node.args[0]][node.args[1]]
    if node.target is scan:
        loop, contents = exact_loop(node), _contents([values[source] for source in node.all_input_nodes])
        results = lowered_loop(net, loop, partial(_lower_graph, net, loop.body), values, contents)
        for value in results.values():
            value.contents = contents
        return results
    if not is_tensor(node) and not isinstance(value_of(node), list | tuple):
        return size_of(value_of(node))  # the builder computes a size where it is needed
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    out = tree_map(lambda fake: Value(fake.dtype, tuple(map(size_of, fake.shape))), value_of(node))
    if node.target is aten.nonzero.default:
        net.ranges.setdefault(out.shape[0], range(net.largest_count(args[0].shape) + 1))
    result = _lowered(net, node.target, out, args, kwargs)
    contents = _contents((args, kwargs))
    if _may_be_undefined(node, values):
        contents |= Contents.NAN | Contents.INFINITY
    if node.target in PRODUCTS and Contents.ROUNDED in contents:
        contents = Contents.ROUNDED  # as an infinity or NaN here would spoil the weight's gradient
    for value in tree_leaves(result):
        if value.operator is None and all(value is not values[source] for source in node.all_input_nodes):
            value.operator, value.arguments = node.target, args
            value.contents |= contents if value.dtype.is_floating_point else Contents.PLAIN
    return result


def _lower_graph(net: Builder, module: GraphModule, inputs: Sequence[Value]) -> list[Value]:
    """Add the calls of a traced graph, and return its results."""
    values = dict(zip(inputs_of(module), inputs, strict=True))
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_function"):
            values[node] = _lower_node(net, module, node, values)
    return [values[node] for node in results_of(module)]


def to_executorch(graph: Graph, manifest: Manifest, max_batch: int) -> Program:
    """Return the program for a training graph, with memory planned for batches of up to `max_batch`."""
    module = with_results(graph.module, range(len(graph.outputs)))  # a copy, as the next line changes it
    make_saturation_exact(module, graph.inputs)
    rows = value_of(inputs_of(module)[0]).shape[0].node
    ranges = {rows.expr: range(1, max(max_batch, TRACED_BATCH) + 1)}
    net = Builder(ranges | ({rows.shape_env.length: rows.shape_env.lengths} if rows.shape_env.lengths else {}))
    inputs = _inputs(net, graph, manifest)
    results = dict(zip(graph.outputs, _lower_graph(net, module, [inputs[name] for name in graph.inputs]), strict=True))
    net.drop_unneeded(list(results.values()))
    outputs = memory.separate_outputs(net, results, inputs)
    copied = [value for name, value in inputs.items() if name.startswith("d") or name in HYPERPARAMETERS]
    plan = memory.plan(net, copied, outputs)
    working_bytes = plan.size_bytes - sum(net.largest_count(x.shape) * x.dtype.itemsize for x in outputs)
    return Program(serialised(net, plan, list(inputs.values()), outputs), math.ceil(working_bytes / max_batch))

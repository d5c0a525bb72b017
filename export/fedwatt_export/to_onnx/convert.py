"""Converts a traced graph to the bytes of an ONNX file. To *lower* a node is to write it in ONNX's operators."""

from collections.abc import Iterable, Sequence
from operator import attrgetter, getitem
from typing import Any

from onnx import helper
from torch.fx import GraphModule, Node

from fedwatt_export.decompositions.loops import Loop, scan
from fedwatt_export.graph import Graph, inputs_of, is_static, is_tensor, results_of, value_of, with_results
from fedwatt_export.passes.fusion import fuse_moves, fuse_sums
from fedwatt_export.passes.node_order import order_for_onnx_runtime
from fedwatt_export.passes.saturation import exact_loop, make_saturation_exact
from fedwatt_export.to_onnx.builder import Builder, declared, rename
from fedwatt_export.to_onnx.operators import LOWERINGS

OPSET = 18  # the version of ONNX's operator set that the lowerings are written for
IR_VERSION = 10  # the newest version of the file format that every supported ONNX Runtime reads
# A loop of up to this many iterations is unrolled. That is a little slower than Scan on a CPU, but faster on WebGPU,
# which has no kernel for Scan, and copies the values of each iteration to the CPU and back.
MAX_UNROLLED = 16


def _lowered(net: Builder, module: GraphModule, node: Any) -> Any:
    """Emit one traced node, and return the name of its value, a list of names, or None if nothing is emitted."""
    if node.op == "get_attr":  # a constant tensor
        tensor = attrgetter(node.target)(module)
        return net.constant(tensor, tensor.dtype)
    if node.target is getitem:  # one result of an operator that has several
        return net.names[node.args[0]][node.args[1]]
    if node.target is scan:
        return _lowered_loop(net, node)
    # A node without a lowering is arithmetic on sizes, which the builder evaluates where it is needed.
    return LOWERINGS[node.target](net, value_of(node), *node.args, **node.kwargs) if node.target in LOWERINGS else None


def _emit(net: Builder, module: GraphModule, inputs: Iterable[str]) -> list[str]:
    """Emit a traced graph whose inputs are the ONNX values `inputs`, and return the names of its results."""
    given = dict(zip(inputs_of(module), inputs, strict=True))
    for node in module.graph.nodes:
        if node.op != "output":
            net.names[node] = given.get(node) or _lowered(net, module, node)
            if is_tensor(node):
                net.note_sizes(node)
    return [net.get(result) for result in results_of(module)]


def _own_values(net: Builder, values: Sequence[str]) -> list[str]:
    """Return the `values` as outputs of a graph, each of which must be the result of an operator of its own.

    So an input, a constant or a repeated value gets an Identity node.
    """
    own: list[str] = []
    for value in values:
        is_own = value.startswith(f"{net.prefix}v") and value not in own
        own.append(value if is_own else net.op("Identity", value, name=f"{net.prefix}copy{len(own)}"))
    return own


def _lowered_loop(net: Builder, node: Node) -> dict[int, str]:
    """Emit a loop, and return the name of each final state, and of each stacked output that the graph reads."""
    loop = exact_loop(node)
    fuse_sums(loop.body)
    is_short = is_static(loop.iterations) and loop.iterations <= MAX_UNROLLED
    return dict(zip(loop.results, (_unrolled if is_short else _as_scan)(net, loop), strict=True))


def _as_scan(net: Builder, loop: Loop) -> list[str]:
    """Emit a loop as one Scan node. Its body reads the loop's constants from the graph around it."""
    inner, body, states = Builder(f"loop{len(net.nodes)}_"), loop.body, len(loop.states)
    given = [*loop.states, *loop.sequences]
    # A sequence that the body does not read need not be computed. The first always stays, as it gives the length.
    places = [at for at, each in enumerate(inputs_of(body)[: len(given)]) if each.users or at <= states]
    names = [f"{inner.prefix}input{at}" for at in range(len(given))]
    results = _own_values(inner, _emit(inner, body, [*names, *map(net.get, loop.constants)]))
    inputs = [declared(names[at], value_of(inputs_of(body)[at])) for at in places]
    outputs = [declared(name, value_of(result)) for name, result in zip(results, results_of(body), strict=True)]
    directions = {"scan_input_directions": len(inputs) - states, "scan_output_directions": len(outputs) - states}
    return net.ops(
        len(outputs),
        "Scan",
        *(net.get(given[at]) for at in places),
        body=inner.graph(f"{inner.prefix}body", inputs, outputs),
        num_scan_inputs=len(inputs) - states,
        **{name: [int(loop.reverse)] * count for name, count in directions.items() if count},
    )


def _unrolled(net: Builder, loop: Loop) -> list[str]:
    """Emit a loop as one copy of its body for each iteration."""
    states, count = list(map(net.get, loop.states)), loop.iterations
    outputs = {}
    for at in reversed(range(count)) if loop.reverse else range(count):
        slices = [net.slice_of(net.get(sequence), at) for sequence in loop.sequences]
        results = _emit(net, loop.body, [*states, *slices, *map(net.get, loop.constants)])
        states, outputs[at] = results[: len(states)], results[len(states) :]
    return states + [net.stack(each) for each in zip(*(outputs[at] for at in range(count)), strict=True)]


def to_onnx(graph: Graph) -> bytes:
    """Return the ONNX file for a graph, which is left unchanged."""
    module = with_results(graph.module, range(len(graph.outputs)))  # a copy, as the passes below change it
    make_saturation_exact(module, graph.inputs)
    fuse_sums(module)
    fuse_moves(module)
    order_for_onnx_runtime(module)
    net = Builder()
    output_names = dict(zip(_own_values(net, _emit(net, module, graph.inputs)), graph.outputs, strict=True))
    for node in net.nodes:
        rename(node, output_names)
    inputs = [declared(name, value_of(node)) for name, node in zip(graph.inputs, inputs_of(module), strict=True)]
    outputs = [declared(name, value_of(node)) for name, node in zip(graph.outputs, results_of(module), strict=True)]
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(net.graph("step", inputs, outputs), opset_imports=opsets, ir_version=IR_VERSION)
    return bytes(model.SerializeToString())

"""Converts a traced graph to the bytes of an ONNX file. To *lower* a node is to write it in ONNX's operators."""

from operator import attrgetter, getitem
from typing import Any

import onnx
from onnx import helper
from torch.fx import GraphModule, Node

from fedwatt_export.graph import Graph, inputs_of, is_tensor, results_of, value_of, with_results
from fedwatt_export.passes.fusion import fuse_moves, fuse_sums
from fedwatt_export.passes.node_order import order_for_onnx_runtime
from fedwatt_export.passes.saturation import make_saturation_exact
from fedwatt_export.to_onnx.builder import Builder, onnx_type
from fedwatt_export.to_onnx.operators import LOWERINGS

OPSET = 18  # the version of ONNX's operator set that the lowerings are written for
IR_VERSION = 10  # the newest version of the file format that every supported ONNX Runtime reads


def _declared(name: str, node: Node) -> onnx.ValueInfoProto:
    """Describe an input or output of the graph."""
    value = value_of(node)
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return helper.make_tensor_value_info(name, onnx_type(value.dtype), shape)


def _lowered(net: Builder, module: GraphModule, node: Any) -> Any:
    """Emit one traced node, and return the name of its value, a list of names, or None if nothing is emitted."""
    if node.op == "get_attr":  # a constant tensor
        tensor = attrgetter(node.target)(module)
        return net.constant(tensor, tensor.dtype)
    if node.target is getitem:  # one result of an operator that has several
        return net.names[node.args[0]][node.args[1]]
    # A node without a lowering is arithmetic on sizes, which the builder evaluates where it is needed.
    return LOWERINGS[node.target](net, value_of(node), *node.args, **node.kwargs) if node.target in LOWERINGS else None


def to_onnx(graph: Graph) -> bytes:
    """Return the ONNX file for a graph, which is left unchanged."""
    module = with_results(graph.module, range(len(graph.outputs)))  # a copy, as the passes below change it
    inputs = dict(zip(inputs_of(module), graph.inputs, strict=True))
    make_saturation_exact(module, graph.inputs)
    fuse_sums(module)
    fuse_moves(module)
    order_for_onnx_runtime(module)
    net = Builder()
    for node in module.graph.nodes:
        if node.op != "output":
            # An input has its name already. Any other node is lowered, which gives it one.
            net.names[node] = inputs.get(node) or _lowered(net, module, node)
            if is_tensor(node):
                net.note_sizes(node)
    results = dict(zip(graph.outputs, results_of(module), strict=True))
    renames = {}
    for name, node in results.items():
        # An output gets its name by renaming the value that an operator computes; the builder's names for those start
        # with v. An output that is an input, a constant or another output needs an Identity node to rename.
        is_own = node.op == "call_function" and net.get(node).startswith("v") and net.get(node) not in renames
        renames[net.get(node) if is_own else net.op("Identity", net.get(node), name=name)] = name

    # Give the outputs their names, and drop the nodes that no output needs.
    needed, nodes = set(results), []
    for emitted in reversed(net.nodes):
        for values in emitted.input, emitted.output:
            values[:] = [renames.get(value, value) for value in values]
        if needed.intersection(emitted.output):
            needed.update(emitted.input)
            nodes.append(emitted)
    body = helper.make_graph(
        nodes[::-1],
        "step",
        [_declared(name, node) for node, name in inputs.items()],
        [_declared(name, node) for name, node in results.items()],
        [constant for constant in net.constants if constant.name in needed],
    )
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    return bytes(model.SerializeToString())

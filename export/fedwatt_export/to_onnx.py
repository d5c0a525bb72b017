"""From a traced graph to ONNX files."""

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass

from fedwatt_export.step import Graph, Steps
from fedwatt_wire.manifest import EVAL_GRAPH, MOMENTUM_GRAPH, SGD_GRAPH

OPSET = 18
IR_VERSION = 10  # the newest that every supported ONNX Runtime reads


def _convert(graph: Graph) -> onnx.ModelProto:
    dynamic = [{0: torch.export.Dim.AUTO} if i < graph.batched else None for i in range(len(graph.example))]
    program = torch.export.export(graph.module, graph.example, dynamic_shapes=dynamic)
    converted = torch.onnx.export(program, opset_version=OPSET, verbose=False, input_names=graph.inputs)
    assert converted is not None
    model = converted.model
    # Each output gets a node of its own, as one value may be several outputs, or an input.
    for index, name in enumerate(graph.outputs):
        source = model.graph.outputs[index]
        output = ir.Value(name=name, type=source.type, shape=source.shape)
        model.graph.append(ir.node("Identity", [source], outputs=[output]))
        model.graph.outputs[index] = output
    model.ir_version = IR_VERSION
    # The metadata holds stack traces, with paths of the user's machine.
    ClearMetadataAndDocStringPass()(model)
    return ir.to_proto(model)


def _select(proto: onnx.ModelProto, renames: dict[str, str]) -> bytes:
    """The part of a graph that computes the given outputs, under their new names."""
    model = ir.from_proto(proto)
    outputs = {value.name: value for value in model.graph.outputs}
    model.graph.outputs[:] = [outputs[name] for name in renames]
    RemoveUnusedNodesPass()(model)
    for old, new in renames.items():
        outputs[old].name = new
    model.graph.inputs[:] = [value for value in model.graph.inputs if value.uses() or str(value.name).startswith("d")]
    return bytes(ir.to_proto(model).SerializeToString())


def onnx_files(steps: Steps) -> dict[str, bytes]:
    train = _convert(steps.train)
    plain = [name for name in steps.train.outputs if not name.startswith("full_")]
    full = {name.removeprefix("full_"): name for name in steps.train.outputs}
    return {
        SGD_GRAPH: _select(train, {name: name for name in plain}),
        MOMENTUM_GRAPH: _select(train, {old: new for new, old in full.items()}),
        EVAL_GRAPH: _select(_convert(steps.evaluate), {name: name for name in steps.evaluate.outputs}),
    }

"""`model.onnx`: the run's result as a plain inference graph, with named inputs and outputs and its weights inside.

It is the bundle's prediction graph, in which the weights and frozen tensors are inputs. Here they become initializers.
They are streamed into the file, as the `onnx` library would hold three copies of them in memory.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fedwatt_wire.bundle import Bundle
from fedwatt_wire.final_model import prediction_graph
from fedwatt_wire.manifest import Array, Manifest, Noise
from fedwatt_wire.tensor_bytes import bytes_of

MAX_INSIDE_BYTES = 2 * 10**9  # a protobuf file must be under 2 GiB, so larger weights go into a file beside it
_INNER = "_/"  # starts the name of each inner value, so that none can clash with an input's or output's
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # the numbers of these fields in onnx.proto


def _field(number: int, size_bytes: int) -> bytes:
    """Return the start of a protobuf field that holds `size_bytes` bytes: its tag, then that size as a varint."""
    start = [number << 3 | 2]
    while size_bytes > 127:
        start.append(size_bytes & 127 | 128)
        size_bytes >>= 7
    return bytes([*start, size_bytes])


def _branches(nodes: Sequence[Any]) -> list[Any]:
    """Return the graphs inside these nodes: the body of a loop, or the branches of an int8 product's `If`."""
    return [attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")]


def _with_branches(nodes: Sequence[Any]) -> list[Any]:
    return [*nodes, *(inner for branch in _branches(nodes) for inner in branch.node)]


def _keep_outputs(graph: Any) -> set[str]:
    """Cut the graph down to the model's own outputs, and return the names of the inputs that it still reads."""
    given = {value.name for value in graph.input}
    outputs = [output for output in graph.output if re.fullmatch(r"output\d*", output.name)]
    needed, nodes = {output.name for output in outputs}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(name for each in _with_branches([node]) for name in each.input)
            nodes.append(node)
    constants = [constant for constant in graph.initializer if constant.name in needed]
    graph.CopyFrom(helper.make_graph(nodes[::-1], "model", graph.input, outputs, constants))
    return needed & given  # an int8 graph computes some of f0, f1, ... itself


def _noise_nodes(name: str, noise: Noise, manifest: Manifest) -> Iterator[onnx.NodeProto]:
    """Yield the nodes that draw the random input `name`, for a model that samples even in evaluation."""

    def node(operator: str, result: str, *inputs: str, **attributes: Any) -> onnx.NodeProto:
        return helper.make_node(operator, [f"{name}.{each}" for each in inputs], [f"{name}.{result}"], **attributes)

    source = next((at for at, column in enumerate(manifest.inputs) if column.padding is not None), 0)
    terms = np.array([(noise.fixed, noise.per_example), *noise.by_length], np.int64)
    constants = {"fixed": terms[:, 0], "per_row": terms[:, 1], "powers": np.arange(len(terms), dtype=np.int64)}
    for key, values in constants.items():
        yield node("Constant", key, value=numpy_helper.from_array(values))
    length_axis = 1 if noise.by_length else 0  # without `by_length` the only power is 0, so any axis will do
    for key, axis in ("rows", 0), ("length", length_axis):
        yield helper.make_node("Shape", [f"d{source}"], [f"{name}.{key}"], start=axis, end=axis + 1)
    # The size is the sum of (fixed + per_row x rows) x length ** power; see `Noise.size`.
    yield node("Mul", "scaled", "per_row", "rows")
    yield node("Add", "factors", "fixed", "scaled")
    yield node("Pow", "lengths", "length", "powers")
    yield node("Mul", "terms", "factors", "lengths")
    yield node("ReduceSum", "size", "terms")
    yield node("ConstantOfShape", "zeros", "size")
    yield helper.make_node(f"Random{noise.kind.title()}Like", [f"{name}.zeros"], [name])


def _rename(graph: Any, names: dict[str, str]) -> None:
    """Give these values their new `names`, and mark all others as inner. Call the free sizes batch and length."""
    for node in _with_branches(graph.node):
        for values in node.input, node.output:
            values[:] = [value and names.get(value, _INNER + value) for value in values]
    sizes: dict[str, str] = {}
    for value in graph.input:
        symbols = [size.dim_param for size in value.type.tensor_type.shape.dim]
        sizes |= dict(zip(symbols, ("batch", "length"), strict=False))
    graphs = [graph, *_branches(graph.node)]
    for value in (value for each in graphs for value in (*each.input, *each.output)):
        for size in value.type.tensor_type.shape.dim:
            if size.dim_param:
                size.dim_param = sizes.get(size.dim_param, size.dim_param)
    for value in (value for each in graphs for value in (*each.input, *each.output, *each.initializer)):
        value.name = names.get(value.name, _INNER + value.name)


def inference_graph(bundle: Bundle, weights: Sequence[Array]) -> tuple[onnx.ModelProto, dict[str, Array]] | None:
    """Return the model without its weights, and those by name. Return None if the bundle has no graph that predicts."""
    manifest = bundle.manifest
    if manifest.prediction and manifest.prediction.kind == "none":
        return None
    model = onnx.load_model_from_string((bundle.folder / prediction_graph(manifest)).read_bytes())
    graph, target = model.graph, len(manifest.inputs)
    needed = _keep_outputs(graph)
    if not graph.output or f"d{target}" in needed:  # an older bundle's graph may give only the loss, or read the labels
        return None
    names = {f"d{at}": column.name for at, column in enumerate(manifest.inputs)}
    inputs = [value for value in graph.input if value.name in names]
    noises = {f"d{at}": noise for at, noise in enumerate(manifest.eval_noise, start=target + 1)}
    drawn = [node for name, noise in noises.items() if name in needed for node in _noise_nodes(name, noise, manifest)]
    graph.CopyFrom(helper.make_graph([*drawn, *graph.node], "model", inputs, graph.output, graph.initializer))
    for output, name in zip(graph.output, manifest.prediction.names if manifest.prediction else (), strict=False):
        names[output.name] = f"{name}_out" if name in names.values() else name
    names = {output.name: output.name for output in graph.output} | names
    arrays = {}
    for letter, tensors, values in ("w", manifest.weights, weights), ("f", manifest.frozen, bundle.frozen()):
        for at, (tensor, array) in enumerate(zip(tensors, values, strict=True)):
            if f"{letter}{at}" in needed:
                names[f"{letter}{at}"] = name = f"{letter}{at}/{tensor.name}"
                arrays[name] = array
    _rename(graph, names)
    if class_names := manifest.table.label.values if manifest.table else manifest.class_names:
        helper.set_model_props(model, {"class_names": json.dumps(class_names)})
    return model, arrays


def write_graph(path: Path, start: bytes, model: onnx.ModelProto, arrays: dict[str, Array], data_file: Path) -> None:
    """Write the model with the `arrays` as its initializers. The file begins with `start`, some of the model's fields.

    Arrays that are too large for one file go into `data_file` instead, which must then be kept beside it.
    """
    is_inside = sum(array.nbytes for array in arrays.values()) < MAX_INSIDE_BYTES
    pieces: list[bytes | memoryview] = [model.graph.SerializeToString()]
    offset = 0
    for name, array in arrays.items():
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
        raw: list[bytes | memoryview] = [_field(_RAW_DATA, array.nbytes), bytes_of(array)]
        if not is_inside:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in ("location", data_file.name), ("offset", offset), ("length", array.nbytes):
                tensor.external_data.add(key=key, value=str(value))
            raw, offset = [], offset + array.nbytes
        fields = [tensor.SerializeToString(), *raw]
        pieces += [_field(_INITIALIZER, sum(map(len, fields))), *fields]
    if not is_inside:
        with data_file.open("wb") as file:
            file.writelines(map(bytes_of, arrays.values()))
    model.ClearField("graph")
    with path.open("wb") as file:
        file.writelines([start, model.SerializeToString(), _field(_GRAPH, sum(map(len, pieces))), *pieces])

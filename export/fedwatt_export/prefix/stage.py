"""Adds a frozen prefix to a bundle that has been verified, if caching its output would pay.

`add_prefix` writes the halves like any other graph, so that quantisation treats them alike. `finish_prefix` then makes
the prefix's weights constant, and tests the halves as a device will run them. A prefix that fails a test is left out,
and devices run the whole model.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from torch import nn

from fedwatt_agent.data.padding import trim
from fedwatt_agent.runtimes import known_answer, selection
from fedwatt_agent.runtimes.errors import GraphError, explained
from fedwatt_agent.runtimes.noise import draw
from fedwatt_agent.runtimes.onnx import OnnxEvaluator, session_with_constants
from fedwatt_agent.runtimes.prefix import PrefixRunner, WholeModel
from fedwatt_export.errors import ExportError, warn
from fedwatt_export.graph import Graph, numbered, results_of, value_of
from fedwatt_export.inspection.example import dtype_of
from fedwatt_export.inspection.model_state import frozen_parts
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.prefix.halves import UncuttableError, prefix_graph, suffix_graph
from fedwatt_export.prefix.search import Cut, find_cut
from fedwatt_export.to_onnx.builder import inputs_read
from fedwatt_export.to_onnx.convert import to_onnx
from fedwatt_export.tracing.cost_model import count_operations, peak_bytes, working_bytes
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.files import blob_of
from fedwatt_wire.manifest import (
    EVAL_GRAPH,
    PREFIX_GRAPH,
    Array,
    Column,
    Manifest,
    Prefix,
    StepKind,
    graph_file,
    suffix_file,
)
from fedwatt_wire.prefix import suffix_of

TRIAL_ROWS = 4
_TRIAL_BATCHES = [3], [2, 0, 1]  # those rows again, in other company and order
ROW_TOLERANCE = 1e-4  # as a share of a feature's largest value


def _varies(layer: nn.Module) -> bool:
    """Return whether a layer is in training mode, and there depends on chance or on the other rows."""
    is_dropout = isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0
    return layer.training and (is_dropout or isinstance(layer, nn.modules.batchnorm._BatchNorm))


def _explain_training_mode(
    spec: ModelSpec, manifest: Manifest, cut: Cut | None, evaluation: Graph, step_operations: int
) -> None:
    """Warn if much more could be cached, were it not for frozen layers in training mode."""
    with spec.fresh_state().active():
        culprits = [name for name, part in frozen_parts(spec.model).items() if any(map(_varies, part.modules()))]
    # The evaluation graph shows the cut that evaluation mode would allow. Running statistics would then be frozen too.
    statistics = numbered("w", len(manifest.weights))[len(manifest.parameters) :]
    best = find_cut([evaluation], len(spec.inputs), step_operations, statistics) if culprits else None
    if best is None or (cut and cut.saved_operations > best.saved_operations / 2):
        return
    warn(
        "frozen layers are in training mode, so BatchNorm or dropout keeps devices from caching their output; for far "
        f"cheaper training, call model.train(), and then eval() on {', '.join(culprits):.300}"
    )


def _treats_rows_alone(spec: ModelSpec, bundle: Bundle, prefix: Graph, graph_bytes: bytes) -> bool:
    """Return whether a row's features are the same in any batch. The shapes do not show a softmax over the rows."""
    manifest, count = bundle.manifest, len(spec.inputs)
    session, _ = session_with_constants(graph_bytes, {}, 1, "cpu")
    frozen = {name: array for at, array in enumerate(bundle.frozen()) if (name := f"f{at}") in prefix.inputs}

    def features(batch: Sequence[Array]) -> list[Array]:
        with explained("ONNX Runtime"):
            return list(session.run(None, frozen | {f"d{at}": array for at, array in enumerate(batch[:count])}))

    # The example's rows may all be alike, so made-up ones are tried too, where the model is known to accept them.
    batches = [[tensor.numpy() for tensor in spec.example.batch(TRIAL_ROWS)]]
    if "sgd" in manifest.known_answers and manifest.max_length is None:
        batches.append(known_answer.made_up_batch(manifest, TRIAL_ROWS, manifest.known_answers["sgd"].seed))
    for batch in batches:
        together = features(batch)
        for rows in _TRIAL_BATCHES:
            apart = features(trim(manifest, [array[rows] for array in batch[:count]]))
            for ours, theirs in zip(apart, together, strict=True):
                scale = np.abs(np.nan_to_num(theirs[rows].astype(float), posinf=0, neginf=0)).max(initial=0)
                if not np.allclose(ours, theirs[rows], rtol=0, atol=ROW_TOLERANCE * scale, equal_nan=True):
                    return False
    return True


def add_prefix(spec: ModelSpec, bundle: Bundle, training: dict[StepKind, Graph], evaluation: Graph) -> Manifest:
    """Write the halves of the graphs into the bundle's folder, if there is a cut that pays. Return the new manifest."""
    manifest, count, graphs = bundle.manifest, len(spec.inputs), [*training.values(), evaluation]
    if not manifest.frozen or manifest.target.padding is not None:
        return manifest
    step_operations = manifest.train_operations["sgd"].at(spec.example.length_of(spec.example.batch())).per_example
    cut = find_cut(graphs, count, step_operations)
    _explain_training_mode(spec, manifest, cut, evaluation, step_operations)
    if cut is None:
        return manifest
    try:
        prefix = prefix_graph(graphs[0], cut.keys[0], cut.features, count)
        *halves, scoring = (suffix_graph(*each, cut.features, count) for each in zip(graphs, cut.keys, strict=True))
        files = {PREFIX_GRAPH: to_onnx(prefix), suffix_file(EVAL_GRAPH): to_onnx(scoring)}
        if not _treats_rows_alone(spec, bundle, prefix, files[PREFIX_GRAPH]):
            return manifest
        steps, values = dict(zip(training, halves, strict=True)), map(value_of, results_of(prefix.module))
        described = Prefix(
            features=tuple(
                Column(name, dtype_of(name, value), tuple(map(int, value.shape[1:])), allows_nan=True)
                for name, value in zip(prefix.outputs, values, strict=True)
            ),
            constants=(),
            operations=count_operations(prefix.module),
            working_bytes=working_bytes(prefix.module),
            suffix_train_operations={kind: count_operations(step.module) for kind, step in steps.items()},
            suffix_eval_operations=count_operations(scoring.module),
            suffix_eval_bytes=working_bytes(scoring.module),
            suffix_train_bytes={kind: peak_bytes(step.module) for kind, step in steps.items()},
        )
        for kind, step in steps.items():
            if "onnx" in manifest.runtimes:
                files[suffix_file(graph_file("onnx", kind))] = to_onnx(step)
            if manifest.executorch_max_batch:
                from fedwatt_export.to_executorch.convert import to_executorch

                suffix = suffix_of(replace(manifest, prefix=described))
                program = to_executorch(step, suffix, manifest.executorch_max_batch)
                files[suffix_file(graph_file("executorch", kind))] = program.file
    except (UncuttableError, ExportError, GraphError):
        return manifest
    return _with_files(replace(manifest, prefix=described), bundle.folder, files)


def _with_files(manifest: Manifest, folder: Path, files: dict[str, bytes]) -> Manifest:
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return replace(manifest, files=manifest.files | {name: blob_of(data) for name, data in files.items()})


def _with_constant_weights(path: Path) -> tuple[bytes, tuple[int, ...]]:
    """Turn a graph's frozen inputs into constants that are stored elsewhere. Return it, and the tensors' numbers.

    ONNX Runtime fuses layers and reorders weights only where those are constant.
    """
    model = onnx.load(path)
    read = {name for node in model.graph.node for name in inputs_read(node)}
    frozen = [value for value in model.graph.input if value.name.startswith("f")]
    for value in frozen:
        model.graph.input.remove(value)
        if value.name in read:
            kind = value.type.tensor_type
            dims = [dim.dim_value for dim in kind.shape.dim]
            constant = model.graph.initializer.add(name=value.name, data_type=kind.elem_type, dims=dims)
            constant.data_location = onnx.TensorProto.EXTERNAL
            constant.external_data.add(key="location", value=value.name)
    return model.SerializeToString(), tuple(int(value.name[1:]) for value in frozen if value.name in read)


def _halves_agree(spec: ModelSpec, bundle: Bundle) -> bool:
    """Return whether prefix and suffix together train and score as the whole graphs do."""
    manifest, folder, weights = bundle.manifest, bundle.folder, bundle.initial_weights()
    prefix, suffix = PrefixRunner(folder / PREFIX_GRAPH, manifest, threads=1), suffix_of(manifest)
    if len(manifest.known_answers) < len(manifest.train_operations):
        return False
    for runtime in manifest.runtimes:
        for kind, known in manifest.known_answers.items():
            graph = folder / suffix_file(graph_file(runtime, kind))
            whole = WholeModel(prefix, selection.load(runtime, "cpu", graph, suffix, bundle.frozen(), threads=1))
            # Half of what devices allow, which leaves room for their own rounding.
            if known_answer.find_error(manifest, known_answer.solve(whole, manifest, known), known, tolerance=0.025):
                return False
    *inputs, target = (tensor.numpy() for tensor in spec.example.batch(TRIAL_ROWS))
    rest = [target, *draw(manifest.eval_noise, TRIAL_ROWS, np.random.default_rng(0), manifest.length_of(inputs))]
    expected, _ = OnnxEvaluator(folder / EVAL_GRAPH, bundle.frozen(), 1).run(weights, [*inputs, *rest])
    scorer = OnnxEvaluator(folder / suffix_file(EVAL_GRAPH), bundle.frozen(), 1)
    loss, _ = scorer.run(weights, [*prefix.run(inputs), *rest])
    tolerance = 0.02 if manifest.quantization else 1e-3
    return not math.isfinite(expected) or math.isclose(loss, expected, rel_tol=tolerance, abs_tol=tolerance / 10)


def finish_prefix(spec: ModelSpec, bundle: Bundle) -> Manifest:
    """Return the manifest with its prefix, if it has one, ready for devices."""
    manifest, folder = bundle.manifest, bundle.folder
    if manifest.prefix is None:
        return manifest
    graph_bytes, constants = _with_constant_weights(folder / PREFIX_GRAPH)
    manifest = replace(manifest, prefix=replace(manifest.prefix, constants=constants))
    manifest = _with_files(manifest, folder, {PREFIX_GRAPH: graph_bytes})
    try:
        if _halves_agree(spec, replace(bundle, manifest=manifest)):
            return manifest
    except GraphError:
        pass
    warn("the frozen layers could not be verified on their own, so devices will run them in every step")
    halves = {PREFIX_GRAPH, *map(suffix_file, manifest.files)} & manifest.files.keys()
    for name in halves:
        (folder / name).unlink()
    return replace(manifest, prefix=None, files={n: blob for n, blob in manifest.files.items() if n not in halves})

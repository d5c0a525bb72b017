"""Traces the evaluation graph, which scores held-out rows.

For one batch, the graph gives the `loss`, a classifier's `predicted` labels, the model's own outputs (`output`,
`output1`, ...) for users' metrics, and the partial sums (`p0`, `p1`, ...) that give the metrics of many batches. A
classifier's graph also has the outputs that `fedwatt_wire.statistics.ClassOutputs` describes.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from fedwatt_agent.runtimes.onnx import OnnxEvaluator
from fedwatt_common.user_code import summary
from fedwatt_export.classification.classifier import Classifier
from fedwatt_export.classification.loss_probe import WatchedLoss
from fedwatt_export.classification.own_loss import run_scored, scored_tensors
from fedwatt_export.classification.regression import find_estimate
from fedwatt_export.decompositions.registry import LAYERS
from fedwatt_export.errors import ExportError, warn
from fedwatt_export.graph import (
    Graph,
    aten,
    batch_axes,
    needed_for,
    numbered,
    prune,
    results_of,
    value_of,
    with_results,
)
from fedwatt_export.inspection.model_state import ModelState
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.passes.shared_results import read_from_results
from fedwatt_export.to_onnx.convert import to_onnx
from fedwatt_export.tracing.cost_model import count_operations, working_bytes, working_bytes_at
from fedwatt_export.tracing.partial_sums import cut
from fedwatt_export.tracing.prediction import SCORES, Outputs, cut_prediction, name_outputs
from fedwatt_export.tracing.tracer import ModelContext, Trace, trace
from fedwatt_export.tracing.training_step import TrainingStep
from fedwatt_wire.manifest import PerBatch, Scoring
from fedwatt_wire.prediction import Prediction

# ONNX Runtime computes every output of a graph, whether it is asked for or not. So an output of the model is offered to
# custom metrics only if that costs little: the operations for each example may grow by this share, plus
# `NEGLIGIBLE_OPERATIONS`.
MAX_EXTRA_SHARE = 0.25
NEGLIGIBLE_OPERATIONS = 100_000

# Two batches, and then both as one, test whether a value of the graph can be combined across batches. All three are in
# memory at once. So if they would take more than `MAX_TRIAL_BYTES`, they get as few rows as the model allows.
_TRIAL_SIZES = 3, 5
MAX_TRIAL_BYTES = 256 * 2**20
_METRICS = ("loss", "count", "correct", "cross_entropy")  # the results that are computed over all batches


@dataclass(frozen=True)
class Evaluation:
    """The evaluation graph, and what the manifest says about it."""

    graph: Graph
    scoring: Scoring
    operations: PerBatch
    working_bytes: PerBatch
    branch_batch_sizes: set[int]  # the batch sizes at which the model's Python code could take another branch
    branch_lengths: set[int]  # the same for the length of sequences
    predict_graph: Graph | None = None  # from the same trace; None if the model cannot predict
    prediction: Prediction | None = None


def _at_length(spec: ModelSpec, classifier: Classifier, shape: Sequence[int]) -> Classifier:
    """Return the classifier for a target whose rows have this shape, which may differ from the example's in length."""
    if spec.example.columns[-1].padding is None:
        return classifier
    return classifier.lengthened(spec.example.tensors[-1], shape[0])


def _trace_evaluation(spec: ModelSpec, is_table: bool) -> tuple[Trace, list[str], Outputs]:
    """Trace the model and its loss in evaluation mode.

    Return the trace, and the names of its first results, which every evaluation graph must have. The remaining results
    are the model's own outputs, which are optional. Last come the `Outputs`, for the graph that predicts.
    """
    classifier = spec.classifier
    # The two functions below fill these in while they are traced.
    results: dict[str, Tensor] = {}
    outputs: list[Tensor] = []
    scores: list[Tensor] = []
    names: list[str] = []  # of the `outputs`
    for_prediction: list[Outputs] = []

    def loss_noting_scores(batch: Sequence[Tensor], output: Any, target: Tensor) -> Tensor:
        """Call the user's loss. Keep the model's tensors in `outputs`, and those plus the loss's own in `scores`."""
        scored = scored_tensors(spec, output, batch)
        copies = {id(tensor): tensor.clone() for tensor in scored}  # the loss may change them in place
        scores[:] = [copies[id(tensor)] for tensor in scored]
        outputs[:] = [copies[id(tensor)] for tensor in spec.predictions(output)]
        names[:] = name_outputs(output, spec.predictions(output))
        if classifier and classifier.is_made_in_loss:
            watched = WatchedLoss(spec.loss_fn)
            loss = watched(output, target)
            scores.extend(watched.tensors[len(scores) :])
            return loss
        return spec.loss_fn(output, target)

    def evaluate(tracing: ModelContext, batch: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = {name: tensor.clone() for name, tensor in zip(spec.tensors, inputs, strict=True)}
        target = batch[-1].clone()  # the loss may change its target in place
        with ModelState(spec.model, tensors, training=False).active(), tracing():
            in_model = classifier is not None and classifier.is_made_in_model
            results["loss"], _, inner_scores = run_scored(spec, batch, in_model, partial(loss_noting_scores, batch))
        scores.extend(inner_scores)
        if classifier:
            results.update(_at_length(spec, classifier, target.shape[1:]).measure(scores, target))
        if is_table:  # `fedwatt score` reads its predictions from this output, so a classifier's scores come first
            results["output"] = scores[classifier.tensor if classifier else 0]
        named = dict(zip(names, outputs, strict=True))
        main = scores[classifier.tensor] if classifier else next(iter(outputs), results["loss"])
        if all(tensor is not main for tensor in outputs):
            named[f"{SCORES}_" if SCORES in named else SCORES] = main
        for_prediction[:] = [Outputs(tuple(named), [tensor is main for tensor in named.values()].index(True))]
        optional = [tensor for tensor in outputs if tensor is not results.get("output")]
        return [*results.values(), *optional, *named.values()]

    with patch.dict(LAYERS):
        # Trace with PyTorch's own cross-entropy, which sums the rows' losses and then divides, as partial sums need.
        # Our faster decomposition divides each row's loss first.
        del LAYERS[aten.cross_entropy_loss.default]
        return trace(spec, evaluate, list(spec.tensors.values())), list(results), for_prediction[0]


def _trial_inputs(spec: ModelSpec, graph: Graph, input_names: Sequence[str]) -> list[list[Tensor]]:
    """Return the graph's inputs for two batches, and for both as one."""
    first, second = _TRIAL_SIZES
    if working_bytes_at(graph.module, 2 * (first + second)) > MAX_TRIAL_BYTES:
        first, second = spec.min_batch, spec.min_batch + 1
    generator = torch.Generator().manual_seed(0)
    tensors = {name: tensor.detach().contiguous() for name, tensor in spec.tensors.items()}
    # Initial weights such as zeros could give every row the same output, and so hide what the loss does with it.
    for name in spec.trained:
        tensors[name] = tensors[name] + 0.01 * torch.randn(tensors[name].shape, generator=generator)
    by_input = dict(zip(input_names, tensors.values(), strict=True))
    batch, trials = spec.example.batch(first + second), []
    for rows in slice(first), slice(first, None), slice(None):
        data = [column[rows] for column in batch]
        # Constant noise gives a row the same random numbers in whichever batch it is.
        data += [
            torch.full((noise.size(len(data[0]), spec.example.length_of(data) or 1),), 0.5) for noise in graph.noise
        ]
        trials.append([*data, *(by_input[name] for name in graph.inputs[len(data) :])])
    return trials


def _evaluation(
    spec: ModelSpec, traced: Trace, input_names: list[str], graph: Graph, required: list[str]
) -> Evaluation:
    """Build the evaluation from `graph`, with partial sums in place of the metrics.

    Only the outputs that are `required`, and the partial sums, count in its `operations`.
    """
    metrics = {name: at for at, name in enumerate(graph.outputs) if name in _METRICS}
    # Cut the graph in two. The first half runs on each batch and gives the partial sums, called `parts`, at the nodes
    # `sources`. The second half, `finish`, computes the metrics once the parts of all batches have been combined.
    halves = cut(graph.module, list(metrics.values()), _trial_inputs(spec, graph, input_names))
    # An older agent, written for bundle format 1, reads `loss` and `predicted` by position, so those stay first.
    results = zip(graph.outputs, results_of(graph.module), strict=True)
    kept = {name: node for name, node in results if name == "loss" or name not in metrics}
    graph.module.graph.output_node().args = ([*kept.values(), *halves.sources],)
    prune(graph.module)
    read_from_results(graph.module)
    parts = numbered("p", len(halves.parts))
    graph = replace(graph, outputs=[*kept, *parts])
    scoring = Scoring(
        parts=halves.parts,
        finish=base64.b64encode(to_onnx(Graph(halves.finish, parts, list(metrics), ()))).decode(),
        max_rows=halves.max_rows,
        is_poolable=halves.is_poolable,
        labels_per_row=_at_length(spec, spec.classifier, spec.example.columns[-1].shape).span if spec.classifier else 0,
        has_cross_entropy="cross_entropy" in metrics,
        classes=spec.classifier.class_outputs(spec.example.columns[-1]) if spec.classifier else None,
    )
    counted = with_results(graph.module, [at for at, name in enumerate(graph.outputs) if name in (*required, *parts)])
    costs = count_operations(counted), working_bytes(graph.module)
    return Evaluation(graph, scoring, *costs, traced.branch_batch_sizes, traced.branch_lengths)


def _run_once(spec: ModelSpec, step: TrainingStep, graph: Graph) -> None:
    """Run the graph on ONNX Runtime, which raises if it lacks a kernel for some operator and type."""
    data = _trial_inputs(spec, graph, step.input_names)[0]
    batch = [tensor.numpy() for tensor in data[: len(spec.example.columns) + len(graph.noise)]]
    evaluator = OnnxEvaluator(to_onnx(graph), spec.arrays(step.frozen), threads=1)
    evaluator.outputs(spec.arrays(spec.trained + step.buffers), batch)


def _output_name(position: int) -> str:
    """Return the graph's name for one of the model's outputs."""
    return f"output{position}" if position else "output"


def trace_evaluation(spec: ModelSpec, step: TrainingStep, is_table: bool) -> Evaluation:
    """Return the evaluation graph, which also offers the model's outputs to users' custom metrics.

    The outputs are added one by one. At the first that is unsuitable or too costly, the user is warned and the rest are
    left out too, because a metric tells the outputs apart by position. These optional outputs never fail an export, and
    do not count in the manifest's `eval_operations`. With `is_table`, the bundle has a CSV schema, and the first output
    is required.
    """
    traced, required, predicted = _trace_evaluation(spec, is_table)
    outputs, results = {name: at for at, name in enumerate(required)}, results_of(traced.module)
    graph, computed = traced.graph(step.input_names, outputs), needed_for(traced.module, results[: len(required)])
    max_operations = (1 + MAX_EXTRA_SHARE) * count_operations(graph.module).per_example + NEGLIGIBLE_OPERATIONS
    offered = 1 if is_table else 0
    for position, at in enumerate(range(len(required), len(results) - len(predicted.names)), start=offered):
        outputs[_output_name(position)] = at
        try:
            if not batch_axes(results[at]) or value_of(results[at]).dtype == torch.bool:
                raise ExportError("it is boolean, or has no batch dimension")
            candidate = traced.graph(step.input_names, outputs)
            if count_operations(candidate.module).per_example > max_operations:
                raise ExportError("the loss does not need it, and it would slow evaluation down")
            if results[at] not in computed:  # otherwise it adds no operator, and the parity check runs them all
                _run_once(spec, step, candidate)
        except Exception as error:
            cause = error if isinstance(error, ExportError) else summary(error)
            warn(f"custom metrics will not get the model's output {position + 1} or any later one ({cause})")
            break
        graph = candidate
        offered += 1
    evaluation = _evaluation(spec, traced, step.input_names, graph, required)
    estimate = None if spec.classifier else find_estimate(spec)
    if estimate is not None and estimate.position < offered:
        name, masked = _output_name(estimate.position), estimate.masked_targets
        evaluation = replace(evaluation, scoring=replace(evaluation.scoring, estimate=name, masked_targets=masked))
    predict_graph, prediction = cut_prediction(spec, traced, step.input_names, predicted, offered)
    return replace(evaluation, predict_graph=predict_graph, prediction=prediction)

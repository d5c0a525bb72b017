"""Traces the training step once for each runtime, as each has decompositions of its own, and the evaluation once."""

from collections.abc import Sequence

from fedwatt_export.decompositions.registry import EXECUTORCH, ONNX, tracing_for
from fedwatt_export.errors import ExportError
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.prefix.native import native_frozen_layers
from fedwatt_export.prefix.search import find_cut
from fedwatt_export.progress import report
from fedwatt_export.tracing.cost_model import count_operations
from fedwatt_export.tracing.evaluation import Evaluation, trace_evaluation
from fedwatt_export.tracing.layouts import planned_layouts
from fedwatt_export.tracing.training_step import TrainingStep, trace_training
from fedwatt_wire.manifest import Runtime


def _has_prefix(spec: ModelSpec, step: TrainingStep) -> bool:
    """Return whether devices would gain from caching the output of the step's first, frozen layers."""
    if not step.frozen:
        return False
    graph = step.graphs["sgd"]
    operations = count_operations(graph.module).at(spec.example.length_of(spec.example.batch()))
    return find_cut([graph], len(spec.inputs), operations.per_example) is not None


def _check_same_inputs(first: TrainingStep, second: TrainingStep) -> None:
    """Refuse two traces that one manifest cannot describe."""
    if first.input_names != second.input_names or first.graphs["sgd"].noise != second.graphs["sgd"].noise:
        raise ExportError(
            "the model changes other buffers or draws other random numbers each time that it is traced; "
            "export it for one runtime"
        )


def trace_for_runtimes(
    spec: ModelSpec, runtimes: Sequence[Runtime], is_table: bool
) -> tuple[dict[Runtime, TrainingStep], Evaluation]:
    """Return the training step of each runtime, and the evaluation, which always runs on ONNX Runtime.

    A prefix is cut off only where all the graphs compute it alike. So if ExecuTorch's step has one, every graph gets
    ExecuTorch's decompositions, and the runtimes share one step.
    """
    steps: dict[Runtime, TrainingStep] = {}
    decompositions = ONNX
    report("Tracing the training step")
    with planned_layouts(spec), native_frozen_layers(spec):
        if "executorch" in runtimes:
            with tracing_for(EXECUTORCH):
                step = steps["executorch"] = trace_training(spec)
            if _has_prefix(spec, step):
                steps, decompositions = dict.fromkeys(runtimes, step), EXECUTORCH
        if "onnx" in runtimes and "onnx" not in steps:
            step = steps["onnx"] = trace_training(spec)
            _check_same_inputs(step, steps.get("executorch", step))
        report("Tracing the evaluation")
        with tracing_for(decompositions):
            return steps, trace_evaluation(spec, step, is_table)

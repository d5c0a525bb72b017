"""Traces one training step (forward pass, backward pass and SGD update) into graphs.

The step is a pure function: it takes the batch, the hyperparameters, the model's tensors and the momentum, and returns
the loss and the next values. It is traced once. The graphs for plain SGD and for SGD with momentum are two subsets of
that trace.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedwatt_export.decompositions.registry import ONNX, traced_runtime
from fedwatt_export.errors import ExportError
from fedwatt_export.graph import Graph, inputs_of, numbered, results_of
from fedwatt_export.inspection.model_state import ModelState
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.passes.masks import guard_masks, ramp_relu_masks
from fedwatt_export.passes.node_order import schedule
from fedwatt_export.passes.recomputation import recompute_cheap_values
from fedwatt_export.tracing.tracer import ModelContext, Trace, trace
from fedwatt_wire.manifest import HYPERPARAMETERS, MIN_MOMENTUM, StepKind

# The types of buffer whose changes the coordinator can average.
_AVERAGEABLE = (torch.float32, torch.float64, torch.int32, torch.int64)


@dataclass(frozen=True)
class TrainingStep:
    """The training graphs. The model's tensors that get no gradient are named in either `buffers` or `frozen`."""

    graphs: dict[StepKind, Graph]
    buffers: list[str]  # changed by the step, as BatchNorm's statistics are, and so sent with the parameters
    frozen: list[str]  # never changed, and so downloaded only once
    input_names: list[str]  # the graphs' name for each of `ModelSpec.tensors`, such as w0 or f0
    branch_batch_sizes: set[int]  # the batch sizes at which the model's Python code could take another branch
    branch_lengths: set[int]  # the same for the length of sequences


def _trace_step(spec: ModelSpec, untrained: Sequence[str]) -> Trace:
    """Trace one step that computes the results of both the plain SGD graph and the momentum graph.

    The results are, in order: the loss, the parameters after plain SGD, the parameters after SGD with momentum and
    weight decay, the new velocities (the momentum), and the `untrained` tensors, which are those that get no gradient.
    """
    is_linear = spec.has_linear_backward  # finding out runs the model, so it cannot wait until the trace

    def step(tracing: ModelContext, batch: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        # After the hyperparameters come the model's tensors, and then a velocity for each trained parameter.
        lr, momentum, decay, *rest = inputs
        tensors = dict(zip(spec.tensors, rest, strict=False))
        velocities, weights = rest[len(tensors) :], [tensors[name] for name in spec.trained]
        leaves = [weight.detach().requires_grad_() for weight in weights]
        tensors |= dict(zip(spec.trained, leaves, strict=True)) | {name: tensors[name].clone() for name in untrained}
        state = ModelState(spec.model, tensors)
        with state.active(), tracing():
            loss, _ = spec.run(batch)
            # Each move is -lr times a gradient, and the velocities are stored with the same factor. This must be the
            # first use of lr, because `guard_masks` takes that use for the start of the backward pass.
            scale = -lr
            if is_linear:  # starting the backward pass from -lr saves multiplying each gradient by it
                moves = torch.autograd.grad(loss, leaves, scale)
            else:
                moves = tuple(scale * gradient for gradient in torch.autograd.grad(loss, leaves))
        # The new velocity is momentum * v - lr * decay * w + move. With the momentum factored out, as below, it needs
        # two temporaries of a weight's size, not three. The clamp avoids a division by 0.
        kept = momentum.clamp(min=MIN_MOMENTUM)
        shrink = -lr * decay / kept
        velocities = [(v + shrink * w) * kept + move for v, w, move in zip(velocities, weights, moves, strict=True)]
        # The parameters after plain SGD, followed by the parameters after SGD with momentum.
        updated = [w + change for changes in (moves, velocities) for w, change in zip(weights, changes, strict=True)]
        return [loss.detach(), *updated, *velocities, *(state.tensors[name].detach() for name in untrained)]

    hyperparameters = [torch.zeros(()) for _ in HYPERPARAMETERS]
    velocities = [torch.zeros(spec.tensors[name].shape) for name in spec.trained]
    return trace(spec, step, [*hyperparameters, *spec.tensors.values(), *velocities])


def trace_training(spec: ModelSpec) -> TrainingStep:
    """Return the graphs for plain SGD and for SGD with momentum."""
    count = len(spec.trained)
    untrained = [name for name in spec.tensors if name not in spec.trained]
    traced = _trace_step(spec, untrained)
    lr, _momentum, _decay, *inputs = inputs_of(traced.module)[traced.data_inputs :]
    # In the backward pass, an infinity times a mask's 0 would give NaN, so such products are turned into `where`.
    guard_masks(traced.module, lr)
    if traced_runtime.get() is ONNX and not any(column.allows_nan for column in spec.example.columns):
        ramp_relu_masks(traced.module, lr)

    # A tensor that the step hands back untouched is frozen. For the others, note the index of their result. Those
    # results follow the loss and three groups of `count` results: see `_trace_step`.
    sources, results = dict(zip(spec.tensors, inputs, strict=False)), results_of(traced.module)
    changed = {name: at for at, name in enumerate(untrained, 1 + 3 * count) if results[at] is not sources[name]}
    for name in changed:
        if spec.tensors[name].dtype not in _AVERAGEABLE:
            raise ExportError(f"{name} changes in training, but its type cannot be averaged; make it float32 or int64")
    frozen = [name for name in untrained if name not in changed]
    # In the graphs, w names the weights (parameters, then changing buffers), f the frozen tensors and m the momentum.
    graph_names = {name: f"w{index}" for index, name in enumerate([*spec.trained, *changed])}
    graph_names |= {name: f"f{index}" for index, name in enumerate(frozen)}

    def outputs(prefix: str, first: int) -> dict[str, int]:
        """Name the `count` results from index `first` on, as in {"next_w0": first, "next_w1": first + 1}."""
        return {f"next_{prefix}{index}": first + index for index in range(count)}

    input_names = [graph_names[name] for name in spec.tensors]
    names = [*HYPERPARAMETERS, *input_names, *numbered("m", count)]
    plain = {"loss": 0} | outputs("w", 1) | {f"next_{graph_names[name]}": at for name, at in changed.items()}
    with_momentum = plain | outputs("w", 1 + count) | outputs("m", 1 + 2 * count)
    graphs: dict[StepKind, Graph] = {"sgd": traced.graph(names, plain), "momentum": traced.graph(names, with_momentum)}
    for graph in graphs.values():
        recompute_cheap_values(graph.module, inputs_of(graph.module)[graph.inputs.index("lr")])
        schedule(graph.module)
    return TrainingStep(graphs, list(changed), frozen, input_names, traced.branch_batch_sizes, traced.branch_lengths)

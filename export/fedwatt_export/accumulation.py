"""Finds out whether devices may take a model's training step in micro-batches. See `fedwatt_wire.accumulation`.

The form of the loss is read from the traced graph. A trial then compares the gradient of a whole batch with that of its
micro-batches, which catches what the form does not show: rows that change places, a backward pass of the user's own
that relates rows, and random numbers that are laid out otherwise than their shape suggests.
"""

import base64
import math
from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper
from torch.fx import Node

from fedwatt_agent.runtimes import Trainer, known_answer, selection
from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_agent.training.accumulation import MicroBatchTrainer, UnevenSharesError
from fedwatt_export.errors import ExportError
from fedwatt_export.frozen.store import FrozenStore
from fedwatt_export.graph import Graph, inputs_of, row_symbols, size_at, with_results
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.to_onnx.convert import to_onnx
from fedwatt_export.tracing.loss_terms import find_divisors
from fedwatt_export.tracing.noise import DRAWN_SHAPE
from fedwatt_export.tracing.partial_sums import is_size
from fedwatt_export.verification.known_answers import usual_range
from fedwatt_wire.accumulation import TARGET, Accumulation
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import Array, KnownAnswer, Manifest, graph_file
from fedwatt_wire.messages import LocalConfig

MAX_GRAPH_BYTES = 2**20  # of the divisors' graph, which goes into the manifest
TRIAL_ROWS = 3  # split into 1 and 2, so that the shares differ
TOLERANCE = 1e-3  # of each gradient's norm, or of a tenth of the largest if that is more


def _noise_groups(noise: Node) -> tuple[int, int]:
    """Return how many groups come before the batch axis of a random input, as a count and a power of the length."""
    shape = noise.meta[DRAWN_SHAPE]
    axis = next((axis for axis, size in enumerate(shape) if row_symbols(size)), 0)
    count, doubled = (size_at(math.prod(shape[:axis]), 1, length=length) for length in (1, 2))
    # Doubling the length multiplies the groups by 2 ** power.
    return max(count, 1), (doubled // max(count, 1)).bit_length() - 1


def _describe(step: Graph, columns: int, store: FrozenStore) -> Accumulation | None:
    """Return what a device needs to split the `step`, or None if the form of its loss does not allow that."""
    module = with_results(step.module, [step.outputs.index("loss")])
    inputs = dict(zip(step.inputs, inputs_of(module), strict=True))
    groups = tuple(_noise_groups(inputs[f"d{columns + index}"]) for index in range(len(step.noise)))
    small = (name for name, array in store.arrays.items() if name in inputs and array.nbytes <= MAX_GRAPH_BYTES)
    divisors = find_divisors(module, columns, [inputs[name] for name in small])
    if divisors is None:
        return None
    for node in module.graph.nodes:
        if node.op == "call_function" and is_size(node):
            node.target, node.args = int, ()  # conversion reads only its expression, so it needs no other node
    module.graph.output_node().args = (divisors,)
    module = with_results(module, range(len(divisors)))
    names = []
    for name, node in zip(step.inputs, inputs_of(module), strict=True):
        if name == f"d{columns - 1}":
            names.append(TARGET)
        elif node.users:
            names.append(name)
        else:
            module.graph.erase_node(node)
    model = onnx.load_from_string(to_onnx(Graph(module, names, [f"divisor{n}" for n in range(len(divisors))], ())))
    for value in [value for value in model.graph.input if value.name in store.arrays]:  # such as class weights
        model.graph.input.remove(value)
        model.graph.initializer.append(numpy_helper.from_array(store.arrays[value.name], value.name))
    if model.ByteSize() > MAX_GRAPH_BYTES:
        return None
    positions = tuple(int(name[1:]) for name in names if name.startswith("d"))
    return Accumulation(base64.b64encode(model.SerializeToString()).decode(), positions, groups)


def _trial_case(bundle: Bundle) -> KnownAnswer:
    """Return the trial's made-up weights and rows. A known-answer case is best, as rounding matters little on it."""
    if known := bundle.manifest.known_answers:
        return next(iter(known.values()))
    return KnownAnswer(LocalConfig(), 0, tuple(map(usual_range, bundle.initial_weights())), (), ())


def _trial_step(trainer: Trainer, manifest: Manifest, case: KnownAnswer) -> tuple[float, list[Array]]:
    """Take a step on made-up weights and rows, at a rate that hides no gradient. Return its loss and its changes."""
    trainer.start(known_answer.made_up_weights(manifest, case), LocalConfig(lr=1e6))
    loss = trainer.step(known_answer.made_up_batch(manifest, TRIAL_ROWS, case.seed), is_last=True)
    pairs = zip(trainer.weights(), known_answer.made_up_weights(manifest, case), strict=True)
    return loss, [np.subtract(new, old, out=old) for new, old in pairs]


def _micro_batches_agree(bundle: Bundle, manifest: Manifest) -> bool:
    """Return whether a step in micro-batches has the loss and the gradient of a whole one."""
    trainer = selection.load("onnx", "cpu", bundle.folder / graph_file("onnx", "sgd"), manifest, bundle.frozen(), 1)
    case = _trial_case(bundle)
    loss, changes = _trial_step(MicroBatchTrainer(trainer, manifest, lambda _: TRIAL_ROWS - 1), manifest, case)
    whole_loss, whole_changes = _trial_step(trainer, manifest, case)
    norms = np.array([np.linalg.norm(change) for change in whole_changes])
    errors = np.array([np.linalg.norm(ours - theirs) for ours, theirs in zip(changes, whole_changes, strict=True)])
    is_close = errors < TOLERANCE * np.maximum(norms, 0.1 * norms.max())  # false if there is no gradient to compare
    return bool(is_close.all()) and math.isclose(loss, whole_loss, rel_tol=TOLERANCE, abs_tol=1e-6)


def add_accumulation(spec: ModelSpec, bundle: Bundle, step: Graph, store: FrozenStore) -> Manifest:
    """Return the manifest, with an `accumulation` if the training graph `step` gives the same in micro-batches."""
    manifest = bundle.manifest
    # Buffers would change with each micro-batch. ExecuTorch sets its memory aside ahead, whatever the batch.
    if manifest.buffers or "onnx" not in manifest.runtimes:
        return manifest
    try:
        described = replace(manifest, accumulation=_describe(step, len(manifest.columns), store))
        # A hook that clips gradients would clip those of a micro-batch elsewhere, though perhaps not in the trial.
        if described.accumulation and spec.has_linear_backward and _micro_batches_agree(bundle, described):
            return described
    except (ExportError, GraphError, UnevenSharesError):
        pass
    return manifest

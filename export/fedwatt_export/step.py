"""The training step and the evaluation as pure functions of tensors, traced into graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fedwatt_export import rewrites
from fedwatt_export.subject import TRACED_BATCH, Subject
from fedwatt_export.tracing import trace


@dataclass(frozen=True)
class Graph:
    """A traced function with named inputs and outputs. The first `batched` inputs have a dynamic batch."""

    module: GraphModule
    example: tuple[Tensor, ...]
    batched: int
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Steps:
    """`train` has the outputs of plain SGD and, prefixed with `full_`, those of momentum and decay."""

    train: Graph
    evaluate: Graph
    parameters: list[str]
    buffers: list[str]
    frozen: list[str]


def _bound(subject: Subject, state: dict[str, Tensor]) -> Callable[..., Any]:
    return lambda *args, **kwargs: torch.func.functional_call(subject.model, state, args, kwargs)


def _train_step(subject: Subject, buffers: Sequence[str]) -> Callable[..., list[Tensor]]:
    batched = len(subject.example.columns)

    def step(*args: Tensor) -> list[Tensor]:
        batch, (lr, momentum, decay, *rest) = args[:batched], args[batched:]
        state = dict(zip(subject.tensors, rest, strict=False))
        velocities = rest[len(state) :]
        weights = [state[name] for name in subject.trained]
        leaves = [weight.detach().requires_grad_() for weight in weights]
        state |= dict(zip(subject.trained, leaves, strict=True))
        state |= {name: state[name].clone() for name in buffers}
        with torch.enable_grad():
            loss, _ = subject.run(_bound(subject, state), batch)
            # Seeding the backward pass with -lr saves a pass over every gradient.
            moves = torch.autograd.grad(loss, leaves, -lr)
        shrink = -lr * decay
        velocities = [momentum * v + move + shrink * w for v, move, w in zip(velocities, moves, weights, strict=True)]
        return [
            loss.detach(),
            *(weight + move for weight, move in zip(weights, moves, strict=True)),
            *(weight + velocity for weight, velocity in zip(weights, velocities, strict=True)),
            *velocities,
            *(state[name].detach() for name in buffers),
        ]

    return step


def _evaluation(subject: Subject) -> Callable[..., list[Tensor]]:
    batched = len(subject.example.columns)

    def evaluate(*args: Tensor) -> list[Tensor]:
        state = {name: tensor.clone() for name, tensor in zip(subject.tensors, args[batched:], strict=True)}
        loss, output = subject.run(_bound(subject, state), args[:batched])
        return [loss, output.argmax(subject.labels.axis)] if subject.labels else [loss]

    return evaluate


def trace_steps(subject: Subject) -> Steps:
    batch = subject.example.batch(TRACED_BATCH)
    state = [tensor.detach().contiguous() for tensor in subject.tensors.values()]
    hyperparameters = {name: torch.tensor(0.1) for name in ("lr", "momentum", "weight_decay")}
    velocities = [torch.zeros(subject.tensors[name].shape) for name in subject.trained]
    candidates = [name for name, _ in subject.model.named_buffers()]

    example = (*batch, *hyperparameters.values(), *state, *velocities)
    train = trace(_train_step(subject, candidates), example, len(batch))
    # A buffer that the step hands back untouched is a constant: it need not travel every round.
    first_state = len(batch) + len(hyperparameters)
    position = {name: first_state + index for index, name in enumerate(subject.tensors)}
    first_buffer = 1 + 3 * len(subject.trained)
    changed = rewrites.drop_passed_through(
        train, {first_buffer + index: position[name] for index, name in enumerate(candidates)}
    )
    buffers = [candidates[output - first_buffer] for output in changed]
    weights = subject.trained + buffers
    frozen = [name for name in subject.tensors if name not in weights]

    alias = {name: f"w{i}" for i, name in enumerate(weights)} | {name: f"f{i}" for i, name in enumerate(frozen)}
    data_names = [f"d{index}" for index in range(len(batch))]
    state_names = [alias[name] for name in subject.tensors]
    velocity_names = [f"m{index}" for index in range(len(velocities))]
    outputs = [
        "loss",
        *(f"next_{alias[name]}" for name in subject.trained),
        *(f"full_next_{alias[name]}" for name in subject.trained),
        *(f"full_next_{name}" for name in velocity_names),
        *(f"next_{alias[name]}" for name in buffers),
    ]
    inputs = [*data_names, *hyperparameters, *state_names, *velocity_names]

    with subject.evaluating():
        evaluate = trace(_evaluation(subject), (*batch, *state), len(batch))
    results = ["loss", "predicted"] if subject.labels else ["loss"]
    return Steps(
        Graph(train, example, len(batch), inputs, outputs),
        Graph(evaluate, (*batch, *state), len(batch), data_names + state_names, results),
        subject.trained,
        buffers,
        frozen,
    )

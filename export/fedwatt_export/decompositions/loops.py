"""A loop as one node of a traced graph, so that the graph's size does not depend on the number of iterations.

The node is a call of our operator `scan`, which works like ONNX's Scan. It names its *body*, a plain function of
tensors. Passes treat the node like any other operator with several results. What must look inside, such as conversion
and the cost model, gets the body as a graph from `Loop.of`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fedwatt_export.graph import value_of, with_results
from fedwatt_export.tracing.recorder import record

Tensors = Sequence[Tensor]
# A body takes the states, one slice of each sequence, and the constants. It returns the next states, and its outputs.
# It must be pure, use only operators that have an ONNX lowering, and have a `repr` that tells it from other bodies.
Body = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
_BODIES: dict[str, Body] = {}  # by `repr`, as an operator's argument cannot be a function

_library = torch.library.Library("fedwatt", "FRAGMENT")
_library.define("scan(str body, Tensor[] states, Tensor[] sequences, Tensor[] constants, bool reverse) -> Tensor[]")
scan: Any = torch.ops.fedwatt.scan.default


def loop(
    body: Body, states: Tensors, sequences: Tensors, constants: Tensors, *, reverse: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """Call `body` on each slice of the `sequences` along their first axis, or with `reverse` from last to first.

    Return the final states, and each of the body's outputs stacked in the order of the sequences. A loop has no
    gradient, so call this inside an `autograd.Function` whose backward pass is another loop.
    """
    _BODIES[repr(body)] = body
    results = scan(repr(body), list(states), list(sequences), list(constants), reverse)
    return results[: len(states)], results[len(states) :]


def _scan_in_python(body: str, states: Tensors, sequences: Tensors, constants: Tensors, reverse: bool) -> list[Tensor]:
    """Compute `scan` on real tensors."""
    slices = list(zip(*(sequence.unbind() for sequence in sequences), strict=True))
    outputs = []
    for inputs in reversed(slices) if reverse else slices:
        states, output = _BODIES[body](states, inputs, constants)
        outputs.append(output)
    return [*states, *map(torch.stack, zip(*(reversed(outputs) if reverse else outputs), strict=True))]


def _like_slices(sequences: Tensors) -> list[Tensor]:
    return [sequence.new_empty(sequence.shape[1:]) for sequence in sequences]


def _fake_scan(body: str, states: Tensors, sequences: Tensors, constants: Tensors, _reverse: bool) -> list[Tensor]:
    """Return tensors with the shapes of `scan`'s results."""
    _, outputs = _BODIES[body](states, _like_slices(sequences), constants)
    stacked = [output.new_empty(sequences[0].shape[0], *output.shape) for output in outputs]
    return [*(state.new_empty(state.shape) for state in states), *stacked]


_library.impl("scan", _scan_in_python, "CPU")
torch.library.register_fake(scan, _fake_scan, lib=_library)


def _traced_body(name: str, states: Tensors, sequences: Sequence[Any], constants: Tensors) -> GraphModule:
    """Return the graph of a body, given the fake tensors of its loop."""
    first_slice, first_constant = len(states), len(states) + len(sequences)

    def flat_body(*inputs: Tensor) -> list[Tensor]:
        groups = inputs[:first_slice], inputs[first_slice:first_constant], inputs[first_constant:]
        following, outputs = _BODIES[name](*groups)
        return [*following, *outputs]

    with sequences[0].fake_mode:
        slices = _like_slices(sequences)
    return record(flat_body, [*states, *slices, *constants], decompositions={})


@dataclass(frozen=True)
class Loop:
    """A node of `scan`, taken apart.

    `body` is a graph from the states, the slices and the constants to the `results`, which are the indices of the
    node's results that are needed: every state, and each output that is read. The caller may change that graph.
    """

    body: GraphModule
    results: list[int]
    states: list[Node]
    sequences: list[Node]
    constants: list[Node]
    reverse: bool

    @classmethod
    def of(cls, node: Any) -> "Loop":
        name, states, sequences, constants, reverse = node.args
        whole = _traced_body(name, *(list(map(value_of, group)) for group in (states, sequences, constants)))
        results = sorted({*range(len(states)), *(user.args[1] for user in node.users)})
        return cls(with_results(whole, results), results, states, sequences, constants, reverse)

    @property
    def iterations(self) -> Any:
        """The static or symbolic number of iterations."""
        return value_of(self.sequences[0]).shape[0]

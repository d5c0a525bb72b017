"""Writes a loop as calls and a jump back to the first of them.

ExecuTorch's compiler has a scan too, but its programs fail on any batch but the largest.

Elsewhere in a program, each tensor is written once. A loop's states and counter are written in every iteration, so
their calls are added directly, where the builder cannot take two of them for the same.
"""

from collections.abc import Callable, Sequence
from typing import Any

from fedwatt_export.decompositions.loops import Loop
from fedwatt_export.graph import results_of, value_of
from fedwatt_export.to_executorch.builder import JUMP, Builder, Call, Contents, Number, Value, size_of

_ADD = "executorch_prim::add.Scalar"


def _resized(net: Builder, x: Value) -> Value:
    """Give a tensor the shape that it has for this batch. Its memory stays as it is."""
    net.calls.append(Call("aten::empty.out", (tuple(map(net.number, x.shape)), None), (x,)))
    return x


def lowered_loop(
    net: Builder,
    loop: Loop,
    lower_body: Callable[[Sequence[Value]], list[Value]],
    values: dict[Any, Value],
    contents: Contents,
) -> dict[int, Value]:
    """Add a loop, and return its results by their indices.

    `lower_body` adds the body's calls for given inputs. `values` has the tensor of each of the loop's arguments, and
    `contents` is all that those may hold.
    """
    iterations, fakes = size_of(loop.iterations), map(value_of, results_of(loop.body)[len(loop.states) :])
    states = [net.copy(values[node]) for node in loop.states]
    stacks = [_resized(net, net.tensor(fake.dtype, (iterations, *fake.shape))) for fake in fakes]
    before, step, last = (iterations, -1, 0) if loop.reverse else (-1, 1, iterations - 1)
    index, is_done, last = Number(), Number(), net.number(last)
    net.calls.append(Call(_ADD, (net.number(before), 0), (index,)))

    start = len(net.calls)
    net.calls.append(Call(_ADD, (index, step), (index,)))
    sequences = (values[node] for node in loop.sequences)
    slices = [net.call("aten::select_copy.int_out", [x, 0, index], x.dtype, x.shape[1:]) for x in sequences]
    for value in *states, *slices:
        value.contents = contents
    results = lower_body([*states, *slices, *(values[node] for node in loop.constants)])
    for stack, output in zip(stacks, results[len(states) :], strict=True):
        net.calls.append(Call("executorch_prim::et_copy_index.tensor", (stack, output, index), (stack,)))
    for state, following in zip(states, results, strict=False):
        net.copy(following, state)
    net.calls.append(Call("executorch_prim::eq.Scalar", (index, last), (is_done,)))
    # The jump counts as reading all that the next iteration needs from before the loop, which so keeps its memory.
    body = net.calls[start:]
    made = {result for call in body for result in call.results}
    held = dict.fromkeys([*states, *stacks, *(each for call in body for each in call.reads() if each not in made)])
    net.calls.append(Call(JUMP, (is_done, body[0], tuple(held)), (*states, *stacks)))

    # Copying a slice into a stack also cuts the stack off after that slice.
    finals = [*map(net.copy, states), *(_resized(net, stack) for stack in stacks)]
    return dict(zip(loop.results, finals, strict=True))

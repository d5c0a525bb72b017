"""Counts a graph's arithmetic and memory. From those, a device's time and its largest batch are estimated."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from fedwatt_export.decompositions.loops import Loop, scan
from fedwatt_export.graph import RESHAPES, SizeBounds, aten, has_tag, inputs_of, is_static, is_tensor, size_at, value_of
from fedwatt_wire.manifest import PerBatch


class _Lifetime(NamedTuple):
    """The memory of one value, which is held from the node at place `first` to that at `last`."""

    values: Any  # a static or symbolic count
    value_bytes: int
    first: int
    last: int


def node_operations(node: Any) -> Any:
    """Return the number of arithmetic operations in one node, which may depend on the symbolic batch size.

    A matrix product or convolution counts two for each multiply-add. A reduction counts one for each value that it
    reads, a view counts none, and anything else counts one for each value of its result. A loop counts its body
    once for each iteration.
    """
    if node.target is scan:
        loop = Loop.of(node)
        return loop.iterations * sum(map(node_operations, loop.body.graph.nodes))
    if node.op != "call_function" or not is_tensor(node):
        return 0
    size, args = value_of(node).numel(), node.args
    if node.target in (aten.mm.default, aten.bmm.default, aten.addmm.default):
        return 2 * size * value_of(args[-1]).shape[-2]  # each result sums over the rows of the right-hand matrix
    if node.target is aten.convolution.default:
        # Each output value, or each input value if transposed, is multiplied by one filter of the weight, `args[1]`.
        is_transposed = args[6]
        return 2 * (value_of(args[0]).numel() if is_transposed else size) * math.prod(value_of(args[1]).shape[1:])
    if has_tag(node, torch.Tag.reduction):
        return value_of(args[0]).numel()
    # A target without `is_view` is a Python function such as getitem, which does no arithmetic either.
    return 0 if getattr(node.target, "is_view", True) else size


def _producer(node: Any) -> Any:
    """Return the node that allocates a value. For one of several results, such as a loop's, that is their operator."""
    return node.args[0] if node.target is getitem else node


def _lifetimes(module: GraphModule) -> list[_Lifetime]:
    """Return the memory of every tensor, if inputs stay and every other value is freed after its last use."""
    places, lifetimes = {node: at for at, node in enumerate(module.graph.nodes)}, []
    for node in filter(is_tensor, places):
        last = len(places) if node.op == "placeholder" else max(places[user] for user in (node, *node.users))
        lifetimes.append(
            _Lifetime(value_of(node).numel(), value_of(node).element_size(), places[_producer(node)], last)
        )
    return lifetimes


def _working_lifetimes(module: GraphModule) -> list[_Lifetime]:
    """Return the memory of the tensors that grow with the batch. A reshaped tensor shares that of its source."""
    places = {node: at for at, node in enumerate(module.graph.nodes)}
    lasts: dict[Any, int] = {}
    for node in filter(is_tensor, reversed(places)):
        uses = (lasts[user] if user.target in RESHAPES else places[user] for user in node.users)
        lasts[node] = max(uses, default=places[node])
    return [
        _Lifetime(value_of(node).numel(), value_of(node).element_size(), places[_producer(node)], last)
        for node, last in lasts.items()
        if node.target not in RESHAPES and not is_static(*value_of(node).shape)
    ]


def _peak_bytes_at(
    lifetimes: Sequence[_Lifetime], batch_size: int, length: int | None = None, bounds: SizeBounds = ()
) -> int:
    """Return the most memory that is held at once."""
    changes: Counter[int] = Counter()  # the bytes allocated minus the bytes freed, at each place
    for each in lifetimes:
        size_bytes = size_at(each.values, batch_size, bounds, length) * each.value_bytes
        changes[each.first] += size_bytes
        changes[each.last + 1] -= size_bytes
    return max(accumulate(changes[place] for place in sorted(changes)), default=0)


def _fit(cost_at: Callable[[int, int | None], int], batch_sizes: tuple[int, int], lengths: range | None) -> PerBatch:
    """Return the straight line through the costs at two batch sizes, for some of the `lengths` if those are free.

    Costs grow faster than the length, so a device that interpolates between the listed lengths errs on the high side.
    """

    def line(length: int | None) -> PerBatch:
        small_batch, large_batch = batch_sizes
        small_cost = cost_at(small_batch, length)
        per_example = max((cost_at(large_batch, length) - small_cost) // (large_batch - small_batch), 0)
        return PerBatch(max(small_cost - per_example * small_batch, 0), per_example)

    if lengths is None:
        return line(None)
    doubling = (2**power for power in range(4, lengths[-1].bit_length()) if 2**power in lengths)
    lines = {length: line(length) for length in sorted({lengths[0], *doubling, lengths[-1]})}
    return replace(lines[lengths[-1]], by_length=tuple((n, each.fixed, each.per_example) for n, each in lines.items()))


def _lengths(module: GraphModule) -> range | None:
    """Return the lengths that the graph's sequences may have, or None if its shapes are fixed."""
    lengths: range | None = value_of(inputs_of(module)[0]).fake_mode.shape_env.lengths
    return lengths


def count_operations(module: GraphModule) -> PerBatch:
    """Return the arithmetic of one run of the graph, as a fixed part and a part for each example.

    The two parts are fitted at batch sizes 8 and 40, which span the usual ones.
    """
    counts = list(map(node_operations, module.graph.nodes))
    return _fit(lambda rows, length: sum(size_at(n, rows, length=length) for n in counts), (8, 40), _lengths(module))


def peak_bytes(module: GraphModule) -> PerBatch:
    """Return an upper bound on the graph's peak memory, as a fixed part and a part for each example.

    The peak is convex in the batch size, so between batch sizes 2 and 4096 it lies below the line through those two.
    """
    return _fit(partial(_peak_bytes_at, _lifetimes(module)), (2, 4096), _lengths(module))


def working_bytes(module: GraphModule) -> PerBatch:
    """Return the peak memory of the values that grow with the batch, by which evaluation sizes its batches."""
    return _fit(partial(_peak_bytes_at, _working_lifetimes(module)), (2, 4096), _lengths(module))


def working_bytes_at(module: GraphModule, batch_size: int) -> int:
    """Return the peak memory of the values that grow with the batch, at one batch size and the traced length."""
    return _peak_bytes_at(_working_lifetimes(module), batch_size)


def largest_batch(module: GraphModule, max_bytes: int, bounds: SizeBounds) -> int:
    """Return the most rows for which the graph's peak memory stays within `max_bytes`.

    `bounds` gives an upper bound for each size that depends on the values of the data, such as a selection by a mask.
    """
    # A binary search over the batch sizes, with an upper end that is unlimited in practice.
    return bisect_right(range(1, 2**53), max_bytes, key=partial(_peak_bytes_at, _lifetimes(module), bounds=bounds))

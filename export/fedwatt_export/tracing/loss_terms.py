"""Shows from a traced loss that it is a sum of terms, each a sum over the rows with a divisor that the data decides.

`fedwatt_wire.accumulation` says what a device does with that. Trying the loss on some batches could not show it: a
loss that skips the label -1 looks like a plain mean until a batch has that label.

Going through the graph, each value that depends on the batch is found to be one of these:

- *plain*: it has values for each row, which no other row affects.
- *linear*: it is a sum of plain values, or of their sums over the rows, each divided by one of its divisors.
- neither, like the batch's variance. Such a value may still be a divisor, if it is one number that no weight affects.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fedwatt_export.graph import (
    aten,
    batch_axes,
    has_tag,
    inputs_of,
    insert,
    is_tensor,
    operator_name,
    results_of,
    row_symbols,
    value_of,
)
from fedwatt_export.tracing.partial_sums import from_row_numbers, is_proportional, is_size, relates_rows

# Operators whose result is linear in their first argument, by name.
_LINEAR = {"neg", "sum", "mean", "reshape", "view", "squeeze", "unsqueeze", "permute", "select", "slice", "expand"}
_LINEAR |= {"clone", "alias", "_to_copy"}
Divisors = dict[Node, None]  # an ordered set, so that a model always exports to the same bytes


def _is_zero(argument: Any) -> bool:
    if not isinstance(argument, Node):
        return bool(argument == 0)
    position = {"scalar_tensor": 0, "full": 1, "full_like": 1}.get(operator_name(argument))
    return position is not None and _is_zero(argument.args[position])


def _depends_on_rows(size: Any) -> bool:
    return hasattr(size, "node") and bool(row_symbols(size))


class _Analysis:
    """Sorts the values of a graph whose first `columns` inputs are the batch. It adds nodes for the divisors."""

    def __init__(self, module: GraphModule, columns: int, frozen: Iterable[Node]) -> None:
        self._module, self._end = module, module.graph.output_node()
        nodes, inputs = list(module.graph.nodes)[:-1], inputs_of(module)
        self._varying: set[Node] = set()  # depend on the batch
        self._plain: set[Node] = set()
        self._linear: dict[Node, Divisors] = {}
        self._beyond_data = set(inputs[columns:]) - set(frozen)  # depend on a trained weight or a random number
        self._one = self._add(aten.scalar_tensor.default, 1, dtype=torch.float32)
        rows = self._add(aten.sym_size.int, inputs[columns - 1], 0)
        self._rows = self._add(aten.scalar_tensor.default, rows, dtype=torch.float32)
        for node in nodes:
            self._sort(node)

    def divisors(self, node: Any) -> Divisors | None:
        """Return the divisors of a plain or linear value, or of one that no row affects."""
        if _is_zero(node):
            return {}
        if node in self._plain:
            return {self._one: None}
        # A constant is the mean of itself over the rows.
        return self._linear.get(node) if node in self._varying else {self._rows: None}

    def _add(self, operator: Any, *args: Any, **kwargs: Any) -> Node:
        return insert(self._end, operator, *args, **kwargs)

    def _sort(self, node: Node) -> None:
        if is_size(node):
            if _depends_on_rows(value_of(node)):
                self._varying.add(node)
            return
        tensors = [source for source in node.all_input_nodes if not is_size(source)]
        if not self._beyond_data.isdisjoint(tensors):
            self._beyond_data.add(node)
        if not batch_axes(node) and self._varying.isdisjoint(node.all_input_nodes):
            return
        self._varying.add(node)
        if self._is_plain(node, tensors):
            self._plain.add(node)
        elif is_tensor(node) and value_of(node).is_floating_point() and (found := self._linear_divisors(node)):
            self._linear[node] = found

    def _is_plain(self, node: Node, tensors: list[Node]) -> bool:
        if relates_rows(node) or any(each in self._varying and each not in self._plain for each in tensors):
            return False
        if not is_tensor(node):  # several results, each of which is judged where it is picked
            return True
        # The batch size may shape a value or go into an index, but must not go into any other number.
        numbers = [each for each in node.args if isinstance(each, Node) and is_size(each) and each in self._varying]
        is_numeric = has_tag(node, torch.Tag.pointwise) or operator_name(node) in ("full", "full_like")
        return bool(batch_axes(node)) and not (numbers and is_numeric and value_of(node).is_floating_point())

    def _linear_divisors(self, node: Any) -> Divisors | None:
        """Return the node's divisors if it is linear in plain and linear values."""
        name, args = operator_name(node), node.args
        if relates_rows(node) and (name not in ("sum", "mean") or batch_axes(node)):
            return None
        if name == "mean" and relates_rows(node):
            return self._scaled(self.divisors(args[0]), aten.mul.Tensor, self._count(value_of(args[0]).numel()))
        if name in _LINEAR:
            return self.divisors(args[0]) if name in ("sum", "mean") else self._sum_of(node, args[:1])
        if name in ("add", "sub") and not any(isinstance(alpha, Node) for alpha in (*args[2:], *node.kwargs.values())):
            return self._sum_of(node, args[:2])
        if name == "cat":
            return self._sum_of(node, args[0])
        if name == "where" and self._is_coefficient(node, args[0]):
            return self._sum_of(node, args[1:])
        if name == "div" and node.kwargs.get("rounding_mode") is None:
            return self._product(node, args[0], args[1], aten.mul.Tensor)
        if name == "mul":
            a, b = args
            return self._product(node, a, b, aten.div.Tensor) or self._product(node, b, a, aten.div.Tensor)
        return None

    def _sum_of(self, node: Node, terms: Iterable[Any]) -> Divisors | None:
        """Return the divisors of all these terms of `node`, or None if a sum over the rows is spread over them."""
        found: Divisors = {}
        for term in terms:
            divisors = self.divisors(term)
            if batch_axes(node) and divisors and term not in self._varying:
                divisors = {self._one: None}  # every row gets it
            elif divisors is None or (divisors and batch_axes(node) and not batch_axes(term)):
                return None
            found |= divisors
        return found

    def _is_coefficient(self, node: Node, factor: Any) -> bool:
        """Return whether `factor` is the same for a row of `node` in any batch."""
        return factor not in self._varying or (factor in self._plain and bool(batch_axes(node)))

    def _product(self, node: Node, value: Any, factor: Any, combine: Any) -> Divisors | None:
        """Return the divisors of `value` times or over `factor`. `combine` takes a factor into a divisor."""
        divisors = self._sum_of(node, [value])
        if self._is_coefficient(node, factor):
            return divisors
        if is_size(factor):
            return self._scaled(divisors, combine, self._count(value_of(factor)))
        is_number = not batch_axes(factor) and value_of(factor).numel() == 1 and factor not in self._beyond_data
        return self._scaled(divisors, combine, factor if is_number else None)

    def _scaled(self, divisors: Divisors | None, combine: Any, factor: Node | None) -> Divisors | None:
        if divisors is None or factor is None:
            return None
        number = self._add(aten.sum.default, self._add(aten._to_copy.default, factor, dtype=torch.float32))
        return dict.fromkeys(self._add(combine, divisor, number) for divisor in divisors)

    def _count(self, size: Any) -> Node | None:
        """Return a number in proportion to `size`: that of the rows, or of the values that a mask selects."""
        if not isinstance(size, torch.SymInt) or not is_proportional(size):
            return None
        selections: Any = self._module.graph.find_nodes(op="call_function", target=aten.nonzero.default)
        for selection in selections:
            if row_symbols(value_of(selection).shape[0]) == row_symbols(size):
                if selection in self._beyond_data:
                    return None
                return self._add(aten.sum.default, self._add(aten.ne.Scalar, selection.args[0], 0))
        return self._rows


def find_divisors(module: GraphModule, columns: int, frozen: Iterable[Node]) -> list[Node] | None:
    """Add nodes for the divisors of the graph's only result and return them, or None if the loss has no such form.

    The graph's first `columns` inputs are the batch. Of the others, only the `frozen` ones may go into a divisor.
    """
    (loss,) = results_of(module)
    if loss in from_row_numbers(module):
        return None
    return list(_Analysis(module, columns, frozen).divisors(loss) or ()) or None

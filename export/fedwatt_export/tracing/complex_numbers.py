"""Replaces each complex tensor of a trace with two real ones, its real and its imaginary part.

The graph is traced a second time, with a rule from `decompositions.complex_arithmetic` in place of each operator that
takes or gives a complex tensor. Autograd has run by then, so gradients follow PyTorch's own formulas and conventions,
also at a magnitude of 0.
"""

from collections.abc import Callable
from operator import getitem
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from fedwatt_export.decompositions.complex_arithmetic import COMPLEX_RULES, Parts, as_pairs
from fedwatt_export.decompositions.registry import Registry
from fedwatt_export.errors import ExportError
from fedwatt_export.graph import aten, inputs_of, insert, is_static, value_of
from fedwatt_export.passes.simplify import simplify
from fedwatt_export.tracing.recorder import record


def _is_complex(node: Node) -> bool:
    """Return whether a node gives one or more complex tensors."""
    value = node.meta.get("val")
    return any(isinstance(each, Tensor) and each.is_complex() for each in tree_leaves(value))


class _InRealNumbers(Interpreter):
    """Runs a graph with `Parts` in place of complex tensors. `origin` names the layer that called an operator."""

    def __init__(self, module: GraphModule, origin: Callable[[Any], str]) -> None:
        super().__init__(module)
        self.extra_traceback = False  # it would be appended to the message of a refusal
        self._origin = origin

    def run_node(self, node: Any) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target is aten._neg_view.default:  # as in the imaginary part of a conjugate
            return aten.neg(*args)
        if node.target is getitem or not any(map(_is_complex, [node, *node.all_input_nodes])):
            return super().run_node(node)
        if node.op == "output":  # devices get a complex output as pairs of real numbers
            return [as_pairs(result) if isinstance(result, Parts) else result for result in args[0]]
        if node.op == "get_attr":
            with _disable_current_modes():
                constant = self.fetch_attr(node.target).resolve_conj()
                return Parts(constant.real.clone(), constant.imag.clone())
        if node.target not in COMPLEX_RULES:
            raise ExportError(
                f"{self._origin(node.target)} needs the operator {node.target} on complex numbers, which devices lack; "
                "write it with .real and .imag"
            )
        return COMPLEX_RULES[node.target](*args, **kwargs)


def _skip_stacking(module: GraphModule) -> None:
    """Read a part directly where it is stacked with the other only to be selected again, as `z.real` does."""
    for node in module.graph.find_nodes(op="call_function", target=aten.select.int):
        stack, dim, index = node.args
        if stack.target is not aten.cat.default or len(stack.args) < 2 or not is_static(index):
            continue
        parts, ndim = stack.args[0], value_of(stack).ndim
        sizes = [value_of(part).shape[dim] for part in parts]
        if (stack.args[1] - dim) % ndim == 0 and is_static(*sizes) and set(sizes) == {1}:
            part = parts[index]
            is_unsqueezed = part.target is aten.unsqueeze.default and (part.args[1] - dim) % ndim == 0
            node.replace_all_uses_with(part.args[0] if is_unsqueezed else insert(node, aten.squeeze.dims, part, [dim]))


def split_complex(module: GraphModule, decompositions: Registry, origin: Callable[[Any], str]) -> GraphModule:
    """Return a simplified graph in real numbers. `origin` names the layer that called an operator, for a refusal."""
    if not any(map(_is_complex, module.graph.nodes)):
        return module
    real = record(_InRealNumbers(module, origin).run, list(map(value_of, inputs_of(module))), decompositions)
    _skip_stacking(real)
    simplify(real)
    return real

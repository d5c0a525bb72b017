"""Records the operators that a function calls on fake tensors, as a graph.

This does the job of PyTorch's `make_fx`, in a small part of its time. It sits below autograd, so it sees the backward
pass too. Each operator is either decomposed, or becomes a node whose result comes from `MemoisingFakeMode`. Arithmetic
on sizes is not followed. A symbolic size gets a node when an operator first takes it, made from its expression.

The graph has no in-place operators, as the later stages need. Each one is recorded as its functional version and a
`copy_`, which `passes.in_place` then removes.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fedwatt_export.errors import ExportError
from fedwatt_export.fake_mode import SYMBOLIC_NUMBERS, MemoisingFakeMode, depends_only_on_shapes
from fedwatt_export.graph import aten, module_of, value_of
from fedwatt_export.passes.in_place import functional_version, remove_writes

Decompositions = Mapping[Any, Callable[..., Any]]
_DEVICE = torch.ops.prim.device.default
# A fake tensor answers these questions about itself through the dispatcher. They are no part of the computation.
_QUERIES = {_DEVICE, torch.ops.prim.layout.default, aten.size.default, aten.stride.default, aten.storage_offset.default}


@functools.cache
def _is_composite(operator: Any) -> bool:
    """Return whether PyTorch writes an operator in terms of others, and has no CPU kernel for it."""
    has_kernel = torch._C._dispatch_has_kernel(operator.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(
        operator.name(), DispatchKey.CPU
    )
    return not has_kernel and operator._can_decompose()


class _PythonArithmetic(PythonReferenceAnalysis):
    """Evaluates a size's expression in Python's numbers. PyTorch's class gives SymPy's for these two operations."""

    @staticmethod
    def int_truediv(a: Any, b: Any) -> Any:
        return a / b

    @staticmethod
    def trunc_to_int(x: Any, _dtype: torch.dtype) -> Any:
        return math.trunc(x)


@functools.cache  # so that equal expressions have one function, and their nodes can be merged
def _formula(expression: Any, symbols: tuple[Any, ...]) -> Callable[..., Any]:
    """Return a function that computes a symbolic size from the values of its `symbols`."""

    def size(*values: Any) -> Any:
        return sympy_interp(_PythonArithmetic, dict(zip(symbols, values, strict=True)), expression)

    return size


def _known_value(tensor: Tensor) -> Tensor | None:
    """Return a tensor's values if the trace knows them: it is real, or is one number that came from Python."""
    return getattr(tensor, "constant", tensor)


class Recorder(TorchDispatchMode):
    """While active, adds each operator to `graph`, and calls `on_operator` with it."""

    def __init__(
        self, mode: MemoisingFakeMode, decompositions: Decompositions, on_operator: Callable[[Any], None]
    ) -> None:
        super().__init__()
        self.graph = Graph()
        self._mode, self._decompositions, self._on_operator = mode, decompositions, on_operator
        self._constants = torch.nn.Module()  # holds the real tensors that the graph reads
        # The node that holds each tensor's current value, by `id`. The tensor is kept so that its `id` is not reused.
        self._nodes: dict[int, tuple[Node, Tensor]] = {}
        self._sizes: dict[Any, Node] = {}  # the node for each symbol or expression

    @staticmethod
    def active() -> "Recorder":
        """Return the recorder of the trace that is under way."""
        return next(mode for mode in reversed(_get_current_dispatch_mode_stack()) if isinstance(mode, Recorder))

    def node_of(self, tensor: Tensor) -> Node | None:
        """Return the node that computed a tensor, or None if the graph has not met it."""
        return self._nodes[id(tensor)][0] if id(tensor) in self._nodes else None

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> GraphModule:
        """Call `function` on fake tensors like `inputs`, and return its graph, which may have in-place operators."""
        nodes = [self.graph.placeholder(f"input_{index}") for index in range(len(inputs))]
        values = self._mode.shared(list(inputs))
        tensors = self._mode.copied(values)
        for node, tensor, value in zip(nodes, tensors, values, strict=True):
            self._bind(node, tensor, value)
        with enable_python_dispatcher(), self._mode, self:
            results = function(*tensors)
        self.graph.output(self._argument(list(results)))
        return module_of(self._constants, self.graph)

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Decompose or record the operator `func`. PyTorch calls this for every operator while the mode is active."""
        if func is _DEVICE:
            return args[0].device
        kwargs = kwargs or {}
        if func in _QUERIES:
            return func(*args, **kwargs)
        result = self._decomposed(func, args, kwargs)
        if result is not NotImplemented:
            return result
        if torch.Tag.data_dependent_output in func.tags:  # such as `item`, which needs no node if its tensor is known
            known = tree_map_only(Tensor, _known_value, args)
            if all(_known_value(each) is not None for each in tree_leaves(args) if isinstance(each, Tensor)):
                with _disable_current_modes():
                    return func(*known, **kwargs)
        # `torch.tensor` passes its result through `lift_fresh`. The graph must copy it, as it may be written to.
        return self._recorded(aten.lift_fresh_copy.default if func is aten.lift_fresh.default else func, args, kwargs)

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Record an operator as the others that it consists of, or return NotImplemented if it stays whole."""
        result = NotImplemented
        if func in self._decompositions:
            with self:
                result = self._decompositions[func](*args, **kwargs)
        if result is NotImplemented and _is_composite(func):
            with self:
                result = func.decompose(*args, **kwargs)
        if result is NotImplemented and (functional := functional_version(func)):
            with self:
                result = aten.copy_.default(args[0], functional(*args, **kwargs))
        return result

    def _recorded(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Add a node for an operator, and return its result."""
        node_args, node_kwargs = tuple(map(self._argument, args)), {k: self._argument(v) for k, v in kwargs.items()}
        node = self.graph.call_function(func, node_args, node_kwargs)
        self._on_operator(func)
        if depends_only_on_shapes(func) and not self._may_be_known(args):
            value = self._mode.result(func, *map_arg((node.args, node.kwargs), value_of))
            result = self._mode.copied(value)
        else:
            result = func(*args, **kwargs)
            value = self._mode.shared(result)
        self._bind(node, result, value)
        return result

    @staticmethod
    def _may_be_known(args: Sequence[Any]) -> bool:
        """Return whether PyTorch's fake mode could work out the values of a result, as it does for single numbers."""
        tensors = [each for each in args if isinstance(each, Tensor)]
        return bool(tensors) and all((known := _known_value(t)) is not None and known.numel() <= 1 for t in tensors)

    def _bind(self, node: Node, result: Any, value: Any) -> None:
        """Note that `node` gives `result`, for which `value` stands in the graph."""
        node.meta["val"] = value
        if isinstance(result, list | tuple):
            for index, (part, part_value) in enumerate(zip(result, value, strict=True)):
                if part is not None:
                    self._bind(self.graph.call_function(getitem, (node, index)), part, part_value)
        elif isinstance(result, SYMBOLIC_NUMBERS):
            self._sizes.setdefault(result.node.expr, node)
        elif isinstance(result, Tensor):
            self._nodes[id(result)] = node, result
            # A symbol's value is read from the first tensor that has it as a size.
            for axis, size in enumerate(value.shape):
                if not isinstance(size, int) and size.node.expr.is_Symbol and size.node.expr not in self._sizes:
                    self._bind(self.graph.call_function(aten.sym_size.int, (node, axis)), size, size)

    def _argument(self, argument: Any) -> Any:
        """Return an operator's argument with nodes in place of tensors and symbolic numbers."""
        if isinstance(argument, Tensor):
            return self.node_of(argument) or self._constant(argument)
        if isinstance(argument, list | tuple):
            return [*map(self._argument, argument)]
        return self._size(argument) if isinstance(argument, SYMBOLIC_NUMBERS) else argument

    def _constant(self, tensor: Tensor) -> Node:
        """Add a node for a real tensor that is no input."""
        if self._mode.is_our_fake(tensor):
            raise RuntimeError("a tensor was made where the trace cannot see it")
        name = f"constant_{len(self._nodes)}"
        setattr(self._constants, name, tensor)
        node = self.graph.get_attr(name)
        self._bind(node, tensor, self._mode.shared(tensor))
        return node

    def _size(self, number: Any) -> Any:
        """Return the node for a symbolic number, or a plain number if it has turned out to be fixed."""
        expression = number.node.expr
        if not expression.free_symbols:
            return number.node.pytype(expression)
        if expression not in self._sizes:
            symbols = tuple(sorted(expression.free_symbols, key=str))
            sources = tuple(self._sizes[symbol] for symbol in symbols)
            self._bind(self.graph.call_function(_formula(expression, symbols), sources), number, number)
        return self._sizes[expression]


def _view_or_copy(mode: MemoisingFakeMode, x: Tensor, shape: Sequence[Any]) -> Any:
    """Decompose a `view` that the strides do not allow, as `functionalize` does not keep those of a written tensor."""
    try:
        with _disable_current_modes():
            mode.result(aten.view.default, (mode.shared(x), shape), {})
    except ValueError:
        return x.contiguous().view(shape)
    return NotImplemented


def record(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    decompositions: Decompositions,
    on_operator: Callable[[Any], None] = lambda _: None,
) -> GraphModule:
    """Return the graph of `function(*inputs)`, without in-place operators.

    The first input must be a fake tensor of a trace. Of the others, which may be real, only the layout counts.
    """
    mode: MemoisingFakeMode = inputs[0].fake_mode  # type: ignore[attr-defined]
    module = Recorder(mode, decompositions, on_operator).record(function, inputs)
    if remove_writes(module):
        return module
    # A write also changes another view of the same memory. PyTorch's `functionalize` follows that, in a second trace.
    views = {aten.view.default: functools.partial(_view_or_copy, mode)}
    recorder = Recorder(mode, {**decompositions, **views}, lambda _: None)
    try:
        return recorder.record(torch.func.functionalize(module), inputs)
    except RuntimeError as error:
        if "mutating a non-functional tensor" not in str(error):
            raise
        raise ExportError(
            "the model or its loss writes to a tensor that it keeps between calls; "
            "register that tensor with register_buffer, or write to a clone of it"
        ) from error

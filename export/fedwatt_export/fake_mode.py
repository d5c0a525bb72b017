"""Works out the shapes and types of operators' results, once for each distinct call.

PyTorch does this in Python, and with symbolic sizes it takes about a millisecond for each operator. But a graph of
thousands of nodes repeats a few hundred calls, as the result depends only on the operator and on the shapes, strides
and types of its arguments. The conditions that a call puts on symbolic sizes are recorded when it is first made.
"""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch._subclasses.fake_impls import fast_detach
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

SYMBOLIC_NUMBERS = (SymInt, SymFloat, SymBool)
_VALUE_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


@functools.cache
def depends_only_on_shapes(operator: Any) -> bool:
    """Return whether this is an ATen operator that writes to no argument, and whose result's shape needs no values."""
    if not hasattr(operator, "_schema") or operator._schema.is_mutable:
        return False
    return not any(tag in operator.tags for tag in _VALUE_DEPENDENT)


def _expression(size: Any) -> Hashable:
    return size if isinstance(size, int) else size.node.expr


def _layout(tensor: Tensor) -> Hashable:
    """Return everything about a dense tensor that can affect the shape, strides or type of a result."""
    sizes = *tensor.shape, *tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return tensor.dtype, tensor.is_conj(), tensor.is_neg(), *map(_expression, sizes)


class MemoisingFakeMode(FakeTensorMode):
    """The fake mode of a trace. It keeps one *shared* fake tensor for each layout, which nobody may change."""

    def __init__(self, sizes: ShapeEnv) -> None:
        super().__init__(shape_env=sizes, allow_non_fake_inputs=True)
        self.cache_enabled = False  # with symbolic sizes, PyTorch's own cache is slower than having none
        self._sizes = sizes
        self._by_layout: dict[Hashable, Tensor] = {}
        self._shared_ids: set[int] = set()
        self._results: dict[Hashable, Any] = {}

    def shared(self, value: Any) -> Any:
        """Return `value` with the shared fake tensor in place of each tensor, be that real or fake."""
        if isinstance(value, list | tuple):
            return [*map(self.shared, value)] if isinstance(value, list) else tuple(map(self.shared, value))
        if not isinstance(value, Tensor) or id(value) in self._shared_ids or value.layout != torch.strided:
            return value
        layout = _layout(value)
        if layout not in self._by_layout:
            fake = value if self.is_our_fake(value) else self.from_tensor(value, static_shapes=True)
            self._by_layout[layout] = self.copied(fake)
            self._shared_ids.add(id(self._by_layout[layout]))
        return self._by_layout[layout]

    def copied(self, value: Any) -> Any:
        """Return `value` with a new fake tensor of the same layout in place of each fake tensor."""
        if isinstance(value, list | tuple):
            return [*map(self.copied, value)] if isinstance(value, list) else tuple(map(self.copied, value))
        return fast_detach(self, value) if self.is_our_fake(value) else value

    def result(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Return the result of a call, in shared fake tensors."""
        if not depends_only_on_shapes(operator):
            # PyTorch notes on a fake mask how many values it selects, so the call must not get a shared one.
            return self._worked_out(operator, self.copied(args), kwargs)
        key = operator, self._key(args), self._key(list(kwargs.items()))
        if key in self._results:
            return self._results[key]
        symbols = len(self._sizes.var_to_range)
        result = self._worked_out(operator, args, kwargs)
        if len(self._sizes.var_to_range) == symbols:  # a new symbol is a size that belongs to this call alone
            self._results[key] = result
        return result

    def _worked_out(self, operator: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return self.shared(operator(*args, **kwargs))

    def _key(self, argument: Any) -> Hashable:
        if isinstance(argument, Tensor):
            return id(self.shared(argument)) if argument.layout == torch.strided else object()
        if isinstance(argument, list | tuple):
            return tuple(map(self._key, argument))
        # The type tells 1 from 1.0 and True, which are equal but promote a tensor's type differently.
        return type(argument), argument.node.expr if isinstance(argument, SYMBOLIC_NUMBERS) else argument

"""Works out the shapes and types of operators' results, once for each distinct call.

PyTorch does this in Python, and with symbolic sizes it takes about a millisecond for each operator. But a graph of
thousands of nodes repeats a few hundred calls, as the result depends only on the operator and on the shapes, strides
and types of its arguments. The conditions that a call puts on symbolic sizes are recorded when it is first made.
"""

import functools
from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch._prims_common import infer_size, make_contiguous_strides_for
from torch._subclasses.fake_impls import fast_detach
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

SYMBOLIC_NUMBERS = (SymInt, SymFloat, SymBool)
_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_VALUE_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


@functools.cache
def depends_only_on_shapes(operator: Any) -> bool:
    """Return whether this is an ATen operator that writes to no argument, and whose result's shape needs no values."""
    if not hasattr(operator, "_schema") or operator._schema.is_mutable:
        return False
    return not any(tag in operator.tags for tag in _VALUE_DEPENDENT)


def comparable(size: Any) -> Hashable:
    """Return a static size as it is, and a symbolic one as its SymPy expression, which is quick to compare."""
    return size if isinstance(size, int) else size.node.expr


def _layout(tensor: Tensor) -> Hashable:
    """Return everything about a dense tensor that can affect the shape, strides or type of a result."""
    sizes = *tensor.shape, *tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return tensor.dtype, tensor.is_conj(), tensor.is_neg(), *map(comparable, sizes)


def _broadcast_shape(shapes: Sequence[Sequence[Any]]) -> list[Any] | None:
    """Return the shape to which these broadcast, or None if that needs a condition on a symbolic size."""
    shape = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        distinct = {comparable(size): size for size in sizes if comparable(size) != 1}
        if len(distinct) > 1:
            return None
        shape.append(next(iter(distinct.values()), 1))
    return shape[::-1]


def _hint(number: Any) -> Any:
    """Return a number's value for the traced example, or None if that depends on the data's values."""
    return number.node.hint if isinstance(number, SYMBOLIC_NUMBERS) else number


def _has_hints(argument: Any) -> bool:
    """Return whether an argument's sizes are known for the traced example, and it is neither sparse nor complex."""
    if isinstance(argument, Tensor):
        is_plain = argument.layout == torch.strided and not argument.is_complex()
        return is_plain and None not in map(_hint, (*argument.shape, *argument.stride()))
    return not isinstance(argument, SYMBOLIC_NUMBERS) or _hint(argument) is not None


def _tiny_shape(shape: Sequence[Any]) -> list[int]:
    return [min(_hint(size), 2) for size in shape]


def _tiny(argument: Any) -> Any:
    """Return a real tensor of ones, with at most two along each axis, whose strides are ordered as the argument's."""
    if not isinstance(argument, Tensor):
        return _hint(argument)
    shape, strides = _tiny_shape(argument.shape), list(map(_hint, argument.stride()))
    ranked = {stride: 2**rank for rank, stride in enumerate(sorted(set(strides) - {0}))}
    strides = [ranked.get(stride, 0) for stride in strides]
    return torch.ones(sum(strides) + 1, dtype=argument.dtype).as_strided(shape, strides)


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
        result = self._contiguous_view(*args) if operator in _VIEWS else self._elementwise(operator, args, kwargs)
        if result is None:
            result = self._worked_out(operator, args, kwargs)
        if len(self._sizes.var_to_range) == symbols:  # a new symbol is a size that belongs to this call alone
            self._results[key] = result
        return result

    def _contiguous_view(self, tensor: Tensor, shape: Sequence[Any]) -> Any:
        """Return a contiguous tensor in another shape, or None for any other tensor, which needs PyTorch's search."""
        if not all(map(_has_hints, (tensor, *shape))) or not tensor.is_contiguous():
            return None
        shape = infer_size(list(shape), tensor.numel())
        return self.result(torch.ops.aten.as_strided.default, (tensor, shape, make_contiguous_strides_for(shape)), {})

    def _elementwise(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Return the result of an element-wise operator, or None if it is another or its shape is not plain to see.

        Most calls are of this kind. A run on tiny real tensors gives the type and the order of the axes in memory, far
        sooner than PyTorch's comparisons of symbolic strides do.
        """
        if torch.Tag.pointwise not in operator.tags or not all(map(_has_hints, (*args, *kwargs.values()))):
            return None
        shape = _broadcast_shape([each.shape for each in (*args, *kwargs.values()) if isinstance(each, Tensor)])
        if shape is None:
            return None
        with _disable_current_modes():
            tiny = operator(*map(_tiny, args), **{name: _tiny(each) for name, each in kwargs.items()})
        if not isinstance(tiny, Tensor) or list(tiny.shape) != _tiny_shape(shape):
            return None
        strides = tiny.stride()
        order = sorted(range(tiny.ndim), key=lambda axis: -strides[axis])
        return self.result(torch.ops.aten.empty_permuted.default, (shape, order), {"dtype": tiny.dtype})

    def _worked_out(self, operator: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return self.shared(operator(*args, **kwargs))

    def _key(self, argument: Any) -> object:
        """Return a hashable stand-in for an argument, which is equal for arguments that give the same result."""
        if isinstance(argument, Tensor):
            return id(self.shared(argument)) if argument.layout == torch.strided else object()
        if isinstance(argument, list | tuple):
            return tuple(map(self._key, argument))
        # The type tells 1 from 1.0 and True, which are equal but promote a tensor's type differently.
        return type(argument), argument.node.expr if isinstance(argument, SYMBOLIC_NUMBERS) else argument

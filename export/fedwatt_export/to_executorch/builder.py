"""Collects the calls of an ExecuTorch program."""

import enum
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from fedwatt_export.errors import ExportError, LengthError

Size = Any  # an int, or a SymPy expression in the batch's rows and the sequences' length
Shape = tuple[Size, ...]
MAX_XNNPACK_AXES = 6

# ExecuTorch's operator for each kind of SymPy expression that a size may contain.
_SIZE_OPERATORS = {
    "Add": "add.Scalar",
    "Mul": "mul.Scalar",
    "Max": "sym_max.Scalar",
    "Min": "sym_min.Scalar",
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floordiv.Scalar"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "truediv.Scalar"),
    "Mod": "mod.Scalar",
    "ToFloat": "sym_float.Scalar",
}
# Stands for a kernel in the call that ends a loop. Unless its first argument is true, it goes back to its second.
JUMP = "jump"


class Contents(enum.Flag):
    """What a tensor may hold while training goes well. Some fast lowerings do not suit all of it."""

    PLAIN = 0
    NAN = enum.auto()  # as for a missing target, or from 0 / 0
    INFINITY = enum.auto()  # as in attention's masks
    ROUNDED = enum.auto()  # results of trained weights, which one more rounding does not harm as it would a count


@dataclass(eq=False)
class Value:
    """A tensor of the program. It is a constant if it has `data`, and a view if it has a `base`.

    `operator` and `arguments` are those of the traced node that first gave it, so that a later node can skip that one.
    """

    dtype: torch.dtype
    shape: Shape
    data: Tensor | None = None
    base: "Value | None" = None
    operator: Any = None
    arguments: tuple[Any, ...] = ()
    contents: Contents = Contents.PLAIN

    @property
    def owner(self) -> "Value":
        """The tensor in whose memory this one lies."""
        return self.base or self


class Number:
    """A number that the program computes as it runs, such as the batch's size."""


@dataclass(frozen=True, eq=False)
class Call:
    """One instruction. The `kernel` is the name of an operator, or a serialised graph for XNNPACK."""

    kernel: str | bytes
    arguments: tuple[Any, ...]
    results: tuple[Value | Number, ...]
    is_elementwise: bool = False  # so that a result may overwrite an argument of its own shape

    def reads(self) -> Iterator[Value | Number]:
        """Yield the tensors and numbers among the arguments, including those in lists."""
        for argument in self.arguments:
            for each in argument if isinstance(argument, tuple) else [argument]:
                if isinstance(each, Value | Number):
                    yield each


def size_of(size: Any) -> Any:
    """Return one of PyTorch's symbolic numbers as a SymPy expression, or as a plain number if it is one."""
    size = size.node.expr if hasattr(size, "node") else size
    if isinstance(size, sympy.Expr) and size.is_number:
        return int(size) if size.is_Integer else float(size)
    return size


def count(shape: Sequence[Size]) -> Size:
    """Return the number of values in a tensor of this shape."""
    return size_of(math.prod(shape))


class Builder:
    """A program under construction. The same call with the same arguments is made only once.

    Attributes:
        ranges: The values that each symbol in a size may have.
        checks: The results of the calls that must run although nothing reads them, as their job is to fail.
    """

    def __init__(self, ranges: dict[sympy.Symbol, range]) -> None:
        self.calls: list[Call] = []
        self.checks: list[Value] = []
        self.ranges = ranges
        self._sizes: dict[Any, tuple[Value, int]] = {}  # for each symbol, a tensor and an axis of that size
        self._known: dict[Any, Any] = {}
        self.extremes = functools.cache(self._extremes)

    def _extremes(self, size: Size) -> tuple[int, int]:
        """Return the least and the greatest value that a size can have."""
        if isinstance(size, int):
            return size, size
        symbols = list(size.free_symbols)
        if not self.ranges.keys() >= set(symbols):
            raise ExportError("on ExecuTorch, no shape may depend on a number in the data; use --runtime onnx")
        ranges: list[Sequence[int]] = [self.ranges[symbol] for symbol in symbols]
        if size.is_polynomial():  # unlike a size with a division in it, which may be greatest anywhere
            ranges = [(each[0], each[-1]) for each in ranges]
        choices = (dict(zip(symbols, map(sympy.Integer, each), strict=True)) for each in itertools.product(*ranges))
        values = [int(size.xreplace(choice)) for choice in choices]
        return min(values), max(values)

    def largest(self, size: Size) -> int:
        return self.extremes(size)[1]

    def is_positive(self, size: Size) -> bool:
        return self.extremes(size)[0] > 0

    def largest_count(self, shape: Shape) -> int:
        return math.prod(map(self.largest, shape))

    def suits_xnnpack(self, x: Value) -> bool:
        """Return whether a tensor is float32, has few enough axes, and is never empty."""
        return x.dtype == torch.float32 and len(x.shape) <= MAX_XNNPACK_AXES and all(map(self.is_positive, x.shape))

    def tensor(self, dtype: torch.dtype, shape: Sequence[Any]) -> Value:
        """Return a new tensor, for an input or for the result of a call."""
        value = Value(dtype, tuple(map(size_of, shape)))
        for axis, size in enumerate(value.shape):
            if isinstance(size, sympy.Symbol):
                self._sizes.setdefault(size, (value, axis))
        return value

    def constant(self, values: Any, dtype: torch.dtype = torch.float32) -> Value:
        """Return a tensor that is stored in the program, or that it makes from a size."""
        if isinstance(values, sympy.Expr):
            return self.call("aten::scalar_tensor.out", [values], dtype, ())
        data = torch.as_tensor(values, dtype=dtype).detach().contiguous()
        key = dtype, data.shape, data.numpy().tobytes()
        constant: Value = self._known.setdefault(key, Value(dtype, tuple(data.shape), data))
        return constant

    def calls_once(
        self, kernel: str | bytes, arguments: Sequence[Any], results: Sequence[Any], is_elementwise: bool = False
    ) -> tuple[Value, ...]:
        """Call a kernel that has a result for each (type, shape) of `results`. Sizes may be among the arguments."""
        given = tuple(tuple(map(self.number, a)) if isinstance(a, list | tuple) else self.number(a) for a in arguments)
        # The types tell 1 from 1.0 and True.
        key = kernel, given, tuple(map(type, given)), tuple((dtype, tuple(shape)) for dtype, shape in results)
        if key not in self._known:
            self._known[key] = tuple(self.tensor(*result) for result in results)
            self.calls.append(Call(kernel, given, self._known[key], is_elementwise))
        return tuple(self._known[key])

    def call(self, kernel: str | bytes, arguments: Sequence[Any], dtype: torch.dtype, shape: Shape) -> Value:
        """Call a kernel that has one result."""
        return self.calls_once(kernel, arguments, [(dtype, shape)])[0]

    def copy(self, source: Value, target: Value | None = None) -> Value:
        """Copy a tensor into `target`, or into a new one. Unlike other calls, two equal copies are both made."""
        target = target or self.tensor(source.dtype, source.shape)
        self.calls.append(Call("aten::clone.out", (source, None), (target,)))
        return target

    def view(self, x: Value, shape: Sequence[Size]) -> Value:
        """Return `x` in another shape, without a copy."""
        shape, base = tuple(map(size_of, shape)), x.owner
        if shape == base.shape:
            return base
        if base.data is not None:
            return self.constant(base.data.reshape(shape), base.dtype)
        view = self.call("executorch_prim::et_view.default", [base, shape], x.dtype, shape)
        view.base = base
        return view

    def cast(self, x: Any, dtype: torch.dtype) -> Value:
        """Return a tensor, a number or a size as a tensor of this type."""
        if not isinstance(x, Value):
            return self.constant(x, dtype)
        if x.data is not None:
            return self.constant(x.data, dtype)
        return x if x.dtype == dtype else self.call("aten::_to_copy.out", [x, False, None], dtype, x.shape)

    def number(self, argument: Any) -> Any:
        """Return an argument as it is, or if it is a symbolic number, add the calls that compute it."""
        size = size_of(argument)
        if not isinstance(size, sympy.Basic):
            return size
        kind = type(size).__name__
        if size in self._sizes:
            return self._compute("aten::sym_size.int", *self._sizes[size])
        if kind in ("Pow", "PowByNatural") and size.args[1].is_Integer and size.args[1] > 0:
            kind, terms = "Mul", [size.args[0]] * int(size.args[1])
        elif kind == "FloatPow":
            power = self.call("aten::pow.Tensor_Tensor_out", [*map(self._double, size.args)], torch.float64, ())
            return self._compute("aten::_local_scalar_dense", power)
        elif kind in _SIZE_OPERATORS:
            terms = list(size.args)
        else:
            # If the size is the length of sequences, fixing that is a way out.
            raise LengthError(f"the model computes {size} from a size or a value in Python; use tensor operations")
        compute = functools.partial(self._compute, f"executorch_prim::{_SIZE_OPERATORS[kind]}")
        numbers = list(map(self.number, terms))
        return functools.reduce(compute, numbers) if len(numbers) > 1 else compute(*numbers)

    def _double(self, size: Size) -> Value:
        return self.constant(size_of(size), torch.float64)

    def _compute(self, kernel: str, *arguments: Any) -> Number:
        key = kernel, arguments, tuple(map(type, arguments))
        if key not in self._known:
            self._known[key] = Number()
            self.calls.append(Call(kernel, arguments, (self._known[key],)))
        result: Number = self._known[key]
        return result

    def drop_unneeded(self, results: Sequence[Value]) -> None:
        """Remove the calls that neither the `results` nor a check needs."""
        needed: set[Value | Number] = {*results, *self.checks}
        kept = []
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.results):
                needed.update(call.reads())
                kept.append(call)
        self.calls = kept[::-1]

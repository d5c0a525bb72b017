"""PyTorch's operators on complex tensors, written on their real and imaginary parts. Devices have no complex type.

`tracing.complex_numbers` applies these rules to a trace. A rule takes the operator's own arguments, with `Parts` in
place of each complex tensor, and returns `Parts` or a real tensor.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedwatt_export.decompositions.registry import Registry, decomposes, registrar
from fedwatt_export.graph import aten


class Parts(NamedTuple):
    """A complex tensor, as two real ones of its shape."""

    real: Tensor
    imag: Tensor


COMPLEX_RULES: Registry = {}
rule = registrar(COMPLEX_RULES)


@decomposes(aten.sgn.default)
def sgn(x: Tensor) -> Tensor:
    """Return x / |x|, or 0 at 0. It is the gradient of a magnitude. `where` would be several times slower."""
    if not x.is_complex():
        return x.sign()
    magnitude = x.abs()
    return x / (magnitude + (magnitude == 0).to(magnitude.dtype))


@decomposes(aten._conj.default)
def conjugate_number(value: Tensor | complex) -> Any:
    """Conjugate a Python number, as the gradient of `1j * x` does. A trace cannot hold a view of a number."""
    if isinstance(value, Tensor):
        return NotImplemented
    return torch.scalar_tensor(value.conjugate(), dtype=torch.complex64)


def _is_complex(value: Any) -> bool:
    return isinstance(value, Parts | complex)


def _parts(value: Any) -> Any:
    """Return the real and the imaginary part of a tensor or a number, which may be real, or of each in a list."""
    if _is_complex(value):
        return value.real, value.imag
    if isinstance(value, list):
        return tuple(map(list, zip(*map(_parts, value), strict=True)))
    return value, torch.zeros_like(value) if isinstance(value, Tensor) else 0


def _on_each_part(operator: Any, operands: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    """Apply an operator that only moves or adds values, once to the real and once to the imaginary parts.

    `operands` are the positions of the arguments that hold those values.
    """
    if kwargs.get("dtype"):
        kwargs["dtype"] = kwargs["dtype"].to_real()
    pairs = [_parts(argument) if at in operands else (argument, argument) for at, argument in enumerate(args)]
    real, imag = (operator(*arguments, **kwargs) for arguments in zip(*pairs, strict=True))
    return Parts(real, imag) if isinstance(real, Tensor) else list(map(Parts, real, imag))


_OPERANDS = {
    **dict.fromkeys((aten.reshape.default, aten.squeeze.dims, aten.unsqueeze.default, aten.expand.default), (0,)),
    **dict.fromkeys((aten.permute.default, aten.repeat.default, aten.cat.default, aten.split_with_sizes.default), (0,)),
    **dict.fromkeys((aten.slice.Tensor, aten.select.int, aten.index_select.default, aten.gather.default), (0,)),
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim), (0,)),
    **dict.fromkeys((aten.cumsum.default, aten.neg.default, aten.scalar_tensor.default, aten.empty_like.default), (0,)),
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar), (0, 1)),
    **dict.fromkeys((aten.copy.default, aten.full_like.default), (0, 1)),
    **dict.fromkeys((aten.scatter.src, aten.scatter_add.default), (0, 3)),
    **dict.fromkeys((aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default), ()),
    aten.full.default: (1,),
    aten.where.self: (1, 2),
    aten.constant_pad_nd.default: (0, 2),
}
COMPLEX_RULES |= {operator: partial(_on_each_part, operator, operands) for operator, operands in _OPERANDS.items()}


@rule(aten.view_as_real.default)
def as_pairs(z: Parts) -> Tensor:
    """Stack the two parts along a new last dimension."""
    return torch.cat([part.unsqueeze(-1) for part in z], -1)


def _product(multiply: Callable[[Any, Any], Tensor], a: Any, b: Any) -> Parts:
    """Multiply two values, of which one may be real, by an element-wise or a matrix product."""
    if not _is_complex(a):
        return Parts(multiply(a, b.real), multiply(a, b.imag))
    if not _is_complex(b):
        return Parts(multiply(a.real, b), multiply(a.imag, b))
    real = multiply(a.real, b.real) - multiply(a.imag, b.imag)
    return Parts(real, multiply(a.real, b.imag) + multiply(a.imag, b.real))


_times = partial(_product, torch.mul)


@rule(aten._conj.default, aten._conj_physical.default, aten.conj_physical.default)
def _conjugate(z: Parts) -> Parts:
    return Parts(z.real, -z.imag)


def _squared_magnitude(z: Parts) -> Tensor:
    return z.real * z.real + z.imag * z.imag


@rule(aten.abs.default)
def _magnitude(z: Parts) -> Tensor:
    return _squared_magnitude(z).sqrt()


@rule(aten.angle.default)
def _angle(z: Parts) -> Tensor:
    return torch.atan2(z.imag, z.real)


@rule(aten.polar.default)
def _polar(magnitude: Tensor, angle: Tensor) -> Parts:
    return Parts(magnitude * angle.cos(), magnitude * angle.sin())


@rule(aten.div.Tensor, aten.div.Scalar)
def _quotient(a: Any, b: Any) -> Parts:
    if isinstance(b, complex):
        return _times(a, 1 / b)
    if isinstance(b, Parts):
        a, b = _times(_conjugate(b), a), _squared_magnitude(b)
    return Parts(a.real / b, a.imag / b)


@rule(aten.exp.default)
def _exponential(z: Parts) -> Parts:
    return _polar(z.real.exp(), z.imag)


@rule(aten.log.default)
def _logarithm(z: Parts) -> Parts:
    return Parts(_magnitude(z).log(), _angle(z))


@rule(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor)
def _power(base: Any, exponent: Any) -> Parts:
    z = Parts(*_parts(base))
    if isinstance(exponent, complex) and not exponent.imag:  # as in the gradient of a real power
        exponent = exponent.real
    if _is_complex(exponent):
        return _exponential(_times(_logarithm(z), exponent))
    if not isinstance(exponent, Tensor) and exponent in (1, 2):
        return z if exponent == 1 else _times(z, z)
    return _polar(_magnitude(z) ** exponent, _angle(z) * exponent)


@rule(aten._to_copy.default, aten.clone.default, aten.alias.default, aten.lift_fresh_copy.default)
def _converted(value: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    """Copy or cast. As in PyTorch, a cast to a real type drops the imaginary part."""
    real, imag = _parts(value)
    if dtype is None:
        return value
    if dtype == torch.bool:
        return (real != 0) | (imag != 0)
    return Parts(real.to(dtype.to_real()), imag.to(dtype.to_real())) if dtype.is_complex else real.to(dtype)


@rule(aten.eq.Tensor, aten.eq.Scalar)
def _equal(a: Any, b: Any) -> Any:
    (a_real, a_imag), (b_real, b_imag) = _parts(a), _parts(b)
    return (a_real == b_real) & (a_imag == b_imag)


COMPLEX_RULES |= {
    aten.sym_size.int: lambda z, dim: z.real.shape[dim],
    aten.complex.default: lambda real, imag: Parts(*torch.broadcast_tensors(real, imag)),
    aten.view_as_complex.default: lambda x: Parts(x.select(-1, 0), x.select(-1, 1)),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _times),
    **dict.fromkeys((aten.mm.default, aten.bmm.default), partial(_product, torch.matmul)),
    **dict.fromkeys((aten.ne.Tensor, aten.ne.Scalar), lambda a, b: ~_equal(a, b)),
    aten.reciprocal.default: lambda z: _quotient(1, z),
    aten.sqrt.default: lambda z: _power(z, 0.5),
}

"""Decompositions of operators that a short formula can write in terms of simpler operators.

ONNX has some of these operators, such as the inverse trigonometric functions, but ONNX Runtime cannot run them on CUDA.

`OPERATORS` and `@decomposes` rewrite an operator after autograd has derived the backward pass. `@decomposes_layer`
replaces it before that, so its gradient follows from the formula.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fedwatt_export.decompositions.registry import OPERATORS, decomposes, decomposes_layer
from fedwatt_export.graph import aten


def _small_angle(slope: Tensor) -> Tensor:
    """Return the arctangent of slopes from 0 to 1: a guess within 0.005, then a Newton step, which cubes the error."""
    guess = slope / (1 + 0.28 * slope * slope)
    sine, cosine = guess.sin(), guess.cos()
    return guess + (slope * cosine - sine) / (cosine + slope * sine)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """Find the angle in the first octant, then mirror it into the right one."""
    rise, run = y.abs(), x.abs()
    is_steep = rise > run
    slope = torch.where(rise == run, 1, torch.where(is_steep, run / rise, rise / run))  # both may be infinite
    angle = _small_angle(torch.where(rise + run == 0, 0, slope))
    angle = torch.where(is_steep, math.pi / 2 - angle, angle)
    angle = torch.where(x < 0, math.pi - angle, angle)
    return torch.where(y < 0, -angle, angle)


def _remainder(x: Tensor, divisor: Any, rounding: str) -> Any:
    """Return the remainder of a division whose quotient is rounded by "floor" (as `%` does) or "trunc" (as fmod)."""
    quotient = torch.div(x, divisor, rounding_mode=rounding)
    remainder = x - quotient * divisor
    return torch.where(quotient == 0, x, remainder) if x.is_floating_point() else remainder  # 0 x infinity is NaN


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    """Return the hypotenuse as a multiple of the longer side, as the squares of the sides could overflow."""
    longer, shorter = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    ratio = torch.where(shorter == longer, 1, shorter / longer)
    return longer * (1 + ratio * ratio).sqrt()


OPERATORS |= {
    # Near 0, these two use their Taylor series, as the plain formula would lose most digits.
    aten.log1p.default: lambda x: torch.where(x.abs() < 1e-3, x - x * x / 2, (1 + x).log()),
    aten.expm1.default: lambda x: torch.where(x.abs() < 1e-3, x + x * x / 2, x.exp() - 1),
    aten.exp2.default: lambda x: torch.pow(2.0, x),
    aten.round.decimals: lambda x, decimals: (x * 10.0**decimals).round() / 10.0**decimals,
    aten.log2.default: lambda x: x.log() / math.log(2),
    aten.log10.default: lambda x: x.log() / math.log(10),
    aten.cosh.default: lambda x: (x.exp() + (-x).exp()) / 2,
    aten.sinh.default: lambda x: (x.expm1() - (-x).expm1()) / 2,
    aten.tan.default: lambda x: x.sin() / x.cos(),
    aten.atan2.default: _atan2,
    aten.atan.default: lambda x: _atan2(x, x.new_ones(())),
    aten.asin.default: lambda x: _atan2(x, ((1 - x) * (1 + x)).sqrt()),
    aten.acos.default: lambda x: _atan2(((1 - x) * (1 + x)).sqrt(), x),
    # These two are the usual logarithms, rearranged for `log1p` so that results near 0 keep their digits.
    aten.asinh.default: lambda x: x.sign() * (x.abs() + x * (x / (1 + _hypot(x, x.new_ones(()))))).log1p(),
    aten.acosh.default: lambda x: (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p(),
    aten.atanh.default: lambda x: (x.log1p() - (-x).log1p()) / 2,
    aten.hypot.default: _hypot,
    aten.trunc.default: lambda x: x.sign() * x.abs().floor(),
    aten.isnan.default: lambda x: x != x,
    aten.isinf.default: lambda x: x.abs() == math.inf,
    **dict.fromkeys((aten.remainder.Scalar, aten.remainder.Tensor), lambda x, y: _remainder(x, y, "floor")),
    **dict.fromkeys((aten.fmod.Scalar, aten.fmod.Tensor), lambda x, y: _remainder(x, y, "trunc")),
    aten.min.dim: lambda x, dim, keepdim=False: (x.amin(dim, keepdim), x.argmin(dim, keepdim)),
    aten.scatter.value: lambda x, dim, index, value: x.scatter(dim, index, x.new_full(index.shape, value)),
    aten.unbind.int: lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
}


@decomposes(aten.addmm.default)
def addmm(addend: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """Compute `beta * addend + alpha * (a @ b)` as a product and a separate sum.

    Passes then need to know only the product. Conversion to ONNX fuses the two again.
    """
    product = a @ b if alpha == 1 else (a @ b) * alpha
    if beta == 0:
        return product
    return product + (addend if beta == 1 else addend * beta)


@decomposes_layer(aten.bilinear.default)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `nn.Bilinear` as a linear layer on the outer product of the two inputs."""
    return torch.nn.functional.linear((a[..., :, None] * b[..., None, :]).flatten(-2), weight.flatten(1), bias)


@decomposes_layer(aten.cdist.default)
def cdist(a: Tensor, b: Tensor, p: float = 2, _mode: int | None = None) -> Any:
    """Return the p-norm distance between each row of `a` and each row of `b`."""
    return torch.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], p, -1)

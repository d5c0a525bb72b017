"""ReLU and its relatives, GELU, and attention's softmax. They multiply by masks, as Where is several times slower.

`@decomposes_layer` replaces an operator before autograd sees it, and `@decomposes` rewrites one after autograd.
"""

import math
from typing import Any

import torch
import torch._refs.nn.functional
from torch import Tensor
from torch._decomp import decompositions as pytorch

from fedwatt_export.decompositions.kernels import above, ramp
from fedwatt_export.decompositions.registry import ONNX, decomposes, decomposes_layer, traced_runtime
from fedwatt_export.decompositions.sources import note_sources, sources_of
from fedwatt_export.graph import aten


class _Relu(torch.autograd.Function):
    """ReLU whose gradient multiplies by a mask.

    ReLU is replaced before autograd so that its result can note its input, for `before_relu`. A plain `x.relu()` would
    then reach that replacement again, so the forward pass calls it with autograd switched off, and the gradient is
    supplied here. Calling PyTorch's own autograd kernel instead would give the same graph, unless a model
    differentiates twice, as for a gradient penalty.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            y = x.relu()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return threshold_backward(grad, ctx.saved_tensors[0], 0)


def before_relu(y: Tensor) -> Tensor | None:
    """Return the tensor that `y` is the ReLU of, so that a max pool can pool first and rectify fewer values."""
    return next(iter(sources_of(y, "relu")), None)


@decomposes_layer(aten.relu.default)
def relu(x: Tensor) -> Any:
    return note_sources(_Relu.apply(x), "relu", x)


@decomposes_layer(aten.relu_.default)
def relu_in_place(x: Tensor) -> Any:
    """Rectify `x` in place, and keep a copy of its old values for `before_relu`."""
    raw = x.clone()
    return note_sources(x.copy_(_Relu.apply(raw)), "relu", raw)


@decomposes(aten.threshold_backward.default)
def threshold_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return grad * (x > threshold).to(grad.dtype)


@decomposes(aten.hardtanh.default)
def hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return x.clamp(low, high)


@decomposes(aten.hardtanh_backward.default)
def hardtanh_backward(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    """Take the mask from the result, which the next layer keeps anyway, so that the input need not be kept."""
    y = hardtanh(x, low, high)
    return grad * ((y > low) & (y < high)).to(grad.dtype)


@ONNX.decomposes(aten.hardsigmoid.default)
def hardsigmoid(x: Tensor) -> Any:
    return ramp(x, 1 / 6, 0.5) if x.dtype == torch.float32 else pytorch.hardsigmoid(x)


@ONNX.decomposes(aten.hardswish.default)
def hardswish(x: Tensor) -> Any:
    return x * hardsigmoid(x)


@ONNX.decomposes(aten.hardswish_backward.default)
def hardswish_backward_without_masks(grad: Tensor, x: Tensor) -> Any:
    """Multiply by the slope, which is 0 up to -3 and 1 from 3 on. In between it is twice the gate, less 0.5."""
    if x.dtype != torch.float32:
        return hardswish_backward(grad, x)
    slope = above(hardsigmoid(x) * 2 - 0.5, -0.5)  # which is still 1.5 from 3 on
    return grad * (1 - above(1 - slope, -0.5))


@decomposes(aten.silu.default)
def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


@decomposes(aten.silu_backward.default)
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    """Write the slope with the gate and the result, which the forward pass has computed."""
    gate = x.sigmoid()
    return grad * (gate + (x * gate) * (1 - gate))


@decomposes(aten.hardswish_backward.default)
def hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    return grad * ((x / 3 + 0.5) * (x.abs() < 3).to(grad.dtype) + (x >= 3).to(grad.dtype))


@decomposes(aten.rrelu_with_noise_backward.default)
def rrelu_backward(grad: Tensor, x: Tensor, slopes: Tensor, *_: Any) -> Tensor:
    return grad * slopes


def _normal_cdf(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return x / sqrt(2), and the normal distribution function at x. GELU's forward and backward pass share both."""
    scaled = x * math.sqrt(0.5)
    if traced_runtime.get() is ONNX and x.dtype == torch.float32:
        return scaled, ramp(scaled.erf(), 0.5, 0.5)  # the same in one pass over memory
    return scaled, (scaled.erf() + 1) * 0.5


@decomposes(aten.gelu.default)
def gelu(x: Tensor, approximate: str = "none") -> Any:
    if approximate != "none":
        return torch._refs.nn.functional.gelu(x, approximate)
    return x * _normal_cdf(x)[1]


@decomposes(aten.gelu_backward.default)
def gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Any:
    if approximate != "none":
        return pytorch.gelu_backward(grad, x, approximate)
    # The slope is cdf + x * density, and x * density = scaled * exp(-scaled^2) / sqrt(pi).
    scaled, cdf = _normal_cdf(x)
    exponent = torch.sub(x.new_full((), -0.5 * math.log(math.pi)), scaled * scaled)
    return grad * (cdf + scaled * exponent.exp())


@ONNX.decomposes_layer(aten.scaled_dot_product_attention.default)
def unmasked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Compute attention that has no mask and no dropout, and so needs no `safe_softmax`."""
    if attn_mask is not None or dropout_p or is_causal or enable_gqa:
        return NotImplemented
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.transpose(-2, -1)
    return scores.softmax(-1) @ value


@decomposes(aten._safe_softmax.default)
def safe_softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return the softmax, but zeros for a row in which attention's mask has made every score minus infinity."""
    is_attended = scores.amax(dim, keepdim=True) != -math.inf
    weights = scores.clamp(min=torch.finfo(scores.dtype).min).softmax(dim, dtype)
    return weights * is_attended.to(weights.dtype)

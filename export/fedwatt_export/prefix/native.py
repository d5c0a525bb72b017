"""Keeps convolutions, BatchNorm and max pooling whole wherever no gradient passes through them.

Their decompositions are built for a quick backward pass. For a forward pass with constant weights, ONNX Runtime is much
faster with its own operators: it folds BatchNorm into the convolution, and keeps a stack of layers in a blocked layout.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from fedwatt_export.decompositions import channels_first
from fedwatt_export.decompositions.registry import LAYERS, ONNX, built_in
from fedwatt_export.graph import Sizes, aten, per_axis
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.to_onnx.builder import Builder
from fedwatt_export.to_onnx.operators import lowers

# ATen's own pooling also returns positions, which ONNX numbers otherwise. So a trace gets this operator instead.
_library = torch.library.Library("fedwatt", "FRAGMENT")
_library.define("max_pool(Tensor x, int[] kernel, int[] stride, int[] padding, int[] dilation) -> Tensor")
_max_pool: Any = torch.ops.fedwatt.max_pool.default


def _max_pool_in_aten(x: Tensor, *geometry: Sizes) -> Any:
    return aten.max_pool2d_with_indices(x, *geometry)[0]


_library.impl("max_pool", _max_pool_in_aten, "CPU")
torch.library.register_fake(_max_pool, _max_pool_in_aten, lib=_library)


@lowers(_max_pool)
def _lower_max_pool(net: Builder, _out: Tensor, x: Any, kernel: Sizes, stride: Sizes, pad: Sizes, gap: Sizes) -> str:
    return net.op("MaxPool", net.get(x), kernel_shape=kernel, strides=stride, pads=[*pad, *pad], dilations=gap)


def _pool(
    x: Tensor, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,), ceil_mode: bool = False
) -> Any:
    if ceil_mode or x.ndim != 4 or x.dtype != torch.float32:
        return NotImplemented
    return _max_pool(x, *(per_axis(values, 2) for values in (kernel, stride or kernel, padding, dilation)))


def _convolution(x: Tensor, *arguments: Any) -> Any:
    return built_in(aten.convolution.default, x, *arguments) if x.dtype == torch.float32 else NotImplemented


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> Any:
    """Apply fixed statistics as one product and one sum, which ONNX Runtime folds into a convolution before them."""
    if training or mean is None:
        return NotImplemented
    _momentum, eps, _cudnn = rest
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (-1, *[1] * (x.ndim - 2))
    return x * scale.reshape(shape) + shift.reshape(shape)


_NATIVE: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.batch_norm.default: _batch_norm,
    aten.max_pool2d.default: _pool,
}


def _native_if_frozen(native: Callable[..., Any], decomposition: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    needs_gradient = torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in args)
    result = NotImplemented if needs_gradient else native(*args, **kwargs)
    return decomposition(*args, **kwargs) if result is NotImplemented else result


@contextmanager
def native_frozen_layers(spec: ModelSpec) -> Iterator[None]:
    """Trace for ONNX with native layers inside this block, if the model has a frozen or a grouped convolution.

    A grouped convolution's decomposition is slow on a single row, which is what predictions often have.

    ExecuTorch has quick kernels only for weights that are part of its program, so it keeps the decompositions.
    """
    trained = {name.rpartition(".")[0] for name in spec.trained}
    layers = spec.model.named_modules()
    has_frozen = any(isinstance(layer, nn.modules.conv._ConvNd) and name not in trained for name, layer in layers)
    natives, usual = _NATIVE if has_frozen or channels_first.is_in_use() else {}, LAYERS | ONNX.layers
    with patch.dict(ONNX.layers, {op: partial(_native_if_frozen, native, usual[op]) for op, native in natives.items()}):
        yield

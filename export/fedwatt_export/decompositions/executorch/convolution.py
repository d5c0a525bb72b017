"""Convolutions, written so that they and their gradients are mostly matrix products.

The method depends on the kernel, stride and channels: shifted products for a depthwise layer, one product for a 1x1
kernel, Winograd for wide layers of stride 1, and otherwise unfolded patches (im2col). What none of those suits stays
the runtime's own Conv, and its gradients are written as further convolutions.

A *pixel* is one position in the input or output, however many axes it has. A *tap* is one position in the kernel, so a
3x3 kernel has nine.
"""

import math
from typing import Any

from torch import Tensor

from fedwatt_export.decompositions import winograd
from fedwatt_export.decompositions.executorch import depthwise
from fedwatt_export.decompositions.gather import across_axes, pixels_first, pixels_last, sliding_windows, take
from fedwatt_export.decompositions.registry import EXECUTORCH
from fedwatt_export.graph import Geometry, Sizes, aten, is_static

MIN_WINOGRAD_CHANNELS = 16  # with fewer, the transforms cost more than they save
MAX_PATCH_GROWTH = 4  # im2col's patches may take this many times the memory of the layer's input or output
SMALL_LAYER = 2**14  # for that limit, a smaller input or output counts as this many values for each example
MAX_POSITIONS = 2**20  # the most entries in a layer's table of input pixels, which is stored in the graph


@EXECUTORCH.decomposes_layer(aten.convolution.default)
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    """Choose a method for this layer, or return NotImplemented to keep the runtime's Conv."""
    (batch, _, *sizes), (channels_out, channels_in, *kernel) = x.shape, weight.shape
    stride, padding, dilation, transposed, _, groups = Geometry.of(geometry, len(kernel))
    is_depthwise = groups == channels_out == x.shape[1] > 1 and math.prod(kernel) <= depthwise.MAX_TAPS
    if transposed or not (groups == 1 or is_depthwise) or not is_static(*x.shape[1:], *weight.shape):
        return NotImplemented
    # Each axis has a table of the input position that is read, by kernel position and output position.
    tables = list(map(sliding_windows, sizes, kernel, stride, padding, dilation))
    outputs = [table.shape[1] for table in tables]
    taps, pixels = math.prod(kernel), math.prod(outputs)
    if taps * pixels > MAX_POSITIONS:
        return NotImplemented
    # `reads[tap, output pixel]` is the input pixel that the tap reads. Each method below gives `y` in the order (output
    # pixels, batch, channels).
    reads = across_axes(tables, sizes)
    fits_winograd = {*stride, *dilation} == {1} and len(kernel) <= 2 and max(kernel) <= winograd.MAX_KERNEL
    layer_size = max(math.prod(x.shape[1:]), pixels * channels_out, SMALL_LAYER)

    if is_depthwise:
        tap_weights = weight.flatten(1).t()[:, None].expand(-1, batch, -1)
        y = depthwise.Depthwise.apply(pixels_first(x).flatten(0, -3), tap_weights, reads)
    elif taps == 1:
        y = take(pixels_first(x).flatten(0, -3), 0, reads[0]).reshape(-1, channels_in) @ weight.flatten(1).t()
    elif fits_winograd and min(channels_in, channels_out) >= MIN_WINOGRAD_CHANNELS:
        y = winograd.convolve(pixels_first(x), weight, padding)
    elif taps * pixels * channels_in <= MAX_PATCH_GROWTH * layer_size:
        patches = take(x.flatten(2).permute(1, 2, 0).contiguous(), 1, reads)
        y = patches.reshape(channels_in * taps, -1).t() @ weight.flatten(1).t().contiguous()
    else:
        return NotImplemented
    y = y.reshape(*outputs, batch, channels_out)
    # Repeated over the batch, the bias is added over long runs of memory, which is faster.
    return pixels_last(y if bias is None else y + bias.expand(batch, -1))


def _cropped(x: Tensor, sizes: Sizes) -> Tensor:
    """Cut the axes after batch and channels down to `sizes`."""
    for dim, size in enumerate(sizes, start=2):
        x = x if x.shape[dim] == size else x.narrow(dim, 0, size)
    return x


def _weight_gradient(x: Tensor, grad: Tensor, kernel: Sizes, geometry: Geometry) -> Tensor:
    """Convolve the input with the output's gradient. Batch and channel swap roles, as do stride and dilation."""
    stride, padding, dilation, _, _, groups = geometry
    swapped = x.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    filters, output_padding = grad.transpose(0, 1), [0] * len(kernel)
    full = aten.convolution(swapped, filters, None, dilation, padding, stride, False, output_padding, groups)
    return _cropped(full.transpose(0, 1), kernel)


@EXECUTORCH.decomposes(aten.convolution_backward.default)
def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _bias_sizes: Sizes | None, *settings: Any) -> Any:
    """Return the gradients of the input, the weight and the bias, each only if it is wanted.

    `settings` are the convolution's `Geometry`, and then three flags for the gradients that are wanted.
    """
    kernel, wanted = weight.shape[2:], settings[-1]
    geometry = stride, padding, dilation, transposed, _, groups = Geometry.of(settings[:-1], len(kernel))
    # A plain convolution maps the "wide" tensor to the "narrow" one, which a stride leaves with fewer pixels. A
    # transposed convolution does the reverse.
    narrow, wide = (x, grad) if transposed else (grad, x)
    grad_x = grad_weight = grad_bias = None
    if wanted[0]:  # the input's gradient is the opposite kind of convolution, applied to the output's gradient
        axes = zip(wide.shape[2:], narrow.shape[2:], kernel, stride, padding, dilation, strict=True)
        # The output padding restores the last pixels, which a stride may have left unread. It is the wide size minus
        # the size that a transposed convolution of the narrow tensor gives.
        unreached = [0 if transposed else w - ((n - 1) * s - 2 * p + d * (k - 1) + 1) for w, n, k, s, p, d in axes]
        grad_x = aten.convolution(grad, weight, None, stride, padding, dilation, not transposed, unreached, groups)
        grad_x = _cropped(grad_x, x.shape[2:])
    if wanted[1]:
        grad_weight = _weight_gradient(wide, narrow, kernel, geometry)
    if wanted[2]:
        grad_bias = grad.sum(list(range(2, grad.ndim))).sum(0)
    return grad_x, grad_weight, grad_bias

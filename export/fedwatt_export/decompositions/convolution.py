"""Convolutions, written so that they and their gradients are mostly matrix products.

The method depends on the groups, kernel, stride and channels: tiles for a depthwise or other grouped layer, Winograd
for wide layers of stride 1, and otherwise one product with unfolded patches (im2col). What none of those suits stays
the runtime's own Conv, and its gradients are written as further convolutions.

A *pixel* is one position in the input or output, however many axes it has. A *tap* is one position in the kernel, so a
3x3 kernel has nine.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fedwatt_export.decompositions import grouped, winograd
from fedwatt_export.decompositions.channels_first import (
    from_stored,
    is_channels_first,
    stored_pixels,
    stored_places,
    to_stored,
)
from fedwatt_export.decompositions.gather import (
    MAX_POSITIONS,
    Positions,
    across_axes,
    overlaps,
    pixels_first,
    pixels_last,
    take,
    windows,
)
from fedwatt_export.decompositions.registry import decomposes, decomposes_layer
from fedwatt_export.decompositions.sources import note_sources
from fedwatt_export.decompositions.tiles import forward_direction
from fedwatt_export.decompositions.zero_padding import before_padding
from fedwatt_export.graph import Geometry, Sizes, aten, is_static

MIN_WINOGRAD_CHANNELS = 16  # with fewer, the transforms cost more than they save
MAX_PATCH_GROWTH = 10  # im2col's patches may take this many times the memory of the layer's input or output
SMALL_LAYER = 2**14  # for that limit, a smaller input or output counts as this many values for each example


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`. The gradient of `mm` branches on strides, which are unknown if a mask has selected the rows."""
    return torch.bmm(a[None], b[None]).squeeze(0) if has_free_unbacked_symbols((a, b)) else a @ b


def _product(filters: Tensor, patches: Tensor, bias: Tensor | None, outputs: Sizes, batch: int) -> Tensor:
    """Multiply the filters by patches, which are (values, output pixels and batch). Return the layer's output."""
    if is_channels_first(outputs):
        y = _matmul(filters, patches)
        return from_stored(y if bias is None else y + bias[:, None], outputs, batch)
    return _from_pixels_first(_matmul(patches.t(), filters.t()), bias, outputs, batch)


def _from_pixels_first(y: Tensor, bias: Tensor | None, outputs: Sizes, batch: int) -> Tensor:
    y = y.reshape(*outputs, batch, y.shape[-1])
    # Repeated over the batch, the bias is added over long runs of memory, which is faster.
    return pixels_last(y if bias is None else y + bias.expand(batch, -1))


def _unfolded(x: Tensor, weight: Tensor, bias: Tensor | None, reads: Positions, outputs: Sizes) -> Any:
    """Convolve by one matrix product. `reads[tap, output pixel]` is the input pixel that the tap reads."""
    (batch, channels, *sizes), filters = x.shape, weight.flatten(1)
    reads = reads[:, stored_pixels(outputs)]
    if len(reads) == 1 and not is_channels_first(sizes):
        patches = take(pixels_first(x).flatten(0, -3), 0, reads[0]).reshape(-1, channels).t()
    else:
        patches = take(to_stored(x), 1, stored_places(reads, sizes)).reshape(filters.shape[1], -1)
    y = _product(filters, patches, bias, outputs, batch)
    # BatchNorm is cheaper on the patches than on the output if they have fewer values, and fewer than the map has
    # pixels.
    is_expansion = bias is None and filters.shape[1] < min(len(filters), math.prod(outputs))
    return note_sources(y, "expansion", patches, filters) if is_expansion else y


def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Any:
    """Compute a transposed layer as one matrix product, whose results are added at the pixels that the taps write.

    That is done only for a map with its channels first, which the runtime's ConvTranspose would take out of its layout.
    """
    (batch, _, *sizes), (_, channels, *kernel) = x.shape, weight.shape
    stride, padding, dilation, _, _, groups = geometry
    outputs = geometry.transposed_sizes(sizes, kernel)
    most_parts = min(MAX_PATCH_GROWTH * math.prod(outputs), MAX_POSITIONS)
    if groups > 1 or not is_channels_first(outputs) or math.prod(kernel + sizes) > most_parts:
        return NotImplemented
    writes = across_axes(list(map(windows, outputs, sizes, kernel, stride, padding, dilation)), outputs)
    sources = overlaps(stored_places(writes[:, stored_pixels(sizes)], outputs), math.prod(outputs))
    parts = (weight.flatten(1).t() @ to_stored(x).flatten(1)).reshape(channels, writes.size, batch)
    y = take(parts, 1, sources).flatten(2)
    y = y.squeeze(1) if len(sources) == 1 else y.sum(1)
    return from_stored(y if bias is None else y + bias[:, None], outputs, batch)


@decomposes_layer(aten.convolution.default)
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """Choose a method for this layer, or return NotImplemented to keep the runtime's Conv."""
    batch, (channels_out, channels_in, *kernel) = x.shape[0], weight.shape
    geometry = stride, padding, dilation, transposed, _, groups = Geometry.of(settings, len(kernel))
    if not is_static(*x.shape[1:], *weight.shape):
        return NotImplemented
    if transposed:
        return _transposed(x, weight, bias, geometry)
    unpadded, layer = before_padding(x, forward_direction(x.shape, weight.shape, geometry))
    outputs = layer.written_sizes
    taps, pixels = math.prod(kernel), math.prod(outputs)
    if groups > 1:
        return grouped.convolve(unpadded, weight, bias, layer) if grouped.suits(layer) else NotImplemented
    if taps * pixels > MAX_POSITIONS:
        return NotImplemented
    fits_winograd = {*stride, *dilation} == {1} and len(kernel) <= 2 and 1 < max(kernel) <= winograd.MAX_KERNEL
    if fits_winograd and min(channels_in, channels_out) >= MIN_WINOGRAD_CHANNELS:
        return _from_pixels_first(winograd.convolve(pixels_first(x), weight, padding), bias, outputs, batch)
    layer_size = max(math.prod(x.shape[1:]), pixels * channels_out, SMALL_LAYER)
    if taps * pixels * channels_in > MAX_PATCH_GROWTH * layer_size:
        return NotImplemented
    tables = [windows(a.size, a.outputs, a.kernel, a.stride, a.padding, a.dilation) for a in layer.axes]
    return _unfolded(unpadded, weight, bias, across_axes(tables, layer.read_sizes), outputs)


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


@decomposes(aten.convolution_backward.default)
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
        reached = geometry._replace(output_padding=[0] * len(kernel)).transposed_sizes(narrow.shape[2:], kernel)
        # The output padding restores the last pixels, which a stride may have left unread. It is the wide size minus
        # the size that a transposed convolution of the narrow tensor gives.
        unreached = [0 if transposed else size - each for size, each in zip(wide.shape[2:], reached, strict=True)]
        grad_x = aten.convolution(grad, weight, None, stride, padding, dilation, not transposed, unreached, groups)
        grad_x = _cropped(grad_x, x.shape[2:])
    if wanted[1]:
        grad_weight = _weight_gradient(wide, narrow, kernel, geometry)
    if wanted[2]:
        grad_bias = grad.sum(list(range(2, grad.ndim))).sum(0)
    return grad_x, grad_weight, grad_bias

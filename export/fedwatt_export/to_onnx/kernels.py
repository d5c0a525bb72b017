"""The lowerings of `decompositions.kernels`, and of the operator that puts pixels in tile order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwatt_export.decompositions.channels_first import reorder, reorder_sources
from fedwatt_export.decompositions.kernels import above, after, ramp, row_dots, scale_rows, separate
from fedwatt_export.graph import value_of
from fedwatt_export.to_onnx.builder import Builder
from fedwatt_export.to_onnx.operators import lowers


@lowers(scale_rows)
def _lower_scale_rows(net: Builder, _out: Tensor, x: Any, scale: Any, shift: Any) -> str:
    """Compute `x * scale + shift`, with a value of each for each row, as a BatchNormalization that divides by 1."""
    rows = value_of(x).shape[0]
    zeros = net.op("Expand", net.constant(0, torch.float32), net.constant([rows]))
    image = net.op("Reshape", net.get(x), net.constant([1, rows, 1, -1]))
    scaled = net.op("BatchNormalization", image, net.get(scale), net.get(shift), zeros, zeros, epsilon=1.0)
    return net.op("Reshape", scaled, net.constant([rows, -1]))


@lowers(row_dots)
def _lower_row_dots(net: Builder, out: Tensor, a: Any, b: Any) -> str:
    """Compute the dot product of each row of `a` with that of `b`.

    ONNX Runtime fuses the Transpose into the MatMul, and so reaches a kernel that is ten times faster than without it.
    """
    left, right = (net.op("Reshape", net.get(each), net.constant([len(out), 1, -1])) for each in (a, b))
    return net.op("Reshape", net.op("MatMul", left, net.op("Transpose", right, perm=[0, 2, 1])), net.constant([-1]))


lowers(separate)(lambda net, out, x: net.barrier(net.get(x), out.ndim))
# This Reshape changes nothing, but cannot run until `earlier` has a shape.
lowers(after)(lambda net, _out, x, earlier: net.op("Reshape", net.get(x), net.op("Shape", net.get(earlier))))
lowers(ramp)(lambda net, _out, x, slope, offset: net.op("HardSigmoid", net.get(x), alpha=slope, beta=offset))
lowers(above)(lambda net, _out, x, limit: net.op("ThresholdedRelu", net.get(x), alpha=limit))


@lowers(reorder)
def _lower_reorder(net: Builder, out: Tensor, x: Any, tile: Sequence[int], into_tiles: bool) -> str:
    sources = reorder_sources(out.shape[1:-1], tile, into_tiles)
    if np.array_equal(sources, np.arange(len(sources))):
        return net.get(x)
    flat = net.op("Reshape", net.get(x), net.constant([len(out), len(sources), -1]))
    return net.op("Gather", flat, net.constant(sources.reshape(out.shape[1:-1])), axis=1)

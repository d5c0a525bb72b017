"""`F.interpolate` as one matrix product for each axis. The gradient is then a product too, and not a slow scatter."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._dispatch.python import no_python_dispatcher

from fedwatt_export.decompositions.constants import computed_at_export
from fedwatt_export.decompositions.gather import pixels_first, pixels_last
from fedwatt_export.decompositions.registry import decomposes_layer
from fedwatt_export.graph import Sizes, aten, is_static

MAX_AXIS = 512  # the matrix is mostly zeros, so gathers and scatters are cheaper on a longer axis
_MODES = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
""".split()  # noqa: SIM905


def _axis_matrix(operator: Any, axis: int, x: Tensor, outputs: Sizes | None, *settings: Any) -> Any:
    """Return the weight of each input along an axis in each output, by letting PyTorch resize the identity matrix.

    `settings` are `align_corners`, if the mode has that, and the scale factors, which are None if there are `outputs`.
    """

    def on_axis(values: Any) -> Any:
        return values and [value if dim == axis else 1 for dim, value in enumerate(values)]

    size = x.shape[2 + axis]
    identity = torch.eye(size, dtype=x.dtype).reshape(1, size, *on_axis(x.shape[2:]))
    with no_python_dispatcher():
        return operator(identity, on_axis(outputs), *settings[:-1], on_axis(settings[-1])).reshape(size, -1).t()


def resize(operator: Any, x: Tensor, outputs: Sizes | None, *settings: Any) -> Any:
    """Resize `x` as `operator` does. Data is left to gathers, as a product would spread its missing values."""
    sizes = [*x.shape[2:], *(outputs or ())]
    if not x.requires_grad or not is_static(*sizes) or max(sizes) > MAX_AXIS:
        return operator.py_kernels[DispatchKey.Autograd](x, outputs, *settings)  # PyTorch's own decomposition
    y = pixels_first(x)
    for axis in reversed(range(x.ndim - 2)):
        matrix = computed_at_export(_axis_matrix, operator, axis, x, outputs, *settings)
        columns = y.flatten(axis + 1)
        rows = torch.bmm(matrix.expand(columns.shape[:axis].numel(), -1, -1), columns.unsqueeze(0).flatten(0, axis))
        y = rows.reshape(*y.shape[:axis], len(matrix), *y.shape[axis + 1 :])
    return pixels_last(y)


for _operator in (getattr(aten, mode).vec for mode in _MODES):
    decomposes_layer(_operator)(partial(resize, _operator))

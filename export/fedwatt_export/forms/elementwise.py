"""Activations and shape operators."""

from collections.abc import Sequence

from torch import Tensor

from fedwatt_export.forms.table import aten, form


@form(aten.threshold_backward.default)
def threshold_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    # ONNX Runtime's Where is several times slower than a product.
    return grad * (x > threshold).to(grad.dtype)


@form(aten.squeeze.dims, aten.squeeze.dim, aten.squeeze.default)
def squeeze(x: Tensor, dims: Sequence[int] | int | None = None) -> Tensor:
    chosen = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    dropped = {dim % max(x.ndim, 1) for dim in chosen}
    return x.reshape([size for dim, size in enumerate(x.shape) if dim not in dropped or size != 1])

"""The gradients of a convolution."""

from collections.abc import Sequence

from torch import Tensor

from fedwatt_export.forms.table import aten, form

Sizes = Sequence[int]


def _cropped(x: Tensor, sizes: Sizes) -> Tensor:
    for dim, size in enumerate(sizes, start=2):
        x = x if x.shape[dim] == size else x.narrow(dim, 0, size)
    return x


def _weight_gradient(
    x: Tensor, grad: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """A convolution of the input with the gradient, batch and channel swapped."""
    swapped = x.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    full = aten.convolution(
        swapped, grad.transpose(0, 1), None, dilation, padding, stride, False, [0] * len(kernel), groups
    )
    return _cropped(full.transpose(0, 1), kernel)


@form(aten.convolution_backward.default)
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    _bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    _output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    kernel = weight.shape[2:]
    stride, padding, dilation = (list(v) * (len(kernel) // len(v)) for v in (stride, padding, dilation))
    narrow, wide = (x, grad) if transposed else (grad, x)
    grad_x = grad_weight = grad_bias = None
    if wanted[0]:
        geometry = zip(wide.shape[2:], narrow.shape[2:], kernel, stride, padding, dilation, strict=True)
        unreached = [w - ((n - 1) * s - 2 * p + d * (k - 1) + 1) for w, n, k, s, p, d in geometry]
        grad_x = aten.convolution(grad, weight, None, stride, padding, dilation, not transposed, unreached, groups)[
            (..., *(slice(size) for size in x.shape[2:]))
        ]
    if wanted[1]:
        grad_weight = _weight_gradient(wide, narrow, kernel, stride, padding, dilation, groups)
    if wanted[2]:
        grad_bias = grad.sum([0, *range(2, grad.ndim)])
    return grad_x, grad_weight, grad_bias

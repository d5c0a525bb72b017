"""Operators that ATen lacks, and that ONNX Runtime computes in one pass over memory.

ONNX Runtime does not fuse element-wise operators, so the time of a normalisation or an activation is its number of
passes. Each operator here is defined in PyTorch, so that it stays one node in a trace. `to_onnx.kernels` lowers them.
A trace for ExecuTorch gets the definition instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedwatt_export.decompositions.registry import EXECUTORCH

_library = torch.library.Library("fedwatt", "FRAGMENT")


def define(schema: str, function: Callable[..., Tensor], is_pointwise: bool = False, rank: int | None = None) -> Any:
    """Return a new operator that `function` computes. Its result has the first operand's shape, cut to `rank`."""
    name = _library.define(schema, tags=(torch.Tag.pointwise,) if is_pointwise else ())
    operator = getattr(torch.ops.fedwatt, name).default
    _library.impl(name, function, "CPU")
    torch.library.register_fake(operator, lambda x, *_: x.new_empty(x.shape[:rank]), lib=_library)
    EXECUTORCH.decomposes(operator)(function)
    return operator


# Multiplies each row of a matrix by its `scale`, and adds its `shift`.
scale_rows = define(
    "scale_rows(Tensor x, Tensor scale, Tensor shift) -> Tensor", lambda x, a, b: x * a[:, None] + b[:, None]
)
# Gives the dot product of each row of `a` with the same row of `b`.
row_dots = define("row_dots(Tensor a, Tensor b) -> Tensor", lambda a, b: (a * b).sum(1), rank=1)
# Gives a straight line that is clamped to 0 and 1, as a hard sigmoid is.
ramp = define(
    "ramp(Tensor x, float slope, float offset) -> Tensor", lambda x, a, b: (x * a + b).clamp(0, 1), is_pointwise=True
)
# Keeps the values above `limit`, and gives 0 for the others.
above = define(
    "above(Tensor x, float limit) -> Tensor", lambda x, limit: torch.where(x > limit, x, 0), is_pointwise=True
)
# Gives its operand's values under another name, so that what is computed from the two is not merged as repeated work.
separate = define("separate(Tensor x) -> Tensor", torch.clone)
# Gives its first operand, but only once the second, of the same shape, has been computed.
after = define("after(Tensor x, Tensor earlier) -> Tensor", lambda x, _: x.clone())

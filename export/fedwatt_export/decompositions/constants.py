"""Puts a value that depends on no tensor into a trace as a constant."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes


def computed_at_export(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Run `function` with PyTorch's own kernels, outside the trace. A symbolic size among `args` becomes fixed."""
    fixed = [int(argument) if isinstance(argument, torch.SymInt) else argument for argument in args]
    with _disable_current_modes():
        values = function(*fixed, **kwargs).numpy()
    return torch.tensor(values)

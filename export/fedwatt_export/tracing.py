"""Trace a function of tensors into a graph of core ATen operators, with a symbolic batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from fedwatt_export import forms, rewrites


def _fakes(example: Sequence[Tensor], batched: int) -> list[Tensor]:
    """Plain symbolic tracing would make every dimension symbolic, and no fast form could apply."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    fakes = []
    for index, tensor in enumerate(example):
        sizes = [DimDynamic.STATIC] * tensor.ndim
        if index < batched:
            sizes[0] = DimDynamic.DUCK
        fakes.append(mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(sizes)))
    return list(fakes)


def trace(function: Callable[..., list[Tensor]], example: Sequence[Tensor], batched: int) -> GraphModule:
    fakes = _fakes(example, batched)

    def once(traced: Callable[..., Any], table: forms.Table) -> GraphModule:
        return make_fx(traced, table, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*fakes)

    with torch.backends.mkldnn.flags(enabled=False), enable_python_dispatcher():
        module = once(function, forms.EARLY)
        module = once(torch.func.functionalize(module), {})
        rewrites.tidy(module)
        module = once(module, forms.late())
    rewrites.tidy(module)
    rewrites.drop_copies(module)
    return module

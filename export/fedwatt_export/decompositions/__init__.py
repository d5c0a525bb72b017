"""Writes PyTorch's many operators in terms of the few that every runtime has, in ways that train fast on devices.

A *layer decomposition* replaces an operator before autograd sees it, and an *operator decomposition* afterwards; see
`registry`. Most modules here register the decompositions of one family of layers. This module applies them to a trace.
"""

import pkgutil
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch._C import DispatchKey
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._pytree import tree_map

from fedwatt_export.decompositions.masks import MASK_ARGUMENTS, first_equal_mask
from fedwatt_export.decompositions.range_checks import RANGE_CHECKS, RangeChecker
from fedwatt_export.decompositions.registry import LAYERS, OPERATORS, Registry, built_in, traced_runtime
from fedwatt_export.graph import aten

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")  # which registers its decompositions

# PyTorch's default table of decompositions leaves these operators whole, but it has decompositions for them too.
_ALSO_DECOMPOSED = """
    _adaptive_avg_pool2d _log_softmax_backward_data _softmax_backward_data col2im elu gelu glu hardtanh
    leaky_relu native_layer_norm native_layer_norm_backward
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_nearest2d_backward linalg_vector_norm
""".split()  # noqa: SIM905


def operator_decompositions(native: Container[Any]) -> Registry:
    """Return our operator decompositions, and PyTorch's own for the operators that are not `native` to the runtimes."""
    table = {**core_aten_decompositions(), **get_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED])}
    needed = {operator: function for operator, function in table.items() if operator not in native}
    return needed | OPERATORS | traced_runtime.get().operators


@contextmanager
def using_layer_decompositions(layer: Callable[[], str]) -> Iterator[None]:
    """Apply the layer decompositions on this thread, and check that the indices which the model uses are in range.

    `layer` returns the name of the layer that is running.
    """
    # `depth` counts the calls of `kernel` that are under way, so it is 0 when the model itself calls an operator.
    check, shared_mask, depth = RangeChecker(layer), partial(first_equal_mask, {}), 0
    layers = LAYERS | traced_runtime.get().layers

    def kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
        """Run in place of PyTorch's autograd kernel for `operator`."""
        nonlocal depth
        # Only the model's own calls are checked. Decompositions and gradients use indices that are known to be valid.
        if depth == 0 and torch._C._current_autograd_node() is None:
            if operator in MASK_ARGUMENTS:
                # Use one tensor for equal boolean masks, so that the trace knows they select equally many values.
                at = MASK_ARGUMENTS[operator]
                args = (*args[:at], tree_map(shared_mask, args[at]), *args[at + 1 :])
            if operator in RANGE_CHECKS:
                args = RANGE_CHECKS[operator](check, *args)
        depth += 1
        try:
            # A decomposition returns NotImplemented for arguments that it does not suit. PyTorch's kernel then runs.
            decomposition = layers.get(operator) or operator.py_kernels.get(DispatchKey.Autograd)
            result = decomposition(*args, **kwargs) if decomposition else NotImplemented
            return built_in(operator, *args, **kwargs) if result is NotImplemented else result
        finally:
            depth -= 1

    with ExitStack() as stack:
        # Make `kernel` each operator's autograd kernel on the CPU. PyTorch caches its choice of kernel, so the cache is
        # cleared both now and on leaving.
        for operator in {*layers, *RANGE_CHECKS, *MASK_ARGUMENTS}:
            operator._dispatch_cache.clear()
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(patch.dict(operator.py_kernels, {DispatchKey.AutogradCPU: partial(kernel, operator)}))
        stack.enter_context(enable_python_dispatcher())
        yield

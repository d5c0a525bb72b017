"""How PyTorch's operators are written in terms of the few that every runtime has."""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

from torch._C import DispatchKey
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher

from fedwatt_export.forms.table import LAYERS, OPERATORS, Table, aten, built_in

for _module in "convolution", "elementwise", "indexing", "loss", "normalisation", "pooling", "recurrent":
    import_module(f"{__name__}.{_module}")

# PyTorch counts these as core operators, but also knows how to write them in simpler ones.
_ALSO_DECOMPOSED = """
    _adaptive_avg_pool2d _log_softmax_backward_data _softmax_backward_data col2im elu gelu glu hardtanh
    leaky_relu native_layer_norm native_layer_norm_backward
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_nearest2d_backward linalg_vector_norm
""".split()  # noqa: SIM905


def operator_forms(native: Container[Any]) -> Table:
    """Forms for the operators that are not `native`."""
    library = {**core_aten_decompositions(), **get_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED])}
    return {operator: form for operator, form in library.items() if operator not in native} | OPERATORS


def _or_else_builtin(operator: Any, form: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        result = form(*args, **kwargs)
        return built_in(operator, *args, **kwargs) if result is NotImplemented else result

    return kernel


@contextmanager
def layer_forms() -> Iterator[None]:
    """Use the layer forms on this thread, wherever the operator is called from."""
    with ExitStack() as stack:
        for operator, form in LAYERS.items():
            operator._dispatch_cache.clear()
            stack.callback(operator._dispatch_cache.clear)
            kernels = {DispatchKey.AutogradCPU: _or_else_builtin(operator, form)}
            stack.enter_context(patch.dict(operator.py_kernels, kernels))
        stack.enter_context(enable_python_dispatcher())
        yield

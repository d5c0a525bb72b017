"""Calls to ExecuTorch's own kernels, which exist for nearly every operator and type but are mostly slow.

Each has the arguments of an ATen operator's *out variant*, which writes into tensors that it is given.
"""

import functools
from typing import Any

import torch
from executorch.extension.pybindings import portable_lib

from fedwatt_export.errors import ExportError
from fedwatt_export.to_executorch.builder import Builder, Value

# These say how a tensor is stored, which its entry in the program does instead.
_STORAGE_ARGUMENTS = {"dtype", "layout", "device", "pin_memory", "memory_format"}


def _kind(argument: Any) -> tuple[str, str]:
    return argument.name, str(argument.type)


@functools.cache
def _out_variant(operator: Any) -> tuple[str, list[Any]]:
    """Return the name of the operator's kernel, and its arguments other than the results. A view becomes a copy."""
    own = operator._schema
    wanted = {_kind(argument) for argument in own.arguments if argument.name not in _STORAGE_ARGUMENTS}
    for kernel in sorted(portable_lib._get_operator_names()):
        name, _, overload = kernel.partition(".")
        if name in (own.name, f"{own.name}_copy"):
            schema = torch._C._get_schema(name, overload)
            arguments = [argument for argument in schema.arguments if not argument.is_out]
            given = {_kind(argument) for argument in arguments if argument.name not in _STORAGE_ARGUMENTS}
            if len(arguments) < len(schema.arguments) and given == wanted:
                return kernel, arguments
    raise ExportError(f"ExecuTorch lacks the operator {operator}, which this model needs; use --runtime onnx")


def _converted(net: Builder, value: Any, kind: str, dtype: torch.dtype) -> Any:
    """Return an argument as the type `kind` of the kernel's schema, to which PyTorch would convert it by itself."""
    if kind == "Tensor" and not isinstance(value, Value):
        return net.constant(value, dtype)
    if kind == "float" and isinstance(value, int):
        return float(value)
    return [value] if "List[int]" in kind and isinstance(value, int) else value


def call(net: Builder, operator: Any, out: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the kernel of an ATen operator. `out` has the type and shape of its result, or lists those of several."""
    kernel, wanted = _out_variant(operator)
    given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    given["memory_format"] = None
    results = list(out) if isinstance(out, list | tuple) else [out]
    arguments = [_converted(net, given.get(a.name, a.default_value), str(a.type), results[0].dtype) for a in wanted]
    values = net.calls_once(kernel, arguments, [(result.dtype, result.shape) for result in results])
    return values if isinstance(out, list | tuple) else values[0]

"""The two kinds of decomposition, and the decorators that register them.

A *layer decomposition* (`@decomposes_layer`) replaces an operator before autograd sees it, so the gradient follows from
how the decomposition is written. An *operator decomposition* (`@decomposes`) rewrites an operator of the forward or the
backward pass after autograd. Either takes the operator's own arguments, and may return NotImplemented for those that it
does not suit. The operator then stays as it is.

Those two decorators serve every runtime. `@ONNX.decomposes_layer`, `@EXECUTORCH.decomposes` and so on register a
decomposition for one runtime alone, where it takes the place of any common one for that operator.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from torch._C import DispatchKey

Registry = dict[Any, Callable[..., Any]]  # a function for each ATen operator
Function = TypeVar("Function", bound=Callable[..., Any])


def registrar(registry: Registry) -> Callable[..., Callable[[Function], Function]]:
    """Return a decorator, used as `@decorator(*operators)`, that puts a function in `registry` for those operators."""

    def decorator(*operators: Any) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            registry.update(dict.fromkeys(operators, function))
            return function

        return register

    return decorator


LAYERS: Registry = {}
OPERATORS: Registry = {}
decomposes_layer = registrar(LAYERS)
decomposes = registrar(OPERATORS)


class RuntimeDecompositions:
    """The decompositions that only one runtime gets."""

    def __init__(self) -> None:
        self.layers: Registry = {}
        self.operators: Registry = {}
        self.decomposes_layer = registrar(self.layers)
        self.decomposes = registrar(self.operators)


ONNX = RuntimeDecompositions()
EXECUTORCH = RuntimeDecompositions()
traced_runtime = ContextVar("traced_runtime", default=ONNX)


@contextmanager
def tracing_for(runtime: RuntimeDecompositions) -> Iterator[None]:
    """Give the traces inside this block the decompositions of `runtime`. Outside one, they get those of ONNX."""
    token = traced_runtime.set(runtime)
    try:
        yield
    finally:
        traced_runtime.reset(token)


def built_in(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Call PyTorch's own version of an operator that has a layer decomposition.

    A plain call would reach our decomposition again, so the private `_op_dk` is used to call the kernel for one
    dispatch key directly. An operator with a gradient formula of its own has an Autograd kernel. Any other is written
    in terms of further operators, in its CompositeImplicitAutograd kernel.
    """
    if operator.has_kernel_for_dispatch_key(DispatchKey.Autograd):
        return operator._op_dk(DispatchKey.Autograd, *args, **kwargs)
    return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

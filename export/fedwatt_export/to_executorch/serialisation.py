"""Turns a program's calls and memory plan into the bytes of a `.pte` file."""

from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.tensor import scalar_type_enum
from executorch.exir.version import EXECUTORCH_SCHEMA_VERSION

from fedwatt_export.graph import is_static
from fedwatt_export.to_executorch.builder import JUMP, Builder, Call, Number, Value
from fedwatt_export.to_executorch.memory import OVERREAD_BYTES, Plan

_LITERALS = {bool: schema.Bool, int: schema.Int, float: schema.Double, str: schema.String}


class _Tables:
    """The tables of a program, to which its instructions refer by number."""

    def __init__(self, net: Builder, plan: Plan) -> None:
        self.values: list[Any] = []
        self.constants = [schema.Buffer(b"")]  # number 0 stands for none
        self.operators: dict[str, int] = {}
        self.delegates: dict[bytes, int] = {}
        self._net, self._plan = net, plan
        self._numbers: dict[Any, int] = {}

    def _tensor(self, x: Value) -> Any:
        constant, place = 0, None
        if x.data is not None:
            constant = len(self.constants)
            self.constants.append(schema.Buffer(x.data.numpy().tobytes() + bytes(OVERREAD_BYTES)))
        if (offset := self._plan.offsets.get(x)) is not None:
            place = schema.AllocationDetails(1, offset % 2**32, offset // 2**32)
        dynamism = schema.TensorShapeDynamism
        return schema.Tensor(
            scalar_type=scalar_type_enum(x.dtype),
            storage_offset=0,
            sizes=list(map(self._net.largest, x.shape)),
            dim_order=list(range(len(x.shape))),
            requires_grad=False,
            layout=0,
            data_buffer_idx=constant,
            allocation_info=place,
            shape_dynamism=dynamism.STATIC if is_static(*x.shape) else dynamism.DYNAMIC_BOUND,
        )

    def _described(self, value: Any) -> Any:
        if isinstance(value, Value):
            return self._tensor(value)
        if isinstance(value, Number):
            return schema.Int(0)
        if isinstance(value, tuple):
            kind = schema.TensorList if value and isinstance(value[0], Value) else schema.IntList
            return kind(list(map(self.number, value)))
        if isinstance(value, torch.dtype):
            return schema.Int(int(scalar_type_enum(value)))
        return schema.Null() if value is None else _LITERALS[type(value)](value)

    def number(self, value: Any) -> int:
        """Return the number of a tensor or another argument in the table of values."""
        key = type(value), value
        if key not in self._numbers:
            described = schema.EValue(self._described(value))
            self._numbers[key] = len(self.values)
            self.values.append(described)
        return self._numbers[key]

    def instruction(self, call: Call) -> Any:
        if call.kernel == JUMP:
            return schema.JumpFalseCall(self.number(call.arguments[0]), self._net.calls.index(call.arguments[1]))
        # A kernel that writes into its first argument is passed no results.
        results = () if isinstance(call.results[0], Value) and call.results == call.arguments[:1] else call.results
        arguments = list(map(self.number, call.arguments + results))
        if isinstance(call.kernel, bytes):
            return schema.DelegateCall(self.delegates.setdefault(call.kernel, len(self.delegates)), arguments)
        # A kernel for tensors is passed its results twice: to write to, and as what it returns.
        if results and isinstance(results[0], Value) and not results[0].base:
            arguments.append(self.number(call.results if len(call.results) > 1 else call.results[0]))
        return schema.KernelCall(self.operators.setdefault(call.kernel, len(self.operators)), arguments)


def serialised(net: Builder, plan: Plan, inputs: Sequence[Value], outputs: Sequence[Value]) -> bytes:
    """Return the file of a program whose one method is `forward`."""
    tables = _Tables(net, plan)
    ends = {"inputs": list(map(tables.number, inputs)), "outputs": list(map(tables.number, outputs))}
    instructions = [schema.Instruction(tables.instruction(call)) for call in net.calls]
    inline = [schema.BackendDelegateDataReference(schema.DataLocation.INLINE, at) for at in tables.delegates.values()]
    method = schema.ExecutionPlan(
        name="forward",
        container_meta_type=schema.ContainerMetadata("", ""),
        values=tables.values,
        chains=[schema.Chain(instructions=instructions, stacktrace=None, **ends)],
        operators=[schema.Operator(*name.partition(".")[::2]) for name in tables.operators],
        delegates=[schema.BackendDelegate("XnnpackBackend", reference, []) for reference in inline],
        non_const_buffer_sizes=[0, plan.size_bytes],
        **ends,
    )
    program = schema.Program(
        version=EXECUTORCH_SCHEMA_VERSION,
        execution_plan=[method],
        constant_buffer=tables.constants,
        backend_delegate_data=list(map(schema.BackendDelegateInlineData, tables.delegates)),
        segments=[],
        constant_segment=schema.SubsegmentOffsets(0, []),
    )
    return bytes(serialize_pte_binary(PTEFile(program), extract_delegate_segments=True))

"""Plans a program's memory: one block, in which each tensor has a fixed place that fits its largest size.

The weights and the momentum are the program's *state*. Its inputs are read where the caller keeps them. Its outputs
have places of their own, and each is written only once the matching input is no longer needed. So a caller can pass
the outputs back as the next inputs, and no step copies or doubles the state.
"""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedwatt_export.to_executorch.builder import Builder, Call, Value

ALIGNMENT_BYTES = 64
OVERREAD_BYTES = 16  # XNNPACK may read this far past the end of a tensor


@dataclass(frozen=True)
class Plan:
    """The offset of each tensor in the program's block of memory, in bytes, and the size of that block."""

    offsets: dict[Value, int]
    size_bytes: int


def _last_reads(calls: Sequence[Call]) -> dict[Value, int]:
    """Return the place of the last call that reads each tensor or a view of it."""
    return {x.owner: at for at, call in enumerate(calls) for x in call.reads() if isinstance(x, Value)}


def _overwrites_safely(call: Call, x: Value) -> bool:
    """Return whether the call's result can share the memory of `x`, which the call reads."""
    (result, *_), views = call.results, [each for each in call.reads() if isinstance(each, Value) and each.owner is x]
    return call.is_elementwise and isinstance(result, Value) and all(view.shape == result.shape for view in views)


def separate_outputs(net: Builder, outputs: Mapping[str, Value], inputs: Mapping[str, Value]) -> list[Value]:
    """Return the outputs, with copies made so that each has its own memory, which its input may share."""
    computed = {result for call in net.calls for result in call.results}
    own = {}
    for name, x in outputs.items():
        own[name] = x if x.owner in computed else net.copy(x)
        computed.discard(x.owner)
    written = {result: at for at, call in enumerate(net.calls) for result in call.results}
    last_reads = _last_reads(net.calls)
    for name, x in own.items():
        if previous := inputs.get(name.removeprefix("next_")):
            write, read = written[x.owner], last_reads.get(previous, -1)
            if write < read or (write == read and not _overwrites_safely(net.calls[write], previous)):
                own[name] = net.copy(x)
    return list(own.values())


def plan(net: Builder, copied_inputs: Sequence[Value], outputs: Sequence[Value]) -> Plan:
    """Place the `copied_inputs` and the result of every call.

    An element-wise call overwrites an argument that is no longer needed, and any other result takes the first gap that
    fits. Both keep the work in memory that is still in the processor's cache.
    """
    offsets: dict[Value, int] = {}
    ends: dict[int, int] = {}  # of the places in use, by their starts
    starts: list[int] = []
    size_bytes = ALIGNMENT_BYTES

    def place(x: Value) -> None:
        nonlocal size_bytes
        needed = net.largest_count(x.shape) * x.dtype.itemsize + OVERREAD_BYTES
        needed += -needed % ALIGNMENT_BYTES
        offset = 0
        for start in starts:
            if start - offset >= needed:
                break
            offset = ends[start]
        bisect.insort(starts, offset)
        offsets[x], ends[offset] = offset, offset + needed
        size_bytes = max(size_bytes, offset + needed)

    kept = {x.owner for x in outputs}
    for x in [*(x.owner for x in outputs), *copied_inputs]:
        place(x)
    last_reads = _last_reads(net.calls)
    for at, call in enumerate(net.calls):
        read = dict.fromkeys(x.owner for x in call.reads() if isinstance(x, Value))
        finished = [x for x in read if x in offsets and x not in kept and last_reads[x] == at]
        for result in call.results:
            if not isinstance(result, Value) or result.base or result in offsets:  # an output, or a loop's state
                continue
            if reused := next((x for x in finished if _overwrites_safely(call, x)), None):
                finished.remove(reused)
                offsets[result] = offsets[reused]
            else:
                place(result)
        finished += [x for x in call.results if x in offsets and x not in last_reads and x not in kept]
        for x in finished:
            starts.remove(offsets[x])
    return Plan(offsets | {x: offsets[x.owner] for x in outputs}, size_bytes)

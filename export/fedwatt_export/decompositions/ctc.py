"""The CTC loss, as a loop over the frames, and a second loop in the other direction for its gradient.

A target of S labels has 2 S + 1 *states*: its labels, with a blank before, between and after them. An alignment of
frames to states starts at the first blank and ends at the last. From one frame to the next it stays, moves on by one
state, or skips a blank between two different labels. The loss is minus the logarithm of all alignments' probability.

Probabilities are kept as logarithms, and each frame's are shifted so that the largest is 0. So unlike in PyTorch, they
do not lose digits as the input grows. Past the end of its input, a row emits its last blank with probability 1, so that
rows of all lengths take the same steps.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedwatt_export.decompositions.loops import Tensors, loop
from fedwatt_export.decompositions.range_checks import Arguments, RangeChecker, checks
from fedwatt_export.decompositions.registry import decomposes_layer
from fedwatt_export.errors import ExportError
from fedwatt_export.graph import aten, is_static, row_symbols, value_of
from fedwatt_export.tracing.recorder import Recorder

_NONE, _MEAN = 0, 1  # ATen's numbers for these reductions
# Stands for the logarithm of 0. Minus infinity would give NaN wherever it is subtracted from itself.
_IMPOSSIBLE = -1e30


@dataclass(frozen=True)
class _Frame:
    """The body of both loops. It takes alignments one frame further, or with `reverse` one frame back.

    Its state is each state's log-probability, and its constant is the log of 1 for the states that a skip can reach.
    It outputs the log-probabilities before the frame's emissions, and the shift.
    """

    reverse: bool

    def __call__(self, state: Tensors, inputs: Tensors, constants: Tensors) -> tuple[Tensors, Tensors]:
        (stay,), (emissions,), (skips,) = state, inputs, constants
        padded = pad(stay, (0, 2) if self.reverse else (2, 0), value=_IMPOSSIBLE)
        move, skip = padded[:, 1:-1], (padded[:, 2:] if self.reverse else padded[:, :-2]) + skips
        largest = stay.maximum(move).maximum(skip)
        reached = ((stay - largest).exp() + (move - largest).exp() + (skip - largest).exp()).log() + largest
        emitted = reached + emissions
        shift = emitted.amax(1, keepdim=True)
        return (emitted - shift,), (reached, shift)


def _log(is_possible: Tensor, like: Tensor) -> Tensor:
    """Return the logarithm of a mask, in the type of `like`."""
    return (~is_possible).to(like.dtype) * _IMPOSSIBLE


class _Ctc(torch.autograd.Function):
    """The loss of each row, from (frames, rows, classes) log-probabilities and (rows, labels) targets."""

    @staticmethod
    def forward(
        ctx: Any, log_probs: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, blank: int, zero_infinity: bool
    ) -> Tensor:
        pairs = torch.stack([torch.full_like(targets, blank), targets], 2).flatten(1)
        classes = torch.cat([pairs, targets.new_full((targets.shape[0], 1), blank)], 1)  # of each state
        states, last = torch.arange(classes.shape[1]), 2 * labels[:, None]
        at_end = _log(states == last, log_probs)
        is_frame = (torch.arange(log_probs.shape[0])[:, None] < frames)[..., None]
        index = classes.expand(log_probs.shape[0], -1, -1)
        emissions = log_probs.gather(2, index).clamp(min=_IMPOSSIBLE) + _log(states <= last, log_probs)
        emissions = torch.where(is_frame, emissions, at_end)
        skips = _log(classes[:, 2:] != classes[:, :-2], log_probs)

        at_start = _log(states == torch.zeros_like(last), log_probs)
        (final,), (forward, shifts) = loop(_Frame(False), [at_start], [emissions], [pad(skips, (2, 0))])
        # An alignment may also leave out the last blank.
        ends = final + _log((states == last) | (states == last - 1), log_probs)
        largest = ends.amax(1)
        losses = -(shifts.sum((0, 2)) + largest + (ends - largest[:, None]).exp().sum(1).log())
        is_infinite = losses > -_IMPOSSIBLE / 2  # the input is too short for the target

        ctx.save_for_backward(log_probs)
        ctx.saved = index, is_frame, emissions, skips, at_end, forward, is_infinite
        ctx.zero_infinity = zero_infinity
        return torch.where(is_infinite, 0 if zero_infinity else math.inf, losses)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (log_probs,), (index, is_frame, emissions, skips, at_end, forward, is_infinite) = ctx.saved_tensors, ctx.saved
        _, (backward, _) = loop(_Frame(True), [at_end], [emissions], [pad(skips, (0, 2))], reverse=True)
        shares = (forward + emissions + backward).softmax(2)  # of the alignments, in each state at each frame
        # The true gradient is just minus the shares. PyTorch adds the probabilities, which a log-softmax cancels again.
        gradient = log_probs.exp().scatter_add(2, index, -shares)
        scale = torch.where(is_infinite, 0 if ctx.zero_infinity else math.nan, grad)[:, None]
        return torch.where(is_frame, gradient * scale, 0), None, None, None, None, None


def _longest_target(concatenated: Tensor, rows: Any) -> Any:
    """Return the width of the padded targets from which `concatenated` ones were flattened, or selected by a mask."""
    count: Any = concatenated.shape[0]
    for node in Recorder.active().graph.find_nodes(op="call_function", target=aten.nonzero.default):
        if not is_static(count) and value_of(node).shape[0].node.expr == count.node.expr:
            count = value_of(node.args[0]).numel()
    width = count // rows
    if row_symbols(width):
        raise ExportError(
            "the concatenated targets of ctc_loss have no known width; give them padded, as (rows, labels)"
        )
    return width


@checks(aten.ctc_loss.Tensor)
def _padded_and_checked(
    check: RangeChecker, log_probs: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, blank: int = 0, *rest: Any
) -> Arguments:
    """Check the lengths and labels. The targets come out as (rows, labels), padded with the blank."""
    rows, targets = labels.shape[0], targets.long()
    width = targets.shape[1] if targets.ndim == 2 else _longest_target(targets, rows)
    frames, labels = check(frames, "an input length", 0, log_probs.shape[0]), check(labels, "a target length", 0, width)
    is_label = torch.arange(width) < labels[:, None]
    if targets.ndim == 1:
        places = is_label.flatten().nonzero().squeeze(1)
        targets = targets.new_zeros(rows * width).scatter(0, places, targets).view(rows, width)
    targets = check(torch.where(is_label, targets, blank), "a label", 0, log_probs.shape[-1] - 1)
    return log_probs, targets, frames, labels, blank, *rest


@decomposes_layer(aten.ctc_loss.Tensor)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    frames: Tensor,
    labels: Tensor,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Any:
    """Compute the loss. `frames` and `labels` are the lengths of each row's input and target."""
    is_batched = log_probs.ndim == 3
    losses = _Ctc.apply(log_probs if is_batched else log_probs[:, None], targets, frames, labels, blank, zero_infinity)
    if reduction == _NONE:
        return losses if is_batched else losses[0]
    return (losses / labels.clamp(min=1)).mean() if reduction == _MEAN else losses.sum()

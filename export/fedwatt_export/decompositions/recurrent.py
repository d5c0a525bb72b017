"""LSTM, GRU and plain RNN layers, each as a loop over time and a second loop for its gradient.

Each step needs two matrix products: the *hidden product* of the hidden state and its weight, and the *input product* of
the input and its weight. Only the hidden product stays in the loop. The input product and the gradients of both weights
are each computed for all steps at once. `cells` has the arithmetic of a step.

Rows may differ in length, as those of a packed sequence do. Over its padding, a row keeps its state.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear

from fedwatt_export.decompositions.cells import Cell, GruCell, LstmCell, PlainCell
from fedwatt_export.decompositions.loops import Tensors, loop
from fedwatt_export.decompositions.registry import decomposes_layer
from fedwatt_export.errors import ExportError
from fedwatt_export.graph import at_most, aten, row_symbols

# By the `mode` of PyTorch's layer.
CELLS: dict[str, Cell] = {
    "LSTM": LstmCell(),
    "GRU": GruCell(),
    "RNN_TANH": PlainCell(is_relu=False),
    "RNN_RELU": PlainCell(is_relu=True),
}


@dataclass(frozen=True)
class _Forward:
    """The body of the forward loop. Its outputs are the hidden state and what the cell saves.

    Its inputs are the input product and any *masks*: one is 1 for each row that takes this step, one for the rest.
    """

    cell: Cell

    def __call__(self, state: Tensors, inputs: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
        given, *masks = inputs
        following, saved = self.cell.forward(state, given, weights)
        outputs = following[0], *saved
        if masks:
            following = [new * masks[0] + old * masks[1] for new, old in zip(following, state, strict=True)]
        return following, outputs


@dataclass(frozen=True)
class _Backward:
    """The body of the backward loop. Its inputs are any masks, what the cell saved, and any gradient of the output."""

    cell: Cell
    has_masks: bool
    has_d_output: bool

    def __call__(self, d_state: Tensors, inputs: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
        masks, saved = (inputs[:2], list(inputs[2:])) if self.has_masks else ((), list(inputs))
        d_following = [each * masks[0] for each in d_state] if masks else list(d_state)
        if self.has_d_output:
            d_following[0] = d_following[0] + saved.pop()
        d_previous, d_products = self.cell.backward(d_following, saved, weights)
        if masks:
            d_previous = [new + old * masks[1] for new, old in zip(d_previous, d_state, strict=True)]
        return d_previous, d_products


class _WithoutGradient(torch.autograd.Function):
    """Passes on a gradient that was computed from the `sources`, and refuses to be differentiated.

    PyTorch's `once_differentiable` would not refuse: `autograd.grad` takes the second derivative for 0.
    """

    @staticmethod
    def forward(_ctx: Any, gradient: Tensor, *_sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(_ctx: Any, *_gradients: Any) -> NoReturn:
        raise ExportError(
            "it needs the second derivative of a recurrent layer, as a gradient penalty does; "
            "use nn.LSTMCell, nn.GRUCell or nn.RNNCell in a loop"
        )


class _Recurrence(torch.autograd.Function):
    """Runs a cell over the input products `given`. Returns the outputs, and then each part of the final state.

    `tensors` are the `parts` of the initial state, and then the cell's weights.
    """

    @staticmethod
    def forward(
        ctx: Any, cell: Cell, reverse: bool, masks: Tensors, parts: int, given: Tensor, *tensors: Tensor
    ) -> Any:
        transposed = [weight.t() for weight in tensors[parts:]]
        final, (outputs, *saved) = loop(_Forward(cell), tensors[:parts], [given, *masks], transposed, reverse=reverse)
        ctx.set_materialize_grads(False)  # many models read only the final state
        ctx.save_for_backward(*tensors)
        ctx.cell, ctx.reverse, ctx.masks, ctx.saved = cell, reverse, masks, saved
        return outputs, *final

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor | None, *d_final: Tensor | None) -> Any:
        tensors = ctx.saved_tensors
        initial, weights = tensors[: len(d_final)], tensors[len(d_final) :]
        d_state = [like.new_zeros(like.shape) if d is None else d for d, like in zip(d_final, initial, strict=True)]
        sequences = [*ctx.masks, *ctx.saved, *([] if d_outputs is None else [d_outputs])]
        body = _Backward(ctx.cell, bool(ctx.masks), d_outputs is not None)
        with torch.no_grad():
            d_initial, d_products = loop(body, d_state, sequences, weights, reverse=not ctx.reverse)
            gradients = [d_products[0], *d_initial, *ctx.cell.weight_gradients(d_products, ctx.saved)]
        if torch.is_grad_enabled():  # the caller has set `create_graph`
            gradients = [_WithoutGradient.apply(each, d_outputs, *d_final, *tensors) for each in gradients]
        return None, None, None, None, *gradients


def _direction(
    cell: Cell, x: Tensor, state: Tensors, weights: Tensors, has_biases: bool, masks: Tensors, reverse: bool
) -> Tensors:
    """Run one layer in one direction over (steps, batch, features). Return its outputs, and then its final state."""
    input_weight, hidden_weight = weights[:2]
    input_bias, hidden_bias = weights[2:4] if has_biases else [x.new_zeros(len(input_weight))] * 2
    projection = weights[4 if has_biases else 2 :]  # an LSTM with `proj_size` has one more weight
    if isinstance(cell, GruCell):
        given, own = linear(x, input_weight, input_bias), [hidden_weight, hidden_bias]
    else:
        given, own = linear(x, input_weight, input_bias + hidden_bias), [hidden_weight, *projection]
    results: Tensors = _Recurrence.apply(cell, reverse, masks, len(state), given, *state, *own)
    return results


def run_layers(
    cell: Cell,
    x: Tensor,
    initial: Tensors,
    weights: Tensors,
    has_biases: bool,
    directions: int,
    between: Callable[[Tensor], Tensor],
    is_token: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Run a stack of layers over (steps, batch, features), and apply `between` to the output of all but the last.

    Return the outputs, and then each part of the final state, stacked over the layers and directions as `initial` is.
    `is_token`, of shape (steps, batch), is False on padding. There, `x` must be finite, and the outputs mean nothing.
    """
    masks = [] if is_token is None else [each[..., None].to(x.dtype) for each in (is_token, ~is_token)]
    count = initial[0].shape[0]
    weights_each, finals = len(weights) // count, []
    for first in range(0, count, directions):
        x = between(x) if first else x
        outputs = []
        for index in range(first, first + directions):
            own = weights[index * weights_each : (index + 1) * weights_each]
            state = [part[index] for part in initial]
            output, *final = _direction(cell, x, state, own, has_biases, masks, reverse=index > first)
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, 2)
    return x, *map(torch.stack, zip(*finals, strict=True))


def _layers(
    cell: Cell,
    x: Tensor,
    initial: Tensor | Tensors,
    weights: Tensors,
    has_biases: bool,
    _count: int,
    dropout_p: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Run a stack of recurrent layers. The arguments after `cell` are those of ATen's `lstm`, `gru` and `rnn`."""
    x = x.transpose(0, 1).contiguous() if batch_first else x
    if row_symbols(at_most(x.shape[0])):
        raise ExportError("it loops over the batch, as if the rows were its time steps; check its batch_first")
    parts = [initial] if isinstance(initial, Tensor) else initial
    between = partial(dropout, p=dropout_p, training=training)
    x, *final = run_layers(cell, x, parts, weights, has_biases, 2 if bidirectional else 1, between)
    return x.transpose(0, 1) if batch_first else x, *final


for _mode, _cell in CELLS.items():
    decomposes_layer(getattr(aten, _mode.lower()).input)(partial(_layers, _cell))

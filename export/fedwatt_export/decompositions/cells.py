"""One time step of an LSTM, a GRU and a plain RNN, forward and backward.

These run inside a loop, on small tensors, where an operator's overhead counts as much as its arithmetic. So the
gradients are written out, in fewer operators than autograd would use. `given` is the input's share of the gates, which
has been computed for all steps at once. A gradient's name starts with `d_`.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fedwatt_export.decompositions.loops import Tensors


class Cell(Protocol):
    """`state` is the hidden state, and for an LSTM also the cell state. `weights` start with the hidden weight."""

    def forward(self, state: Tensors, given: Tensor, weights: Tensors) -> tuple[Tensors, Tensors]:
        """Return the next state, and what to save for the backward pass. The `weights` come transposed."""

    def backward(self, d_state: Tensors, saved: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
        """Return the gradient of the previous state, and those of the step's products, starting with `given`."""

    def weight_gradients(self, d_products: Tensors, saved: Tensors) -> Tensors:
        """Return the gradient of each of the `weights`, given the results of `backward` and `forward` for all steps."""


def _summed_product(d_product: Tensor, factor: Tensor) -> Tensor:
    """Return the gradient of the weight that multiplied `factor`, as one product over all steps and rows."""
    return d_product.flatten(0, 1).t() @ factor.flatten(0, 1)


def _gates(x: Tensor, count: int) -> Tensors:
    return x.split_with_sizes([x.shape[1] // count] * count, 1)


def _times_complement(x: Tensor, gate: Tensor) -> Tensor:
    """Return x (1 - gate). The slope of a sigmoid is gate (1 - gate)."""
    return x - x * gate


@dataclass(frozen=True)
class LstmCell:
    """`given` includes both biases. With `proj_size`, there is a second weight: the projection."""

    def forward(self, state: Tensors, given: Tensor, weights: Tensors) -> tuple[Tensors, Tensors]:
        write, forget, candidate, read = _gates(state[0] @ weights[0] + given, 4)
        write, forget, candidate, read = write.sigmoid(), forget.sigmoid(), candidate.tanh(), read.sigmoid()
        kept = forget * state[1]
        cell = kept + write * candidate
        squashed = cell.tanh()
        hidden = read * squashed
        if len(weights) > 1:
            hidden = hidden @ weights[1]
        return (hidden, cell), (state[0], write, forget, candidate, read, kept, squashed)

    def backward(self, d_state: Tensors, saved: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
        _, write, forget, candidate, read, kept, squashed = saved
        is_projected = len(weights) > 1
        d_squashed = (d_state[0] @ weights[1] if is_projected else d_state[0]) * read
        through_read = d_squashed * squashed
        d_cell = d_state[1] + d_squashed - through_read * squashed
        d_candidate = d_cell * write
        through_write = d_candidate * candidate
        d_gates = torch.cat(
            [
                _times_complement(through_write, write),
                _times_complement(d_cell * kept, forget),
                d_candidate - through_write * candidate,
                _times_complement(through_read, read),
            ],
            1,
        )
        d_products = (d_gates, d_state[0]) if is_projected else (d_gates,)
        return (d_gates @ weights[0], d_cell * forget), d_products

    def weight_gradients(self, d_products: Tensors, saved: Tensors) -> Tensors:
        previous, *_, read, _, squashed = saved
        d_gates, *d_projected = d_products
        return [_summed_product(d_gates, previous), *(_summed_product(each, read * squashed) for each in d_projected)]


@dataclass(frozen=True)
class GruCell:
    """The reset gate scales the hidden bias too. So that bias is a second weight, and `given` has only the other."""

    def forward(self, state: Tensors, given: Tensor, weights: Tensors) -> tuple[Tensors, Tensors]:
        given_reset, given_update, given_new = _gates(given, 3)
        reset, update, new = _gates(state[0] @ weights[0] + weights[1], 3)
        reset, update = (given_reset + reset).sigmoid(), (given_update + update).sigmoid()
        recalled = reset * new
        candidate = (given_new + recalled).tanh()
        kept = update * (state[0] - candidate)
        return (candidate + kept,), (state[0], reset, update, recalled, candidate, kept)

    def backward(self, d_state: Tensors, saved: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
        _, reset, update, recalled, candidate, kept = saved
        d_previous = d_state[0] * update
        d_candidate = d_state[0] - d_previous
        d_given_new = d_candidate - d_candidate * candidate * candidate
        d_new = d_given_new * reset
        d_reset, d_update = (d_given_new - d_new) * recalled, d_candidate * kept
        d_given, d_hidden = torch.cat([d_reset, d_update, d_given_new], 1), torch.cat([d_reset, d_update, d_new], 1)
        return (d_hidden @ weights[0] + d_previous,), (d_given, d_hidden)

    def weight_gradients(self, d_products: Tensors, saved: Tensors) -> Tensors:
        return _summed_product(d_products[1], saved[0]), d_products[1].sum((0, 1))


@dataclass(frozen=True)
class PlainCell:
    """The cell of `nn.RNN`, with a tanh or a ReLU. `given` includes both biases."""

    is_relu: bool

    def forward(self, state: Tensors, given: Tensor, weights: Tensors) -> tuple[Tensors, Tensors]:
        total = state[0] @ weights[0] + given
        hidden = total.clamp(min=0) if self.is_relu else total.tanh()
        return (hidden,), (state[0], hidden)

    def backward(self, d_state: Tensors, saved: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
        d_hidden, hidden = d_state[0], saved[1]
        # A product with a mask would turn an infinite gradient, as from the root of a ReLU's 0, into NaN.
        d_total = torch.where(hidden > 0, d_hidden, 0) if self.is_relu else d_hidden - d_hidden * hidden * hidden
        return (d_total @ weights[0],), (d_total,)

    def weight_gradients(self, d_products: Tensors, saved: Tensors) -> Tensors:
        return (_summed_product(d_products[0], saved[0]),)

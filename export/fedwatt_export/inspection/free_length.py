"""Finds out whether a model can take sequences of any length, and how they must be padded.

Devices pad a batch only to its longest row. That is right only if padding changes nothing, so this module looks for
padding values with which the loss and the gradient stay the same however much is added. The model is then inspected and
traced at a short length, whatever the maximum. If there are no such values, or a later stage raises `LengthError`, the
length stays fixed.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice, product
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedwatt_common.user_code import summary
from fedwatt_export.errors import ExportError, LengthError, warn
from fedwatt_export.inspection.example import IGNORED_LABEL, TRACED_BATCH, Example
from fedwatt_export.inspection.model_runner import LossFn, ModelRunner
from fedwatt_export.inspection.sequences import filled, resized, with_sequences
from fedwatt_export.pretrained.models import base_model, outermost_pretrained, padding_id
from fedwatt_export.tracing.noise import ExplicitNoise
from fedwatt_wire.manifest import Column

T = TypeVar("T")
TRACED_LENGTH = 13  # short, and unlike a model's other sizes
DEFAULT_MAX_LENGTH = 512  # unless the tokenizer or the model takes less; longer rows need more memory than phones have
# The default where every batch costs the memory of the maximum: on ExecuTorch, and for a model with a label for each
# token, such as a language model, whose long texts are split into full windows.
SHORT_MAX_LENGTH = 128
DEFAULT_FIXED_LENGTH = 64  # less, since every row is padded to it
MAX_TRIED_LENGTH = 1024  # export never runs a model of free length on longer rows
LENGTH_LIMIT = 2**20
MAX_PADDINGS_TRIED = 48
TOLERANCE = 1e-3  # the share by which rounding may change a gradient

# The names under which Hugging Face's tokenizers and models pass the arrays of one text.
IDS, MASK = "input_ids", "attention_mask"
_BESIDE_IDS = (MASK, "token_type_ids", "position_ids")
_DEPENDS_ON_PADDING = "the model's result depends on how much padding there is"


@dataclass(frozen=True)
class LengthRequest:
    """What the user and the tokenizer say about sequences."""

    max_length: int | None = None
    pad_id: int | None = None
    tokenizer_limit: int | None = None
    has_tokenizer: bool = False
    is_example_made_up: bool = False
    is_for_executorch: bool = False

    def __post_init__(self) -> None:
        length: Any = self.max_length
        if length is not None and (type(length) is not int or not 1 <= length <= LENGTH_LIMIT):
            raise ExportError(f"--max-length must be a whole number from 1 to {LENGTH_LIMIT:,}, not {length!r}")


def build_at_best_length(
    build: Callable[[Example], T], model: nn.Module, example: Example, loss_fn: LossFn | None, request: LengthRequest
) -> T:
    """Call `build` on an example whose length is free if the model allows that, and otherwise on a fixed one."""
    if not _has_sequences(model, example, request):
        return build(example)
    sequences = _Sequences(model, example, loss_fn, request)
    try:
        return build(sequences.free())
    except LengthError as error:
        cause = str(error)
    fixed = sequences.fixed()
    result = build(fixed)
    length = fixed.columns[sequences.main].shape[0]
    warn(f"every row must have a length of {length}, with any padding, because {cause}; --max-length sets that length")
    return result


def _has_sequences(model: nn.Module, example: Example, request: LengthRequest) -> bool:
    """Return whether to try for a free length: for a Hugging Face text model, or when the user has asked for it."""
    if request.max_length or request.has_tokenizer:
        return True
    return base_model(model) is not None and any(c.name == IDS and len(c.shape) == 1 for c in example.columns[:-1])


def lengths_to_check(example: Example, branch_lengths: set[int]) -> set[int]:
    """Return the lengths that the parity check must try, given those at which the model's code could branch."""
    if not example.lengths:
        return set()
    if too_long := [length for length in branch_lengths if length > MAX_TRIED_LENGTH]:
        raise ExportError(
            f"the model may work in another way on rows of length {min(too_long)}, which are too long to check; "
            f"give --max-length {min(too_long) - 1} or less"
        )
    usual = {example.lengths[0], min(3 * TRACED_LENGTH, example.lengths[-1])}
    return (usual | branch_lengths) - {example.length_of(example.tensors)}


class _Sequences:
    """Makes the example with which a model of sequences is exported: a `free` one if it can, or else a `fixed` one."""

    def __init__(self, model: nn.Module, example: Example, loss_fn: LossFn | None, request: LengthRequest) -> None:
        self._model, self._example, self._loss_fn, self._request = model, example, loss_fn, request
        self._configs = [each.config for each in outermost_pretrained(model) if each.main_input_name == IDS]
        inputs = [at for at, column in enumerate(example.columns[:-1]) if column.shape and column.shape[0]]
        if not inputs:
            raise ExportError("no input of the example is a sequence, of shape (rows, length); drop --max-length")
        # The main sequence holds the tokens. Other columns of its width may run alongside it.
        self.main = next((at for at in inputs if example.columns[at].name == IDS), inputs[0])
        self._width = example.columns[self.main].shape[0]
        stated = [getattr(config.get_text_config(), "max_position_embeddings", None) for config in self._configs]
        self._model_limit = min((limit for limit in stated if limit and limit > 0), default=LENGTH_LIMIT)
        if request.max_length and request.max_length > max(self._model_limit, self._width):
            raise _too_long(self._model_limit)

    def free(self) -> Example:
        """Return a short example whose columns have a `padding` and the greatest length, or raise `LengthError`."""
        # A model that takes only short rows has shown by its example how long they may be.
        width = min(self._request.max_length or self._default_length(TRACED_LENGTH), TRACED_LENGTH, self._width)
        if width == TRACED_BATCH:  # equal sizes would be traced as one
            width -= 1
        if width < 3:
            raise LengthError("the example's rows are too short to show what padding does")
        causes = []
        for columns in islice(self._paddings(), MAX_PADDINGS_TRIED):
            example = with_sequences(self._example, columns, width)
            trial = _Trial(self._model, example, self._loss_fn)
            if cause := trial.fault_of_padding(width - max(width // 2, 1), width):
                causes.append(cause)
                continue
            has_token_labels = columns[-1].padding is not None
            usual = SHORT_MAX_LENGTH if has_token_labels or self._request.is_for_executorch else DEFAULT_MAX_LENGTH
            longest = self._longest_taken(trial, width, self._request.max_length or self._default_length(usual))
            if cause := trial.fault_of_padding(width, min(3 * width, longest)):
                raise LengthError(cause)
            # A trace takes a symbolic size to be at least 2.
            example.min_length = next((n for n in range(2, width) if not trial.fault_of_padding(n, width)), width)
            example.columns = tuple(replace(column, shape=column.shape_at(longest)) for column in columns)
            return example
        # A failure may come only from a wrong guess at which columns are sequences.
        raise LengthError(_DEPENDS_ON_PADDING if _DEPENDS_ON_PADDING in causes else causes[0])

    def fixed(self) -> Example:
        """Return an example at the length to which every row must be padded."""
        length = self._request.max_length or self._width
        if self._request.is_example_made_up and not self._request.max_length:
            length = self._default_length(DEFAULT_FIXED_LENGTH)
        if length == self._width:
            return self._example
        for columns in islice(self._paddings(), MAX_PADDINGS_TRIED):
            example = copy.copy(self._example)
            example.tensors = resized(columns, example.tensors, length)
            example.columns = tuple(replace(c, shape=c.shape_at(length), padding=None, is_mask=False) for c in columns)
            if _Trial(self._model, example, self._loss_fn).runs(example.batch(2)):
                return example
        if not self._request.max_length:
            return self._example
        raise ExportError(f"the model fails on rows of length {length}; drop --max-length, or give {self._width}")

    def _default_length(self, usual: int) -> int:
        """Return `usual`, or less if the tokenizer or the model says so, but no less than the user's example has."""
        length = min(usual, self._model_limit, self._request.tokenizer_limit or usual)
        return length if self._request.is_example_made_up else max(length, self._width)

    def _longest_taken(self, trial: "_Trial", low: int, wanted: int) -> int:
        """Return the greatest length up to `wanted` on which the model runs, given that it runs on `low`."""
        high = min(wanted, MAX_TRIED_LENGTH)
        if trial.takes(high):
            return wanted
        # The example's own width, or a little below a table of positions, is likelier than a length in between.
        guesses = [self._width, self._width + 1, high - 2, high - 1]
        while high - low > 1:
            length = next((guess for guess in guesses if low < guess < high), (low + high) // 2)
            low, high = (length, high) if trial.takes(length) else (low, length)
        if self._request.max_length:
            raise _too_long(low)
        return low

    def _paddings(self) -> Iterator[tuple[Column, ...]]:
        """Yield the example's columns with each plausible choice of sequences and padding values, likeliest first."""
        columns = self._example.columns
        # Without labels, the target is the first input again, and is padded as that is.
        count = len(columns) if self._example.has_target else len(columns) - 1
        others = [at for at in range(count) if at != self.main and columns[at].shape[:1] == (self._width,)]
        for size in range(len(others), -1, -1):
            for chosen in combinations(others, size):
                sequences = [self.main, *chosen]
                names = [columns[at].name for at in sequences if at < len(columns) - 1]
                # The mask decides where rows end only if there is one text, unlike in a model that translates.
                is_one_text = len([name for name in names if name not in _BESIDE_IDS]) == 1
                is_one_text &= not any(getattr(config, "is_encoder_decoder", False) for config in self._configs)
                for values in product(*map(self._padding_values, sequences)):
                    tried = list(columns)
                    for at, value in zip(sequences, values, strict=True):
                        tried[at] = replace(tried[at], padding=value, is_mask=is_one_text and tried[at].name == MASK)
                    yield tuple(tried) if self._example.has_target else (*tried[:-1], tried[0])

    def _padding_values(self, at: int) -> list[int]:
        """Return the values that may pad a column, likeliest first."""
        column = self._example.columns[at]
        if column.name in _BESIDE_IDS or column.dtype.startswith("float"):
            return [0]
        if column.dtype == "bool":  # PyTorch's own masks are True for padding
            return [0, 1]
        embeddings = (layer for layer in self._model.modules() if isinstance(layer, nn.Embedding))
        tokens = [self._request.pad_id, *map(padding_id, self._configs), *(each.padding_idx for each in embeddings), 0]
        if at == len(self._example.columns) - 1:
            values = [IGNORED_LABEL, *tokens, -1]
        elif at != self.main and self._example.tensors[at].max() <= 1:  # a mask under another name
            values = [0, 1]
        else:
            values = tokens
        kind = np.iinfo(column.dtype)
        return [value for value in dict.fromkeys(values) if value is not None and kind.min <= value <= kind.max]


def _too_long(limit: int) -> ExportError:
    return ExportError(f"the model takes rows of at most {limit} tokens; give --max-length {limit} or less")


class _KeepingEverything(ExplicitNoise):
    """Draws the same small number every time, so that dropout keeps every value whatever the batch's shape."""

    def _draw(self, operator: Any, shape: Sequence[int]) -> Tensor:
        return torch.full(list(shape), 1e-3)


class _Trial:
    """Runs the model on an example's rows at other lengths."""

    def __init__(self, model: nn.Module, example: Example, loss_fn: LossFn | None) -> None:
        self._runner = ModelRunner(model, example, loss_fn)
        self._columns, self._batch = example.columns, example.batch(4)

    def runs(self, batch: Sequence[Tensor]) -> bool:
        """Return whether the model and its loss accept the batch."""
        try:
            with torch.no_grad(), self._runner.fresh_state(training=False).active():
                self._runner.run(batch)
        except Exception:
            return False
        return True

    def takes(self, length: int) -> bool:
        """Return whether the model accepts a row of this length. It is given just one, if it can do with that."""
        rows = 1 if self.runs([tensor[:1].clone() for tensor in self._batch]) else 2
        return self.runs(filled(self._columns, [tensor[:rows] for tensor in self._batch], length))

    def fault_of_padding(self, length: int, padded_length: int) -> str | None:
        """Cut the rows to `length`, and return what goes wrong when they are padded to `padded_length`, if anything."""
        short = resized(self._columns, self._batch, length)
        try:
            plain = loss_and_gradients(self._runner, short)
            padded = loss_and_gradients(self._runner, resized(self._columns, short, padded_length))
        except Exception as error:
            return f"the model fails on rows of another length ({summary(error)})"
        return None if are_close(plain, padded) else _DEPENDS_ON_PADDING


def loss_and_gradients(runner: ModelRunner, batch: Sequence[Tensor]) -> list[Tensor]:
    """Return the loss in evaluation, the loss in training, and then each gradient. NaN counts as 0."""
    results = []
    for training in False, True:
        state, generator = runner.fresh_state(training=training), torch.Generator().manual_seed(0)
        weights = [tensor for tensor in state.tensors.values() if tensor.requires_grad]
        for weight in weights:  # a layer that starts at zero would hide whatever comes before it
            weight.detach().add_(torch.randn(weight.shape, generator=generator), alpha=0.02)
        with state.active(), _KeepingEverything(), torch.set_grad_enabled(training):
            loss, _ = runner.run([tensor.clone() for tensor in batch])
            results.append(loss.detach())
            if loss.requires_grad:
                gradients = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
                results += [gradient.to_dense() for gradient in gradients]
    return [result.nan_to_num(0) for result in results]


def are_close(first: Sequence[Tensor], second: Sequence[Tensor], tolerance: float = TOLERANCE) -> bool:
    """Return whether two results of `loss_and_gradients` agree, each tensor to this share of its norm."""
    # A gradient that is all rounding error, such as that of a bias before a softmax, is judged by the largest.
    floor = 0.01 * max((float(each.norm()) for each in first[2:]), default=0)
    return not any(
        (one - other).norm() > tolerance * (one.norm() + (floor if at >= 2 else 1e-6))
        for at, (one, other) in enumerate(zip(first, second, strict=True))
    )

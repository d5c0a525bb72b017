"""Takes trial training steps in eager PyTorch, to find the trained parameters and to explain what cannot be exported.

It also refuses mistakes that PyTorch lets pass, and with which a whole fleet would train for nothing.
"""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedwatt_common.user_code import summary
from fedwatt_export.errors import ExportError
from fedwatt_export.inspection.example import TRACED_BATCH
from fedwatt_export.inspection.model_runner import ModelRunner
from fedwatt_export.inspection.python_state import refuse_python_state
from fedwatt_export.pretrained.models import untraceable_settings_advice


class _SingleOutputGuard(TorchFunctionMode):
    """While active, refuses any call of cross-entropy on scores with only one class, as its result is always 0.

    Looking for a zero gradient would miss this mistake if the loss also has another term, such as a penalty.
    """

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.cross_entropy and args[0].shape[1:2] == (1,):
            raise ExportError(
                "cross-entropy, which is the default loss, is always 0 over one output, so nothing would train; "
                "use nn.BCEWithLogitsLoss() for yes or no, nn.MSELoss() for a number, or one output for each class"
            )
        return func(*args, **(kwargs or {}))


def _autograd_leaves(loss: Tensor) -> Iterator[Tensor]:
    """Yield each tensor that would get a gradient from `loss`."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            if hasattr(node, "variable"):  # only the nodes that accumulate a tensor's gradient have this
                yield node.variable


def _python_random_state() -> object:
    """Return the state of Python's and NumPy's global random generators, in a form that `==` can compare."""
    numpy_state: Any = np.random.get_state()
    # Items 1 and 2 are the array of random words and the position of the next one to be used.
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]


def _refuse_foreign_parameters(runner: ModelRunner, batch: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
    """Refuse a parameter among `leaves`, which are tensors outside the model that got a gradient in one run.

    A plain tensor that each run makes afresh is no parameter. Gradient checkpointing has embeddings require a gradient,
    for example. Nor is a plain scalar: losses often start a sum from torch.tensor(0.0, requires_grad=True).
    """
    with runner.fresh_state().active():
        again = list(_autograd_leaves(runner.run(batch)[0]))
    for leaf in leaves:
        if isinstance(leaf, torch.nn.Parameter) or (leaf.ndim and any(leaf is other for other in again)):
            raise ExportError(
                f"a parameter of shape {tuple(leaf.shape)} is not the model's; move it there, or detach it"
            )


def _trial_step(runner: ModelRunner, batch: Sequence[Tensor]) -> list[str]:
    """Run one forward and backward pass, and return the names of the parameters that got a gradient.

    Raises `ExportError` if the pass did something that a trace cannot record.
    """
    state, random_state = runner.fresh_state(), _python_random_state()
    tensors = dict(state.tensors)
    # Assigning to `.data` moves a tensor to other memory, which is how such an assignment is noticed below.
    addresses = {id(tensor): tensor.data_ptr() for tensor in tensors.values()}
    with state.active():
        loss, _ = runner.run(batch)
        if foreign := [leaf for leaf in _autograd_leaves(loss) if id(leaf) not in addresses]:
            _refuse_foreign_parameters(runner, batch, foreign)
        if loss.requires_grad:
            loss.backward()
    for name, tensor in tensors.items():
        if tensor.data_ptr() != addresses[id(tensor)]:
            raise ExportError(f"the model assigns to {name}.data; use copy_() under torch.no_grad()")
        # An update is the difference of two values, and a difference from infinity cannot be averaged.
        initial = runner.tensors[name]
        if name in runner.read_only or initial.isfinite().all():
            continue
        if not torch.equal(state.tensors[name].nan_to_num(), initial.nan_to_num()):
            raise ExportError(
                f"the buffer {name} starts at infinity or NaN, so devices cannot send its change in training; "
                "start it at a realistic value, for example by running the model once before export"
            )
    if _python_random_state() != random_state:
        fix = untraceable_settings_advice(runner.model) or "use torch.rand and torch.where"
        raise ExportError(f"the model draws from Python's or NumPy's random numbers; {fix}")
    return [name for name, tensor in tensors.items() if tensor.requires_grad and tensor.grad is not None]


def failure_on(runner: ModelRunner, batch: Sequence[Tensor]) -> str | None:
    """Return a summary of the error that the model or its loss raises in training on `batch`, or None.

    An `ExportError`, for something that a trace cannot record, is raised rather than returned.
    """
    try:
        _trial_step(runner, batch)
    except ExportError:
        raise
    except Exception as error:
        return summary(error)
    return None


def find_trained_parameters(runner: ModelRunner) -> list[str]:
    """Check that the model runs at several batch sizes, and in both train() and eval().

    Return the names of the parameters that get a gradient.
    """
    for size in (3, 2) if runner.example.has_large_rows else (TRACED_BATCH, TRACED_BATCH + 1, 2):
        with _SingleOutputGuard():
            failure = failure_on(runner, runner.example.batch(size))
        if failure:
            # If the example fails at its own size too, then the batch size is not the cause.
            if on_example := failure_on(runner, [tensor.clone() for tensor in runner.example.tensors]):
                raise ExportError(f"PyTorch cannot train the model on its example ({on_example}); make them fit")
            raise ExportError(f"the model fails on a batch of {size} ({failure}); take the batch size from its input")
    try:
        with runner.fresh_state(training=False).active():
            runner.run(runner.example.cheap_batch())
    except Exception as error:
        fix = "let it take the model's output in both train() and eval()"
        raise ExportError(f"the loss fails on the model in eval() ({summary(error)}); {fix}") from error
    for training in True, False:
        refuse_python_state(runner, training)
    trained = _trial_step(runner, runner.example.cheap_batch())
    if not trained:
        hint = ", and load an adapter with is_trainable=True" if hasattr(runner.model, "peft_config") else ""
        raise ExportError(f"no parameter gets a gradient from the loss; check requires_grad{hint}")
    return trained


def refuse_constant_loss(runner: ModelRunner) -> None:
    """Refuse a loss whose gradient is always 0.

    A model that is already trained may have no gradient on a few rows. So all the example's rows are tried too, and
    then random weights at two scales.
    """
    every_row = max(len(runner.example.tensors[0]), TRACED_BATCH)
    for rows, random_scale in (runner.example.cheap_rows, None), (every_row, None), (every_row, 1.0), (every_row, 0.1):
        state = runner.fresh_state()
        weights = [state.tensors[name] for name in runner.trained]
        if random_scale:
            for weight in weights:
                weight.detach().normal_(std=random_scale)
        with state.active():
            runner.run(runner.example.batch(rows))[0].backward()
        if any(weight.grad is not None and weight.grad.to_dense().any() for weight in weights):
            return
    raise ExportError(
        "every gradient is 0 on the example, also at other weights, so nothing would train; "
        "look for a softmax over one output, a round() or sign() before the loss, or placeholder targets"
    )

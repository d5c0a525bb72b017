"""A function of tensors, traced and run on ONNX Runtime beside PyTorch. It is several times quicker than an export."""

import random

import numpy as np
import onnxruntime
import torch
from torch import nn

from fedwatt_export.inspection.example import Example
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.to_onnx.convert import to_onnx
from fedwatt_export.tracing.tracer import trace


def seeded(seed):
    """Seed PyTorch, and return a generator for shapes and settings."""
    torch.manual_seed(seed)
    return random.Random(seed)


class _Placeholder(nn.Linear):
    def forward(self, x, *_):
        return super().forward(x.flatten(1)[:, :1].float())


def _with_gradients(function, inputs):
    """Return the function's results, and the inputs' gradients for a weighted sum of them."""
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    results = function(*leaves)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    results = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results]
    # Each value of a result has its own weight, which is the same in every row.
    weighted = [
        (each * torch.tensor(np.random.default_rng(index).normal(size=each.shape[1:]), dtype=each.dtype)).sum()
        for index, each in enumerate(results)
        if each.requires_grad
    ]
    trained = [leaf for leaf in leaves if leaf.requires_grad]
    return [each.detach() for each in results] + list(
        torch.autograd.grad(sum(weighted), trained, materialize_grads=True) if weighted else []
    )


def converted(function, inputs):
    """Return the ONNX file of `function(*inputs)`, for any batch size. Its inputs are d0, d1, ..., and a target."""
    example = Example((tuple(inputs), torch.ones(len(inputs[0]), 1)))
    spec = ModelSpec(_Placeholder(1, 1), example, nn.functional.mse_loss)

    def run(tracing, batch, _):
        with tracing():
            return function(*batch[:-1])

    traced = trace(spec, run, [])
    count = len(traced.module.graph.output_node().args[0])
    return to_onnx(traced.graph([], {f"result{index}": index for index in range(count)}))


def assert_as_in_pytorch(function, *inputs, tolerance=1e-5):
    """Compare results and gradients. `tolerance` is a share of each one's largest value. Return the ONNX file."""
    file = converted(lambda *given: _with_gradients(function, given), inputs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    feed = {f"d{index}": each.numpy() for index, each in enumerate([*inputs, torch.ones(len(inputs[0]), 1)])}
    given = onnxruntime.InferenceSession(file, options).run(None, feed)
    for index, (ours, expected) in enumerate(zip(given, _with_gradients(function, inputs), strict=True)):
        limit = tolerance * expected.nan_to_num(0, 0, 0).abs().max().item() if expected.is_floating_point() else 0
        np.testing.assert_allclose(ours, expected.numpy(force=True), 0, limit, err_msg=f"result {index}", strict=True)
    return file

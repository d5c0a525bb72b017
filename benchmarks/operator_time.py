"""The time of audio front ends, grid sampling and unpooling on ONNX Runtime, divided by eager PyTorch's.

Usage: python benchmarks/operator_time.py

The two take turns on one thread, and each one's least CPU time counts.
"""

import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.traced import converted
from tests.support.zoo import LogMel

TURNS = 30
Case = Callable[..., list[Tensor]]


def forward(function: Callable[..., Tensor]) -> Case:
    return lambda *inputs: [function(*inputs)]


def backward(function: Callable[..., Tensor], first_trained: int = 0) -> Case:
    """Return a case that computes the gradients of the inputs from `first_trained` on."""

    def gradients(*inputs: Tensor) -> list[Tensor]:
        leaves = [each.detach().requires_grad_(at >= first_trained) for at, each in enumerate(inputs)]
        return list(torch.autograd.grad(function(*leaves).square().sum(), leaves[first_trained:]))

    return gradients


def measure(name: str, case: Case, *inputs: Tensor) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(converted(case, inputs), options)
    feed = {f"d{at}": each.numpy() for at, each in enumerate([*inputs, torch.ones(len(inputs[0]), 1)])}
    ours_s, pytorch_s = [], []
    for _ in range(TURNS):
        for times_s, run in (ours_s, lambda: session.run(None, feed)), (pytorch_s, lambda: case(*inputs)):
            start_s = time.process_time()
            run()
            times_s.append(time.process_time() - start_s)
    print(f"{name:<48}{min(pytorch_s) * 1e3:>8.1f} ms{min(ours_s) / min(pytorch_s):>8.2f}")


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    clips, window = torch.randn(32, 16_000), torch.hann_window(512)
    images, grid = torch.randn(16, 3, 64, 64), torch.rand(16, 64, 64, 2) * 2 - 1

    def spectrum(x: Tensor) -> Tensor:
        return torch.stft(x, 512, 128, window=window, return_complex=True)

    def unpooled(x: Tensor) -> Tensor:
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)

    print(f"{'':<48}{'PyTorch':>11}{'ratio':>8}")
    for n_fft, hop, bands in (400, 160, 40), (512, 160, 64), (2048, 512, 128):
        measure(f"Log-mel, n_fft {n_fft}, forward", forward(LogMel(n_fft, hop, bands)), clips)
    measure("STFT magnitude, with the gradient", backward(lambda x: spectrum(x).abs()), clips[:8])
    round_trip = backward(lambda x: torch.istft(spectrum(x), 512, 128, window=window))
    measure("STFT and its inverse, with the gradient", round_trip, clips[:8])
    measure("grid_sample, with the grid's gradient", backward(F.grid_sample, 1), images, grid)
    measure("grid_sample, with both gradients", backward(F.grid_sample), images, grid)
    measure("Max-pool and unpool, with the gradient", backward(unpooled), torch.randn(16, 32, 32, 32))


if __name__ == "__main__":
    main()

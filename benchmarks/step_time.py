"""A training step's time and peak memory, divided by those of the best PyTorch.

Usage: python benchmarks/step_time.py [--threads N] [--bundles FOLDER] [--no-compile] [MODEL[:BATCH] ...]

A model is a network of tests/support/vision.py, an example, or a network of tests/support/zoo.py. PyTorch runs fused
SGD in three ways: eager, with channels-last memory, and with that under `torch.compile`. Every side has a process of
its own, and they take turns. Time is divided by the fastest PyTorch's, and memory by the smallest. fedwatt's process
has an agent's imports and allocator settings, and has passed the known-answer check.

ONNX Runtime keeps its working memory between steps, whereas glibc makes PyTorch get much of it from the system again.
So once the peak memory has been read, PyTorch is told to keep its heap too, and all sides are timed a second time.

The share of the matrix-product rate counts three times the forward pass's products, done the direct way. So Winograd's
method can take it above 100%.
"""

import argparse
import ctypes
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import numpy as np
from common import ROOT, Device

from fedwatt_common.allocator import M_TRIM_THRESHOLD, return_large_blocks
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.messages import LocalConfig

sys.path.insert(0, str(ROOT))

from tests.support.proc_status import status_mb

SMALL_CASES = ["consumer_mlp:128", "fashion_cnn:10", "fashion_cnn:32", "next_word:16", "cifar_cnn:32"]
SMALL_CASES += ["resnet:32", "mobilenet:32", "transformer:32"]
DEFAULT_BATCH = 16
LR = 1e-4
M_MMAP_MAX = -4  # the number of this setting in glibc's malloc.h
TURNS, TURN_S = 5, 0.25
_steps: list[Callable[[], object]] = []  # in each side's process, its step


def build(name: str) -> tuple:
    """Return the model, its example and its loss."""
    import torch

    from tests.support import vision, zoo

    return (*(vision if name in vision.NAMES else zoo).build(name), torch.nn.functional.cross_entropy)[:3]


def start_pytorch(side: str, name: str, batch: list[np.ndarray], threads: int) -> None:
    import torch

    torch.set_num_threads(threads)
    (model, _, loss_fn), (x, y) = build(name), map(torch.from_numpy, batch)
    if side != "eager" and x.ndim == 4:
        model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), LR, fused=True)
    forward = torch.compile(model) if side == "compiled" else model

    def step() -> None:
        optimizer.zero_grad()
        loss_fn(forward(x), y).backward()
        optimizer.step()

    _steps.append(step)


def start_fedwatt(runtime: str, folder: Path, batch: list[np.ndarray], threads: int) -> None:
    import_module("fedwatt_agent.service.agent")
    return_large_blocks()
    device = Device(Bundle.open(folder), LocalConfig(lr=LR), runtime=runtime, threads=threads)
    _steps.append(lambda: device.step(batch))


def keep_heap() -> None:
    """Let later steps reuse freed memory, with no page faults."""
    for setting, value in (M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1):
        ctypes.CDLL(None).mallopt(setting, value)


def take_turn() -> list[float]:
    """Return the seconds of each step of a turn."""
    _steps[0]()  # the caches hold another's data, and its threads may still spin
    times_s, end_s = [], time.perf_counter() + TURN_S
    while (start_s := time.perf_counter()) < end_s:
        _steps[0]()
        times_s.append(time.perf_counter() - start_s)
    return times_s


def medians_s(processes: dict[str, ProcessPoolExecutor]) -> dict[str, float]:
    """Let the sides take turns, and return the median time of each one's steps."""
    times_s: dict[str, list[float]] = {side: [] for side in processes}
    for _ in range(TURNS):
        for side, process in processes.items():
            times_s[side] += process.submit(take_turn).result()
    return {side: statistics.median(values) for side, values in times_s.items()}


def product_rate(threads: int) -> float:
    """Return the most operations a second that PyTorch or NumPy reaches in a large matrix product."""
    import torch
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(threads)
    size, times_s = 1536, []
    with threadpool_limits(threads):
        for matrix in (torch.rand(size, size), np.random.default_rng(0).random((size, size), np.float32)) * 5:
            start_s = time.perf_counter()
            matrix @ matrix
            times_s.append(time.perf_counter() - start_s)
    return 2 * size**3 / min(times_s)


def step_operations(model, x) -> int:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    # The counter knows no fused kernels.
    torch.backends.mkldnn.enabled = False
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(x)
    torch.backends.mkldnn.enabled = True
    return 3 * counter.get_total_flops()


def measure(name: str, size: int, folder: Path, peers: list[str], threads: int, rate: float) -> dict[str, object]:
    from fedwatt_export import export
    from fedwatt_export.inspection.example import Example

    model, example, loss_fn = build(name)
    if not folder.exists():
        is_small = any(case.startswith(f"{name}:") for case in SMALL_CASES)
        export(model, example, folder, loss_fn, runtimes=["onnx", "executorch"][: 1 + is_small], progress=False)
    runtimes, tensors = Bundle.open(folder).manifest.runtimes, Example(example).batch(size)
    with ExitStack() as stack:
        processes, batch, spawn = {}, [each.numpy() for each in tensors], multiprocessing.get_context("spawn")
        for side in *peers, *runtimes:
            start, source = (start_pytorch, name) if side in peers else (start_fedwatt, folder)
            processes[side] = stack.enter_context(ProcessPoolExecutor(1, spawn, start, (side, source, batch, threads)))
        took_s = medians_s(processes)
        peaks_mb = {side: process.submit(status_mb).result() for side, process in processes.items()}
        for side in peers:
            processes[side].submit(keep_heap).result()
        with_heap_s = medians_s(processes)
    best, least_mb = min(peers, key=took_s.get), min(map(peaks_mb.get, peers))
    return {
        "Model": name,
        "Batch": size,
        "Eager ms": f"{took_s['eager'] * 1000:.4g}",
        "Fastest": best,
        "Its ms": f"{took_s[best] * 1000:.4g}",
        "Time": f"{took_s['onnx'] / took_s[best]:.2f}",
        "With its heap kept": f"{with_heap_s['onnx'] / min(map(with_heap_s.get, peers)):.2f}",
        "Share of the rate": f"{step_operations(model, tensors[0]) / took_s['onnx'] / rate:.0%}",
        "PyTorch MB": round(least_mb),
        "Memory": f"{peaks_mb['onnx'] / least_mb:.2f}",
        "ExecuTorch / eager": f"{took_s['executorch'] / took_s['eager']:.2f}" if "executorch" in took_s else "",
    }


if __name__ == "__main__":
    from tests.support.vision import NAMES

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*SMALL_CASES, *NAMES])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--bundles", type=Path, help="keeps the bundles between runs")
    parser.add_argument("--no-compile", action="store_true", help="saves minutes for each large model")
    args = parser.parse_args()
    sides = ["eager", "channels-last", "compiled"][: 2 if args.no_compile else 3]
    best_rate = product_rate(args.threads)
    print(f"A matrix product runs at {best_rate / 1e9:.0f} GFLOP/s.\n")
    with tempfile.TemporaryDirectory() as scratch:
        for index, case in enumerate(args.cases):
            model_name, _, rows = case.partition(":")
            bundle = (args.bundles or Path(scratch)) / model_name
            cells = measure(model_name, int(rows or DEFAULT_BATCH), bundle, sides, args.threads, best_rate)
            if index == 0:
                print(f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|")
            print(f"| {' | '.join(map(str, cells.values()))} |", flush=True)

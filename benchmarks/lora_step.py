"""LoRA on a pretrained model, in float32 and int8, against PyTorch with peft: time, memory, download and accuracy.

Usage: python benchmarks/lora_step.py [--bundles FOLDER] [--seeds N] [MODEL ...]

Both sides run AdamW with dropout, on one thread and the same batches of Debian's `fortunes`. Each has a fresh process,
which gives both its CPU time and its peak memory, and they take steps in turn. fedwatt's process sets its allocator and
loads the frozen tensors as an agent does. With `--seeds 0` the accuracy is left out, which takes most of the time.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
from common import ROOT, Device, first_download, print_table

from fedwatt_common.allocator import return_large_blocks
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import EVAL_GRAPH
from fedwatt_wire.messages import LocalConfig

sys.path.insert(0, str(ROOT))

from tests.support.proc_status import status_mb

# Each model's name, and the rows in its batches.
MODELS = {"minilm": ("sentence-transformers/all-MiniLM-L6-v2", 8), "distilgpt2": ("distilbert/distilgpt2", 2)}
FORTUNES = Path("/usr/share/games/fortunes")
CATEGORIES = "computers", "definitions", "people", "politics", "science", "songs-poems"
TOKENS = 64
LOCAL = LocalConfig(optimizer="adamw", lr=1e-3, weight_decay=0.01)
PRECISIONS = {"float32": None, "int8": "int8"}
TIMED_STEPS = 21
TRAINING_STEPS, TEST_ROWS = 300, 2000
Batch = list[np.ndarray]  # token ids, attention mask and labels
Step = Callable[[Batch], object]


def fortunes(name: str) -> Batch:
    """Return all rows, shuffled, and cut or padded to `TOKENS`."""
    from transformers import AutoTokenizer

    texts, labels = [], []
    for label, category in enumerate(CATEGORIES):
        entries = [" ".join(entry.split()) for entry in (FORTUNES / category).read_text("latin-1").split("\n%\n")]
        texts += filter(None, entries)
        labels += [label] * (len(texts) - len(labels))
    tokenizer = AutoTokenizer.from_pretrained(MODELS[name][0])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = tokenizer(texts, max_length=TOKENS, truncation=True, padding="max_length", return_tensors="np")
    ids, mask = rows["input_ids"], rows["attention_mask"]
    order = np.random.default_rng(0).permutation(len(ids))
    return [column[order] for column in (ids, mask, np.array(labels) if name == "minilm" else ids)]


def full_batches(name: str) -> list[Batch]:
    """Return batches of rows that need no padding, so that neither side can save work on it."""
    data, size = fortunes(name), MODELS[name][1]
    full = np.flatnonzero(data[1].all(1))
    return [[column[rows] for column in data] for rows in full[: size * TIMED_STEPS].reshape(-1, size)]


def peft_model(name: str):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_num_threads(1)
    if name == "minilm":
        base = transformers.AutoModelForSequenceClassification.from_pretrained(MODELS[name][0], num_labels=6)
        config = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"])
    else:
        base = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name][0], use_cache=False)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(base, config).train()


def exported(name: str, precision: str, folder: Path) -> Bundle:
    out = folder / f"{name}-{precision}"
    if not out.exists():
        from fedwatt_export import export

        export(peft_model(name), out=out, max_length=TOKENS, quantize=PRECISIONS[precision])
    return Bundle.open(out)


def pytorch_step(name: str) -> Step:
    import torch

    model = peft_model(name)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LOCAL.lr, weight_decay=LOCAL.weight_decay)

    def step(batch: Batch) -> None:
        ids, mask, labels = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        model(input_ids=ids, attention_mask=mask, labels=labels).loss.backward()
        optimizer.step()

    return step


@cache
def _step_of(name: str, folder: Path | None) -> Step:
    """Return this process's training step: that of the bundle in `folder`, or else PyTorch's."""
    if folder is None:
        return pytorch_step(name)
    return_large_blocks()  # as `fedwatt-agent` does
    return Device(Bundle.open(folder), LOCAL).step


def _measured_step(name: str, folder: Path | None, batch: Batch) -> tuple[float, float]:
    """Take a step. Return its CPU time in seconds, and the process's peak memory so far in MB."""
    step = _step_of(name, folder)
    start_s = time.process_time()
    step(batch)
    took_s = time.process_time() - start_s
    return took_s, status_mb()


def compare_steps(name: str, bundles: dict[str, Bundle]) -> list[list[object]]:
    folders = {"PyTorch": None} | {side: bundle.folder for side, bundle in bundles.items()}
    times_s: dict[str, list[float]] = {side: [] for side in folders}
    peaks_mb, spawn = {}, multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in folders}
        for batch in full_batches(name):
            for side, folder in folders.items():
                step_s, peaks_mb[side] = processes[side].submit(_measured_step, name, folder, batch).result()
                times_s[side].append(step_s)
    took_s = {side: statistics.median(values) for side, values in times_s.items()}
    downloads_mb = {
        side: sum(blob.size_bytes for blob in (bundle.manifest_blob, *first_download(bundle, LOCAL))) / 1e6
        for side, bundle in bundles.items()
    }
    return [
        [
            name,
            side,
            f"{took_s[side] * 1000:.0f} ({took_s[side] / took_s['PyTorch']:.2f})",
            f"{peaks_mb[side]:.0f} ({peaks_mb[side] / peaks_mb['PyTorch']:.2f})",
            f"{downloads_mb[side]:.0f} ({downloads_mb[side] / downloads_mb['float32']:.2f})" if side in bundles else "",
        ]
        for side in folders
    ]


def accuracy(bundle: Bundle, data: Batch, seed: int) -> float:
    """Train on all but the first `TEST_ROWS` rows, and score those. The seed sets the batches and the dropout."""
    from fedwatt_agent.data.padding import trim
    from fedwatt_agent.runtimes.onnx import OnnxEvaluator

    def take(rows: np.ndarray) -> Batch:
        return trim(bundle.manifest, [column[rows] for column in data])

    device, size = Device(bundle, LOCAL, seed), MODELS["minilm"][1]
    order = TEST_ROWS + np.random.default_rng(seed).permutation(len(data[0]) - TEST_ROWS)
    for rows in order[: TRAINING_STEPS * size].reshape(-1, size):
        device.step(take(rows))
    evaluator, weights = OnnxEvaluator(bundle.folder / EVAL_GRAPH, bundle.frozen(), 1), list(device.trainer.weights())
    by_length = np.argsort(data[1][:TEST_ROWS].sum(1))
    batches = map(take, np.array_split(by_length, TEST_ROWS // 20))
    return 100 * sum((evaluator.run(weights, batch)[1] == batch[-1]).sum() for batch in batches) / TEST_ROWS


def compare_accuracy(bundles: dict[str, Bundle], seeds: int) -> None:
    data = fortunes("minilm")
    scores = {side: [accuracy(bundle, data, seed) for seed in range(seeds)] for side, bundle in bundles.items()}
    rows = [[side, *(f"{score:.1f}" for score in (*each, np.mean(each)))] for side, each in scores.items()]
    print_table(["MiniLM's accuracy, %", *(f"Seed {seed}" for seed in range(seeds)), "Mean"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    parser.add_argument("--bundles", type=Path, help="keeps the bundles between runs")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            bundles = {precision: exported(name, precision, args.bundles or Path(scratch)) for precision in PRECISIONS}
            header = ["Model", "Side", "CPU ms a step (ratio)", "Peak MB (ratio)", "Download MB (ratio)"]
            print_table(header, compare_steps(name, bundles))
            if name == "minilm" and args.seeds:
                compare_accuracy(bundles, args.seeds)

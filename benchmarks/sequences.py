"""Memory and CPU time of a language model on texts of mixed length, against PyTorch with peft, on one thread.

Usage: python benchmarks/sequences.py

The model is distilgpt2 with LoRA. The rows are random tokens, with log-normal lengths around 40 and one of 512. Both
sides pad a batch to its longest row. Each case runs in a new process, whose peak above the loaded model is taken.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from common import ROOT, print_table, work_folder

sys.path.insert(0, str(ROOT))

from tests.support.proc_status import status_mb

ROWS, MAX_LENGTH, TRAINED_ROWS, TRAINING_BATCH, PYTORCH_EVALUATION_BATCH = 48, 512, 16, 4, 4


def build():
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))


def export(folder: Path) -> None:
    import fedwatt

    fedwatt.export(build(), out=folder, max_length=MAX_LENGTH)


def texts() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    lengths = np.append(rng.lognormal(np.log(40), 0.7, ROWS - 1).clip(2, MAX_LENGTH), MAX_LENGTH)
    mask, ids = np.arange(MAX_LENGTH) < lengths[:, None], rng.integers(0, 50_000, (ROWS, MAX_LENGTH))
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "y": np.where(mask, ids, -100)}


def in_fedwatt(folder: Path, trains: bool):
    from fedwatt_agent.data import Dataset
    from fedwatt_agent.data.source import Arrays
    from fedwatt_agent.runtimes.noise import draw
    from fedwatt_agent.runtimes.onnx import OnnxEvaluator, OnnxTrainer
    from fedwatt_agent.training.scoring import score
    from fedwatt_wire.bundle import Bundle
    from fedwatt_wire.manifest import EVAL_GRAPH, graph_file
    from fedwatt_wire.messages import LocalConfig

    bundle = Bundle.open(folder)
    manifest, weights, data = bundle.manifest, bundle.initial_weights(), Dataset(Arrays(texts()), bundle.manifest)
    frozen = [np.array(tensor) for tensor in bundle.frozen()]  # so that they are in memory before the measurement
    if not trains:
        return partial(score, OnnxEvaluator(folder / EVAL_GRAPH, frozen, 1), manifest, data, weights)
    trainer, rng = OnnxTrainer(folder / graph_file("onnx", "sgd"), manifest, frozen, 1), np.random.default_rng(0)
    trainer.start(weights, LocalConfig(lr=0.01))

    def train() -> None:
        for batch in map(data.take, np.arange(TRAINED_ROWS).reshape(-1, TRAINING_BATCH)):
            trainer.step(batch + draw(manifest.train_noise, TRAINING_BATCH, rng, manifest.length_of(batch)))

    return train


def in_pytorch(_folder: Path, trains: bool):
    import torch

    torch.set_num_threads(1)
    model, columns = build().train(trains), [torch.from_numpy(array) for array in texts().values()]
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # the checkpoint is mapped, and would be read during the measurement
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.01)

    def run() -> None:
        batches = torch.arange(TRAINED_ROWS).split(TRAINING_BATCH)
        for rows in batches if trains else torch.arange(ROWS).split(PYTORCH_EVALUATION_BATCH):
            ids, mask, labels = (column[rows, : columns[1][rows].sum(1).max()] for column in columns)
            with torch.set_grad_enabled(trains):
                loss = model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss
            if trains:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    return run


def measured(prepare, folder: Path, trains: bool) -> tuple[float, float]:
    """Return the megabytes and CPU seconds that the prepared work takes."""

    work = prepare(folder, trains)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start_mb, start_s = status_mb("VmRSS"), time.process_time()
    work()
    return status_mb("VmHWM") - start_mb, time.process_time() - start_s


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def main() -> None:
    folder, rows = work_folder("sequences") / "bundle", []
    if not folder.exists():
        in_new_process(export, folder)
    for name, trains in ("Evaluation", False), ("Training", True):
        ours, theirs = (in_new_process(measured, side, folder, trains) for side in (in_fedwatt, in_pytorch))
        rows.append([name, *(f"{a:.0f} / {b:.0f} = {a / b:.2f}" for a, b in zip(ours, theirs, strict=True))])
    print_table(["fedwatt / PyTorch", "MB above the model", "CPU s"], rows)


if __name__ == "__main__":
    main()

"""Recurrent models over long sequences: export's CPU time, the graph's size, and a step's time over PyTorch's.

Usage: python benchmarks/recurrent.py

Both sides take plain SGD steps in turn, in one process and on one thread. Each side's least CPU time counts.
"""

import tempfile
import time

import torch
from common import Device, print_table
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fedwatt_export import export
from fedwatt_wire.messages import LocalConfig

FEATURES, CLASSES, LR, TURNS = 16, 30, 1e-3, 9
# The layer, what the model reads from it, its steps, its width, and the batch's rows.
CASES = [
    ("LSTM", "last step", 16, 128, 16),
    ("LSTM", "last step", 1000, 32, 8),
    ("LSTM", "last step", 1000, 32, 32),
    ("LSTM", "last step", 1000, 64, 16),
    ("LSTM", "last step", 1000, 128, 32),
    ("GRU", "last step", 1000, 64, 16),
    ("LSTM", "packed", 200, 64, 16),
    ("LSTM", "CTC", 1000, 128, 16),
]


class Model(nn.Module):
    def __init__(self, layer: str, reads: str, width: int) -> None:
        super().__init__()
        self.rnn, self.head = getattr(nn, layer)(FEATURES, width, batch_first=True), nn.Linear(width, CLASSES)
        self.reads = reads

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        if self.reads == "packed":
            packed = self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0]
            return self.head(pad_packed_sequence(packed)[0].sum(0) / lengths[:, None])
        outputs = self.rnn(x)[0]
        return self.head(outputs.transpose(0, 1) if self.reads == "CTC" else outputs[:, -1])


def ctc(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    frames = torch.full((scores.size(1),), scores.size(0))
    return functional.ctc_loss(scores.log_softmax(2), labels, frames, (labels != 0).sum(1))


def cpu_s(work) -> float:
    start_s = time.process_time()
    work()
    return time.process_time() - start_s


def measure(layer: str, reads: str, steps: int, width: int, rows: int, folder: str) -> list[object]:
    torch.manual_seed(0)
    model, loss_fn = Model(layer, reads, width), ctc if reads == "CTC" else functional.cross_entropy
    inputs = torch.randn(rows, steps, FEATURES), torch.randint(steps // 2, steps + 1, (rows,))
    y = torch.randint(1, CLASSES, (rows, steps // 10) if reads == "CTC" else (rows,))
    start_s = time.process_time()
    bundle = export(model, (inputs, y), folder, loss_fn, progress=False).bundle
    export_s = time.process_time() - start_s
    device, batch = Device(bundle, LocalConfig(lr=LR)), [each.numpy() for each in (*inputs, y)]
    optimizer = torch.optim.SGD(model.parameters(), LR, fused=True)

    def eager_step() -> None:
        optimizer.zero_grad()
        loss_fn(model(*inputs), y).backward()
        optimizer.step()

    turns = [(cpu_s(lambda: device.step(batch)), cpu_s(eager_step)) for _ in range(TURNS)]
    ours_s, eager_s = map(min, zip(*turns, strict=True))
    graph_kb = bundle.manifest.files["train_sgd.onnx"].size_bytes / 1e3
    return [f"{export_s:.1f}", round(graph_kb), f"{eager_s * 1000:.3g}", f"{ours_s / eager_s:.2f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        results = [[*case, *measure(*case, f"{scratch}/bundle")] for case in CASES]
    print_table(["Layer", "Reads", "Steps", "Width", "Batch", "Export s", "Graph kB", "Eager ms", "Time"], results)

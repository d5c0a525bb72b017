"""A real agent's memory: its peak beside its own estimate, its peak under a limit, and what it keeps when idle.

Usage: python benchmarks/memory.py [--bundles FOLDER] [MODEL ...]

Each model trains for two rounds of one epoch, with momentum, through Mosquitto. The limit is the agent's memory at its
start plus `SHARE` of the estimate. Needs Linux, Debian's mosquitto and the extra `huggingface`.
"""

import argparse
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))

import fedwatt
from fedwatt_agent.training.step_memory import StepMemory
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.messages import LocalConfig
from fedwatt_wire.prefix import suffix_of
from tests.support import vision
from tests.support.brokers import Mosquitto
from tests.support.fleet import Fleet, Process
from tests.support.proc_status import status_mb
from tests.support.waiting import until

LOCAL = {"batch_size": 16, "lr": 1e-4, "momentum": 0.9}
ROWS, CLASSES, LENGTH = 43, 10, 256  # the last batch of an epoch is smaller
SHARE = 0.6


def mlp_100_mb() -> tuple:
    layers = [nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 1024), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(1024, CLASSES)), {"x": torch.rand(ROWS, 1024)}


def group_norm_cnn() -> tuple:
    shapes = (3, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1)
    blocks = [nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.GroupNorm(4, b), nn.ReLU()) for a, b, stride in shapes]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, CLASSES)
    return nn.Sequential(*blocks, *head), {"x": torch.rand(ROWS, 3, 96, 96)}


def mobilenet_v2() -> tuple:
    return vision.MobileNetV2(CLASSES), {"x": torch.rand(ROWS, 3, 96, 96)}


def texts(length: int) -> dict:
    mask = (torch.arange(length) < torch.linspace(10, length, ROWS)[:, None]).long()
    return {"input_ids": mask * 7, "attention_mask": mask}


def bert() -> tuple:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 512}
    config = BertConfig(**sizes, vocab_size=2000, max_position_embeddings=LENGTH, num_labels=CLASSES)
    return BertForSequenceClassification(config), texts(LENGTH)


def gpt2_with_lora() -> tuple:
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_embd=256, n_layer=2, n_head=4, n_positions=LENGTH // 4))
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    return adapted, texts(LENGTH // 4)


def frozen_backbone() -> tuple:
    model = vision.MobileNetV2(CLASSES).eval()
    model.features.requires_grad_(False)
    return model, {"x": torch.rand(ROWS, 3, 224, 224)}


MODELS = {
    each.__name__: each for each in (mlp_100_mb, group_norm_cnn, mobilenet_v2, frozen_backbone, bert, gpt2_with_lora)
}


def trained(fleet: Fleet, run: str, *options: object) -> tuple[Process, float, list[dict]]:
    """Return a new agent after two rounds or a declined session, its memory before them, and its sessions."""
    fleet.run, agent = fleet.folder / run, fleet.agent("a", *options)
    agent.says("waits for work")
    start_mb, coordinator = status_mb("VmRSS", agent.pid), fleet.serve()
    while coordinator.poll() is None and "declined" not in coordinator.output:
        assert agent.poll() is None, agent.output
        time.sleep(0.2)
    coordinator.terminate()
    coordinator.wait()
    return agent, start_mb, fleet.sessions("a")


def measure(name: str, fleet: Fleet) -> str:
    torch.manual_seed(0)
    (model, inputs), y = MODELS[name](), torch.arange(ROWS) % CLASSES
    if not fleet.bundle.exists():
        fedwatt.export(model, (inputs["x"][:8], y[:8]) if "x" in inputs else None, fleet.bundle)
    manifest, local = Bundle.open(fleet.bundle).manifest, LocalConfig(**LOCAL)
    np.savez(
        fleet.folder / "a.npz", **{manifest.target.name: inputs["input_ids"] if manifest.target.shape else y} | inputs
    )
    memory = StepMemory(manifest, suffix_of(manifest) if manifest.prefix else manifest, local, "onnx")
    estimate_mb = memory.needed_bytes(local.batch_size, None) / 1e6
    fleet.task(local=LOCAL, server={"concurrency": 1}, stop={"max_versions": 2, "deliver": False})

    agent, start_mb, whole = trained(fleet, "whole")
    cells = [start_mb, start_mb + estimate_mb, status_mb("VmHWM", agent.pid), status_mb("VmRSS", agent.pid)]
    until(lambda: "gave its memory back" in agent.output, 300)
    cells += [status_mb("VmRSS", agent.pid), limit_mb := round(start_mb + SHARE * estimate_mb)]
    agent.terminate()
    agent.wait()

    agent, _, limited = trained(fleet, "limited", "--max-memory-mb", limit_mb)
    outcome = limited[0]["detail"].rpartition("; ")[2]
    if limited[0]["outcome"] == "accepted":
        outcome = (
            f"{status_mb('VmHWM', agent.pid):.0f} MB, {limited[-1]['cpu_s'] / whole[-1]['cpu_s']:.2f} of the CPU time"
        )
    return f"| {name} | {' | '.join(f'{cell:.0f}' for cell in cells)} | {outcome} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--bundles", type=Path, help="keeps the bundles between runs")
    args = parser.parse_args()
    print(f"| Model | At its start, MB | Estimate | Peak | After a run | Idle | Limit | Under it |\n{'|---' * 8}|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            broker, bundle = Mosquitto(Path(scratch)), (args.bundles or Path(scratch)).absolute() / name
            try:
                with closing(Fleet(Path(scratch), broker.url, bundle)) as fleet:
                    print(measure(name, fleet), flush=True)
            finally:
                broker.kill()

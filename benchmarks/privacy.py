"""Accuracy, CO2e and time against epsilon, on simulated fleets with the defaults of [privacy].

Usage: python benchmarks/privacy.py [--repeats 3] [softmax] [lora]

No task states a clipping norm, a server optimiser or a rate, except in the rows that scale the derived rate to show how
good it is. Noise is never seeded, so the figures differ from run to run. Finished runs are kept under runs/.
"""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from common import export_once, fashion, print_table, work_folder, write_task
from lora_step import CATEGORIES, FORTUNES, MODELS

from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.simulation.simulator import Simulator
from fedwatt_coordinator.simulation.world import World
from fedwatt_coordinator.task import load_task

SERVER = {"concurrency": 130, "aggregation_goal": 100}
FLEET = {"data": "train.npz", "dropout": 0.1, "available_hours": 12}
TOKENS, TRAINING_TEXTS = 32, 4000
# The [privacy] table of each way to train.
WAYS = {
    "No privacy": None,
    "Epsilon 2": {"epsilon": 2},
    "Epsilon 8": {"epsilon": 8},
    "Epsilon 2, independent noise": {"epsilon": 2, "noise": "independent"},
    "Epsilon 8, independent noise": {"epsilon": 8, "noise": "independent"},
}
# The runs of a study and seed share one loaded fleet, so that a frozen prefix is computed only once.
WORLDS: dict[tuple[Path, int], World] = {}
OPEN_FILES = ExitStack()


def lay_out_softmax(folder: Path) -> None:
    """Softmax regression on Fashion-MNIST, from zeros."""

    def build() -> tuple:
        import torch

        model = torch.nn.Linear(784, 10)
        for parameter in model.parameters():
            torch.nn.init.zeros_(parameter)
        return model, (torch.rand(8, 784), torch.arange(8))

    export_once(folder / "bundle", build)
    for name, part in ("train", "train"), ("test", "t10k"):
        x, y = fashion(part)
        np.savez(folder / name, x=(x.reshape(len(x), -1).astype(np.float32) - 73) / 90, y=y)


def last_layer_lora() -> tuple:
    """MiniLM with LoRA in its last layer and a new head, on rows of one length, so that the rest can be cached."""
    import peft
    import torch
    import transformers

    class Classifier(torch.nn.Module):
        def __init__(self, model: torch.nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: torch.Tensor) -> torch.Tensor:
            return self.model(input_ids=ids, attention_mask=ids != 0).logits

    torch.manual_seed(0)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODELS["minilm"][0], num_labels=len(CATEGORIES), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    layers = base.bert.encoder.layer
    # The head reads only the first token, so dropping the others after the last attention changes no result.
    layers[-1].attention.output.register_forward_pre_hook(lambda _, inputs: tuple(each[:, :1] for each in inputs))
    config = peft.LoraConfig(
        task_type="SEQ_CLS", r=8, target_modules=["query", "value"], layers_to_transform=[len(layers) - 1]
    )
    ids = torch.randint(1000, 2000, (8, TOKENS)) * (torch.arange(TOKENS) < TOKENS - torch.arange(8)[:, None])
    return Classifier(peft.get_peft_model(base, config)).train(), (ids, torch.arange(8) % len(CATEGORIES))


def lay_out_lora(folder: Path) -> None:
    """Debian's fortunes, cut or padded to `TOKENS`. Of texts that are then the same, only one is kept."""
    from transformers import AutoTokenizer

    export_once(folder / "bundle", last_layer_lora)
    tokenizer, labels = AutoTokenizer.from_pretrained(MODELS["minilm"][0]), {}
    for label, category in enumerate(CATEGORIES):
        texts = [text for text in (FORTUNES / category).read_text("latin-1").split("\n%\n") if text.strip()]
        rows = tokenizer(texts, max_length=TOKENS, truncation=True, padding="max_length")["input_ids"]
        labels |= dict.fromkeys(map(tuple, rows), label)
    x, y, order = (
        np.array(list(labels)),
        np.array(list(labels.values())),
        np.random.default_rng(0).permutation(len(labels)),
    )
    for name, rows in ("train", order[:TRAINING_TEXTS]), ("test", order[TRAINING_TEXTS:]):
        np.savez(folder / name, x=x[rows], y=y[rows])


@dataclass(frozen=True)
class Study:
    """A model and its data, with the fleet and the local work that all its runs share.

    `ways` are its [privacy] tables, of which those that are `repeated` run with several seeds. Each of `rates` names a
    way, and a factor by which a further run multiplies that way's derived server rate.
    """

    lay_out: Callable[[Path], None]
    devices: int
    versions: int
    local: dict
    ways: dict[str, dict | None]
    repeated: tuple[str, ...]
    rates: list[tuple[str, float]]


STUDIES = {
    "softmax": Study(
        lay_out_softmax,
        devices=3000,
        versions=300,
        local={"steps": 10},
        ways=WAYS | {"Epsilon 2, masking": {"epsilon": 2, "masking": True}},
        repeated=("Epsilon 2", "Epsilon 8"),
        rates=[("Epsilon 2", 3)],
    ),
    "lora": Study(
        lay_out_lora,
        devices=2000,
        versions=100,
        local={"optimizer": "adamw", "lr": 3e-3, "batch_size": 2, "steps": 4},
        ways=WAYS,
        repeated=(),
        rates=[("Epsilon 8", 0.3), ("Epsilon 8", 3), ("Epsilon 8", 10)],
    ),
}


def report_of(folder: Path, study: Study, privacy: dict | None, seed: int = 0, server_lr: float | None = None) -> dict:
    """Simulate one run, unless that was done before, and return its report."""
    name = "-".join(f"{key}={value}" for key, value in {**(privacy or {}), "lr": server_lr, "seed": seed}.items())
    if not (kept := folder / f"{name}.json").exists():
        path = write_task(
            folder / f"{name}.toml",
            seed=seed,
            eval_every=study.versions // 4,
            local=study.local,
            server=SERVER | ({"optimizer": "momentum", "lr": server_lr} if server_lr else {}),
            privacy=privacy,
            stop={"max_versions": study.versions, "max_hours": 1000},
            simulation=FLEET | {"devices": study.devices},
        )
        start_s = time.process_time()
        task = load_task(path, simulated=True)
        if (folder, seed) not in WORLDS:
            WORLDS[folder, seed] = World(task, OPEN_FILES)
        Simulator(task, folder / name, 1, world=WORLDS[folder, seed]).run()
        report = summarise(folder / name)
        print(f"{name}: {report['metrics']['accuracy']:.1%} in {time.process_time() - start_s:.0f} CPU s", flush=True)
        kept.write_text(json.dumps(report))
    return json.loads(kept.read_text())


def row_of(way: str, reports: list[dict]) -> list[object]:
    accuracies, privacy = [report["metrics"]["accuracy"] for report in reports], reports[0].get("privacy")
    plan = ["", "", ""]
    if privacy:
        limits = f"{privacy['max_participations']}, {privacy['min_separation']}"
        plan = [f"{privacy['noise_multiplier']:.3g}", limits, f"{privacy['noise_ratio']:.2f}"]
    return [
        way,
        f"{fmean(accuracies):.1%}",
        ", ".join(f"{accuracy:.2%}" for accuracy in accuracies),
        f"{fmean(report['co2e_g']['total'] for report in reports):.3g}",
        f"{fmean(report['duration_s'] for report in reports) / 3600:.3g}",
        min(report["versions"] for report in reports),
        *plan,
    ]


def run_study(name: str, repeats: int) -> None:
    folder, study = work_folder(f"privacy/{name}"), STUDIES[name]
    study.lay_out(folder)
    results = {
        way: [report_of(folder, study, privacy, seed) for seed in range(repeats if way in study.repeated else 1)]
        for way, privacy in study.ways.items()
    }
    for way, factor in study.rates:
        server_lr = float(f"{factor * results[way][0]['privacy']['server_lr']:.3g}")
        results[f"{way}, rate x {factor}"] = [report_of(folder, study, study.ways[way], server_lr=server_lr)]
    header = [name, "Accuracy", "By run", "g CO2e", "Hours", "Versions", "Noise multiplier", "Limits", "Noise ratio"]
    print_table(header, [row_of(way, reports) for way, reports in results.items()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help=f"of {', '.join(STUDIES)}")
    parser.add_argument("--repeats", type=int, default=3, help="the runs of each way that is repeated")
    args = parser.parse_args()
    with OPEN_FILES:
        for name in args.studies:
            run_study(name, args.repeats)

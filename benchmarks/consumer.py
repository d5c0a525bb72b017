"""The consumer-behaviour study on the letters A to I: two workers, label skew, and unequal local work."""

import numpy as np
from common import ROOT, by_case, example_model, export_once, prepare, print_table, work_folder, write_task
from matplotlib.figure import Figure

from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.sweep import load_grid, sweep

EPOCHS = [(1, 1), (5, 5), (10, 10), (15, 5), (20, 10)]
SKEWS, SEEDS = ["moderate", "strong"], [0, 1, 2]


def case(epochs: tuple[int, int], skew: str, fednova: bool = False) -> dict:
    work = {f"devices.device-{number}.epochs": count for number, count in enumerate(epochs, start=1)}
    return work | {"simulation.partition": skew, "server.fednova": fednova}


if __name__ == "__main__":
    folder = work_folder("consumer")
    prepare("consumer_mlp", folder)
    export_once(folder / "bundle", lambda: example_model("consumer_mlp"))
    if not (folder / "train.npz").exists():
        parts = [np.load(path) for path in sorted(folder.glob("device-*.npz"))]
        np.savez(folder / "train", **{name: np.concatenate([part[name] for part in parts]) for name in "xy"})
    cases = [(epochs, skew, False) for skew in SKEWS for epochs in EPOCHS] + [(e, "strong", True) for e in EPOCHS[3:]]
    task = write_task(
        folder / "task.toml",
        local={"batch_size": 128, "lr": 0.001, "momentum": 0.9, "weight_decay": 1e-5},
        server={"concurrency": 2},
        stop={"max_versions": 10},
        simulation={"data": "train.npz", "devices": 2, "centralised": True},
        sweep={"cases": [case(*each) for each in cases], "seed": SEEDS},
    )
    rows, table = sweep(load_grid(task), folder / "sweep"), []
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = dict(zip(("accuracy", "loss"), figure.subplots(1, 2), strict=True))
    for epochs, skew, fednova in cases:
        [ours] = by_case(rows, [case(epochs, skew, fednova)])
        curves = [summarise(row["run"])["curve"] for row in ours]
        means = {
            key: np.mean([[p["metrics"][key] for p in curve] for curve in curves], 0)
            for key in ours[0]["metrics"]
            if key != "train_loss"
        }
        name = "/".join(map(str, epochs))
        finals = (f"{means[key][-1]:.3f}" for key in ("accuracy", "loss", "centralised_accuracy"))
        table.append([skew + ", FedNova" * fednova, name, *finals])
        for key, axes in () if fednova else panels.items():
            style = {"ls": "-" if skew == "moderate" else ":", "c": f"C{EPOCHS.index(epochs)}"}
            axes.plot(means[key], label=f"{name}, {skew}", **style)
            axes.set(xlabel="global round", ylabel=key)
    figure.legend(*panels["loss"].get_legend_handles_labels(), loc="outside right center", title="local epochs, skew")
    figure.savefig(ROOT / "docs/img/consumer.png", dpi=80)
    print_table(["Skew", "Local epochs", "Accuracy", "Loss", "Centralised accuracy"], table)

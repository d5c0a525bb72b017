"""What compression saves and costs, on the MLP 784-64-10 and Fashion-MNIST with label skew."""

from statistics import fmean

from common import by_case, lay_out_fashion_mlp, print_table, work_folder, write_task

from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.sweep import load_grid, sweep

SEEDS = [0, 1, 2]
WAYS = [("none", True), ("fp16", True), ("int8", True), ("int8", False)]
FLEETS = [{"simulation.devices": 10, "server.concurrency": 10}, {"simulation.devices": 100, "server.concurrency": 10}]

if __name__ == "__main__":
    lay_out_fashion_mlp(folder := work_folder("compression"))
    table = []
    for fleet in FLEETS:
        keys = "compression.upload", "compression.download", "compression.error_feedback"
        ways = [dict(zip(keys, (way, way, keeps), strict=True)) for way, keeps in WAYS]
        task = write_task(
            folder / "task.toml",
            eval_every=100,
            local={"steps": 20},
            stop={"max_versions": 100},
            simulation={"data": "train.npz", "partition": "dirichlet"},
            sweep={"cases": [fleet | way for way in ways], "seed": SEEDS},
        )
        groups = [
            [summarise(row["run"]) for row in rows] for rows in by_case(sweep(load_grid(task), folder / "sweep"), ways)
        ]
        means = [
            (fmean(sum(r["bytes"].values()) for r in g), fmean(r["metrics"]["accuracy"] for r in g)) for g in groups
        ]
        for (way, keeps), (size_bytes, accuracy) in zip(WAYS, means, strict=True):
            name = way + ", no error feedback" * (not keeps)
            table.append([fleet["simulation.devices"], name, f"{means[0][0] / size_bytes:.2f}", f"{accuracy:.2%}"])
    print_table(["Devices", "Both ways", "Fewer bytes", "Accuracy"], table)

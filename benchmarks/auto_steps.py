"""`steps = "auto"` against fixed local work, where speeds differ tenfold and slow devices have labels of their own."""

from statistics import fmean, geometric_mean

import numpy as np
from common import by_case, lay_out_fashion_mlp, print_table, work_folder, write_task
from safetensors.numpy import load_file

from fedwatt_coordinator.simulation import partition
from fedwatt_coordinator.sweep import load_grid, sweep

DEVICES, ROWS, TARGET, SEEDS = 10, 6000, 0.8, [0, 1, 2]
SLOW = 3
WORK = {"20 steps": {"local.steps": 20}, "1 epoch": {"local.epochs": 1}, "auto": {"local.steps": "auto"}}
HOME_SHARES = {"IID": 1 / DEVICES, "Half of each label at home": 0.5, "80% at home": 0.8}
FLEETS = [(0.1, 100), (0.1, 5), (3, 5)]  # the slowest device's GFLOPS, and the uplink in Mbps


def lay_out_devices(folder, home_share: float) -> np.ndarray:
    """Device k is at home with label k, and the first are the slowest. Return the slow devices' mix of labels."""
    x, y = (array[:ROWS] for array in np.load(folder.parent / "train.npz").values())
    owners = partition.skewed(y, DEVICES, home_share, np.random.default_rng(0))
    folder.mkdir(exist_ok=True)
    for device in range(DEVICES):
        np.savez(folder / f"d{device}", x=x[owners == device], y=y[owners == device])
    return np.bincount(y[owners < SLOW]) / (owners < SLOW).sum()


def accuracy_on(mix: np.ndarray, run: str, x: np.ndarray, y: np.ndarray) -> float:
    """On the held-out images, weighted to that mix of labels."""
    w = load_file(f"{run}/model.safetensors")
    is_right = (np.maximum(x @ w["0.weight"].T + w["0.bias"], 0) @ w["2.weight"].T + w["2.bias"]).argmax(1) == y
    return float(mix @ (np.bincount(y, is_right) / np.bincount(y)))


if __name__ == "__main__":
    lay_out_fashion_mlp(folder := work_folder("auto_steps"), test_rows=4000)
    held_out, table = list(np.load(folder / "test.npz").values()), []
    for at, (split, home_share) in enumerate(HOME_SHARES.items()):
        mix = lay_out_devices(folder / f"devices-{at}", home_share)
        for slowest, uplink_mbps in FLEETS:
            gflops = np.geomspace(slowest, 10 * slowest, DEVICES)
            fleet = {"gflops": gflops.tolist(), "step_overhead_s": (2e-3 / gflops).tolist(), "uplink_mbps": uplink_mbps}
            task = write_task(
                folder / "task.toml",
                stop={"target": TARGET, "max_versions": 300},
                simulation={"data": f"devices-{at}"} | fleet,
                sweep={"cases": list(WORK.values()), "seed": SEEDS},
            )
            rows = sweep(load_grid(task), folder / "sweep")
            assert all(row["reached_target"] for row in rows)
            groups = by_case(rows, list(WORK.values()))
            seconds = [geometric_mean(row["duration_s"] for row in group) for group in groups]
            slow = [fmean(accuracy_on(mix, row["run"], *held_out) for row in group) for group in groups]
            times = (f"{s:.1f}" for s in seconds)
            table.append(
                [
                    split,
                    f"{slowest}, {uplink_mbps}",
                    *times,
                    f"{seconds[2] / seconds[0]:.2f}",
                    ", ".join(f"{a:.1%}" for a in slow),
                ]
            )
    print_table(["Labels", "GFLOPS, Mbps", *WORK, "Auto / 20 steps", "Accuracy on the slow devices' labels"], table)

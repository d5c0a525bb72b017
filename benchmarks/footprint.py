"""An agent's size on disk and peak memory on the FedAvg CNN, beside a PyTorch process doing the same steps.

Usage: python benchmarks/footprint.py

Installs the base package from a wheel and from this repository's git URL, each alone in a new environment, and
trains through Mosquitto. Needs Linux, Debian's mosquitto and dataset-fashion-mnist.
"""

import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/fashion_cnn"
sys.path[:0] = [str(ROOT), str(EXAMPLE)]

from prepare import DEBIAN_FOLDER, read  # noqa: E402

from tests.support.brokers import Mosquitto  # noqa: E402
from tests.support.fleet import Fleet, command  # noqa: E402
from tests.support.proc_status import status_mb  # noqa: E402

STEPS = 30
PYTORCH_PEER = f"""
import sys, numpy as np, torch
from model import build
torch.set_num_threads(1)
model, data = build()[0], np.load(sys.argv[1])
x, y = torch.from_numpy(data["x"]), torch.from_numpy(data["y"])
optimizer = torch.optim.SGD(model.parameters(), 0.02, float(sys.argv[2]))
for rows in torch.randperm(len(y)).split(32)[:{STEPS}]:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
    optimizer.step()
print(open("/proc/self/status").read())
"""


def install(folder: Path, source: object) -> Path:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    command("pip", "install", source, programs=folder / "bin", check=True)
    size_kib = int(subprocess.check_output(["du", "-sk", folder]).split()[0])
    print(f"{folder.name}: {size_kib * 1024 / 1e6:.0f} MB on disk, with pip and setuptools")
    return folder / "bin"


def agent_peak_mb(fleet: Fleet, programs: Path, momentum: float) -> float:
    fleet.run = fleet.folder / f"run-{momentum}"
    local = {"batch_size": 32, "steps": STEPS, "lr": 0.02, "momentum": momentum}
    fleet.task(local=local, server={"concurrency": 1}, stop={"max_versions": 10})
    agent = fleet.agent("all", programs=programs)
    fleet.serve().ends(timeout_s=600)
    peak = status_mb(pid=agent.pid)
    agent.terminate()
    agent.wait()
    return peak


def main(folder: Path) -> None:
    command("pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, check=True)
    installs = [install(folder / "wheel", *folder.glob("*.whl")), install(folder / "git", f"git+{ROOT.as_uri()}")]
    command("fedwatt", "export", f"{EXAMPLE}/model.py:build", "--out", folder / "bundle", check=True)
    x, y = read(DEBIAN_FOLDER, "train")
    broker = Mosquitto(folder)
    try:
        with closing(Fleet(folder, broker.url, folder / "bundle")) as fleet:
            fleet.data("all", x, y.astype(np.int64))
            for programs, momentum in zip(installs, (0.0, 0.9), strict=True):
                ours = agent_peak_mb(fleet, programs, momentum)
                peer = [sys.executable, "-c", PYTORCH_PEER, folder / "all.npz", str(momentum)]
                theirs = status_mb(text=subprocess.check_output(peer, cwd=EXAMPLE, text=True))
                print(f"momentum {momentum}: agent {ours:.0f} MB, PyTorch {theirs:.0f} MB, ratio {ours / theirs:.2f}")
    finally:
        broker.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

"""What the benchmarks share. Each that simulates keeps its files under runs/, and resumes from them."""

import functools
import gzip
import hashlib
import json
import logging
import multiprocessing
import os
import runpy
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import tomlkit

from fedwatt_agent.runtimes.noise import draw
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_wire.bundle import Bundle, read_tensors
from fedwatt_wire.frozen import blobs_of, locations
from fedwatt_wire.manifest import WEIGHTS_FILE, session_files, step_kind
from fedwatt_wire.messages import LocalConfig

ROOT = Path(__file__).parents[1]
FASHION = Path("/usr/share/datasets/fashion-mnist")


def work_folder(name: str) -> Path:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
    logging.getLogger("fedwatt_coordinator.sweep").setLevel(logging.INFO)
    (folder := ROOT / "runs" / name).mkdir(parents=True, exist_ok=True)
    return folder


def real_data() -> Path:
    return Path(os.environ.get("FEDWATT_DATA") or sys.exit("set FEDWATT_DATA to the folder of real data"))


def prepare(example: str, out: Path, *source: Path) -> None:
    if not (out / "test.npz").exists():
        subprocess.run([sys.executable, ROOT / "examples" / example / "prepare.py", *source, "--out", out], check=True)


def example_model(example: str, *arguments: object) -> tuple:
    return runpy.run_path(str(ROOT / "examples" / example / "model.py"))["build"](*arguments)


def export_once(out: Path, build) -> None:
    if not out.exists():
        from fedwatt_export import export

        model, example, *loss_fn = build()
        export(model, example, out, *loss_fn)


def fashion(part: str) -> tuple[np.ndarray, np.ndarray]:
    """Debian's dataset-fashion-mnist: `part` is train or t10k."""
    x = np.frombuffer(gzip.decompress((FASHION / f"{part}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    y = np.frombuffer(gzip.decompress((FASHION / f"{part}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return x.reshape(-1, 1, 28, 28), y.astype(np.int64)


def fashion_mlp() -> tuple:
    import torch
    from torch import nn

    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)), (torch.rand(8, 784), torch.arange(8))


def lay_out_fashion_mlp(folder: Path, test_rows: int = 10_000) -> None:
    """The MLP 784-64-10 as `bundle`, with train.npz and test.npz."""
    export_once(folder / "bundle", fashion_mlp)
    for name, part, rows in ("train", "train", None), ("test", "t10k", test_rows):
        if not (folder / f"{name}.npz").exists():
            x, y = (array[:rows] for array in fashion(part))
            np.savez(folder / name, x=(x.reshape(len(x), -1).astype(np.float32) - 73) / 90, y=y)


def final_accuracy(run: Path, test: Path) -> float:
    """Of a run's model file, which a run without eval_data has not scored itself."""
    from safetensors.numpy import load_file

    from fedwatt_coordinator.algorithms import Context
    from fedwatt_coordinator.algorithms.parts import Parts
    from fedwatt_coordinator.run.evaluation import Evaluation
    from fedwatt_coordinator.task import Task

    bundle, state = Bundle.open(run / "bundle"), load_file(run / "model.safetensors")
    metrics = Parts(Context(Task(str(bundle.folder)), bundle.manifest)).metrics
    with closing(Evaluation(bundle, test, metrics, 1)) as evaluation:
        return evaluation.score([state[tensor.name] for tensor in bundle.manifest.weights])["accuracy"]


@functools.cache
def _unpacked_plans(name: str) -> list[np.ndarray]:
    from fedwatt_epos import read_folder

    with tempfile.TemporaryDirectory() as scratch, tarfile.open(real_data() / f"epos/{name}.tar.xz") as archive:
        archive.extractall(scratch, filter="data")
        return [agent.values for agent in read_folder(Path(scratch, name))]


def epos_plans(name: str, seed: int):
    """Of 1,000 agents. Gaussian ones are drawn afresh for each seed."""
    return np.random.default_rng(seed).normal(size=(1000, 16, 100)) if name == "gaussian" else _unpacked_plans(name)


def write_task(path: Path, **keys: object) -> Path:
    keys = {"bundle": "bundle", "eval_data": "test.npz"} | keys
    # The studies compare ways to train. Sending out the final model would add the same to each.
    keys["stop"] = {"deliver": "personal" in keys} | (keys.get("stop") or {})
    path.write_text(tomlkit.dumps({key: value for key, value in keys.items() if value is not None}))
    return path


def _tuned(task: Path, options: dict) -> dict:
    from fedwatt_coordinator.tuning.tuner import Options, tune

    key = hashlib.sha256(f"{task.read_text()}{options}".encode()).hexdigest()[:8]
    if not (kept := task.with_name(f"tuned-{task.stem}-{key}.json")).exists():
        kept.write_text(json.dumps(tune(task, kept.with_suffix(".toml"), Options(**options, threads=1))))
    return json.loads(kept.read_text())


def tuned_once(jobs: list[tuple[Path, dict]]) -> list[dict]:
    """What `fedwatt tune` gives for each task and its options."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as executor:
        return list(executor.map(_tuned, *zip(*jobs, strict=True)))


def by_case(rows: list[dict], cases: list[dict]) -> list[list[dict]]:
    """A sweep's rows for each of its cases, which have dotted keys."""
    return [[row for row in rows if row["settings"].items() >= case.items()] for case in cases]


def first_download(bundle: Bundle, local: LocalConfig, runtime: str = "onnx") -> list:
    return blobs_of(bundle.manifest, [*session_files(runtime, local), WEIGHTS_FILE])


class Device:
    """A trainer that has passed the known-answer test, on the files that a device would have in its cache."""

    def __init__(
        self, bundle: Bundle, local: LocalConfig, seed: int = 0, runtime: str = "onnx", threads: int = 1
    ) -> None:
        self.manifest = manifest = bundle.manifest
        self._rng, served = np.random.default_rng(seed), locations(manifest, bundle.folder)
        with tempfile.TemporaryDirectory() as cache:
            for blob, path, offset in (served[blob.sha256] for blob in first_download(bundle, local, runtime)):
                np.fromfile(path, np.uint8, blob.size_bytes, offset=offset).tofile(Path(cache, blob.sha256))
            self.trainer = RuntimeSelection(threads, runtime, "cpu").open(
                runtime, manifest, step_kind(local), lambda file: Path(cache, manifest.files[file].sha256)
            )
        self.trainer.start(read_tensors(manifest.weights, bundle.folder / WEIGHTS_FILE), local)

    def step(self, batch: list[np.ndarray]) -> None:
        noise = draw(self.manifest.train_noise, len(batch[0]), self._rng, self.manifest.length_of(batch))
        self.trainer.step(batch + noise)


def tree_cpu_s(pid: int) -> float:
    """Return the CPU time of a process and its living descendants."""
    root = psutil.Process(pid)
    return sum(sum(process.cpu_times()[:2]) for process in (root, *root.children(recursive=True)))


def print_table(header: list[str], rows: list[list[object]]) -> None:
    print(
        "",
        *(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)),
        "",
        sep="\n",
        flush=True,
    )

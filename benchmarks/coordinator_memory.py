"""The peak memory of a served coordinator, as a multiple of its model's size.

Usage: python benchmarks/coordinator_memory.py [--against COMMIT | --aggregators N] [--case NAME ...]

Each figure is the peak resident memory of a whole `fedwatt serve`, from its start to the writing of its results, less
that of the same run with a tiny model. Mapped files count. The devices are those of load.py. With --against, the
coordinator of that commit serves the same runs, and its weights must be the same. With --aggregators, each of
those has a device, and their memory does not count.
"""

import argparse
import multiprocessing
import shutil
import time
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import ROOT, export_once, print_table, work_folder
from load import Fleet, free_port, generate

from fedwatt_wire.bundle import Bundle
from fedwatt_wire.compression import encoded_bytes
from tests.support.proc_status import status_mb
from tests.support.release import python_path, unpack

DEVICES, VERSIONS = 2, 4
# The widths of each model's layers. Both have 67 MB.
MODELS = {"One tensor": [4096, 4096], "16 tensors": [1024] * 17}
TINY = [16, 16]
ADAM = {"optimizer": "adam"}
CASES = {
    "FedAvg": {},
    "Momentum": {"server": {"optimizer": "momentum"}},
    "Adam": {"server": ADAM},
    "Adam, resumed": {"server": ADAM},
    "FedAvg, eval_data": {"eval_data": "held-out.npz"},
    "FedAvg, int8 download": {"compression": {"download": "int8"}},
    "FedAvg, int8 upload": {"compression": {"upload": "int8"}},
    "FedBuff": {"server": {"mode": "async"}},
}


class Served(NamedTuple):
    peak_mb: float
    cpu_s: float  # for one version
    sha256: str  # of the last weights


def layers(widths: list[int]) -> tuple:
    import torch

    model = torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:]))
    return model, (torch.rand(4, widths[0]), torch.arange(4))


def source_of(commit: str, folder: Path) -> Path:
    """Unpack a commit, and return its root."""
    shutil.rmtree(root := folder / "against", ignore_errors=True)
    root.mkdir()
    unpack(commit, root)
    return root


def python_from(source: Path) -> list[str]:
    """Return a wrapper under which commands run the code in `source`."""
    return ["env", f"PYTHONPATH={python_path(source)}"]


def serve(fleet: Fleet, keys: dict, versions: int, aggregators: int) -> Served:
    count, options = max(DEVICES, aggregators), ["--aggregators", aggregators] if aggregators else []
    server = {"concurrency": count, "aggregation_goal": count} | keys.get("server", {})
    fleet.task(**keys | {"server": server, "stop": {"max_versions": versions, "deliver": False}})
    served, peak_mb = fleet.serve("--dashboard", f"127.0.0.1:{free_port()}", *options), 0
    served.says(f"version {versions - VERSIONS}")
    size_bytes = encoded_bytes(Bundle.open(fleet.bundle).manifest, keys.get("compression", {}).get("upload", "none"))
    devices = multiprocessing.get_context("spawn").Process(target=generate, args=(fleet.folder, count, size_bytes))
    devices.start()
    try:
        while served.poll() is None:
            with suppress(OSError):  # it has just ended
                peak_mb = status_mb(pid=served.pid) or peak_mb
            time.sleep(0.01)
    finally:
        devices.kill()
        devices.join()
    served.ends()
    assert (fleet.run / "model.onnx").exists()
    first, *_, last = fleet.rows("SELECT * FROM versions WHERE version > ? ORDER BY version", versions - VERSIONS)
    assert last["version"] == versions
    return Served(peak_mb, (last["server_cpu_s"] - first["server_cpu_s"]) / (VERSIONS - 1), last["sha256"])


def measure(folder: Path, source: Path, widths: list[int], cases: list[str], aggregators: int) -> dict[str, Served]:
    export_once(bundle := folder / f"bundle-{len(widths)}x{widths[0]}", lambda: layers(widths))
    shutil.rmtree(own := folder / "fleet", ignore_errors=True)
    own.mkdir()
    (own / "go").touch()
    results = {}
    with closing(Fleet(own, None, bundle)) as fleet:
        fleet.wrapper = python_from(source)
        fleet.operate("init", "--host", "127.0.0.1", "--port", free_port())
        fleet.operate("enroll", *(f"d{number}" for number in range(max(DEVICES, aggregators))), "--out", "keys")
        fleet.data("held-out", np.random.default_rng(0).random((64, widths[0]), np.float32), np.arange(64) % 16)
        for case in cases:
            shutil.rmtree(fleet.run, ignore_errors=True)
            results[case] = serve(fleet, CASES[case], VERSIONS, aggregators)
            if case.endswith("resumed"):
                results[case] = serve(fleet, CASES[case], 2 * VERSIONS, aggregators)
    shutil.rmtree(own)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--against", metavar="COMMIT")
    either.add_argument("--aggregators", type=int, default=0, metavar="N")
    parser.add_argument("--case", action="append", choices=CASES)
    options, folder = parser.parse_args(), work_folder("coordinator-memory")
    cases = options.case or list(CASES)
    sources = [ROOT, *([source_of(options.against, folder)] if options.against else [])]
    baselines = [measure(folder, source, TINY, cases, options.aggregators) for source in sources]
    print("With a tiny model:", ", ".join(f"{each.peak_mb:.0f}" for each in baselines[0].values()), "MB")
    for model, widths in MODELS.items():
        size_mb = 4 * sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths)) / 1e6
        results, rows = [measure(folder, source, widths, cases, options.aggregators) for source in sources], []
        for case in cases:
            runs = [each[case] for each in results]
            # FedBuff's result depends on when the updates arrive.
            assert case == "FedBuff" or len({run.sha256 for run in runs}) == 1, f"{case}: the weights differ"
            extra_mb = [run.peak_mb - tiny[case].peak_mb for run, tiny in zip(runs, baselines, strict=True)]
            multiples = [f"{each / size_mb:.1f}" for each in extra_mb]
            rows.append([case, *multiples, *(f"{runs[0].cpu_s / run.cpu_s:.2f}" for run in runs[1:])])
        against = [f"At {options.against}", "CPU time for a version / that commit's"] if options.against else []
        print_table([f"{model}, {size_mb:.0f} MB", "Peak / model", *against], rows)


if __name__ == "__main__":
    main()

"""The time and peak memory of `export` for ONNX Runtime, from the start of Python to the written bundle.

Usage: python benchmarks/export_time.py [--threads N] [MODEL ...]

A model is a name in tests/support/vision.py, such as resnet_18@224, or lstm@STEPS. Each is exported in a process of its
own, so importing PyTorch counts too. Needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

# Named here, as importing PyTorch would raise the peak memory that each child starts with.
IMAGE_MODELS = "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0", "resnet_18", "vit_tiny"
CASES = [*(f"{name}@{side_px}" for side_px in (96, 224) for name in IMAGE_MODELS), "keyword_spotter", "lstm@1000"]


def export_here(name: str) -> None:
    import torch
    from torch import nn

    from fedwatt_export import export
    from tests.support import vision
    from tests.support.blocks import Fn, classify

    if name.startswith("lstm@"):
        torch.manual_seed(0)
        layers = nn.LSTM(40, 128, 2, batch_first=True), nn.Linear(128, 5)
        model = Fn(lambda x, lstm, head: head(lstm(x)[0][:, -1]), *layers)
        built = classify(model, int(name.removeprefix("lstm@")), 40)
    else:
        built = vision.build(name)
    with tempfile.TemporaryDirectory() as folder:
        export(*built, Path(folder, "bundle"), progress=False)


def measure(name: str, threads: int | None) -> str:
    """Export a model in a new process, and return its row of the table."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    start_s = time.perf_counter()
    child = subprocess.Popen([sys.executable, __file__, "--here", name], env=environment, stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"the export of {name} failed")
    wall_s, cpu_s = time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime
    return f"| {name} | {wall_s:.1f} | {cpu_s:.1f} | {usage.ru_maxrss * 1024 / 1e6:,.0f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--threads", type=int, help="the default is PyTorch's, one for each core")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        export_here(args.here)
    else:
        print("| Model | Wall s | CPU s | Peak MB |\n|---|---|---|---|")
        for case in args.cases:
            print(measure(case, args.threads), flush=True)

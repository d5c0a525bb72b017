"""Load a run's final weights into an example's module and score it in PyTorch: python check.py EXAMPLE_FOLDER RUN"""

import runpy
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file


def main(example: Path, run: Path) -> None:
    model = runpy.run_path(str(example / "model.py"))["build"]()[0].eval()
    model.load_state_dict(load_file(run / "model.safetensors"))
    with np.load(example / "data/test.npz") as test, torch.no_grad():
        scores = torch.cat([model(x) for x in torch.from_numpy(test["x"]).split(500)]).flatten(0, -2)
        labels = torch.from_numpy(test["y"]).long().flatten()
    accuracy = (scores.argmax(1) == labels)[labels >= 0].double().mean()
    print(f"In PyTorch: accuracy {accuracy:.4f}, loss {torch.nn.functional.cross_entropy(scores, labels):.4f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""Load a run's final weights into the PyTorch module and print its test accuracy: python check.py RUN [TEST.npz]"""

import sys
from pathlib import Path

import numpy as np
import torch
from model import FedAvgCnn
from safetensors.torch import load_file


def main(run: str, test_data: str | Path = Path(__file__).parent / "data/test.npz") -> None:
    model = FedAvgCnn().eval()
    model.load_state_dict(load_file(Path(run, "model.safetensors")))
    with np.load(test_data) as test, torch.no_grad():
        predicted = torch.cat([model(images).argmax(1) for images in torch.from_numpy(test["x"]).split(500)])
        print((predicted.numpy() == test["y"]).mean())


if __name__ == "__main__":
    main(*sys.argv[1:])

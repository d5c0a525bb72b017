"""Split CIFAR-10. SOURCE is an .npz with x_train, y_train, x_test and y_test; images are 32 x 32 x 3 bytes."""

import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
import shards

if __name__ == "__main__":
    args = shards.arguments(__file__, __doc__)
    with np.load(args.source) as source:
        train, test = ((source[f"x_{p}"].transpose(0, 3, 1, 2), source[f"y_{p}"].ravel()) for p in ("train", "test"))
    shards.save(args.out, shards.dealt(*train), test)

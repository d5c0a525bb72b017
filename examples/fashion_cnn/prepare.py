"""Split Fashion-MNIST. SOURCE is the folder of its four .gz files, as Debian's dataset-fashion-mnist installs it."""

import gzip
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
import shards

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read(folder: Path, part: str) -> shards.Examples:
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


if __name__ == "__main__":
    args = shards.arguments(__file__, __doc__, DEBIAN_FOLDER)
    shards.save(args.out, shards.dealt(*read(args.source, "train")), read(args.source, "t10k"))

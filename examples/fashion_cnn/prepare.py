"""Split Fashion-MNIST into data/device-N.npz and data/test.npz."""

import argparse
import gzip
from pathlib import Path

import numpy as np

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=DEBIAN_FOLDER, help="folder with the four .gz files")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--devices", type=int, default=4)
    args = parser.parse_args()
    if not (args.source / "train-images-idx3-ubyte.gz").is_file():
        parser.error(f"no Fashion-MNIST in {args.source}; install Debian's dataset-fashion-mnist, or give --source")
    args.out.mkdir(parents=True, exist_ok=True)
    x, y = read(args.source, "t10k")
    np.savez(args.out / "test.npz", x=x, y=y)
    x, y = read(args.source, "train")
    for device in range(args.devices):
        np.savez(args.out / f"device-{device + 1}.npz", x=x[device :: args.devices], y=y[device :: args.devices])


if __name__ == "__main__":
    main()

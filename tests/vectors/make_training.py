"""Writes the vectors of compression and random numbers from the Python agent: `python -m tests.vectors.make_training`.

Both clients are tested against the files, so run this only after a deliberate change.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from fedwatt_agent.runtimes.noise import draw
from fedwatt_wire.compression import decode_parts, encode, encode_with_feedback
from fedwatt_wire.manifest import Noise, Tensor
from fedwatt_wire.tensor_bytes import pack

FOLDER = Path(__file__).parent
NOISE = [Noise("uniform", 3, 0), Noise("uniform", 2**16 + 1, 0), Noise("normal", 20_000, 0), Noise("uniform", 1, 2)]


def layout_of(described):
    """Return what the functions of compression need of a manifest."""
    tensors = {
        kind: [Tensor("", (), each["dtype"], tuple(each["shape"])) for each in described[kind]] for kind in described
    }
    return SimpleNamespace(**tensors)


def compressed(described, arrays):
    """Return the arrays' bytes in each encoding, what those decode to, and two sessions under error feedback."""
    layout, results, residual = layout_of(described), {}, []
    for encoding in "fp16", "int8":
        parts = list(encode(layout, encoding, arrays))
        results[encoding] = {
            "bytes": b"".join(parts).hex(),
            "decoded": pack(decode_parts(layout, encoding, parts)).hex(),
        }
    results["feedback"] = []
    for _ in range(2):
        parts, residual = zip(*encode_with_feedback(layout, "int8", arrays, residual), strict=True)
        results["feedback"].append({"bytes": b"".join(parts).hex(), "residual": pack(residual).hex()})
    return results


def compression_vectors():
    rng = np.random.default_rng(0)
    cases = {
        "a full block and a short one": [rng.normal(size=(2, 130)) * 10.0 ** rng.integers(-9, 1, (2, 130))],
        "ties in int8": [[127, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 126.5]],
        "ties in float16": [
            [-1, 0.5 + 2**-12, 0.5 + 3 * 2**-12, 1 - 2**-12, 2**-25, 3 * 2**-25, 2**-14 - 2**-25, -(2**-26)]
        ],
        "huge, tiny, single and empty tensors": [
            [3e38, -1e38, 1],
            [1e-40, -3e-42],
            [1e-37, 2e-38],
            -0.3,
            np.empty((0, 3)),
        ],
    }
    buffers = [np.array([0.1, -1e-30], np.float32), np.array(2**60 + 1, np.int64)]  # these lie at odd offsets
    for name, values in cases.items():
        parameters = [np.array(each, np.float32) for each in values]
        tensors = {"parameters": parameters, "buffers": buffers}
        layout = {kind: [{"dtype": a.dtype.name, "shape": a.shape} for a in arrays] for kind, arrays in tensors.items()}
        arrays = parameters + buffers
        yield {"name": name, "layout": layout, "plain": pack(arrays).hex(), **compressed(layout, arrays)}


def random_draws(seed):
    """Return what a session draws, in order. Of each random input it has the last values, which depend on the rest."""
    rng = np.random.default_rng(seed)
    draws = {"seed": seed, "uniform": rng.random(), "permutation": rng.permutation(11).tolist()}
    return draws | {"noise": [values[-3:].tolist() for values in draw(NOISE, 4, rng)]}


def write(name, cases):
    (FOLDER / name).write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")


if __name__ == "__main__":
    write("compression.json", compression_vectors())
    inputs = [vars(each) for each in NOISE]
    write("random.json", [random_draws(seed) | {"inputs": inputs} for seed in (0, 7, 2**32, 2**53, [7, 2], [2**40, 2])])

"""Holds the Python agent to the vectors of compression and random numbers, which the browser library shares."""

import io
import json

import numpy as np
import pytest

from fedwatt_wire.compression import decode
from tests.vectors.make_training import FOLDER, compressed, layout_of, random_draws


def cases(name):
    return json.loads((FOLDER / name).read_text())


@pytest.mark.parametrize("case", cases("compression.json"), ids=lambda case: case["name"])
def test_compression_gives_the_vectors_bytes(case):
    arrays = list(decode(layout_of(case["layout"]), "none", io.BytesIO(bytes.fromhex(case["plain"]))))
    assert compressed(case["layout"], arrays) == {name: case[name] for name in ("fp16", "int8", "feedback")}


@pytest.mark.parametrize("case", cases("random.json"), ids=lambda case: str(case["seed"]))
def test_numpy_still_draws_the_vectors_numbers(case):
    drawn = random_draws(case["seed"])
    assert (drawn["uniform"], drawn["permutation"]) == (case["uniform"], case["permutation"])
    np.testing.assert_allclose(drawn["noise"], case["noise"], rtol=1e-6)

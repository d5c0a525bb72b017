import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwatt_wire.compression import decode, encode, encode_with_feedback, encoded_bytes


def round_trip(manifest, encoding, arrays):
    data = b"".join(encode(manifest, encoding, arrays))
    assert len(data) == encoded_bytes(manifest, encoding)
    return list(decode(manifest, encoding, io.BytesIO(data)))


@pytest.mark.parametrize(("encoding", "error"), [("none", 0), ("fp16", 2**-11), ("int8", 0.501 / 127)])
@given(seed=st.integers(0, 999), exponent=st.integers(-30, 29))
def test_parameters_of_any_size_come_back_close_and_buffers_exact(awkward_bundle, encoding, error, seed, exponent):
    manifest, rng = awkward_bundle.manifest, np.random.default_rng(seed)
    arrays = [
        np.asarray(rng.normal(size=t.shape) * (10.0**exponent if t.dtype == "float32" else 1e9)).astype(t.dtype)
        for t in manifest.weights
    ]
    arrays[0][...] = 0
    for tensor, sent, got in zip(manifest.weights, arrays, round_trip(manifest, encoding, arrays), strict=True):
        limit = error * np.abs(sent).max() * (tensor in manifest.parameters)
        np.testing.assert_allclose(got, sent, rtol=0, atol=limit, strict=True)


def test_int8_is_nearly_a_quarter(mlp_bundle):
    assert encoded_bytes(mlp_bundle.manifest, "none") > 3.9 * encoded_bytes(mlp_bundle.manifest, "int8")


def test_error_feedback_delivers_what_rounding_would_always_lose(mlp_bundle):
    manifest = mlp_bundle.manifest
    arrays = [np.full(tensor.shape, 0.001, np.float32) for tensor in manifest.weights]
    arrays[0][0, 0] = 1
    assert round_trip(manifest, "int8", arrays)[0][0, 1] == 0
    total, carried = 0, ()
    for _ in range(100):
        sent, carried = zip(*encode_with_feedback(manifest, "int8", arrays, carried), strict=True)
        total += next(decode(manifest, "int8", io.BytesIO(b"".join(sent))))[0, 1]
    assert total == pytest.approx(0.1, abs=0.5 / 127)

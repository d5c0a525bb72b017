"""Makes cases for edge_agent/web/test/support/data_cases.js, and reads what comes of them."""

import base64
import io
from dataclasses import replace

import numpy as np

from fedwatt_wire.manifest import Column, Labels
from fedwatt_wire.schema import to_json
from tests.support.web import WEB, run_in_node

MODULE = "test/support/data_cases.js"


def _encoded(value):
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, np.ndarray):
        return {"dtype": str(value.dtype), "shape": value.shape, "data": _encoded(value.tobytes())}
    if isinstance(value, dict):
        return {key: _encoded(each) for key, each in value.items()}
    return [_encoded(each) for each in value] if isinstance(value, list) else value


def case(job, manifest=None, **given):
    return {"job": job, "manifest": manifest and to_json(manifest), **_encoded(given)}


def in_node(cases):
    return run_in_node(WEB / MODULE, cases)


def array_of(encoded):
    return np.frombuffer(base64.b64decode(encoded["data"]), encoded["dtype"]).reshape(encoded["shape"])


def assert_same_batch(encoded, expected, context=""):
    for found, wanted in zip(map(array_of, encoded), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, str(context), strict=True)


def npz_of(arrays, save=np.savez):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


def for_photos(manifest, images, dtype="float32", **changes):
    """Return the manifest of a model that takes these pictures, and tells cats, dogs and owls apart."""
    parts = {"target": Column("y", "int64", ()), "labels": Labels(3, 1), "class_names": ("cat", "dog", "owl")}
    return replace(manifest, inputs=(Column("x", dtype, images.shape),), images=images, **parts | changes)

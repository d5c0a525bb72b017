"""Compares what the browser library's runtime computes with what the Python agent's does, on made-up batches."""

import base64
from dataclasses import asdict, replace

import numpy as np

from fedwatt_agent.runtimes import selection
from fedwatt_agent.runtimes.known_answer import made_up_batch
from fedwatt_agent.runtimes.onnx import finish, session_with_constants
from fedwatt_wire.manifest import EVAL_GRAPH, graph_file, step_kind
from fedwatt_wire.messages import LocalConfig

CASES = "test/support/runtime_cases.js"
FAULTS = "test/support/runtime_faults.js"
RECIPES = LocalConfig(lr=0.01), LocalConfig(lr=0.01, momentum=0.9, weight_decay=0.01, proximal_mu=0.5)
ROWS = 6, 3, 6


def request(folders, recipes=RECIPES, **options):
    """Return the argument of `CASES`. `options` are those of `Runtime.load`."""
    recipes = [{"kind": step_kind(local), "local": asdict(local)} for local in recipes]
    return {"folders": list(map(str, folders)), "recipes": recipes, "rows": ROWS, "options": options}


def fault_request(name, folder, local=RECIPES[1], options=None, **more):
    """Return the argument of `FAULTS`."""
    recipe = {"kind": step_kind(local), "local": asdict(local), "rows": ROWS}
    return {"name": name, "folder": str(folder), "options": options or {}, **recipe, **more}


def decoded(array):
    return np.frombuffer(base64.b64decode(array["base64"]), array["dtype"]).reshape(array["shape"])


def _seed(manifest, kind):
    return manifest.known_answers[kind].seed if kind in manifest.known_answers else 0


def assert_same_training(bundle, local, result, tolerance=1e-4):
    """The `tolerance` is absolute for weights, and relative for losses."""
    manifest, kind = bundle.manifest, step_kind(local)
    trainer = selection.load("onnx", "cpu", bundle.folder / graph_file("onnx", kind), manifest, bundle.frozen(), 1)
    trainer.start(bundle.initial_weights(), local)
    batches = (made_up_batch(manifest, rows, _seed(manifest, kind) + 2 * step) for step, rows in enumerate(ROWS))
    losses = [trainer.step(batch) for batch in batches]
    np.testing.assert_allclose(np.array(result["losses"], float), losses, rtol=tolerance, atol=1e-6)
    for tensor, ours, native in zip(manifest.weights, result["weights"], trainer.weights(), strict=True):
        np.testing.assert_allclose(decoded(ours), native, tolerance, tolerance, err_msg=tensor.name, strict=True)


def _native_outputs(bundle, file):
    manifest = bundle.manifest
    as_scored = replace(manifest, train_noise=manifest.eval_noise, accumulation=None)
    batch = made_up_batch(as_scored, ROWS[0], _seed(manifest, "sgd"))
    arrays = {"d": batch, "w": bundle.initial_weights(), "f": bundle.frozen()}
    feeds = {f"{letter}{at}": array for letter, each in arrays.items() for at, array in enumerate(each)}
    session, _ = session_with_constants(bundle.folder / file, {}, 1, "cpu")
    outputs = session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})
    return {value.name: output for value, output in zip(session.get_outputs(), outputs, strict=True)}


def assert_same(bundle, result, recipes=RECIPES, tolerance=1e-4):
    """Check one bundle's result of `CASES`: training with each recipe, scoring and prediction."""
    assert "error" not in result, result["error"]
    for local, trained in zip(recipes, result["trained"], strict=True):
        assert_same_training(bundle, local, trained, tolerance)
    native = {file: _native_outputs(bundle, file) for file in result["inferred"].keys() - {"finish"}}
    if scoring := bundle.manifest.scoring:
        native["finish"] = finish(scoring, [native[EVAL_GRAPH][f"p{at}"] for at in range(len(scoring.parts))])
    for file, outputs in native.items():
        assert result["inferred"][file].keys() == outputs.keys()
        for name, expected in outputs.items():
            ours = decoded(result["inferred"][file][name]).astype(float)
            np.testing.assert_allclose(ours, expected, tolerance, tolerance, err_msg=f"{name} of {file}")

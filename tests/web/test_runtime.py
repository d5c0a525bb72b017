"""The browser library's runtime on WebAssembly, under Node, against the Python agent's."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from fedwatt_agent.runtimes import known_answer, selection
from fedwatt_export import export
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.messages import LocalConfig
from tests.support import web_parity, zoo
from tests.support.blocks import Fn
from tests.support.web import WEB, run_in_node
from tests.support.web_parity import CASES, FAULTS, RECIPES, decoded, fault_request

pytestmark = pytest.mark.slow

# The attention layers' graphs take long to load, and the transformer has the same operators.
NAMES = [*(name for name in zoo.NAMES if name != "attention"), "frozen_base_int8"]


def run_case(name, bundle, **more):
    return run_in_node(WEB / FAULTS, fault_request(name, bundle.folder, **more))


def test_every_model_trains_scores_and_predicts_as_on_the_native_runtime(exported, subtests):
    bundles = list(map(exported, NAMES))
    assert any(bundle.manifest.prefix for bundle in bundles)
    results = run_in_node(WEB / CASES, web_parity.request(bundle.folder for bundle in bundles))
    for name, bundle, result in zip(NAMES, bundles, results, strict=True):
        with subtests.test(name):
            # Rounding to int8 makes any two machines differ.
            web_parity.assert_same(bundle, result, tolerance=0.02 if bundle.manifest.quantization else 1e-4)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "tensor operations"])  # which asks for float64
def test_a_graph_has_no_type_that_the_webgpu_build_lacks(exported, name):
    for file in exported(name).folder.glob("*.onnx"):
        graph = onnx.shape_inference.infer_shapes(onnx.load(file, load_external_data=False)).graph
        graphs = [graph, *(each.g for node in graph.node for each in node.attribute if each.name == "body")]
        types = {value.type.tensor_type.elem_type for each in graphs for value in (*each.input, *each.value_info)}
        types |= {constant.data_type for each in graphs for constant in each.initializer}
        assert not types & {onnx.TensorProto.DOUBLE, onnx.TensorProto.INT16}, file.name


@pytest.mark.parametrize("name", ["awkward", "several_inputs", "transformer", "cifar_cnn"])
def test_the_known_answer_case_is_the_python_agents(exported, name):
    bundle = exported(name)
    manifest, known = bundle.manifest, bundle.manifest.known_answers["momentum"]
    result = run_case("madeUp", bundle)
    ours = [*result["batches"][0], *result["batches"][1], *result["weights"]]
    batches = [array for seed in (0, 1) for array in known_answer.made_up_batch(manifest, 4, seed)]
    for given, expected in zip(ours, [*batches, *known_answer.made_up_weights(manifest, known)], strict=True):
        np.testing.assert_array_equal(decoded(given), expected, strict=True)
    largest_change = max(sketch[1] for sketch in known.sketches)
    np.testing.assert_allclose(result["answer"]["sketches"], known.sketches, 1e-3, 1e-2 * largest_change)


def test_a_wrong_answer_is_refused(mlp_bundle):
    error = run_case("wrongAnswer", mlp_bundle)
    assert error["kind"] == "UnusableError"
    assert f"gets the update of {mlp_bundle.manifest.parameters[0].name} wrong" in error["detail"]


def test_descents_are_the_change_of_a_plain_step_at_rate_one(awkward_bundle):
    manifest, weights = awkward_bundle.manifest, awkward_bundle.initial_weights()
    result = run_case("descents", awkward_bundle)
    trainer = selection.load(
        "onnx", "cpu", awkward_bundle.folder / "train_sgd.onnx", manifest, awkward_bundle.frozen(), 1
    )
    trainer.start(weights, LocalConfig(lr=1.0))
    loss = trainer.step(known_answer.made_up_batch(manifest, 6, manifest.known_answers["momentum"].seed))
    assert result["loss"] == pytest.approx(loss, rel=1e-5)
    stepped = [old + decoded(descent) for old, descent in zip(weights, result["descents"], strict=False)]
    for ours, native in zip([*stepped, *map(decoded, result["buffers"])], trainer.weights(), strict=True):
        np.testing.assert_allclose(ours, native, atol=1e-5)


def test_an_index_out_of_range_is_a_plain_error_that_loses_no_state(tmp_path):
    torch.manual_seed(0)
    model = Fn(lambda x, table: table((x * 5).long()).mean(1), nn.Embedding(5, 3))
    export(model, (torch.rand(8, 4), torch.arange(8) % 3), tmp_path / "bundle", runtimes=["onnx"])
    bundle = Bundle.open(tmp_path / "bundle")
    result = run_case("badIndex", bundle)
    assert result["error"]["kind"] == "CheckError"
    assert result["error"]["message"].endswith("got an index outside 0 to 4; correct those rows")
    assert result["error"]["detail"] == "the model cannot run on this device's data"
    web_parity.assert_same_training(bundle, RECIPES[1], result)


def test_sessions_leak_no_memory(exported):
    heap_bytes = run_case("memory", exported("consumer_mlp"))["heapBytes"]
    assert heap_bytes[-1] == heap_bytes[3]


def test_graphs_share_one_copy_of_the_frozen_tensors(exported):
    bundle = exported("frozen_base")
    result = run_case("memory", bundle)
    assert 0 < max(result["frozenCopies"]) <= len(bundle.manifest.frozen)
    assert result["left"] == 0

"""The browser's engine, in Chromium, against the Python agent's worker. Both draw the same batches from a seed."""

import io
import json
import shutil
from dataclasses import asdict, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from fedwatt_agent.data import hold_out
from fedwatt_agent.prediction.predictor import Predictor
from fedwatt_coordinator.service.summary import BROWSER_CAPABILITIES
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.compression import as_received, decode
from fedwatt_wire.messages import Compression, LocalConfig, Personalisation
from fedwatt_wire.privacy import Masking, Mechanism, Terms
from tests.support.browser import Browser
from tests.support.samples import blobs
from tests.support.twins import Twins, call_in_page
from tests.support.web import Site

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
STATISTICS = ("class_counts", "errors")
PRIVATE = Terms(0.5, Mechanism(1.0, 10, 1, 1))
ADAMW = {"optimizer": "adamw", "lr": 0.003, "eps": 1e-4}  # a tiny eps would blow the rounding of a gradient of 0 up


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(devices=tmp_path_factory.getbasetemp()) as site:
        yield site


@pytest.fixture(scope="module")
def page(site, tmp_path_factory):
    if not Browser.is_installed():
        pytest.skip("needs Chromium and its driver")
    browser = Browser(tmp_path_factory.mktemp("profile"))
    browser.driver.set_script_timeout(300)
    browser.open(site.url)
    yield browser
    browser.close()


@pytest.fixture
def twins(page, tmp_path_factory):
    return lambda *args, **options: Twins(page, tmp_path_factory.mktemp("device"), *args, **options)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """A CNN with a frozen prefix and dropout, and its rows."""
    from fedwatt_export import export
    from tests.support.photos import backbone_model

    folder = tmp_path_factory.mktemp("backbone") / "bundle"
    export(*backbone_model(), folder, runtimes=["onnx"])
    return Bundle.open(folder), [np.random.default_rng(0).random((40, 3, 24, 24), np.float32), np.arange(40) % 3]


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    """A BERT with LoRA and dropout that takes any length, and rows of many lengths."""
    from fedwatt_export import export
    from tests.support.pretrained import POSITIONS, VOCABULARY, tiny, with_lora

    folder = tmp_path_factory.mktemp("lora") / "bundle"
    export(with_lora(tiny("bert"), init_lora_weights=False), None, folder, runtimes=["onnx"])
    bundle, rng = Bundle.open(folder), np.random.default_rng(0)
    mask = (np.arange(POSITIONS) < rng.integers(3, POSITIONS + 1, (80, 1))).astype(np.int64)
    by_name = {"input_ids": rng.integers(4, VOCABULARY, mask.shape) * mask, "attention_mask": mask}
    return bundle, [*(by_name.get(column.name, 0 * mask) for column in bundle.manifest.inputs), np.arange(80) % 3]


def example_rows(name):
    """Return the example batch of a model of the zoo, twice over."""
    from torch.utils._pytree import tree_leaves

    from tests.support.zoo import build

    return [np.concatenate([tensor.numpy()] * 2) for tensor in tree_leaves(build(name.removesuffix("_int8"))[1])]


def values_of(manifest, encoding, data):
    return np.concatenate([array.ravel() for array in decode(manifest, encoding, io.BytesIO(data))])


def flat(value, path=""):
    """Return the leaves of nested dicts and lists by their paths."""
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, item in items for name, leaf in flat(item, f"{path}/{key}").items()}


def assert_close(got, wanted, tolerance):
    """Compare nested values, of which only floats may differ."""
    near = partial(pytest.approx, rel=tolerance, abs=tolerance)
    assert flat(got) == {path: near(leaf) if isinstance(leaf, float) else leaf for path, leaf in flat(wanted).items()}


def assert_same(device, assign, tolerance=TOLERANCE):
    """Run a session on both twins, compare all that they give, and return the browser's update."""
    expected, update = device.in_python(assign), device.in_browser(assign)
    assert len(update.delta) == len(expected.delta)
    if expected.delta:
        got, wanted = (values_of(device.shared(assign), assign.compression.upload, u.delta) for u in (update, expected))
        assert np.abs(wanted).max() > 10 * tolerance, "the update is too small to show anything"
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)
    assert (update.model is None) == (expected.model is None)
    if expected.model:
        got, wanted = (values_of(device.manifest, "none", each.model) for each in (update, expected))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)
    if not assign.privacy:
        names = ("score", "personal") if assign.final else ("score", "examples", "steps", "loss", "rows")
        assert_close(*({name: asdict(each.offer)[name] for name in names} for each in (update, expected)), tolerance)
    return update


def failure(device, assign):
    return device.call("session", assign)["error"]


@pytest.mark.parametrize(
    "recipe",
    [
        {},
        {"epochs": 2, "batch_size": 7, "momentum": 0.9, "weight_decay": 0.01, "lr": 0.01},
        {"steps": 9, "batch_size": 16, "proximal_mu": 0.5},
        {"steps": 3, "batch_size": 1000, "proximal_mu": 0.5, "momentum": 0.5},
        {"steps": 6, "clip_norm": 0.2, "momentum": 0.9, "weight_decay": 0.01, "proximal_mu": 0.3},
        {"steps": 6, "weight_decay": 0.1, **ADAMW},
        {"steps": 6, "beta1": 0.0, "beta2": 0.9, "clip_norm": 0.2, "proximal_mu": 0.3, **ADAMW},
    ],
    ids=lambda recipe: "-".join(recipe),
)
def test_each_optimiser_gives_pythons_update(twins, awkward_bundle, recipe):
    device = twins(awkward_bundle, blobs(71, 0))  # the last batch of 7 would have one row, too few for BatchNorm
    update = assert_same(device, device.assign(recipe))
    assert update.answer["usage"]["runtime"] == "web/wasm" and update.answer["reports"][-1]["fraction"] == 1


@pytest.mark.parametrize("name", ["next_word", "transformer", "losses", "missing_targets", "several_inputs"])
def test_other_models_train_score_and_predict_as_in_python(twins, exported, name):
    device = twins(exported(name), example_rows(name), min_rows=2)
    assign = device.assign({"steps": 3, "batch_size": 6, "momentum": 0.5, "holdout": 0.4}, statistics=STATISTICS)
    assert assert_same(device, assign).offer.score.from_parts
    assert_predicts_the_same(device, assign)


@pytest.mark.parametrize("name", ["contrastive", "largest_error", "smoothed_binary_labels"])
def test_a_loss_that_is_no_mean_of_batches_is_scored_as_in_python(twins, tmp_path, name):
    from fedwatt_export import export
    from tests.support import losses

    case = losses.build(name)
    bundle = export(case.model, case.example(), tmp_path / "bundle", case.loss, runtimes=["onnx"]).bundle
    device = twins(bundle, (case.x.numpy(), case.y.numpy()))
    update = assert_same(device, device.assign({"holdout": 0.6}, only_scores=True, statistics=STATISTICS))
    assert update.offer.score.count > 128, "the rows must fill more than one batch"


def assert_predicts_the_same(device, assign, weights=None):
    weights = weights or as_received(device.manifest, assign.compression.download, device.bundle.initial_weights())
    predictor = Predictor(device.manifest, weights, device.bundle.folder.joinpath)
    expected = json.loads(json.dumps(predictor.predictions(device.folder / "data.npz")))
    assert_close(device.call("predict", assign), expected, TOLERANCE)


def test_a_bundle_with_int8_weights_trains(twins, exported):
    device = twins(exported("frozen_base_int8"), example_rows("frozen_base"))
    assert_same(device, device.assign({"steps": 3, "lr": 0.5}), tolerance=1e-3)  # an activation may round the other way


def test_a_transformer_with_lora_trains_on_rows_of_any_length(twins, lora):
    device = twins(*lora)
    assert device.manifest.max_length and device.manifest.train_noise
    assign = device.assign({"batch_size": 24, "holdout": 0.3, **ADAMW}, statistics=STATISTICS)
    assert_same(device, assign)
    assert_predicts_the_same(device, assign)


@pytest.mark.parametrize("recipe", [{}, {"clip_norm": 0.5, **ADAMW}], ids=["sgd", "adamw"])
def test_micro_batches_give_the_whole_batchs_update(twins, lora, recipe):
    whole_batch_bytes = 64 * lora[0].manifest.train_bytes["sgd"].per_example
    device = twins(*lora, memory_bytes=whole_batch_bytes // 3)
    assert_same(device, device.assign({"batch_size": 64, "steps": 2, **recipe}))


def test_a_step_that_cannot_fit_is_declined_before_the_download(twins, awkward_bundle):
    device = twins(awkward_bundle, blobs(100, 0), min_rows=100, memory_bytes=60_000)
    error = failure(device, device.assign({"batch_size": 100}))
    assert error["kind"] == "declined" and not error["isScreened"]
    advised = int(error["detail"].partition("set local.batch_size to ")[2].split()[0])
    assert device.in_browser(device.assign({"batch_size": advised, "epochs": 3})).offer.examples == 100


def test_rows_that_are_too_long_for_the_memory_are_declined_with_a_length_that_fits(twins, lora):
    bundle, arrays = lora
    device = twins(bundle, arrays, memory_bytes=bundle.manifest.train_bytes["sgd"].of(1, 1))
    detail = failure(device, device.assign({"batch_size": 8}))["detail"]
    length = int(detail.partition("--max-length ")[2].split()[0])
    assert length < bundle.manifest.max_length
    device.set_data([array[:, :length] if array.ndim > 1 else array for array in arrays])
    assert_same(device, device.assign({"batch_size": 8}))


def test_a_frozen_prefix_runs_once_for_each_row_and_its_mirror_image(twins, backbone):
    bundle, (x, y) = backbone
    device = twins(bundle, (x[:30], y[:30]))

    def prefix_rows(**recipe):
        return assert_same(device, device.assign({"batch_size": 8, **recipe})).answer["usage"]["prefix_rows"]

    assert [prefix_rows(epochs=2), prefix_rows(holdout=0.3, momentum=0.9)] == [30, 0]
    assert prefix_rows(flip=True, epochs=20, lr=0.01) == 30
    assert prefix_rows(crop=0.3, flip=True) == 30
    device.set_data((x[:9:-1], y[:9:-1]))  # ten rows go, ten come, and the order changes
    assert prefix_rows() == 10
    device.set_data((x, y))
    assert prefix_rows() == 10, "the features of rows that were removed must be gone"
    assert_predicts_the_same(device, device.assign())


def test_photos_are_followed_as_they_change_and_their_owner_hears_of_those_left_out(twins, backbone):
    from tests.support.photos import picture

    device = twins(*backbone)
    (device.folder / "junk").write_text("no photo")
    for seed in range(10):
        picture(seed).save(device.folder / f"{seed}.png")
    photos, assign = [(f"{seed}.png", seed % 3) for seed in range(10)], device.assign()
    relabelled = [(name, 0) for name, _ in photos]
    first, again, other, short = (
        device.call("session", assign, photos=each)
        for each in ([("junk", 0), *photos], photos, relabelled, [*photos[:7], ("junk", 1), ("junk", 2)])
    )
    assert first["notes"] == ["Photo 1 is left out. The file is not a photo. Pick a JPEG, PNG or WebP file."]
    assert first["offer"]["rows"] == 10 and again["notes"] == []
    assert first["delta"] == again["delta"] != other["delta"]
    assert [each["usage"]["prefix_rows"] for each in (first, again, other)] == [10, 0, 0]
    assert "at least 8" in short["error"]["message"] and "Photo 8 and 1 more are left out" in short["error"]["message"]
    assert "hoto" not in short["error"]["detail"]
    assert len(device.call("predict", assign, photos=photos)) == 10


@pytest.mark.parametrize("upload, download", [("fp16", "int8"), ("int8", "fp16")])
def test_compression_and_error_feedback_give_pythons_update(twins, awkward_bundle, upload, download):
    device, compression = twins(awkward_bundle, blobs(60, 0)), Compression(upload, download)
    first = device.assign({"lr": 0.02}, compression=compression)
    assert_same(device, first)
    second = device.assign({"lr": 0.02}, compression=compression, residual_of=first.session)
    with_residual = assert_same(device, second)
    assert (device.in_browser(replace(second, residual_of=None)).delta != with_residual.delta) == (upload == "int8")
    assert_predicts_the_same(device, second)


def edited(bundle, folder, **changes):
    """Return a copy of a bundle whose manifest has these fields changed."""
    shutil.copytree(bundle.folder, folder)
    (folder / "manifest.json").write_text(json.dumps(json.loads((folder / "manifest.json").read_text()) | changes))
    return Bundle.open(folder)


@pytest.mark.parametrize("name", ["mlp", "transformer", "missing_targets"])
def test_a_bundle_without_scoring_is_scored_as_in_python(twins, exported, tmp_path, name):
    old = edited(exported(name), tmp_path / "old", format=1, scoring=None, eval_bytes=None, frozen_hashes=[])
    device = twins(old, [np.concatenate([array] * 15) for array in example_rows(name)])
    update = assert_same(device, device.assign({"holdout": 0.7}, only_scores=True, statistics=STATISTICS))
    assert update.delta == b"" and update.offer.score.count > 128 and not update.offer.score.from_parts


def test_more_rows_than_a_loss_takes_at_once_are_scored_in_groups(twins, mlp_bundle, tmp_path):
    scoring = json.loads((mlp_bundle.folder / "manifest.json").read_text())["scoring"] | {"max_rows": 20}
    device = twins(edited(mlp_bundle, tmp_path / "small", scoring=scoring), blobs(150, 0))
    assert assert_same(device, device.assign({"holdout": 0.5}, only_scores=True)).offer.score.parts is None


def test_the_row_floor_holds(twins, mlp_bundle):
    x, y = blobs(40, 0)
    device = twins(mlp_bundle, (x, y))
    error = failure(device, device.assign({"batch_size": 2, "steps": 3}))
    assert error["kind"] == "declined" and not error["isScreened"]
    assert assert_same(device, device.assign({"holdout": 0.1})).offer.score is None
    device.set_data((x[:7], y[:7]))
    assert failure(device, device.assign({"epochs": 50}))["kind"] == "declined"

    # There are enough labels, but this session's batch does not hold them all.
    device.set_data((x, np.where(np.arange(40) < 8, y, -100)))
    answer = device.call("session", device.assign({"batch_size": 20, "steps": 1}))
    assert answer["error"]["kind"] == "declined" and answer["reports"][-1]["usage"]["steps"] == 1
    assert all(report["usage"]["loss"] is None for report in answer["reports"])


def test_a_failure_does_not_quote_the_data_to_the_coordinator(twins, mlp_bundle):
    x, y = blobs(40, 0)
    device = twins(mlp_bundle, (x, y + 7654))
    error = failure(device, device.assign())
    assert error["kind"] == "data" and "765" in error["message"] and "765" not in error["detail"]
    device.set_data((x, y))
    assert "diverged" in failure(device, device.assign({"lr": 1e9, "epochs": 20}))["detail"]


def assert_says_nothing_of_the_data(update):
    assert update.answer["offer"] == {}
    for each in update.answer, *update.answer["reports"]:
        assert each["usage"].keys() == {"stepping_s", "runtime"}


def test_a_private_update_is_clipped_and_comes_with_no_figures(twins, mlp_bundle, backbone):
    for device in twins(mlp_bundle, blobs(11, 0)), twins(*backbone):  # 11 rows are repeated to fill a batch
        update = assert_same(device, device.assign({"steps": 8, "lr": 0.3}, privacy=replace(PRIVATE, clip_norm=0.1)))
        assert 0.0999 < np.linalg.norm(values_of(device.manifest, "none", update.delta).astype(float)) <= 0.1
        assert_says_nothing_of_the_data(update)


def test_under_differential_privacy_a_failure_takes_every_step_and_sends_zeros(twins, mlp_bundle):
    device, personal = twins(mlp_bundle, blobs(40, 0)), Personalisation(local=(5,))
    update = device.in_browser(device.assign({"steps": 30, "lr": 1e9}, privacy=PRIVATE, personal=personal))
    assert update.delta == bytes(len(update.delta)) != b"" and update.answer["local"] is None
    assert update.answer["reports"][-1]["steps"] == 30 and "diverged" in update.answer["notes"][0]
    assert_says_nothing_of_the_data(update)


def test_under_privacy_too_little_data_looks_like_wrong_data(twins, mlp_bundle):
    x, y = blobs(40, 0)
    devices = [twins(mlp_bundle, data) for data in ((x[:5], y[:5]), (x, y + 7), (x[:, 1:], y))]
    assert len({failure(device, device.assign({"steps": 3}, privacy=PRIVATE))["detail"] for device in devices}) == 1


def test_terms_that_a_browser_cannot_keep_are_refused(twins, mlp_bundle, awkward_bundle):
    masking = Masking((f"k:{'ab' * 32}",), 2, 5, 1000)
    device, with_buffers = twins(mlp_bundle, blobs(40, 0)), twins(awkward_bundle, blobs(40, 0))
    for twin, recipe, fields, cause in [
        (device, {"steps": 3}, {"privacy": replace(PRIVATE, masking=masking)}, "privacy.masking"),
        (device, {"steps": 3}, {"transforms": ("Noise",)}, "transform.Noise"),
        (device, {"epochs": 3}, {"privacy": PRIVATE}, "epochs"),
        (device, {"steps": 3, "holdout": 0.3}, {"privacy": PRIVATE}, "holding rows out"),
        (with_buffers, {"steps": 3}, {"privacy": PRIVATE}, "buffers"),
    ]:
        assign = twin.assign(recipe, **fields)
        assert cause in failure(twin, assign)["detail"]
        assert cause in twin.call("withoutScreening", assign, "engine_faults.js")


def delivery(device, local=(), holdout=0.3, only_if_untrained=False, fields=None, **recipe):
    recipe |= {"holdout": holdout}
    personal = Personalisation(local, LocalConfig(**recipe), only_if_untrained, uses_data=True)
    return device.assign(recipe, final="f-1", only_scores=True, personal=personal, **fields or {})


def test_local_tensors_stay_on_the_device_and_go_into_its_model(twins, awkward_bundle):
    device, manifest = twins(awkward_bundle, blobs(90, 0)), awkward_bundle.manifest
    local = tuple(at for at, tensor in enumerate(manifest.weights) if tensor.name.startswith(("norm", "head")))
    plain = device.assign(final="f-0", only_scores=True, personal=Personalisation(local))
    assert "local tensors" in failure(device, plain)["detail"]
    for _ in range(2):
        assign = device.assign({"holdout": 0.3, "epochs": 2}, personal=Personalisation(local))
        assert len(assert_same(device, assign).delta) < assign.weights.size_bytes
    model = assert_same(device, plain).model
    assert_predicts_the_same(device, assign, list(decode(manifest, "none", io.BytesIO(model))))
    assert assert_same(device, delivery(device, local)).offer.personal.fine_tuned
    assert assert_same(device, delivery(device, local, only_if_untrained=True)).offer.personal.fine_tuned is None


def test_fine_tuning_is_undone_if_it_does_harm(twins, mlp_bundle):
    x, y = blobs(90, 0)
    device = twins(mlp_bundle, (x, y))
    assert assert_same(device, device.assign(final="f", only_scores=True)).model is None
    assert assert_same(device, delivery(device, epochs=3)).model
    assert assert_same(device, delivery(device, lr=1e9, epochs=5)).offer.personal.undone == "diverged"
    assert assert_same(device, delivery(device, batch_size=2, steps=2)).offer.personal.as_received is None
    private = assert_same(device, delivery(device, holdout=0, steps=3, fields={"privacy": PRIVATE}))
    assert_says_nothing_of_the_data(private)
    _, held_out = hold_out(SimpleNamespace(size=len(y)), 0.3, 1)
    y[held_out.rows] = (y[held_out.rows] + 1) % 4
    device.set_data((x, y))
    assert assert_same(device, delivery(device, epochs=15)).offer.personal.undone == "worse"


def test_a_device_without_the_memory_to_fine_tune_keeps_the_model(twins, awkward_bundle):
    device = twins(awkward_bundle, blobs(900, 0), memory_bytes=60_000)
    scores = device.in_browser(delivery(device, batch_size=500)).offer.personal
    assert scores.lacks_memory and scores.as_received


@pytest.mark.parametrize("fault", ["cancel", "close", "crash", "hang"])
def test_the_session_after_a_fault_works(twins, mlp_bundle, fault):
    device = twins(mlp_bundle, blobs(40, 0))
    outcome = device.call(fault, device.assign({"steps": 10**9}), "engine_faults.js")
    assert outcome == {
        "error": "crashed" if fault == "crash" else "AbortError",
        "nextSteps": 2,
        "workers": 1 if fault == "cancel" else 2,
    }


def test_a_runtime_that_did_not_arrive_is_fetched_again(twins, site, mlp_bundle):
    device = twins(mlp_bundle, blobs(40, 0), memory_bytes=10**8)
    site.broken.add("/vendor/ort-wasm-simd-threaded.wasm")
    device.browser.driver.execute_cdp_cmd("Network.clearBrowserCache", {})
    assert failure(device, device.assign())["kind"] == "unavailable"
    site.broken.clear()
    assert_same(device, device.assign())


def test_after_a_failed_allocation_the_next_session_plans_for_less(twins, mlp_bundle):
    device = twins(mlp_bundle, blobs(40, 0), memory_bytes=10**8)
    assign = device.assign({"steps": 10**9})
    assert device.call("limitsAroundFailedAllocation", assign, "engine_faults.js") == [10**8, 6 * 10**7]


def test_the_coordinator_knows_the_capabilities_that_a_browser_states(page):
    assert set(call_in_page(page, "engine_faults.js", "capabilities", None)) == set(BROWSER_CAPABILITIES)

"""The browser library's runtime in a worker of Chromium and Firefox: WebGPU, its fallbacks, threads and downloads."""

import gzip
import os
from contextlib import closing

import pytest
import torch
from torch import nn

from fedwatt_coordinator.gateway import vendor
from fedwatt_export import export
from fedwatt_wire.bundle import Bundle
from tests.support import web_parity
from tests.support.blocks import Fn
from tests.support.browser import Browser, Firefox
from tests.support.web import WEB, Site
from tests.support.web_parity import CASES, FAULTS, RECIPES, fault_request

pytestmark = pytest.mark.slow

SOFTWARE_GPU = {"gpu": "any"}
PLAIN, WITH_WEBGPU = "ort-wasm-simd-threaded.wasm", "ort-wasm-simd-threaded.jspi.wasm"


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    if not Browser.is_installed():
        pytest.skip("chromium and chromedriver are not installed")
    with closing(Browser(tmp_path_factory.mktemp("profile"), has_webgpu=True)) as opened:
        yield opened


def binaries(site):
    return [path.removeprefix("/vendor/") for path, _ in site.requests if path.endswith(".wasm")]


def check_training(browser, site, bundle, label, recipes=RECIPES, **options):
    request = web_parity.request(["/bundle"], recipes, **options)
    [result] = site.run(browser, f"/web/{CASES}", request, in_worker=True)
    web_parity.assert_same(bundle, result, recipes)
    assert {each["label"] for each in result["trained"]} == {label}, result["gpuFailure"]


def run_case(browser, bundle, name, options, is_isolated=True, **more):
    """Check that the case trains as the native runtime does, and return its result and the binaries downloaded."""
    with Site(is_isolated, bundle=bundle.folder) as site:
        result = site.run(browser, f"/web/{FAULTS}", fault_request(name, "/bundle", options=options, **more), True)
    web_parity.assert_same_training(bundle, RECIPES[1], result)
    return result, binaries(site)


@pytest.mark.parametrize(("name", "recipes"), [("awkward", RECIPES), ("log_mel", RECIPES[:1])], ids=["state", "prefix"])
def test_webgpu_trains_as_the_native_runtime_does(chromium, exported, name, recipes):
    with Site(bundle=exported(name).folder) as site:
        check_training(chromium, site, exported(name), "web/webgpu", recipes, **SOFTWARE_GPU)
    assert binaries(site) == [WITH_WEBGPU]


@pytest.mark.parametrize("mid_step", [False, True], ids=["between steps", "within a step"])
def test_a_session_whose_gpu_is_lost_starts_again_on_the_cpu(chromium, mlp_bundle, mid_step):
    result, downloaded = run_case(chromium, mlp_bundle, "lostGpu", SOFTWARE_GPU, midStep=mid_step)
    assert result["labels"] == ["web/webgpu", "web/wasm", "web/wasm", "web/wasm"]
    assert downloaded == [WITH_WEBGPU]


@pytest.mark.parametrize(("name", "cause"), [("refusingGpu", "ONNX Runtime crashed"), ("wrongGpu", "known-answer")])
def test_a_faulty_gpu_is_passed_over_without_a_second_download(chromium, mlp_bundle, name, cause):
    result, downloaded = run_case(chromium, mlp_bundle, name, SOFTWARE_GPU)
    assert result["label"] == "web/wasm"
    assert cause in result["gpuFailure"]
    assert downloaded == [WITH_WEBGPU]


def test_a_model_with_float64_takes_the_plain_build_even_with_a_gpu(chromium, tmp_path):
    torch.manual_seed(0)
    model = Fn(lambda x, layer: layer(x.double().square().float()), nn.Linear(4, 3))
    export(model, (torch.rand(8, 4), torch.arange(8) % 3), tmp_path / "bundle", runtimes=["onnx"])
    with Site(bundle=tmp_path / "bundle") as site:
        check_training(chromium, site, Bundle.open(tmp_path / "bundle"), "web/wasm", **SOFTWARE_GPU)
    assert binaries(site) == [PLAIN]


def test_by_default_a_software_gpu_is_not_used_and_a_second_visit_downloads_no_runtime(chromium, mlp_bundle):
    with Site(bundle=mlp_bundle.folder) as site:
        check_training(chromium, site, mlp_bundle, "web/wasm")
        assert binaries(site) == [PLAIN]
        site.requests.clear()
        check_training(chromium, site, mlp_bundle, "web/wasm")
    assert not [path for path, _ in site.requests if path.startswith("/vendor/")]


@pytest.mark.parametrize("binary", [PLAIN, WITH_WEBGPU])
def test_all_that_a_first_visit_can_download_is_within_5_mb(binary):
    with Site() as site:
        names = binary, binary.replace(".wasm", ".mjs"), vendor.MQTT_MODULE
        third_party = sum(vendor.compressed(site.folders["vendor"] / name).stat().st_size for name in names)
    own = (path for folder in ("src", "page") for path in (WEB / folder).rglob("*") if path.is_file())
    assert third_party + sum(len(gzip.compress(path.read_bytes())) for path in own) <= 5_000_000


@pytest.mark.parametrize("is_isolated", [True, False])
def test_threads_are_used_only_where_the_page_may_share_memory(chromium, exported, is_isolated):
    result, _ = run_case(chromium, exported("resnet"), "threads", {"threads": 2}, is_isolated)
    assert result["threads"] == (min(2, len(os.sched_getaffinity(0))) if is_isolated else 1)


def test_a_failed_download_of_the_runtime_can_be_tried_again(chromium, mlp_bundle):
    result, _ = run_case(chromium, mlp_bundle, "offlineAtFirst", {})
    assert result["error"]["kind"] == "LoadError"
    assert "check the connection" in result["error"]["message"]


def test_firefox_trains_as_the_native_runtime_does(tmp_path, exported):
    if not Firefox.program():
        pytest.skip("firefox is not installed")
    bundle = exported("resnet")
    with Site(bundle=bundle.folder) as site, closing(Firefox(tmp_path)) as firefox:
        check_training(firefox, site, bundle, "web/wasm", threads=2)

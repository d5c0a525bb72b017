import fcntl
import gc
import logging
import os
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from fedwatt_wire.bundle import Bundle
from tests.support.brokers import Mosquitto
from tests.support.browser import Browser
from tests.support.fleet import Fleet
from tests.support.lab import Lab
from tests.support.samples import EXAMPLES

# Tests run side by side, and PyTorch's idle threads would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(100_000)  # or the collector takes an eighth of each export
# pytest would attach its handlers to this logger, and PyTorch would then record a stack for every traced tensor.
logging.getLogger("torch.__trace").addHandler = lambda handler: None
os.environ["FEDWATT_REQUIRE"] = "none"  # or agents on a laptop would wait for it to be left alone
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SLOW_FOLDERS = ("system", "deploy")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that start real processes as slow, apart from the few that `make test` needs."""
    for item in items:
        if item.path.parent.name in SLOW_FOLDERS and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"only tests that need a real GPU may skip in CI: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Keep what commands store by default, such as a private run's noise, out of the user's own state folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("FEDWATT_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FEDWATT_DATA does not name the folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Exports a model of the zoo by name, once. FEDWATT_TEST_BUNDLES keeps the bundles for a Python without PyTorch."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = Path(os.environ.get("FEDWATT_TEST_BUNDLES") or shared / "bundles")
    folder.mkdir(exist_ok=True)

    def export_once(name):
        with (folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / name).exists():
                from fedwatt_export import export
                from tests.support.zoo import build

                model, example, *loss_fn = build(name.removesuffix("_int8"))
                runtimes = ["onnx", "executorch"][: 1 + (name in EXAMPLES)]
                quantize = "int8" if name.endswith("_int8") else None
                export(model, example, folder / name, *loss_fn, runtimes=runtimes, quantize=quantize)
        return Bundle.open(folder / name)

    return export_once


@pytest.fixture(scope="session")
def mlp_bundle(exported):
    return exported("mlp")


@pytest.fixture(scope="session")
def awkward_bundle(exported):
    return exported("awkward")


@pytest.fixture
def lab(tmp_path, mlp_bundle):
    return Lab(tmp_path, mlp_bundle.folder)


@pytest.fixture
def vulkan():
    if not os.environ.get("VK_ICD_FILENAMES") or not find_spec("onnxruntime_ep_webgpu"):
        pytest.skip("needs onnxruntime-ep-webgpu, and a Vulkan driver named in VK_ICD_FILENAMES")


@pytest.fixture
def start_mosquitto(tmp_path):
    if not Mosquitto.program():
        pytest.skip("mosquitto is not installed")
    started = []

    def start(*args, **kwargs):
        started.append(Mosquitto(tmp_path, *args, **kwargs))
        return started[-1]

    yield start
    for broker in started:
        broker.kill()


@pytest.fixture
def browser(tmp_path):
    if not Browser.is_installed():
        pytest.skip("chromium and chromedriver are not installed")
    with closing(Browser(tmp_path / "profile")) as opened:
        yield opened


@pytest.fixture(scope="module")
def module_browser(tmp_path_factory):
    if not Browser.is_installed():
        pytest.skip("chromium and chromedriver are not installed")
    with closing(Browser(tmp_path_factory.mktemp("profile"))) as opened:
        yield opened


@pytest.fixture
def shared_browser(module_browser):
    """A browser that a module's tests share, to save its start. Each gets one blank window, but no new profile."""
    yield module_browser
    driver = module_browser.driver
    first, *others = driver.window_handles
    for window in others:
        driver.switch_to.window(window)
        driver.close()
    driver.switch_to.window(first)
    module_browser.open("about:blank")


@pytest.fixture
def mosquitto(start_mosquitto):
    return start_mosquitto()


@pytest.fixture
def fleet(tmp_path, mosquitto, mlp_bundle):
    with closing(Fleet(tmp_path, mosquitto.url, mlp_bundle.folder)) as running:
        yield running
    print(running.output)  # shown if the test failed

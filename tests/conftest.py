import os
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.brokers import Mosquitto
from tests.support.fleet import Fleet

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"only tests that need a real GPU may skip in CI: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("FEDWATT_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FEDWATT_DATA does not name the folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def mlp_bundle(tmp_path_factory):
    from fedwatt_export import export
    from tests.support.models import mlp

    return export(*mlp(), tmp_path_factory.mktemp("mlp") / "bundle").bundle


@pytest.fixture(scope="session")
def awkward_bundle(tmp_path_factory):
    from fedwatt_export import export
    from tests.support.models import awkward

    return export(*awkward(), tmp_path_factory.mktemp("awkward") / "bundle").bundle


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
def mosquitto(start_mosquitto):
    return start_mosquitto()


@pytest.fixture
def fleet(tmp_path, mosquitto, mlp_bundle):
    with closing(Fleet(tmp_path, mosquitto.url, mlp_bundle.folder)) as running:
        yield running
    print(running.output)  # shown if the test failed

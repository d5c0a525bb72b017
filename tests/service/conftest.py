"""A service's folder, with no service running on it."""

import pytest

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.daemon.submitting import submit
from fedwatt_coordinator.task.settings import Task


@pytest.fixture
def folder(tmp_path):
    return ServiceFolder(tmp_path / "dir", create=True)


@pytest.fixture
def add_task(folder, mlp_bundle):
    return lambda name, **keys: submit(folder, Task(str(mlp_bundle.folder), **keys), name)

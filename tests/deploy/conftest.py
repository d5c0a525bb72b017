from contextlib import closing

import pytest

from tests.deploy.machines import Machine


@pytest.fixture
def machine(tmp_path):
    with closing(Machine(tmp_path / "home")) as private:
        yield private

from contextlib import closing

import pytest

from tests.support.service import Service
from tests.support.site import Site
from tests.support.web_world import world_in


@pytest.fixture
def site(tmp_path, request):
    with closing(Site(tmp_path, getattr(request, "param", "") == "wss")) as site:
        site.start()
        yield site


@pytest.fixture
def world(shared_browser, tmp_path, mlp_bundle):
    with world_in(shared_browser, tmp_path, mlp_bundle) as world:
        yield world


@pytest.fixture
def service(fleet):
    yield (made := Service(fleet))
    print(made.logs)  # shown if the test failed

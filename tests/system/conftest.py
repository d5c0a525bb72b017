from contextlib import closing

import pytest

from tests.support.site import Site


@pytest.fixture
def site(tmp_path, request):
    with closing(Site(tmp_path, getattr(request, "param", "") == "wss")) as site:
        site.start()
        yield site

"""Runs the browser library's own tests, in edge_agent/web/test, under Node."""

import subprocess

import pytest

from tests.support.web import ROOT, WEB, need_node

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", sorted((WEB / "test").rglob("*.test.js")), ids=lambda path: path.name)
def test_a_file_of_javascript_tests_passes(path):
    need_node()
    done = subprocess.run(["node", "--test", path], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]

"""Installing the page's third-party files, from small packages that stand in for the pinned ones."""

import gzip
import io
import json
import os
import re
import tarfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedwatt.cli.commands import main
from fedwatt_coordinator.gateway import vendor
from fedwatt_wire import FedwattError
from fedwatt_wire.files import blob_of

CONTENT = b"export default 1;\n" * 50
PACKAGE = vendor.Package("tiny", "1.2.3", {"dist/tiny.js": blob_of(CONTENT)})
ROOT = Path(__file__).parents[2]


def tarball(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A folder with the only package that is pinned now. The files go into `root` beside it."""
    monkeypatch.setattr(vendor, "PACKAGES", (PACKAGE,))
    monkeypatch.setattr(vendor, "_BLOBS", {"tiny.js": blob_of(CONTENT)})
    monkeypatch.setattr(vendor, "FILES", ("tiny.js", vendor.NOTICE))
    monkeypatch.setenv(vendor.ROOT_VARIABLE, str(tmp_path / "root"))
    (folder := tmp_path / "source").mkdir()
    (folder / PACKAGE.tarball).write_bytes(tarball({"package/dist/tiny.js": CONTENT, "package/other.js": b"unused"}))
    return folder


def use_npm(folder, monkeypatch, script):
    (npm := folder / "npm").write_text(f"#!/bin/sh\nPATH='{os.environ['PATH']}'\n{script}\n")
    npm.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


def test_the_command_keeps_only_the_pinned_files_and_compresses_them(source):
    with pytest.raises(FedwattError, match="run `fedwatt setup-page`"):
        vendor.require()
    result = CliRunner().invoke(main, ["setup-page", "--from", str(source), "--json"])
    folder = vendor.require()
    assert json.loads(result.stdout) == {"folder": str(folder), "packages": {"tiny": "1.2.3"}}
    assert {path.name for path in folder.iterdir()} == {"tiny.js", "tiny.js.gz", "NOTICE.txt", "NOTICE.txt.gz"}
    assert gzip.decompress((folder / "tiny.js.gz").read_bytes()) == (folder / "tiny.js").read_bytes() == CONTENT
    assert list(folder.parent.iterdir()) == [folder]


def test_npm_is_asked_once_for_the_pinned_version_and_runs_no_script(source, tmp_path, monkeypatch):
    use_npm(tmp_path, monkeypatch, f'echo "$@" >> {tmp_path}/calls; cp {source}/*.tgz .')
    assert vendor.ensure() == vendor.install() == vendor.require()
    assert (tmp_path / "calls").read_text() == "pack --ignore-scripts --loglevel=error tiny@1.2.3\n"


def test_a_missing_or_failing_npm_names_the_way_without_it(source, tmp_path, monkeypatch):
    use_npm(tmp_path, monkeypatch, "echo 'npm error ENOTFOUND' >&2; exit 1")
    with pytest.raises(FedwattError, match=r"ENOTFOUND.*npm pack.*--from FOLDER"):
        vendor.ensure()
    (tmp_path / "npm").unlink()
    with pytest.raises(FedwattError, match=r"needs npm.*--from FOLDER"):
        vendor.ensure()


@pytest.mark.parametrize("members", [{"package/dist/tiny.js": CONTENT.replace(b"1", b"2")}, {"../tiny.js": CONTENT}])
def test_other_content_is_refused_and_leaves_nothing(source, members):
    (source / PACKAGE.tarball).write_bytes(tarball(members))
    with pytest.raises(FedwattError, match=re.escape("dist/tiny.js is not that of tiny@1.2.3")):
        vendor.install(source=source)
    assert not list(vendor.default_root().iterdir())


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_a_damaged_tarball_gives_a_message_or_the_right_file(source, tmp_path_factory, data):
    damaged = bytearray(tarball({"package/dist/tiny.js": CONTENT}))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= data.draw(st.integers(0, 255))
    (source / PACKAGE.tarball).write_bytes(damaged[: data.draw(st.integers(0, 300))])
    root = tmp_path_factory.mktemp("root")
    try:
        assert (vendor.install(root, source) / "tiny.js").read_bytes() == CONTENT
    except FedwattError as error:
        assert PACKAGE.tarball in str(error)
        assert vendor.find(root) is None


@pytest.mark.parametrize("name", ["tiny.js", "tiny.js.gz"])
def test_installing_again_repairs_a_damaged_file(source, name):
    folder = vendor.install(source=source)
    (folder / name).write_bytes(bytes((folder / name).stat().st_size))
    assert not vendor.is_intact(folder)
    assert vendor.is_intact(vendor.install(source=source))


def test_a_folder_without_the_packages_says_how_to_get_them(source, tmp_path):
    with pytest.raises(FedwattError, match=r"no folder with tiny-1\.2\.3\.tgz.*npm pack"):
        vendor.install(source=tmp_path / "missing")


def test_the_pinned_versions_are_those_of_the_library_and_the_tests():
    pinned = {package.name: package.version for package in vendor.PACKAGES}
    assert json.loads((ROOT / "edge_agent/web/package.json").read_text())["dependencies"] == pinned
    assert json.loads((ROOT / "package.json").read_text())["devDependencies"].items() >= pinned.items()

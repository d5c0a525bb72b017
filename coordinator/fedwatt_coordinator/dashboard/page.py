"""Assembles the dashboard's page, to be served or saved as one file."""

import base64
import functools
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from fedwatt_common.output import check_output, replacing
from fedwatt_coordinator.dashboard import sessions
from fedwatt_coordinator.dashboard.rendering import render
from fedwatt_coordinator.dashboard.updates import MAX_RUNS, Edition
from fedwatt_coordinator.dashboard.view import Watcher
from fedwatt_coordinator.report.summary import snapshot
from fedwatt_coordinator.store.folder import locked_since_unix_s
from fedwatt_wire import FedwattError

FilePath = str | os.PathLike[str]
# The modules of static/, each after those that it imports.
_MODULES = ("dom", "format", "patch", "table", "chart", "curves", "device", "devices", "live", "main")
_SERVICE_MODULES = ("dom", "patch", "live", "service")
# Matches the start of a page that any release of fedwatt wrote, so that a user's other HTML files are not overwritten.
_OUR_HEAD = re.compile(rb'\s*<!doctype html>.*<link rel="icon" href="data:,">\s*<title>fedwatt: ', re.DOTALL)


def _static(name: str) -> str:
    return files(__package__).joinpath("static").joinpath(name).read_text("utf-8")


@functools.cache
def _script(modules: Sequence[str] = _MODULES) -> str:
    """Join the modules into one script. A page that is opened as a file cannot import any."""
    joined = "\n".join(_static(f"{module}.js") for module in modules)
    return '(() => {\n"use strict";\n' + re.sub(r"(?m)^import [^;]*;$|^export ", "", joined) + "})();"


def plotly_script() -> str:
    """Return the chart library, from its makers' Python package."""
    return files("plotly").joinpath("package_data").joinpath("plotly.min.js").read_text("utf-8")


def _allowance(script: str) -> str:
    """Return the entry of a content security policy that lets just this inline script run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def runs_to_show(run: FilePath, others: Sequence[FilePath]) -> list[Path]:
    """Return the run, followed by the others to compare it with, each once."""
    folders = {Path(folder).resolve(): Path(folder) for folder in (run, *others)}
    if len(folders) > MAX_RUNS:
        raise FedwattError(f"a page compares at most {MAX_RUNS} runs, and {len(folders)} were given; give fewer")
    return list(folders.values())


def assemble(edition: Edition, state: str, first: Mapping[str, Any], kept_sessions: Any = None) -> bytes:
    """Return the whole page, with the HTML of its `state` and its `first` update.

    A page with `kept_sessions`, from `sessions.latest_of_each`, needs no server. Any other keeps itself up to date.
    """
    library = None if kept_sessions is None else plotly_script()
    policy = f"script-src {_allowance(_script())} "
    policy += _allowance(library) if library else "'self'; connect-src 'self'"
    values = {"style": _static("page.css"), "script": _script(), "library": library, "policy": policy}
    values |= {"state": state, "body": edition.body}
    page = render("page.html", view=edition.views[0], first=first, kept_sessions=kept_sessions, **values)
    return page.encode(errors="replace")


def of_service(**values: Any) -> bytes:
    """Return a service's page, with these values for its template."""
    script = _script(_SERVICE_MODULES)
    policy = f"script-src {_allowance(script)}; connect-src 'self'; form-action 'self'"
    page = render("service.html", style=_static("page.css"), script=script, policy=policy, **values)
    return page.encode(errors="replace")


def check_replaceable(path: Path) -> None:
    """Raise unless `path` is new, empty, or a page that was written before."""
    check_output(path, "report page", _is_page)


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_OUR_HEAD.match(file.read(4096)))


def write_page(run: FilePath, file: FilePath, compare: Sequence[FilePath] = (), **carbon_changes: Any) -> None:
    """Write a run's dashboard as one HTML file that loads nothing else.

    The page compares the run with those in `compare`. Keys of the task's [carbon] table, such as `method="paper"`,
    price every run under those assumptions instead of its own.
    """
    check_replaceable(Path(file))
    folders, views, kept_sessions = runs_to_show(run, compare), [], None
    for folder in folders:
        watcher, locked_unix_s = Watcher(folder), locked_since_unix_s(folder)
        with snapshot(folder, carbon_changes) as (db, _):
            views.append(watcher.view_of(db, locked_unix_s))
            if kept_sessions is None:
                kept_sessions = sessions.latest_of_each(db, watcher.ledger)
    edition = Edition(folders)
    edition.publish(views)
    state = render("state.html", condition=views[0].condition, view=views[0], checked_unix_s=None)
    page = assemble(edition, state, {"figures": edition.changes_after(0)}, kept_sessions)
    with replacing(Path(file)) as draft:
        draft.write_bytes(page)

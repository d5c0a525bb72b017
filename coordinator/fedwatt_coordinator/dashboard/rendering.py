"""Renders the dashboard's templates. Jinja escapes every value, as devices choose their model names and messages."""

import functools
import os
import time
from typing import TYPE_CHECKING, Any

import jinja2

from fedwatt_coordinator.privacy.statement import verdict
from fedwatt_coordinator.report import outlook, personal
from fedwatt_coordinator.report.formatting import counted, duration, figure, limits, score
from fedwatt_coordinator.report.grids import place_name
from fedwatt_coordinator.report.text import notes
from fedwatt_coordinator.task.metric_names import class_recalls, without_classes

if TYPE_CHECKING:
    from fedwatt_coordinator.dashboard.view import View

MAX_ROWS = 30  # of the lists of classes and of grids


def _budgets(view: "View") -> list[tuple[str, float, float, float | None]]:
    """Return (name, spent, limit, forecast) for each of the task's limits. The forecast is None before version 1."""
    stop, now, end = view.task.stop, view.status, view.status["projected"] or {}
    # Each limit's name, its key in the status, the divisor that converts that to the limit's unit, and its value.
    rows = [("versions", "versions", 1, stop.max_versions), ("hours", "duration_s", 3600, stop.max_hours)]
    if stop.max_co2e_g:
        rows.append(("g CO2e", "co2e_g", 1, stop.max_co2e_g))
    return [(name, now[key] / unit, limit, end[key] / unit if end else None) for name, key, unit, limit in rows]


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": figure,
        "score": score,
        "limits": limits,
        "counted": counted,
        "duration": duration,
        "without_classes": without_classes,
        "class_recalls": class_recalls,
        "file_name": os.path.basename,
        "thousands": lambda count: f"{count:,}",
        "tick": lambda value: f"{value:,.9g}",
        "utc": lambda unix_s, form="%Y-%m-%d %H:%M:%S UTC": time.strftime(form, time.gmtime(unix_s)),
    }
    environment.globals |= {"notes": notes, "privacy_verdict": verdict, "budgets": _budgets, "max_rows": MAX_ROWS}
    environment.globals |= {"personal": personal, "outlook": outlook, "place_name": place_name}
    return environment


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)

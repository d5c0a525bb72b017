"""Prints a run's summary as tables for the terminal. The dashboard shares the notes at the end."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.bar import Bar
from rich.console import RenderableType
from rich.table import Table

from fedwatt_agent.training.row_floor import DEFAULT_MIN_ROWS
from fedwatt_coordinator.privacy import statement
from fedwatt_coordinator.report import personal
from fedwatt_coordinator.report.formatting import figure, metric_figures, plain_console, score, table, with_range
from fedwatt_coordinator.report.grids import credits, place_name
from fedwatt_coordinator.store.model_file import MODEL_FILE
from fedwatt_coordinator.task.metric_names import PREFIXES, class_recalls, higher_is_better, without_classes
from fedwatt_power.countries import WORLD, find_country, known_country

MAX_CURVE_ROWS = 12
MAX_LIST_ROWS = 20
MAX_CURVE_METRICS = 5  # the most that fit in 80 columns; with a bar, one fewer

# A run's figures, as `summarise` in summary.py returns them.
Summary = dict[str, Any]


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def _metric_columns(points: Sequence[dict[str, float | None]]) -> list[str]:
    """Choose the metrics to show in the learning curve's table, in order. The last is also drawn as a bar.

    For lack of room, only the last metric is shown of each group with a prefix, such as "centralised_", and of the
    others the first few and the last.
    """
    names = [*dict.fromkeys(name for point in points for name, value in point.items() if value is not None)]
    secondary = {prefix: name for name in names for prefix in PREFIXES if name.startswith(prefix)}
    primary = [name for name in names if not name.startswith(tuple(secondary))]
    primary.sort(key=lambda name: name != "train loss")  # False sorts first, so the training loss leads
    columns = [*secondary.values(), *primary] or ["train loss"]
    return [*columns[:-1][: MAX_CURVE_METRICS - 1], columns[-1]]


def _curve(summary: Summary) -> Table:
    """Tabulate evenly spaced versions. Those without metrics are left out, except the last one.

    All are kept if `metrics_version`, the number of the last version that was scored, is 0.
    """
    last = summary["curve"][-1]
    curve = [point for point in summary["curve"] if point["metrics"] or point is last or not summary["metrics_version"]]
    picks = sorted({round(row * (len(curve) - 1) / (MAX_CURVE_ROWS - 1)) for row in range(MAX_CURVE_ROWS)})
    versions = [curve[index] for index in picks]
    points = [{"train loss": version["train_loss"], **without_classes(version["metrics"])} for version in versions]
    names = _metric_columns(points)
    bars = [point.get(names[-1]) or 0 for point in points]
    full_bar = 1 if higher_is_better(names[-1]) else max(bars)
    rows: list[list[RenderableType]] = []
    for version, point, bar in zip(versions, points, bars, strict=True):
        progress = [str(version["version"]), f"{version['elapsed_s']:,.1f}", figure(version["co2e_g"])]
        values = ["-" if (value := point.get(name)) is None else score(value) for name in names]
        rows.append([*progress, *values, Bar(full_bar or 1, 0, bar, width=12)])
    headings = ["version", "time s", "CO2e g", *(name.replace("_", " ") for name in names), ""]
    if len(names) == MAX_CURVE_METRICS:  # leave out the bar
        headings, rows = headings[:-1], [row[:-1] for row in rows]
    title = "Learning curve"
    if len(versions) < len(summary["curve"]):
        title += f" ({len(versions)} of {len(summary['curve']):,} versions; --json has all)"
    return table(title, [], headings, rows)


def _cost(row: dict[str, Any]) -> list[str]:
    """Return the cells for a row's count of sessions, its energy and its CO2e."""
    return [str(row["sessions"]), figure(row["energy_j"]), figure(row["co2e_g"])]


def _grid_source(row: dict[str, Any]) -> str:
    """Say where a grid's carbon intensity came from. For a yearly mean, give its value and year."""
    if row["source"] != "yearly mean":
        return str(row["source"])
    country = known_country(row["country"]) or find_country(WORLD)
    return f"{country.g_per_kwh:g} g/kWh in {country.year}"


def _titled(title: str, rows: Sequence[object]) -> str:
    """Return the title of a list, which says so if the list is cut short."""
    return title if len(rows) <= MAX_LIST_ROWS else f"{title} ({MAX_LIST_ROWS} of {len(rows)}; --json has all)"


def _tables(summary: Summary) -> Iterator[Table]:
    """Yield the tables of the report, in the order in which they are printed."""
    yield _curve(summary)
    if (comparison := summary["personal"]) and comparison["metrics"]:
        title = f"Global and personal models, across {comparison['devices']:,} devices"
        made = table(title, ["metric", "model"], personal.COLUMNS, personal.table_rows(comparison))
        made.caption, made.caption_justify = personal.explanation(comparison), "left"
        yield made
    if recalls := class_recalls(summary["metrics"]):
        rows = [[name, "-" if value is None else f"{value:.4f}"] for name, value in recalls[:MAX_LIST_ROWS]]
        yield table(_titled("Recall by class, lowest first", recalls), ["class"], ["recall"], rows)
    cost = ["sessions", "energy J", "CO2e g"]
    rows = [[row["outcome"], "wasted" if row["wasted"] else "", *_cost(row)] for row in summary["outcomes"]]
    yield table("Sessions by outcome", ["outcome", ""], cost, rows)
    if problems := summary["problems"]:
        rows = [[r["device"], r["outcome"], r["detail"], str(r["sessions"])] for r in problems[:MAX_LIST_ROWS]]
        yield table(_titled("Problems", problems), ["device", "outcome", "cause"], ["sessions"], rows)
    if interventions := summary["interventions"]:
        rows = [[r["device"], r["latest"], str(r["sessions"])] for r in interventions[:MAX_LIST_ROWS]]
        yield table(_titled("Interventions", interventions), ["device", "the latest"], ["sessions"], rows)

    times_s = summary["time_s"]
    sizes = {phase: figure(size_bytes / 1e6) for phase, size_bytes in summary["bytes"].items()}
    rows = [[p, figure(s), _share(s, sum(times_s.values())), sizes.get(p, "")] for p, s in times_s.items()]
    yield table("Device time by phase", ["phase"], ["seconds", "share", "MB"], rows)

    devices, grids = sorted(summary["devices"], key=lambda row: -row["co2e_g"]), summary["grids"]
    rows = [
        [r["device"], r["device_model"], r["runtime"] or "", r["basis"], *_cost(r)] for r in devices[:MAX_LIST_ROWS]
    ]
    yield table(
        _titled("Devices, costliest first", devices), ["device", "model", "runtime", "basis"], ["n", "J", "g"], rows
    )
    rows = [[place_name(r["country"], r["zone"]), _grid_source(r), *_cost(r)] for r in grids[:MAX_LIST_ROWS]]
    yield table(_titled("Grids, costliest first", grids), ["place", "intensity"], cost, rows)

    grams = summary["co2e_g"]
    rows = [
        [part.replace("_", " "), figure(energy_j), figure(grams[part]), _share(grams[part], grams["total"])]
        for part, energy_j in summary["energy_by_part_j"].items()
    ]
    yield table("Energy and carbon", ["part"], ["energy J", "CO2e g", "share"], rows)


def capability_notes(summary: Summary) -> Iterator[str]:
    """Yield a sentence that names the devices that lack a capability for this task, if there are any.

    `summary` may also be the result of `fedwatt status`.
    """
    if incapable := summary["incapable"]:
        devices = "; ".join(f"{row['device']} {row['state']}" for row in incapable[:MAX_LIST_ROWS])
        yield f"{_titled('Devices that cannot do this task', incapable)}: {devices}."


def notes(summary: Summary) -> Iterator[str]:
    """Yield sentences on how to read the figures: what was simulated, estimated or assumed."""
    carbon = summary["assumptions"]
    if summary["simulated"]:
        yield "The training is real; times, joules and grams are simulated."
    if (delivery := summary["delivery"])["sessions"]:
        cost = f"{figure(delivery['energy_j'])} J and {figure(delivery['co2e_g'])} g"
        yield f"Devices that got the final model: {delivery['devices']:,}, for {cost} of the totals."
    if (aggregators := summary["aggregators"])["sessions"]:
        cost = f"{figure(aggregators['energy_j'])} J and {figure(aggregators['co2e_g'])} g"
        yield f"The server's part also has the aggregators' work, of {cost}."
    if privacy := summary["privacy"]:
        yield from statement.details(privacy)
        if (keepers := privacy["keeper_cost"])["sessions"]:
            cost = f"{figure(keepers['energy_j'])} J and {figure(keepers['co2e_g'])} g"
            yield f"The keepers' work is {cost} of the totals."
    yield from personal.notes(summary["personal"], is_finished=bool(summary["stop_reason"]))
    if declining := summary["declining_devices"]:
        yield f"{declining:,} of the devices would decline, as they would train on fewer than {DEFAULT_MIN_ROWS} rows."
    if (outdated := summary["outdated_model_version"]) is not None:
        yield f"{MODEL_FILE} is that of version {outdated}; the coordinator writes the latest when it ends."
    scored = next(p["metrics"] for p in reversed(summary["curve"]) if p["version"] == summary["metrics_version"])
    if "loss" in scored and scored["loss"] is None:
        yield f"The loss of version {summary['metrics_version']} is not finite: training has diverged."
    if summary["metrics"]["loss"] is not None and summary["metrics_version"] != summary["versions"]:
        yield f"The metrics are those of version {summary['metrics_version']}, the last that was scored."
    # A basis is where a figure came from: a sensor, a power profile, or imputation.
    shares = summary["device_energy_by_basis_j"]
    parts = ", ".join(f"{_share(energy_j, sum(shares.values()))} {basis}" for basis, energy_j in shares.items())
    yield f"The devices' own energy is {parts}, by the {carbon['method']} method."
    if not summary["simulated"] and summary["has_unprofiled_devices"]:
        yield (
            "A device with no sensor or profile is imputed as a typical phone, single-board computer or PC; "
            "start its agent with --watts for its own figure."
        )
    if (screens := summary["screens"])["lit_s"]:
        yield (
            f"Client compute includes {figure(screens['energy_j'])} J for the {figure(screens['lit_s'])} s in which "
            "browsers kept their screens lit, imputed as a median phone's at half brightness."
        )
    if imputed := summary["sessions"]["imputed"]:
        yield f"Estimated by the coordinator, for lack of the device's log: {imputed} of the sessions."
    yield (
        f"Upload and download include the network at {carbon['network_nj_per_bit']:g} nJ/bit. The server is "
        f"{figure(summary['server']['cpu_s'])} CPU seconds at {carbon['server_core_w']:g} W and PUE "
        f"{carbon['server_pue']:g}. Charger loss and standby power are left out; `fedwatt account` has "
        f"standby. Grids: {credits(row['source'] for row in summary['grids'])}."
    )


def print_report(summary: Summary) -> None:
    """Print a run's headline figures, its tables and the notes, from what `summarise` returns."""
    console = plain_console()
    state = f"stopped: {summary['stop_reason']}" if summary["stop_reason"] else "not finished"
    figures = metric_figures(summary["metrics"])
    figures.append(with_range(summary["energy_j"], "J", summary["energy_range_j"]))
    figures.append(with_range(summary["co2e_g"]["total"], "g CO2e", summary["co2e_range_g"]))
    figures.append(f"{_share(summary['wasted']['energy_j'], summary['energy_j'])} of the energy wasted")
    title = f"Version {summary['versions']} after {summary['duration_s']:,.1f} s ({state})"
    console.print(f"Simulated. {title}" if summary["simulated"] else title, style="bold")
    guarantee = [summary["privacy"]["guarantee"]] if summary["privacy"] else []
    console.print(", ".join(figures), *guarantee, *capability_notes(summary), sep="\n", end="\n\n")
    for each in _tables(summary):
        console.print(each, "")
    console.print(" ".join(notes(summary)), style="dim")

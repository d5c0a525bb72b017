"""Prints the results of `fedwatt status`, `predict`, `sweep` and `tune`. Each printer takes what `--json` prints."""

from collections.abc import Sequence
from typing import Any

from fedwatt_coordinator.report.formatting import duration, figure, metric_figures, plain_console, table, with_range
from fedwatt_coordinator.report.outlook import verdict
from fedwatt_coordinator.report.text import capability_notes

MAX_SWEEP_ROWS = 30


def _totals(totals: dict[str, Any]) -> str:
    cost = f"{figure(totals['energy_j'])} J, {figure(totals['co2e_g'])} g CO2e"
    return f"version {totals['versions']}, {duration(totals['duration_s'])}, {cost}"


def status_line(status: dict[str, Any]) -> str:
    """Describe a run in one line: its state, version, duration, cost and metrics."""
    state = f"{status['state']} (simulated)" if status["simulated"] else status["state"]
    return f"{state.capitalize()}: {', '.join([_totals(status), *metric_figures(status['metrics'])])}"


def print_status(status: dict[str, Any]) -> None:
    """Print a run's state, how it stands to its target and, unless it has finished, its projected end."""
    console, projected, at_most = plain_console(), status["projected"], status["at_most"]
    condition = status["condition"]
    console.print(status_line(status), *capability_notes(status), sep="\n")
    if condition["level"] != "done":
        console.print(f"{condition['title']}. {condition['cause']} {condition['remedy']}".strip())
    if status["target"]:
        console.print(*verdict(status))
    if status["state"] == "finished":
        console.print(f"Stopped: {projected['stop_reason']}")
    elif projected is None:
        console.print("There is no projection until the first version is made.")
    else:
        console.print(f"Projected: {_totals(projected)} ({projected['stop_reason']})")
        if at_most != projected:  # `at_most` has the totals for the case that the run never meets its target
            console.print(f"If it misses the target: {_totals(at_most)} ({at_most['stop_reason']})")


def print_forecast(forecast: dict[str, Any]) -> None:
    """Print a planned run's forecast cost, the line that was fitted to earlier runs, and any reasons for doubt."""
    console, fit = plain_console(), forecast["fit"]
    co2e = with_range(forecast["co2e_g"], "g CO2e", forecast["co2e_interval_g"])
    console.print(f"{co2e}, {with_range(forecast['energy_j'], 'J', forecast['energy_interval_j'])}", style="bold")
    runs = "simulated runs" if forecast["simulated"] else "runs"
    quality = "" if fit["r2"] is None else f", R2 {fit['r2']:.3f}"
    console.print(
        f"With {forecast['confidence']:.0%} intervals, from {forecast['runs']} {runs}: "
        f"{fit['intercept_g']:.3g} g + {fit['slope_g']:.3g} g x {fit['per']}{quality}."
    )
    if forecast["differing"]:  # the settings, such as the model, in which the earlier runs differ from each other
        console.print(f"They differ in {' and '.join(forecast['differing'])}; runs like the planned one fit better.")
    if short := forecast["short_of_devices"]:
        console.print(f"{short} of them had too few devices for their concurrency; the forecast assumes enough.")


def print_sweep(rows: Sequence[dict[str, Any]]) -> None:
    """Print a table of a sweep's runs: first those on the Pareto front, then the others, each by rising CO2e."""
    shown = sorted(rows, key=lambda row: (not row["on_front"], row["co2e_g"]))[:MAX_SWEEP_ROWS]
    cells = (
        [
            "*" if row["on_front"] else "",
            ", ".join(f"{key} = {value}" for key, value in row["settings"].items()) or "as in the task",
            row["stop_reason"],
            "-" if row["quality"] is None else f"{row['quality']:.4f}",
            duration(row["duration_s"]),
            figure(row["co2e_g"]),
        ]
        for row in shown
    )
    title = f"{len(shown)} of {len(rows)} simulated runs; * is on the Pareto front"
    plain_console().print(table(title, ["", "settings", "stopped"], [rows[0]["metric"], "time", "CO2e g"], cells))


def print_tuning(result: dict[str, Any]) -> None:
    """Print the chosen settings, their simulated cost, and how they compare with the first pilot simulation."""
    console = plain_console()
    console.print(", ".join(f"{key} = {value}" for key, value in result["changes"].items()), style="bold")
    transfer, training = duration(result["talk_s"]), duration(result["work_s"])
    console.print(f"A typical session spends {transfer} on transfers and {training} on training.")
    if result["duration_interval_s"]:
        console.print(
            f"Simulated, the target is met at version {result['versions']}, after "
            f"{with_range(result['duration_s'], 's', result['duration_interval_s'])} and "
            f"{with_range(result['co2e_g'], 'g CO2e', result['co2e_interval_g'])}. The {result['confidence']:.0%} "
            f"intervals are from {result['seeds']['run']} seeds, of which {result['seeds']['reached']} reached it."
        )
    first = result["pilots"][0]
    if first["has_reached"] and any(first[key] != result[key] for key in ("steps", "batch_size", "lr")):
        console.print(
            f"The first pilot, at batch {first['batch_size']}, {first['steps']} steps and lr {first['lr']:g}, took "
            f"{duration(first['duration_s'])} and {figure(first['co2e_g'])} g."
        )
    console.print(f"Wrote {result['task']} and {result['plot']}, after {len(result['pilots'])} pilots and checks.")

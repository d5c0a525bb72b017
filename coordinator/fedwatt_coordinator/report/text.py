"""A run's figures for the terminal."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.bar import Bar
from rich.console import Console, RenderableType
from rich.table import Table

from fedwatt_power.countries import CREDIT

MAX_CURVE_ROWS = 12
MAX_LIST_ROWS = 20

Summary = dict[str, Any]


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return (
        f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 1e-3 or not value else f"{value:.6f}"
    )


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def _table(title: str, left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[RenderableType]]) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, show_edge=False)
    for name in left:
        table.add_column(name, overflow="fold")
    for name in right:
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(*row)
    return table


def _curve(summary: Summary) -> Table:
    curve = summary["curve"]
    picks = sorted({round(i * (len(curve) - 1) / (MAX_CURVE_ROWS - 1)) for i in range(MAX_CURVE_ROWS)})
    points = [{"train loss": curve[i]["train_loss"], **curve[i]["metrics"]} for i in picks]
    names = [name for name in points[-1] if any(point.get(name) is not None for point in points)] or ["train loss"]
    drawn = [point.get(names[-1]) or 0 for point in points]
    top = 1 if names[-1] == "accuracy" else max(drawn)
    rows: Iterable[list[RenderableType]] = (
        [
            str(curve[i]["version"]),
            f"{curve[i]['elapsed_s']:,.1f}",
            _figure(curve[i]["co2e_g"]),
            *("-" if point.get(name) is None else f"{point[name]:.4f}" for name in names),
            Bar(top or 1, 0, value, width=12),
        ]
        for i, point, value in zip(picks, points, drawn, strict=True)
    )
    return _table("Learning curve", [], ["version", "time s", "CO2e g", *names, ""], rows)


def _cost(row: dict[str, Any]) -> list[str]:
    return [str(row["sessions"]), _figure(row["energy_j"]), _figure(row["co2e_g"])]


def _titled(title: str, rows: Sequence[object]) -> str:
    return title if len(rows) <= MAX_LIST_ROWS else f"{title} ({MAX_LIST_ROWS} of {len(rows)}; --json has all)"


def _tables(summary: Summary) -> Iterator[Table]:
    yield _curve(summary)
    cost = ["sessions", "energy J", "CO2e g"]
    yield _table("Sessions by outcome", ["outcome"], cost, ([r["outcome"], *_cost(r)] for r in summary["outcomes"]))
    if problems := summary["problems"]:
        rows = [[r["device"], r["outcome"], r["detail"], str(r["sessions"])] for r in problems[:MAX_LIST_ROWS]]
        yield _table(_titled("Problems", problems), ["device", "outcome", "cause"], ["sessions"], rows)

    times_s = summary["time_s"]
    sizes = {phase: _figure(size_bytes / 1e6) for phase, size_bytes in summary["bytes"].items()}
    rows = [[p, _figure(s), _share(s, sum(times_s.values())), sizes.get(p, "")] for p, s in times_s.items()]
    yield _table("Device time by phase", ["phase"], ["seconds", "share", "MB"], rows)

    rows = []
    for row in summary["devices"][:MAX_LIST_ROWS]:
        basis = "/".join(dict.fromkeys((row["cpu_basis"], row["wifi_basis"])))
        rows.append([row["device"], row["device_model"], row["country"] or "world", basis, *_cost(row)])
    yield _table(_titled("Devices", summary["devices"]), ["device", "model", "grid", "watts"], cost, rows)

    grams = summary["co2e_g"]
    rows = [
        [part.replace("_", " "), _figure(energy_j), _figure(grams[part]), _share(grams[part], grams["total"])]
        for part, energy_j in summary["energy_by_part_j"].items()
    ]
    yield _table("Energy and carbon", ["part"], ["energy J", "CO2e g", "share"], rows)


def _notes(summary: Summary) -> Iterator[str]:
    carbon = summary["assumptions"]
    yield "Times are measured. Watts come from a phone's power profile or, where imputed, are a median phone's."
    if imputed := summary["sessions"]["imputed"]:
        yield f"Estimated by the coordinator, for lack of the device's log: {imputed} of the sessions."
    yield (
        f"Upload and download include the network at {carbon['network_nj_per_bit']:g} nJ/bit. The server is "
        f"{_figure(summary['server']['cpu_s'])} CPU seconds at {carbon['server_core_w']:g} W and PUE "
        f"{carbon['server_pue']:g}. Charger loss is left out. Grids: {CREDIT}."
    )


def print_report(summary: Summary) -> None:
    # Devices choose their own model names, so nothing here may be read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    state = f"stopped: {summary['stop_reason']}" if summary["stop_reason"] else "not finished"
    figures = [f"{name} {value:.4f}" for name, value in summary["metrics"].items() if value is not None]
    figures += [f"{_figure(summary['energy_j'])} J", f"{_figure(summary['co2e_g']['total'])} g CO2e"]
    console.print(f"Version {summary['versions']} after {summary['duration_s']:,.1f} s ({state})", style="bold")
    console.print(", ".join(figures), end="\n\n")
    for table in _tables(summary):
        console.print(table)
        console.print()
    console.print(" ".join(_notes(summary)), style="dim")

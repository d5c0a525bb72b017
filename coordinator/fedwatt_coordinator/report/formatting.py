"""Figures and tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table


def plain_console() -> Console:
    """Devices choose their own model names, so nothing may be read as markup."""
    return Console(markup=False, emoji=False, highlight=False)


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return (
        f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 1e-3 or not value else f"{value:.6f}"
    )


def duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} h" if seconds >= 7200 else f"{figure(seconds)} s"


def with_range(value: float, unit: str, limits: Sequence[float]) -> str:
    low, high = map(figure, limits)
    return f"{figure(value)} {unit}" + (f" ({low} to {high})" if low != high else "")


def table(title: str, left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[RenderableType]]) -> Table:
    made = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, show_edge=False)
    for name in left:
        made.add_column(name, overflow="fold")
    for name in right:
        made.add_column(name, justify="right")
    for row in rows:
        made.add_row(*row)
    return made

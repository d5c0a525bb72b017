"""Lays out the chart of the latest sessions of training, in which each device has a lane."""

import math
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fedwatt_coordinator.report.sums import IS_WASTED
from fedwatt_coordinator.store.session_kinds import TRAINING_SESSIONS
from fedwatt_epos.files import numeric_order
from fedwatt_power.pricing import PHASES

# The chart shows at most MAX_SESSIONS sessions, in at most MAX_LANES lanes. It reaches back as far as SESSIONS_ACROSS
# sessions of average length would take, end to end.
MAX_SESSIONS, MAX_LANES, SESSIONS_ACROSS = 150, 12, 25
Row = dict[str, Any]


@dataclass(frozen=True)
class Timeline:
    """`lanes` maps each device to its sessions. They lie from `start_s` to `end_s` on the run's clock."""

    lanes: dict[str, list[Row]]
    start_s: float
    end_s: float

    @classmethod
    def read(cls, db: sqlite3.Connection, now_s: float) -> "Timeline":
        """Read the latest sessions. `now_s` is the time on the run's clock, up to which open sessions are drawn."""
        columns = "device, version, outcome, detail, started_s, ended_s, download_s, compute_s, upload_s"
        query = f"SELECT {columns}, {IS_WASTED} AS is_wasted FROM {TRAINING_SESSIONS} ORDER BY rowid DESC"
        rows = list(map(dict, db.execute(f"{query} LIMIT {MAX_SESSIONS}")))
        lengths_s = [row["ended_s"] - row["started_s"] for row in rows if row["ended_s"]]
        span_s = SESSIONS_ACROSS * fmean(lengths_s) if lengths_s else math.inf
        lanes: dict[str, list[Row]] = {}
        for row in rows:
            spent_until_s = row["started_s"] + sum(row[f"{phase}_s"] for phase in PHASES)
            row["ended_s"] = row["ended_s"] or max(spent_until_s, now_s if row["outcome"] == "running" else 0)
            is_recent = row["ended_s"] >= rows[0]["started_s"] - span_s
            if is_recent and (row["device"] in lanes or len(lanes) < MAX_LANES):
                lanes.setdefault(row["device"], []).append(row)
        shown = [row for lane in lanes.values() for row in lane]
        start_s, end_s = min((r["started_s"] for r in shown), default=0), max((r["ended_s"] for r in shown), default=0)
        names = sorted(lanes, key=lambda name: (numeric_order(name), name))
        return cls({name: lanes[name] for name in names}, start_s, end_s)

    @property
    def sessions(self) -> int:
        return sum(map(len, self.lanes.values()))

    def bars(self, session: Row) -> Iterator[tuple[str, float, float]]:
        """Yield (kind, left, width), in percent of a lane, for each bar that draws a session.

        The first bar is the whole session, of the kind "waiting". The bars of download, compute and upload are drawn
        over it, so what still shows of it is the time spent waiting.
        """
        start_s, end_s = session["started_s"], session["ended_s"]
        yield "waiting", *self._span(start_s, end_s)
        if session["is_wasted"]:
            yield "wasted", *self._span(start_s, end_s)
        for phase in PHASES:
            until_s = min(start_s + session[f"{phase}_s"], end_s)
            if until_s > start_s:
                yield phase, *self._span(start_s, until_s)
            start_s = until_s

    def _span(self, from_s: float, to_s: float) -> tuple[float, float]:
        percent_per_s = 100 / max(self.end_s - self.start_s, 1e-9)
        return round((from_s - self.start_s) * percent_per_s, 2), round((to_s - from_s) * percent_per_s, 2)

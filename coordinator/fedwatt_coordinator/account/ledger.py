"""Sums one run's sessions into entries, in SQL, so that memory does not grow with the number of sessions.

A session belongs wholly to the slice in which it started, and carries an equal share of the server's energy. The
session log follows the same two rules, so anyone can work the account out again from it.

The queries read the view `own`, which `runs.py` makes: the run's sessions, less those already counted in a copy of it.
"""

import sqlite3
from bisect import bisect_right
from collections.abc import Sequence

import pandas as pd

from fedwatt_coordinator.account.entries import RANGED, SERVER, Entries, at_yearly_means, joined, yearly_source
from fedwatt_coordinator.account.period import Period
from fedwatt_coordinator.report.grids import grid_columns
from fedwatt_coordinator.store.reading import stored_task
from fedwatt_coordinator.store.session_kinds import IS_AGGREGATOR
from fedwatt_power.pricing import J_PER_KWH

PRICED_S = "(download_s + compute_s + upload_s)"  # SQL for the time of a session that has an energy
_IN_PERIOD = "started_unix_s >= :from_unix_s AND started_unix_s < :until_unix_s"
_LABELS = ["slice_unix_s", "device", "device_model", "country", "zone", "intensity"]
_NETWORK_J = "(download_network_j + upload_network_j)"
# SQL for the network's part of each of those columns. Its joules have no range, but its carbon intensity may.
_NETWORK = dict.fromkeys(("energy_j", "low_j", "high_j"), _NETWORK_J) | {
    "co2e_g": f"{_NETWORK_J} * g_per_kwh / {J_PER_KWH}",
    "low_g": f"{_NETWORK_J} * low_g / nullif(low_j, 0)",
    "high_g": f"{_NETWORK_J} * high_g / nullif(high_j, 0)",
}
_SUMS = ", ".join(
    [
        "count(*) AS sessions, total(imputed) AS imputed_sessions, total(outcome = 'accepted') AS updates",
        f"total(CASE WHEN outcome = 'accepted' THEN examples END) AS examples, total({PRICED_S}) AS seconds",
        *(f"total({name}) AS {name}" for name in (*RANGED, "measured_j", "profile_j", "imputed_j")),
        *(f"total({sql}) AS network_{name}" for name, sql in _NETWORK.items()),
    ]
)


def entries_of(db: sqlite3.Connection, period: Period, edges_unix_s: Sequence[float]) -> Entries:
    """Return the entries of the sessions that started in the period, with no `run` yet."""

    def slice_of(unix_s: float) -> float:
        return edges_unix_s[bisect_right(edges_unix_s, unix_s) - 1]

    db.create_function("slice_of", 1, slice_of, deterministic=True)
    device = f"CASE WHEN {IS_AGGREGATOR} THEN '{SERVER}' ELSE device END"  # aggregators count as the server
    labels = f"slice_of(started_unix_s), {device}, device_model, {grid_columns(db)}"
    cursor = db.execute(f"SELECT {labels}, {_SUMS} FROM own WHERE {_IN_PERIOD} GROUP BY 1, 2, 3, 4, 5, 6", vars(period))
    amounts = [name for name, *_ in cursor.description[len(_LABELS) :]]
    sums = pd.DataFrame(map(tuple, cursor), columns=[*_LABELS, *amounts]).fillna({"country": ""})
    yearly = sums["country"].map({name: yearly_source(name) for name in sums["country"].unique()})
    sums["intensity"] = sums["intensity"].mask(sums["intensity"] == "yearly mean", yearly)

    network = sums[_LABELS].assign(**{name: sums[f"network_{name}"] for name in RANGED})
    machines = sums.assign(**{name: (sums[name] - network[name]).clip(lower=0) for name in RANGED})
    is_server = machines["device"] == SERVER

    run = db.execute("SELECT *, (SELECT count(*) FROM sessions) AS sessions FROM run").fetchone()
    if run["sessions"]:
        shares = sums.groupby("slice_unix_s")["sessions"].sum() / run["sessions"]
    else:  # the server waited for devices that never came
        is_in_period = period.from_unix_s <= run["created_unix_s"] < period.until_unix_s
        shares = pd.Series({slice_of(run["created_unix_s"]): 1.0} if is_in_period else {}, dtype=float)
    server = pd.DataFrame(
        {
            "slice_unix_s": shares.index,
            "country": stored_task(db).carbon.server_country or "",
            "seconds": shares.to_numpy() * run["server_cpu_s"],
            **dict.fromkeys(("energy_j", "low_j", "high_j", "assumed_j"), shares.to_numpy() * run["server_j"]),
        }
    )
    return joined(
        [
            machines[~is_server].assign(part="devices"),
            machines[is_server].assign(part="server", device_model="", sessions=0),
            network.assign(part="network", assumed_j=network["energy_j"]),
            at_yearly_means(server).assign(part="server", device=SERVER),
        ]
    )


def versions_in(db: sqlite3.Connection, period: Period) -> int:
    """Count the versions that were made in the period. Each is dated by the start of its last session."""
    # A session's `version + staleness` is the version that was the latest when its update was aggregated.
    made = (
        "SELECT max(started_unix_s) AS started_unix_s FROM own WHERE outcome = 'accepted' GROUP BY version + staleness"
    )
    return int(db.execute(f"SELECT count(*) FROM ({made}) WHERE {_IN_PERIOD}", vars(period)).fetchone()[0])

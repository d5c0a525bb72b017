"""The sums over a run's sessions, from which the totals of the report and of the dashboard follow.

All are plain sums, so the dashboard can add those of new sessions to what it has read before.
"""

import sqlite3
from collections.abc import Mapping
from typing import Any

from fedwatt_coordinator.engine.events import FAILURES
from fedwatt_coordinator.store.migration import column_or_null
from fedwatt_coordinator.store.session_kinds import IS_AGGREGATOR, IS_DELIVERY, IS_KEEPER
from fedwatt_power.pricing import BASES, J_PER_KWH

PHASES = ("download", "compute", "upload", "waiting")
# SQL for the energy of each part of a session.
PARTS_J = {
    "client_compute": "compute_j",
    "upload": "upload_j + upload_network_j",
    "download": "download_j + download_network_j",
}
# SQL that holds for a session that ended without contributing to a version. A 'scored' session sent no update, but
# scored the final model, and a 'delivered' one downloaded it. An 'unmasked' one is a keeper's work, and an
# 'aggregated' one an aggregator's.
IS_WASTED = "outcome NOT IN ('accepted', 'scored', 'delivered', 'unmasked', 'aggregated', 'running')"
HAS_FAILED = f"outcome IN {FAILURES}"

_COST = {"sessions": "1", "energy_j": "energy_j", "co2e_g": "co2e_g"}
_OF_DEVICES = f"FILTER (WHERE NOT {IS_AGGREGATOR})"  # an aggregator's work counts as the server's
_DEVICE_COLUMNS = (
    *("imputed", "download_bytes", "upload_bytes"),
    *(f"{basis}_j" for basis in BASES),
    *(f"{phase}_s" for phase in PHASES),
)
# The SQL of each sum, by its name.
_SUMS = {
    **{column: f"total({column})" for column in ("low_j", "high_j", "low_g", "high_g")},
    **{column: f"total({column}) {_OF_DEVICES}" for column in _DEVICE_COLUMNS},
    **{f"{part}_j": f"total({joules}) {_OF_DEVICES}" for part, joules in PARTS_J.items()},
    **{f"{part}_g": f"total(({joules}) * g_per_kwh) {_OF_DEVICES} / {J_PER_KWH}" for part, joules in PARTS_J.items()},
    **{f"wasted_{name}": f"total({value}) FILTER (WHERE {IS_WASTED})" for name, value in _COST.items()},
    **{f"delivery_{name}": f"total({value}) FILTER (WHERE {IS_DELIVERY})" for name, value in _COST.items()},
    **{f"keepers_{name}": f"total({value}) FILTER (WHERE {IS_KEEPER})" for name, value in _COST.items()},
    **{f"aggregators_{name}": f"total({value}) FILTER (WHERE {IS_AGGREGATOR})" for name, value in _COST.items()},
    # The sessions whose own usage record shows that their device has neither a sensor nor a power profile. A browser's
    # are left out, as its owner can do nothing about that.
    "unprofiled": "total(imputed_j > 0 AND measured_j + profile_j = 0 AND NOT imputed AND runtime NOT LIKE 'web%') "
    + _OF_DEVICES,
}


def read_sums(db: sqlite3.Connection, where: str = "1", values: Mapping[str, Any] | None = None) -> dict[str, float]:
    """Return every sum, over the sessions for which the SQL `where` holds. `values` are that SQL's parameters."""
    sums = _SUMS | {"screen_s": f"total({column_or_null(db, 'sessions', 'screen_s')})"}
    row = db.execute(f"SELECT {', '.join(sums.values())} FROM sessions WHERE {where}", values or {}).fetchone()
    return dict(zip(sums, row, strict=True))


def cost_of(sums: Mapping[str, float], group: str) -> dict[str, float]:
    """Return the `sessions`, `energy_j` and `co2e_g` of the group "wasted", "delivery", "keepers" or "aggregators"."""
    return {name: sums[f"{group}_{name}"] for name in _COST} | {"sessions": int(sums[f"{group}_sessions"])}

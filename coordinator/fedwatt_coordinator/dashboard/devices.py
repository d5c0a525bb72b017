"""Works out each device's state and totals from the ledger's copy."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from fedwatt_coordinator.dashboard.ledger import Ledger, Numbering
from fedwatt_coordinator.dispatch.notices import OFFLINE, READY, REVOKED
from fedwatt_coordinator.report.grids import place_name
from fedwatt_wire.manifest import Array

TRAINING, LOST, SIMULATED = "training", "lost in mid-session", "simulated"
ROLES = {"unmasked": "keeper", "aggregated": "aggregator"}  # shown as the state of whoever has such sessions
LABEL_COLUMNS = ("state", "model", "place", "runtime")


@dataclass(frozen=True)
class Devices:
    """A table with a row for each of `names`. Each of its `LABEL_COLUMNS` holds indices into `labels`.

    The column `seen_unix_s` is 0 for a device that is online now.
    """

    names: list[str]
    labels: list[str]
    columns: dict[str, Array]

    @property
    def states(self) -> Counter[str]:
        """How many devices are in each state."""
        counts = np.bincount(self.columns["state"])
        return Counter({self.labels[state]: int(counts[state]) for state in np.flatnonzero(counts)})

    @property
    def count(self) -> int:
        """How many rows are of real devices, and not of keepers or aggregators."""
        return sum(rows for state, rows in self.states.items() if state not in ROLES.values())

    def top(self, column: str) -> tuple[str, float] | None:
        """Return the device with the most in a column, and that amount, or None if no device has any."""
        values = self.columns[column]
        return (self.names[values.argmax()], float(values.max())) if values.any() else None


def devices_of(ledger: Ledger, labels: Numbering, *, is_served: bool, ended_unix_s: float | None) -> Devices:
    """Return the table of devices. `labels` numbers its texts, the same way from one call to the next.

    A run that nobody serves knows only the state that each device had at `ended_unix_s`, its last heartbeat.
    """
    sessions, size = ledger.sessions, len(ledger.names)
    device = np.ascontiguousarray(sessions["device"])

    def total(values: Array | None) -> Array:
        return np.bincount(device, values, size)

    is_wasted = ledger.flag("is_wasted")
    columns = {
        "sessions": total(None),
        "energy_j": total(sessions["energy_j"]),
        "co2e_g": total(sessions["co2e_g"]),
        "wasted_j": total(sessions["energy_j"] * is_wasted),
        "wasted_g": total(sessions["co2e_g"] * is_wasted),
        "problems": total(ledger.flag("has_failed") | ledger.flag("is_bounded")),
    }
    columns |= _descriptions(ledger, labels, device)

    ready, training, lost, *away = labels.of([READY, TRAINING, LOST, OFFLINE, REVOKED, SIMULATED, *ROLES.values()])
    state, is_away = columns["state"], np.isin(columns["state"], away)
    if is_served:
        is_in_session = total(ledger.flag("is_open")) > 0
        state[is_in_session & (state == ready)] = training
        state[is_in_session & (state == away[0])] = lost
        columns["problems"] = columns["problems"] + (state == lost)

    seen_unix_s = ledger.since_unix_s.copy()
    np.maximum.at(seen_unix_s, device, sessions["started_unix_s"] + sessions["ends_s"] - sessions["started_s"])
    # The estimate for a lost session runs on for a while, so the time at which the device left is the better one.
    seen_unix_s = np.where(is_away & (ledger.since_unix_s > 0), ledger.since_unix_s, seen_unix_s)
    seen_unix_s[~is_away] = 0 if is_served else np.maximum(seen_unix_s[~is_away], ended_unix_s or 0)
    return Devices(list(ledger.names.numbers), list(labels.numbers), columns | {"seen_unix_s": seen_unix_s})


def _descriptions(ledger: Ledger, labels: Numbering, device: Array) -> dict[str, Array]:
    """Return the `LABEL_COLUMNS`. They are from each device's latest session, or else from its check-in."""
    latest = np.full(len(ledger.names), -1)
    latest[device] = ledger.sessions["kind"]  # of several values for one device, the last stays
    # The runtime is known only from a usage record, which an open session lacks.
    has_runtime, trained = ledger.flag("runtime"), np.full(len(ledger.names), -1)
    trained[device[has_runtime]] = ledger.sessions["kind"][has_runtime]

    def pick(texts: list[str], indices: Array, if_none: str = "") -> Array:
        return np.array(labels.of([*texts, if_none]))[indices]  # so the index -1 gives `if_none`

    kinds, presences = ledger.kinds, ledger.presences
    state = pick([each.state for each in presences], ledger.presence, SIMULATED)
    for outcome, label in zip(ROLES, labels.of(list(ROLES.values())), strict=True):
        state[device[np.array([kind.outcome == outcome for kind in kinds], bool).take(ledger.sessions["kind"])]] = label
    stated_model = pick([each.model for each in presences], ledger.presence)
    stated_place = pick([place_name(each.country, None) for each in presences], ledger.presence)
    return {
        "state": state,
        "model": np.where(latest < 0, stated_model, pick([kind.model or "" for kind in kinds], latest)),
        "place": np.where(latest < 0, stated_place, pick([place_name(k.country, k.zone) for k in kinds], latest)),
        "runtime": pick([kind.runtime or "" for kind in kinds], trained),
    }

"""Works out what devices drew while they were switched on and in no session.

A *spell* is a time in which one device was on. The spells of all runs are merged, so that a device that served two runs
at once is on only once. The time of its sessions, in any run, is then taken out, as the ledger has priced that already.
"""

import math
import sqlite3
from collections import defaultdict
from itertools import count

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedwatt_coordinator.account.entries import Entries, at_yearly_means, joined
from fedwatt_coordinator.account.half_hours import by_source, half_hours_of
from fedwatt_coordinator.account.hardware import Hardware
from fedwatt_coordinator.account.ledger import PRICED_S
from fedwatt_coordinator.account.period import Period
from fedwatt_coordinator.store.migration import column_or_null
from fedwatt_coordinator.store.session_kinds import IS_AGGREGATOR
from fedwatt_power.countries import country_of_zone
from fedwatt_power.devices.standby import standby_of
from fedwatt_power.pricing import BASES, co2e_g
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import Standby
from fedwatt_wire.schema import SchemaError, from_json

MAX_SPLITS = 5_000_000  # of spells into slices. It bounds the memory that a long period with --always-on can take.
MIN_REST_S = 1e-5  # less than this is rounding, as Unix times are exact only to a microsecond
BETWEEN_RUNS = "(between runs)"  # stands in for a run's name
# How it is known that a device was on: the coordinator saw it, the run's sessions suggest it, or the user says so.
RECORDED, ESTIMATED, STATED = "recorded", "estimated", "stated"
_LABELS = ["device", "device_model", "country", "zone", "standby"]
_TIMES = ["from_unix_s", "until_unix_s"]

_RECORDED_SPELLS = f"""
    SELECT {", ".join(_LABELS)}, from_unix_s,
        coalesce(until_unix_s, max(from_unix_s, (SELECT total(unix_s) FROM heartbeat))), '{RECORDED}'
    FROM presence"""
# A simulation records no spells, and nor did run formats 1 and 2. Each device that such a run knows is taken to have
# been on while it was served. The run's clock stops between such stretches, so each has its own offset from Unix time.
_ESTIMATED_SPELLS = f"""
    WITH early AS (
        SELECT * FROM own
        WHERE started_unix_s < (SELECT coalesce(min(from_unix_s), 1e18) FROM presence) AND NOT {IS_AGGREGATOR}
    ), stretches AS (
        SELECT min(started_unix_s) AS first_s, max(started_unix_s + {PRICED_S} + waiting_s) AS last_s
        FROM early GROUP BY round((started_unix_s - started_s) / 60)
    ), known AS (  -- beside max(), SQLite takes plain columns from the row with the maximum
        SELECT device, device_model, country, {{zone}} AS zone, max(device_model NOT NULL) FROM early GROUP BY device
        UNION ALL
        SELECT device, device_model, country, NULL, 1 FROM devices
        WHERE device NOT IN (SELECT device FROM own UNION SELECT device FROM presence)
    )
    SELECT device, device_model, country, zone, NULL, first_s, last_s, '{ESTIMATED}' FROM known, stretches"""


def _without_overlaps(spans: pd.DataFrame) -> pd.DataFrame:
    """Sort spans by device `number` and time, and start each no earlier than the end of all those before it."""
    spans = spans.sort_values(["number", "from_unix_s"], kind="stable", ignore_index=True)
    reached_s = spans.groupby("number")["until_unix_s"].cummax()
    before_s = reached_s.groupby(spans["number"]).shift(fill_value=-math.inf)
    return spans.assign(from_unix_s=np.maximum(spans["from_unix_s"], before_s), until_unix_s=reached_s)


def _gaps(spells: pd.DataFrame, period: Period) -> pd.DataFrame:
    """Return the rest of the period as spells. In each, a device is as it last was, or else as it was first seen."""
    next_s = spells.groupby("number")["from_unix_s"].shift(-1, fill_value=period.until_unix_s)
    first = spells.drop_duplicates("number")
    before = first.assign(from_unix_s=period.from_unix_s, until_unix_s=first["from_unix_s"])
    after = spells.assign(from_unix_s=spells["until_unix_s"], until_unix_s=next_s)
    return pd.concat([before, after]).assign(run=BETWEEN_RUNS)


def _in_slices(spells: pd.DataFrame, period: Period, edges_unix_s: NDArray[np.float64]) -> pd.DataFrame:
    """Cut spells to the period, and split them where slices meet."""
    spells = spells.assign(**{name: spells[name].clip(period.from_unix_s, period.until_unix_s) for name in _TIMES})
    spells = spells[spells["from_unix_s"] < spells["until_unix_s"]].reset_index(drop=True)
    first = np.searchsorted(edges_unix_s, spells["from_unix_s"], side="right") - 1
    slices = np.searchsorted(edges_unix_s, spells["until_unix_s"], side="left") - first
    if (splits := int(slices.sum()) - len(spells)) > MAX_SPLITS:
        raise FedwattError(
            f"the standby has {splits:,} entries, one for each device in each month or period of a factor, and the "
            f"limit is {MAX_SPLITS:,}; give a shorter period with --from and --to"
        )
    pieces = spells.loc[spells.index.repeat(slices)]
    edge = np.repeat(first, slices) + pieces.groupby(level=0).cumcount().to_numpy(int)
    return pieces.assign(
        slice_unix_s=edges_unix_s[edge],
        from_unix_s=np.maximum(pieces["from_unix_s"], edges_unix_s[edge]),
        until_unix_s=np.minimum(pieces["until_unix_s"], edges_unix_s[edge + 1]),
    ).reset_index(drop=True)


def _idle_spans(spells: pd.DataFrame, sessions: pd.DataFrame) -> pd.DataFrame:
    """Return the spans of time in which a device was in a spell and in no session, each with its `spell`'s position.

    It goes through each device's starts and ends in order, with running sums of the open spell and the open sessions.
    """

    def changes(spans: pd.DataFrame, spell: NDArray[np.int64] | int, busy: int) -> list[pd.DataFrame]:
        return [
            pd.DataFrame({"number": spans["number"], "unix_s": spans[end], "spell": sign * spell, "busy": sign * busy})
            for end, sign in zip(_TIMES, (1, -1), strict=True)
        ]

    # Spells count from 1 here, so that a sum of 0 means that the device is off.
    events = pd.concat([*changes(spells, np.arange(len(spells)) + 1, 0), *changes(sessions, 0, 1)])
    events = events.sort_values(["number", "unix_s"], ignore_index=True)
    spell, next_s = events["spell"].cumsum(), events["unix_s"].shift(-1)
    is_idle = (spell > 0) & (events["busy"].cumsum() == 0) & (events["unix_s"] < next_s)
    return pd.DataFrame({"spell": spell - 1, "from_unix_s": events["unix_s"], "until_unix_s": next_s})[is_idle]


def _seconds_by_source(spells: pd.DataFrame, sessions: pd.DataFrame, half_hours: pd.DataFrame) -> pd.DataFrame:
    """Sum the spells' idle `seconds` by their labels and by the source of the carbon intensity, as in `by_source`.

    The source "" has the seconds that no series or feed covers, and also `busy_s`, the time in sessions.
    """
    idle = _idle_spans(spells, sessions)
    idle_s = (idle["until_unix_s"] - idle["from_unix_s"]).groupby(idle["spell"]).sum()
    rest_s = idle_s = idle_s.reindex(spells.index, fill_value=0.0)
    covered = list(by_source(half_hours, spells, idle))
    for each in covered:
        rest_s = rest_s.sub(each["seconds"], fill_value=0)
    busy_s = spells["until_unix_s"] - spells["from_unix_s"] - idle_s
    rest = pd.DataFrame({"seconds": rest_s, "busy_s": busy_s})
    rest = rest.where(rest >= MIN_REST_S, 0.0).assign(weighted=0.0, intensity="")
    labels = [*_LABELS, "run", "known", "slice_unix_s"]
    kind = spells.groupby(labels).ngroup().rename("kind")  # a number takes less memory than the labels
    sums = pd.concat([rest, *covered]).join(kind).groupby(["kind", "intensity"]).sum().reset_index("intensity")
    firsts = kind.drop_duplicates()
    return sums.join(spells.loc[firsts.index, labels].set_axis(firsts)).reset_index(drop=True)


def _own_watts(model: str, stated_json: str) -> tuple[float, str, float, float]:
    """Return the watts that a device stated, with their basis and spread. Without any, impute them from its model."""
    standby = from_json(stated_json, Standby) if stated_json else standby_of(model)
    return standby.watts, standby.basis if stated_json else "imputed", *standby.spread


def _priced(idle: pd.DataFrame, hardware: Hardware | None, standby_w: float | None) -> pd.DataFrame:
    """Add joules and grams to the idle `seconds`. The user's watts replace a device's own, and have no range."""
    kinds = idle[["device_model", "standby"]].drop_duplicates()
    own = [_own_watts(*kind) for kind in kinds.itertuples(index=False)]
    idle = idle.merge(kinds.join(pd.DataFrame(own, kinds.index, ["watts", "basis", "low", "high"])))
    stated_w = hardware.figure(idle, "standby_w") if hardware else pd.Series(math.nan, idle.index)
    if standby_w is not None:
        stated_w = stated_w.fillna(standby_w)
    idle.loc[stated_w.notna(), ["basis", "low", "high"]] = "profile", 1.0, 1.0  # as for the agent's --watts
    # A device whose spell is only an estimate may have been switched off.
    idle.loc[idle["known"] == ESTIMATED, ["basis", "low"]] = "imputed", 0.0
    watts = stated_w.fillna(idle["watts"])
    energy_j = idle["seconds"] * watts
    by_basis = {f"{basis}_j": energy_j.where(idle["basis"] == basis, 0.0) for basis in BASES}
    ranged = idle.assign(energy_j=energy_j, low_j=energy_j * idle["low"], high_j=energy_j * idle["high"], **by_basis)
    priced = at_yearly_means(ranged).assign(part="devices", in_sessions_j=idle["busy_s"] * watts)
    covered = idle[idle["intensity"] != ""]
    grams = co2e_g(energy_j[covered.index], covered["weighted"] / covered["seconds"])
    ranges = {"low_g": grams * covered["low"], "high_g": grams * covered["high"]}
    priced.update(covered[["intensity"]].assign(co2e_g=grams, **ranges))
    return priced


class Spells:
    """Gathers the spells and the sessions' times of one run after another, and then prices the standby."""

    def __init__(self, period: Period) -> None:
        self._period = period
        self._numbers: dict[str, int] = defaultdict(count().__next__)  # numbers take less memory than devices' names
        self._spells: list[pd.DataFrame] = []
        self._sessions: list[pd.DataFrame] = []
        self._half_hours: list[pd.DataFrame] = []

    def add(self, db: sqlite3.Connection, run: str) -> bool:
        """Read a run's spells and sessions. Return whether any of its spells in the period had to be estimated."""
        estimated = _ESTIMATED_SPELLS.format(zone=column_or_null(db, "sessions", "zone"))
        rows = [tuple(row) for query in (_RECORDED_SPELLS, estimated) for row in db.execute(query)]
        spells = pd.DataFrame(rows, columns=[*_LABELS, *_TIMES, "known"]).astype(dict.fromkeys(_TIMES, float))
        spells[_LABELS] = spells[_LABELS].astype(object).fillna("").astype(str)
        implied = spells["zone"].map({zone: country_of_zone(zone) or "" for zone in spells["zone"].unique()})
        spells["country"] = spells["country"].where(spells["country"] != "", implied)  # as for sessions
        try:
            for stated_json in filter(None, spells["standby"].unique()):
                from_json(stated_json, Standby)
        except SchemaError as error:
            raise sqlite3.DatabaseError(f"a device's standby power: {error}") from None
        numbers = np.array([self._numbers[name] for name in spells["device"].tolist()], np.int64)
        self._spells.append(spells.assign(run=run, number=numbers))

        ended = f"started_unix_s + {PRICED_S}"
        in_period = f"started_unix_s < :until_unix_s AND {ended} > :from_unix_s"
        sessions = db.execute(f"SELECT device, started_unix_s, {ended} FROM own WHERE {in_period}", vars(self._period))
        types = [("number", np.int64), *((name, float) for name in _TIMES)]
        times = np.fromiter(((self._numbers[name], start_s, end_s) for name, start_s, end_s in sessions), types)
        self._sessions.append(pd.DataFrame(times))
        self._half_hours.append(half_hours_of(db, run))
        overlaps = (spells["from_unix_s"] < self._period.until_unix_s) & (
            spells["until_unix_s"] > self._period.from_unix_s
        )
        return bool((overlaps & (spells["known"] == ESTIMATED)).any())

    def whole_period(self) -> Period:
        """Return the period, with an open end closed where the first spell starts or the last one ends."""
        times_s = pd.concat(self._spells)[_TIMES]
        from_s, until_s = self._period.from_unix_s, self._period.until_unix_s
        if times_s.empty:
            return self._period
        from_s = from_s if math.isfinite(from_s) else min(times_s.min(axis=None), until_s)
        return Period(from_s, until_s if math.isfinite(until_s) else max(times_s.max(axis=None), from_s))

    def entries(
        self, edges_unix_s: NDArray[np.float64], hardware: Hardware | None, standby_w: float | None, *, always_on: bool
    ) -> Entries:
        """Return the standby as entries. With `always_on`, every device that a run knows is on for the whole period."""
        period, spells = self.whole_period(), _without_overlaps(pd.concat(self._spells))
        if always_on:
            spells = pd.concat([spells, _gaps(spells, period)]).assign(known=STATED)
        spells = _in_slices(spells, period, edges_unix_s)
        idle = _seconds_by_source(spells, pd.concat(self._sessions), pd.concat(self._half_hours))
        return joined([_priced(idle, hardware, standby_w)] if len(idle) else [])

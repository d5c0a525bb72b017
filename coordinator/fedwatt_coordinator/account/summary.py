"""Gathers an account into the plain data that `fedwatt account --json` prints. Its other forms are made from that."""

import sqlite3
import time
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedwatt_coordinator.account import ledger, sci, sums
from fedwatt_coordinator.account.entries import Entries, joined, printable
from fedwatt_coordinator.account.factors import Factors
from fedwatt_coordinator.account.hardware import Hardware
from fedwatt_coordinator.account.notes import Account, notes
from fedwatt_coordinator.account.options import File, Options
from fedwatt_coordinator.account.period import Period, iso, slice_edges
from fedwatt_coordinator.account.runs import Found, find_runs, opened
from fedwatt_coordinator.account.standby import Spells
from fedwatt_coordinator.store.reading import stored_task

_ASSUMPTIONS = ("method", "network_nj_per_bit", "server_country", "server_core_w", "server_pue")


def _described(run: Found, db: sqlite3.Connection, entries: Entries) -> dict[str, Any]:
    """Return what an auditor needs to find a run again, and to know how it was priced."""
    first_s, last_s = db.execute("SELECT min(started_unix_s), max(started_unix_s) FROM own").fetchone()
    carbon = stored_task(db).carbon
    return {
        "name": run.name,
        "path": printable(str(run.path)),
        "id": run.id,
        "simulated": run.is_simulated,
        "finished": db.execute("SELECT stop_reason FROM run").fetchone()[0] is not None,
        "first_session": iso(first_s),
        "last_session": iso(last_s),
        "sessions": int(entries["sessions"].sum()),
        "assumptions": {key: getattr(carbon, key) for key in _ASSUMPTIONS},
    }


def _line(entries: Entries, location: Factors | None, market: Factors | None) -> sums.Line:
    located = location.location_based(entries) if location else entries
    return sums.Line(located, market.market_based(located) if market else None)


def make_account(paths: Iterable[File], options: Options) -> Account:
    """Return the account of the runs in or under `paths`, which may be finished, live or killed. None is changed."""
    # The user's own input is checked first, as reading the runs can take a while.
    period, unit = Period.between(options.start, options.end, options.dates), sci.unit_of(options)
    location, market = (
        Factors(file, options.decimal, options.dates) if file else None
        for file in (options.location_factors, options.market_factors)
    )
    hardware = Hardware(options.hardware, options.decimal) if options.hardware else None
    edges_unix_s = slice_edges(edge for factors in (location, market) if factors for edge in factors.edges_unix_s)
    edge_list = edges_unix_s.tolist()

    frames, runs, copies, versions, spells = [], [], [], 0, Spells(period)
    found = find_runs([Path(path).expanduser() for path in paths], may_mix=options.mix_simulated)
    for run, db, original in opened(found):
        if original:
            copies.append({"name": run.name, "path": printable(str(run.path)), "of": original.name})
            if not db.execute("SELECT 1 FROM own").fetchone():
                continue
        frames.append(ledger.entries_of(db, period, edge_list).assign(run=run.name))
        runs.append(_described(run, db, frames[-1]) | {"standby_estimated": spells.add(db, run.name)})
        if unit == "version":
            versions += ledger.versions_in(db, period)

    training = _line(joined(frames), location, market)
    idle = spells.entries(edges_unix_s, hardware, options.standby_watts, always_on=options.always_on)
    standby = _line(idle, location, market)
    if hardware:
        for entries in training.location_based, idle:
            hardware.note_devices(entries.drop_duplicates(["device", "device_model"]))
    files = {"location_factors": location, "market_factors": market, "hardware": hardware}
    account = {
        "created": iso(time.time()),
        "fedwatt": version("fedwatt"),
        "period": {"from": iso(period.from_unix_s), "until": iso(period.until_unix_s), "text": str(period)},
        "simulated": any(run["simulated"] for run in runs),
        **sums.totals(training, standby),
        "sci": sci.score(options, training.location_based, standby.location_based, versions, hardware),
        "by": options.by,
        "groups": sums.groups(training, standby, options.by),
        "runs": sorted(runs, key=lambda run: (run["first_session"] or "", run["name"])),
        "copies": copies,
        "files": {name: file and printable(str(file.path)) for name, file in files.items()},
    }
    account["standby"] |= {"always_on": options.always_on, "stated_w": options.standby_watts}
    return account | {"notes": notes(account, spells.whole_period(), files.values())}

"""Run folders whose sessions and spells are written by hand, at any date, through the coordinator's own database."""

from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from itertools import count

from fedwatt_coordinator.algorithms import Version
from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.store.database import Database
from fedwatt_coordinator.store.prices import Prices
from fedwatt_coordinator.store.session_kinds import AGGREGATED, AGGREGATOR_MARK
from fedwatt_coordinator.task.settings import Carbon, Task
from fedwatt_wire.messages import Device, Power, Standby, Usage
from fedwatt_wire.schema import to_json

HOUR_S, KWH_J = 3600, 3.6e6
# It draws exactly 1 kW in a session, so that an hour is 1 kWh.
KILOWATT = Device("Rig", "FR", 4, Power((1000, 1000), 1, 1, "profile", "profile"), standby=Standby(10, "profile"))
_NUMBERS = count()


def unix_s(text):
    return datetime.fromisoformat(text).replace(tzinfo=timezone.utc).timestamp() if isinstance(text, str) else text


class Ledger:
    def __init__(self, db):
        self.db = db

    def session(self, name, start, seconds=HOUR_S, usage=None, outcome="accepted", ending="completed", **device):
        session = f"s{AGGREGATOR_MARK if outcome == AGGREGATED else '-'}{next(_NUMBERS)}"
        started_s = unix_s(start) - self.db.run()["created_unix_s"]
        self.db.add_session(Lease(session, name, 0, 0, started_s, 1), unix_s(start), outcome=outcome, staleness=0)
        self.db.record(session, replace(KILOWATT, **device), usage or Usage(compute_s=seconds, examples=10), ending)
        self.db.update_run(elapsed_s=max(self.db.run()["elapsed_s"], started_s + seconds))

    def spell(self, name, start, end=None, **device):
        spell = self.db.begin_presence(name, replace(KILOWATT, **device), unix_s(start))
        if end:
            self.db.end_presence(spell, unix_s(end))


@contextmanager
def ledger(folder, server_cpu_s=0.0, stop_reason="max_versions", simulation=None, **carbon):
    """Make a run in `folder`, or add to the one that is there."""
    folder.mkdir(parents=True, exist_ok=True)
    task = Task("bundle", carbon=Carbon(**carbon))
    prices = Prices(task.carbon)
    with closing(Database(folder, prices, is_durable=False)) as db:
        if db.run() is None:
            db.create_run(
                id=f"{next(_NUMBERS):016x}",
                created_unix_s=unix_s("2026-01-01"),
                task=to_json(task),
                simulation=simulation,
                stop_reason=stop_reason,
                server_cpu_s=server_cpu_s,
                server_j=prices.server_j(server_cpu_s),
            )
            db.add_version(Version(0, "", "", 0, 0, 0, 0, 0, None, {}), ())
        yield Ledger(db)
        db.commit()

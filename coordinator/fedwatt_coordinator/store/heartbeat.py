"""The heartbeat: what a coordinator is doing, as it writes that to `run.db` every few seconds.

With it, any process that reads the run folder can tell a working coordinator from one that waits or is frozen.
"""

import sqlite3
from dataclasses import dataclass
from typing import Literal

from fedwatt_wire.schema import from_json

BEAT_EVERY_S = 3.0
# A coordinator beats only once as it begins "connecting" or "writing" its results, since both block its loop.
Phase = Literal["connecting", "training", "idle", "aggregating", "writing", "delivering", "ended"]


@dataclass(frozen=True)
class Activity:
    """What the coordinator was doing at a heartbeat.

    Attributes:
        phase: It is "training" while any session is open, and "idle" while none is. That began at `since_unix_s`.
        broker: The broker's URL, without credentials.
        silent_s: The time since any message came through the broker.
        online: How many devices are online. Of those, `ready` may train, and of those, `backed_off` must wait first.
        sessions: How many sessions are open. In `lost` of them the device has gone offline; `lost_names` has a few.
        failures: How many sessions have failed since an update last came. `last_failure` describes the latest.
        reserve_g: The part of `stop.max_co2e_g` that is kept for sending out the final model.
        hold: A sentence on what the run waits for because of [privacy], such as a keeper, or "".
        aggregator_hold: A sentence on why no aggregator can serve a session, or "".
    """

    phase: Phase
    since_unix_s: float
    broker: str = ""
    is_connected: bool = True
    silent_s: float = 0.0
    online: int = 0
    ready: int = 0
    backed_off: int = 0
    sessions: int = 0
    lost: int = 0
    lost_names: tuple[str, ...] = ()
    failures: int = 0
    last_failure: str = ""
    reserve_g: float = 0.0
    hold: str = ""
    aggregator_hold: str = ""


@dataclass(frozen=True)
class Heartbeat:
    unix_s: float
    activity: Activity


def last_heartbeat(db: sqlite3.Connection) -> Heartbeat | None:
    """Return the run's last heartbeat. A simulation has none, nor has a run that an earlier release served."""
    row = db.execute("SELECT unix_s, activity FROM heartbeat").fetchone()
    return Heartbeat(row["unix_s"], from_json(row["activity"], Activity)) if row else None

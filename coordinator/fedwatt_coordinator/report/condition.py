"""Says in words what state a run is in, why, and what to do about it. `fedwatt status` and the dashboard show this.

Three things tell: whether a process holds the run folder's lock, the run's stop reason, and the coordinator's last
heartbeat. Where several things are wrong, the one that explains the others is named: a frozen coordinator before a lost
broker, and that before missing devices.
"""

import json
import sqlite3
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from fedwatt_coordinator.daemon.folder import entry_of
from fedwatt_coordinator.engine.pool import devices_needed
from fedwatt_coordinator.engine.stopping import HOPELESS
from fedwatt_coordinator.report.formatting import counted, whole_duration
from fedwatt_coordinator.store.heartbeat import BEAT_EVERY_S, Activity, Heartbeat, last_heartbeat
from fedwatt_coordinator.task.settings import Task
from fedwatt_epos.windows import SLOT_S
from fedwatt_wire.messages import DEFAULT_DATASET, HELLO_EVERY_S

FROZEN_S = 3 * BEAT_EVERY_S  # without a heartbeat
DEAF_S = 1.5 * HELLO_EVERY_S  # without any message, not even the echo of the coordinator's own claim
BRIEF_S = 5.0  # a shorter pause between sessions is part of training
MIN_FAILURES = 3  # in a row, to say that sessions keep failing
MAX_REASONS = 3
HEARTBEAT_FORMAT = 3  # the first run format that has a heartbeat
_IS_AWAY = "state IN ('offline', 'revoked')"
Level = Literal["good", "waiting", "problem", "done"]


@dataclass(frozen=True)
class Condition:
    """A run's state in words. `is_over` says that no process is working on the run."""

    level: Level
    title: str
    cause: str
    remedy: str = ""
    is_over: bool = False


def condition_of(db: sqlite3.Connection, task: Task, locked_unix_s: float | None) -> Condition:
    """Return a run's condition. `locked_unix_s` is when a process locked its folder, if one holds it.

    Look at the lock before opening `db`. Otherwise a run that finishes in between would seem to have died.
    """
    run, beat = db.execute("SELECT * FROM run").fetchone(), last_heartbeat(db)
    if locked_unix_s is None:
        return _of_ended_run(run["stop_reason"], beat, is_simulated=bool(run["simulation"]))
    if run["simulation"]:
        return Condition("good", "Simulating", "The training is real; times, joules and grams are simulated.")
    if db.execute("PRAGMA user_version").fetchone()[0] < HEARTBEAT_FORMAT:
        cause = "A coordinator holds the run, which is in an earlier release's format and does not record its state."
        return Condition("waiting", "In use, state unknown", cause, "See its log, or resume the run with this release.")
    if beat is None or beat.unix_s < locked_unix_s:
        since = whole_duration(time.time() - locked_unix_s)
        return Condition("waiting", "Starting", f"The coordinator has been opening the run for {since}.")
    if stuck := _of_stuck_coordinator(beat):
        return stuck
    if beat.activity.phase in ("writing", "ended"):
        return Condition("good", "Finishing", "The coordinator is writing the results and collecting the last costs.")
    if beat.activity.phase == "delivering":
        cause = f"Training has stopped ({run['stop_reason']}). {counted(beat.activity.sessions, 'device')} in progress."
        return Condition("good", "Sending the final model", cause)
    return _of_fleet(db, task, beat.activity)


def for_a_service(condition: Condition, run_path: Path) -> Condition:
    """Return the condition of a run in a service's folder. If it is unfinished, its task's state tells why."""
    if not (condition.is_over and condition.remedy):
        return condition
    entry = entry_of(run_path.resolve())
    if entry is None:  # such as the run of a removed task
        return replace(condition, remedy="")
    if entry.state == "cancelled":
        return replace(condition, title="Cancelled", remedy="")
    if entry.state == "failed":
        remedy = f"See its log. `fedwatt resume {entry.name}` tries again, and `submit --replace` changes the task."
        return replace(condition, level="problem", title="Failed", cause=f"{entry.detail}.", remedy=remedy)
    if entry.state == "paused":
        return replace(condition, title="Paused", remedy=f"`fedwatt resume {entry.name}` goes on with it.")
    return replace(condition, remedy="The service goes on with it by itself; `fedwatt tasks` gives its state.")


def _of_ended_run(stop_reason: str | None, beat: Heartbeat | None, *, is_simulated: bool) -> Condition:
    if stop_reason and stop_reason.startswith(HOPELESS):
        return Condition("problem", "Failed", f"It gave up, as {stop_reason}.", "Change the task.", is_over=True)
    has_died = beat is not None and beat.activity.phase != "ended"
    if stop_reason and has_died:
        cause = f"It met a stop rule ({stop_reason}), but the coordinator died while it wrote or sent out the results."
        remedy = "Run the same `fedwatt serve` command again to complete that."
        return Condition("waiting", "Finished, but cut short", cause, remedy, is_over=True)
    if stop_reason:
        return Condition("done", "Finished", f"It met a stop rule: {stop_reason}.", is_over=True)
    remedy = f"Run the same `fedwatt {'simulate' if is_simulated else 'serve'}` command again to resume it."
    if has_died:
        cause = "The coordinator was killed or failed before the run had finished."
        return Condition("problem", "Interrupted", cause, f"Look at its log. {remedy}", is_over=True)
    how = "was stopped" if beat else "was stopped, or died,"  # only a heartbeat tells which
    return Condition("waiting", "Interrupted", f"It {how} before it met a stop rule.", remedy, is_over=True)


def _of_stuck_coordinator(beat: Heartbeat) -> Condition | None:
    """Return the condition of a coordinator that is frozen or cut off from the fleet, or else None."""
    now, age_s = beat.activity, time.time() - beat.unix_s
    if age_s > FROZEN_S and now.phase not in ("connecting", "writing", "ended"):
        cause = f"Its process is alive, but has been frozen for {whole_duration(age_s)}."
        remedy = "See whether it is suspended, or short of memory or disk. If need be, kill it, and resume the run."
        return Condition("problem", "The coordinator is not responding", cause, remedy)
    if now.phase in ("writing", "ended"):
        return None
    if not now.is_connected:
        remedy = "Start the broker, or mend the network. The run then goes on by itself."
        return Condition("problem", "The broker is down", f"The coordinator cannot reach {now.broker}.", remedy)
    if now.silent_s > DEAF_S:
        cause = f"Nothing has come from {now.broker} for {whole_duration(now.silent_s)}."
        return Condition("problem", "The broker is silent", cause, "See whether it is frozen, or the network stalled.")
    return None


def _of_fleet(db: sqlite3.Connection, task: Task, now: Activity) -> Condition:
    """Return the condition of a coordinator that is connected, and is to train."""
    phase_s, server = time.time() - now.since_unix_s, task.server
    lost, restart = _lost_devices(now), "Restart its agent" if now.lost == 1 else "Restart their agents"
    if now.aggregator_hold:
        return Condition("problem", "Waiting for an aggregator", now.aggregator_hold)
    if now.hold and now.online:
        return Condition("waiting", "Waiting for privacy", now.hold)
    if now.phase == "aggregating" and phase_s > BRIEF_S:
        cause = f"The coordinator has been aggregating, scoring or running callbacks for {whole_duration(phase_s)}."
        return Condition("good", "Making a version", cause)
    if now.lost and now.lost == now.sessions:
        remedy = f"{restart}, or wait: a session times out {server.session_timeout_s:g} s after it began."
        return Condition("problem", "Waiting for a lost device", lost, remedy)
    if not now.online:
        has_had_any = db.execute(f"SELECT 1 FROM devices WHERE {_IS_AWAY}").fetchone()
        cause = "Every device is offline." if has_had_any else f"No device{_choice(task)} has checked in."
        remedy = "Start an agent. If one is running, run `fedwatt-agent doctor` on its device."
        return Condition("waiting", "Waiting for devices", cause, remedy)
    is_stalled = now.failures >= max(MIN_FAILURES, now.online)
    if is_stalled or (not now.sessions and now.failures and 0 < now.ready <= now.backed_off):
        cause = f"{counted(now.failures, 'session')} failed with no update since, the latest on {now.last_failure}."
        return Condition(
            "problem", "Sessions are failing", cause, "Mend that cause; devices are tried again by themselves."
        )
    if not now.ready and not now.sessions:
        remedy = "Training goes on as soon as one can. The list of devices says what each one waits for."
        return Condition("waiting", "No device can train", f"Online: {_reasons(db)}.{_next_window(db)}", remedy)
    if now.ready < (needed := devices_needed(server)):
        cause = (
            f"{counted(now.ready, 'device')} can train, and server.aggregation_goal is {needed}, so each "
            f"round waits {server.session_timeout_s:g} s for its deadline. {lost}"
        )
        remedy = "Start more agents." if task.privacy else "Start more agents, or lower that goal and resume."
        return Condition("waiting", "Too few devices", cause.strip(), remedy)
    if now.phase == "idle" and phase_s > BRIEF_S:
        cause = (
            f"{counted(now.ready, 'device')} could train, but none has been selected for {whole_duration(phase_s)}. "
            "They have had their turn, are backed off, or are training for another task."
        )
        return Condition("waiting", "Waiting to start sessions", cause, "More devices would fill the gap.")
    cause = f"{counted(now.online, 'device')} online."
    if now.lost:
        return Condition("waiting", "Training, with a lost device", f"{cause} {lost}", f"{restart}.")
    return Condition("good", "Training", cause)


def _choice(task: Task) -> str:
    """Return what a task chooses its devices by, as in " with the dataset photos and the tag lab", or ""."""
    wanted = [] if task.dataset == DEFAULT_DATASET else [f"the dataset {task.dataset}"]
    wanted += [*(f"the tag {tag}" for tag in task.tags), *task.requires]
    return f" with {' and '.join(wanted)}" if wanted else ""


def _lost_devices(now: Activity) -> str:
    """Name the devices that went offline in their open sessions."""
    more = f" and {now.lost - len(now.lost_names):,} more" if now.lost > len(now.lost_names) else ""
    return f"{', '.join(now.lost_names)}{more} went offline in mid-session." if now.lost else ""


def _next_window(db: sqlite3.Connection) -> str:
    """Return a sentence on when a green schedule next lets a device train, or "" if it plans none to."""
    for start_unix_s, devices in db.execute("SELECT start_unix_s, devices FROM days ORDER BY 1 DESC LIMIT 1"):
        for slot, count in enumerate(json.loads(devices)):
            if count and (opens_unix_s := start_unix_s + slot * SLOT_S) > time.time():
                return time.strftime(" The schedule's next window is at %H:%M UTC.", time.gmtime(opens_unix_s))
    return ""


def _reasons(db: sqlite3.Connection) -> str:
    """List the commonest states of the online devices, as in "3 idle: on battery; 1 outside its window"."""
    query = f"SELECT state, count(*) FROM devices WHERE NOT {_IS_AWAY} GROUP BY 1"
    states = Counter(dict(map(tuple, db.execute(query))))
    shown = states.most_common(MAX_REASONS)
    others = states.total() - sum(count for _, count in shown)
    return "; ".join([*(f"{count:,} {state}" for state, count in shown), *([f"{others:,} others"] if others else [])])

"""Fits simulated devices and a simulated server to the ledgers of real runs, or to `fedwatt-agent bench` output.

A session's `compute_s` is all its time between download and upload, and `stepping_s` is the part of that spent in
training steps. Its `operations` are the floating-point operations of those steps. Its `outcome` is the coordinator's
verdict, and its `device_outcome` is how the device says that it ended.
"""

import functools
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from fedwatt_agent.bench import StepTime
from fedwatt_agent.optimizers.cost import step_operations
from fedwatt_common.documents import read_output
from fedwatt_coordinator.simulation.hardware import DEFAULT_MEMORY_BYTES, STEADY, Hardware, Jitter, ServerCost
from fedwatt_coordinator.simulation.lengths import padded_length
from fedwatt_coordinator.store.reading import reading, stored_task
from fedwatt_coordinator.store.session_kinds import TRAINING_SESSIONS
from fedwatt_power.pricing import GPU_ONLY_SENSOR, compute_energy_j
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import Array, PerBatch, Prefix
from fedwatt_wire.messages import Device, Power
from fedwatt_wire.prefix import suffix_of
from fedwatt_wire.schema import from_json

MAX_SESSIONS = 200_000  # only this many of a run's latest sessions are read
MAX_JITTERS = 200  # sessions of each device whose deviation from its mean is kept, for simulated sessions to draw from
USABLE_MEMORY = 0.25  # the share of a device's memory that training may use
MAX_START_S = 1.0  # the most time before the first session; a real run that took longer was waiting for agents
TINY_S = 1e-9  # prevents a division by 0
# A row of the ledger, with two more keys: `is_first` (the device's first session), and the `operations` of its steps.
Session = dict[str, Any]
# Gives the `sorted_lengths` of the simulated rows that stand for those of the real device with this name.
LengthsOf = Callable[[str], Array | None]


@dataclass(frozen=True)
class Fit:
    """The fitted hardware by device name, the server, and the share of sessions that dropped out."""

    hardware: dict[str, Hardware]
    server: ServerCost
    dropout: float


def _total(sessions: Iterable[Session], column: str) -> float:
    return float(sum(session[column] for session in sessions))


def _usable_bytes(memory_bytes: int) -> float:
    """Return the memory that training may use on a device with this much. A device reports 0 if it does not know."""
    return memory_bytes * USABLE_MEMORY if memory_bytes else DEFAULT_MEMORY_BYTES


def with_speed(hardware: Hardware, samples: Sequence[tuple[int, int, float]]) -> Hardware:
    """Return the hardware with its step overhead and FLOPS fitted to samples of (steps, operations, seconds).

    Samples of about one batch size cannot tell overhead from arithmetic, so both are then scaled by the same factor.
    """
    from scipy.optimize import nnls

    steps, operations, seconds = np.array(samples, float).T
    # If the steps differ enough in size, fit seconds = steps x overhead + operations / FLOPS, with no negative term.
    if (operations / steps).max() > 1.5 * (operations / steps).min():
        terms = np.stack([steps, operations / 1e9], 1) / seconds[:, None]  # so that relative errors are minimised
        (overhead_s, s_per_giga), _ = nnls(terms, np.ones(len(steps)))
        if s_per_giga:
            hardware = replace(hardware, step_overhead_s=float(overhead_s), flops=1e9 / float(s_per_giga))
    # In either case, scale the speed so that the samples' total time comes out right.
    slowness = float(seconds.sum()) / hardware.work_s(int(steps.sum()), int(operations.sum()))
    return replace(hardware, step_overhead_s=hardware.step_overhead_s * slowness, flops=hardware.flops / slowness)


def _fit_device(sessions: Sequence[Session]) -> Device:
    """Describe the device of these sessions. Where a sensor measured a phase, its mean watts replace the profile's."""
    last = sessions[-1]
    power = from_json(last["power"], Power)

    def watts(phase: str) -> float:
        sensed = [session for session in sessions if session[f"measured_{phase}_j"] and session[f"{phase}_s"]]
        return _total(sensed, f"measured_{phase}_j") / _total(sensed, f"{phase}_s") if sensed else 0.0

    is_gpu_only = last["sensor"] == GPU_ONLY_SENSOR
    if cpu_w := watts("compute"):
        if is_gpu_only:  # the sensor leaves out the CPU, whose power still comes from the profile
            # The energy of one second, with the sessions' mean number of busy cores, is the CPU's mean watts.
            cpu_w += compute_energy_j(power.cpu_w, 1.0, _total(sessions, "cpu_s") / _total(sessions, "compute_s"))
        # Two equal points give the same watts for any number of busy cores. `paper_w`, an alternative estimate by a
        # published formula, is dropped in favour of the measurement.
        power = replace(power, cpu_w=(float(cpu_w),) * 2, paper_w=None)
    if not is_gpu_only:
        power = replace(power, rx_w=watts("download") or power.rx_w, tx_w=watts("upload") or power.tx_w)
    return Device(last["device_model"], last["country"], last["threads"], power, zone=last.get("zone"))


def _jitter(hardware: Hardware, session: Session) -> Jitter:
    """Return how a real session differed from what the fitted hardware predicts.

    That is a factor for each of download, compute and upload, and the seconds spent in none of the three.
    """
    expected_s = {
        "download_s": hardware.transfer_s(session["download_bytes"], hardware.downlink_bps),
        "compute_s": hardware.work_s(session["steps"], session["operations"]) + hardware.session_overhead_s,
        "upload_s": hardware.transfer_s(session["upload_bytes"], hardware.uplink_bps),
    }
    download, compute, upload = (session[key] / mean_s if mean_s else 1.0 for key, mean_s in expected_s.items())
    lag_s = session["ended_s"] - session["started_s"] - sum(session[key] for key in expected_s)
    return download, compute, upload, lag_s


def _without_first(sessions: list[Session]) -> list[Session]:
    """Drop each device's first session, which includes loading, unless no other is left."""
    return [session for session in sessions if not session["is_first"]] or sessions


def _fit_hardware(sessions: list[Session], fleet_sessions: list[Session]) -> Hardware:
    """Fit one device to its sessions.

    If it completed none, its speed comes from the interrupted ones, and its links from the `fleet_sessions`.
    """
    completed = [session for session in sessions if session["device_outcome"] == "completed"]
    # `timed` gives the speed of the steps, and `typical` the links and the overhead of a session.
    timed, typical = _without_first(completed or sessions), _without_first(completed or fleet_sessions)

    def bps(phase: str) -> float:
        return 8 * max(_total(typical, f"{phase}_bytes"), 1) / max(_total(typical, f"{phase}_s"), TINY_S)

    overhead_s = max(fmean(session["compute_s"] - session["stepping_s"] for session in typical), 0.0)
    first_s = [session["compute_s"] - session["stepping_s"] for session in completed if session["is_first"]]
    hardware = Hardware(
        _fit_device(sessions),
        memory_bytes=_usable_bytes(sessions[-1]["memory_bytes"]),
        uplink_bps=bps("upload"),
        downlink_bps=bps("download"),
        # The fitted rates already include the latency, as they come from the whole time of each transfer.
        latency_s=0.0,
        busy_cores=_total(timed, "cpu_s") / _total(timed, "compute_s"),
        session_overhead_s=overhead_s,
        loading_s=max(fmean(first_s) - overhead_s, 0.0) if first_s else 0.0,
    )
    # Where features are cached, only a first session has enough arithmetic to show the device's speed.
    timed = [*timed, *(each for each in sessions if each["is_first"] and each.get("prefix_rows"))]
    hardware = with_speed(hardware, [(each["steps"], each["operations"], each["stepping_s"]) for each in timed])
    sample = [session for session in completed if not session["is_first"] and session["ended_s"] is not None]
    jitters = tuple(_jitter(hardware, session) for session in sample[:: len(sample) // MAX_JITTERS + 1])
    return replace(hardware, jitters=jitters or (STEADY,))


def _fit_server(db: sqlite3.Connection) -> ServerCost:
    """Fit the server's CPU time for each update, and the pause between a version and its first session."""
    versions = db.execute("SELECT * FROM versions WHERE version > 0").fetchall()
    begun_s = dict(map(tuple, db.execute(f"SELECT version, min(started_s) FROM {TRAINING_SESSIONS} GROUP BY 1")))
    pauses_s = [begun_s[row["version"]] - row["elapsed_s"] for row in versions if row["version"] in begun_s]
    first, last = versions[0], versions[-1]
    later_updates = sum(row["updates"] for row in versions[1:])
    # The server's CPU time is cumulative. Leave out the first version, whose figure includes starting up.
    cpu_s = (last["server_cpu_s"] - first["server_cpu_s"]) / later_updates if later_updates else ServerCost.update_cpu_s
    version_s = median(pauses_s) if pauses_s else ServerCost.version_s
    start_cpu_s = max(first["server_cpu_s"] - cpu_s * first["updates"], 0.0)
    return ServerCost(cpu_s, version_s, min(*begun_s.values(), MAX_START_S), start_cpu_s)


def _timed_rows(db: sqlite3.Connection) -> list[sqlite3.Row]:
    """Return a run's latest sessions that timed their steps, the oldest first."""
    return db.execute(
        """SELECT *, started_s = min(started_s) OVER (PARTITION BY device) AS is_first FROM sessions
        WHERE NOT imputed AND steps > 0 AND stepping_s > 0 AND compute_s > 0 ORDER BY started_s DESC LIMIT ?""",
        (MAX_SESSIONS,),
    ).fetchall()[::-1]


def count_devices(sources: Sequence[str]) -> int | None:
    """Return how many devices `fit_fleet` finds in the run folders among `sources`, or None if there are none."""
    names: set[str] = set()
    for folder in (path for path in map(Path, sources) if not path.is_file()):
        with reading(folder) as db:
            names.update(row["device"] for row in _timed_rows(db))
    return len(names) or None


def _add_prefix_work(sessions: Sequence[Session], prefix: Prefix, lengths_of: LengthsOf) -> None:
    """Add the operations of the rows that each session took through a frozen prefix to those of its steps.

    A device that reports no `prefix_rows` keeps no features, so it has run the whole model on every batch.
    """
    for session in sessions:
        rows = session["batched"] if session.get("prefix_rows") is None else session["prefix_rows"]
        row_operations = prefix.operations.at(padded_length(lengths_of(session["device"]), 1))
        session["operations"] += round(row_operations.per_example * rows)


def _read_run(folder: Path, lengths_of: LengthsOf) -> tuple[list[Session], ServerCost, float]:
    """Return a run's timed sessions, its server's cost, and the share of its sessions that dropped out."""
    with reading(folder) as db:
        task = stored_task(db)
        if task.privacy:
            raise FedwattError(
                f"{folder}: under [privacy], devices do not say how much work they did, so it cannot be fitted to; use "
                "a run without that, or the output of `fedwatt-agent bench --json`"
            )
        manifest = Bundle.open(folder / "bundle").manifest
        operations = step_operations(suffix_of(manifest) if manifest.prefix else manifest, task.local)
        rows = _timed_rows(db)
        if not any(row["outcome"] == "accepted" and row["device_outcome"] == "completed" for row in rows):
            raise FedwattError(f"{folder}: it has no accepted session with a log to fit; let it make a few versions")

        @functools.cache
        def operations_on(device: str) -> PerBatch:
            """Devices do not reveal their rows' lengths, so those are taken to be as in the simulation."""
            lengths = lengths_of(device)
            if operations.by_length and lengths is None:
                raise FedwattError(
                    f"{folder}: its rows had a free length, which this simulation's data cannot stand in for; "
                    "fit to a run of this model, or to the output of `fedwatt-agent bench --json`"
                )
            return operations.at(padded_length(lengths, task.local.batch_size))

        sessions = [dict(r) | {"operations": operations_on(r["device"]).of(r["steps"], r["batched"])} for r in rows]
        if manifest.prefix:
            _add_prefix_work(sessions, manifest.prefix, lengths_of)
        (dropout,) = db.execute(f"SELECT avg(outcome = 'dropped') FROM {TRAINING_SESSIONS}").fetchone()
        return sessions, _fit_server(db), dropout


def _fit_bench(results: Sequence[StepTime]) -> Hardware:
    """Fit a device's speed to its `bench` results. Its links keep their defaults."""
    last = results[-1]
    memory_bytes = _usable_bytes(last.device.memory_bytes)
    hardware = Hardware(last.device, memory_bytes=memory_bytes, busy_cores=last.cpu_s / last.step_s)
    return with_speed(hardware, [(1, result.operations, result.step_s) for result in results])


def fit_fleet(sources: Sequence[str], lengths_of: LengthsOf) -> Fit:
    """Fit a fleet to run folders and files of `bench` output. The server and the dropout are the last run's."""
    by_device: dict[str, list[Session]] = {}
    benches: dict[str, list[StepTime]] = {}
    server, dropout = ServerCost(), 0.0
    for path in map(Path, sources):
        if path.is_file():
            result = read_output(path, StepTime, "give a run folder, or the output of `fedwatt-agent bench --json`")
            benches.setdefault(f"{result.device.model}, {result.threads} x {result.runtime}", []).append(result)
            continue
        sessions, server, dropout = _read_run(path, lengths_of)
        for session in sessions:
            by_device.setdefault(session["device"], []).append(session)
    completed = [session for each in by_device.values() for session in each if session["device_outcome"] == "completed"]
    # The last 1000 completed sessions stand for the fleet, for any device that completed none itself.
    hardware = {name: _fit_hardware(by_device[name], completed[-1000:]) for name in sorted(by_device)}
    hardware |= {name: _fit_bench(results) for name, results in benches.items()}
    return Fit(hardware, server, dropout)

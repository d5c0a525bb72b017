"""Green schedules on Great Britain's grid in 2020, beside a linear-programming bound, and in a training run."""

import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime, timezone

import numpy as np
from common import ROOT, lay_out_fashion_mlp, print_table, real_data, work_folder, write_task
from matplotlib.figure import Figure
from scipy import optimize, sparse

from fedwatt_agent.planning.timetable import day_cost, day_plans, session_watts
from fedwatt_coordinator.planning.days import DAY_S, day_goals
from fedwatt_coordinator.simulation.fleet import assign_hardware
from fedwatt_coordinator.simulation.presence import available_slots
from fedwatt_coordinator.store.grids import Location
from fedwatt_coordinator.store.prices import Prices
from fedwatt_coordinator.sweep import load_grid, sweep
from fedwatt_coordinator.task.settings import Carbon, Schedule, Task
from fedwatt_coordinator.task.simulation import Simulation
from fedwatt_epos import solve
from fedwatt_epos.windows import BETA, ITERATIONS, SLOTS

DEVICES, DAYS, CAP, QUORUM, WINDOW_HOURS = 1000, 30, 200, 10, 1
START = datetime(2020, 3, 1, 12, tzinfo=timezone.utc)
WAYS = ["When plugged in", "Each its own greenest hour", "I-EPOS", "Linear-programming bound"]


def habits(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Assumed: four in five charge overnight, from about 22:00 for 8 hours, and the rest from about 13:00 for 4."""
    is_nightly = np.arange(count) % 5 > 0
    from_hour = rng.normal(np.where(is_nightly, 22, 13), np.where(is_nightly, 1.5, 2.5))
    return from_hour % 24, np.clip(rng.normal(np.where(is_nightly, 8, 4), 1), 2, 12)


def bound(options: list, grams: list) -> tuple[float, np.ndarray]:
    """Devices may split themselves between windows, and need no company."""
    one_each, windows = sparse.block_diag([np.ones((1, len(each))) for each in options]), np.concatenate(options)
    best = optimize.linprog(np.concatenate(grams), windows.T, np.full(SLOTS, CAP), one_each, np.ones(len(options)))
    return best.fun, best.x @ windows


def one_day(number: int) -> list[tuple[float, np.ndarray]]:
    """The grams and the devices in each slot, for each way."""
    grid, start_s = str(real_data() / "grid/gb_2020.csv"), START.timestamp() + number * DAY_S
    task = Task("unused", carbon=Carbon(intensity=(grid,)), schedule=Schedule(WINDOW_HOURS, CAP, QUORUM))
    fleet = assign_hardware(Simulation(("unused",), countries=("GB",)), list(map(str, range(DEVICES))), None, 0)
    devices = [hardware.device for hardware in fleet.values()]
    day = day_goals(task, Prices(task.carbon), devices, DEVICES, start_s, [0.0] * SLOTS)[Location("GB", None)]
    options, costs, grams, firsts = [], [], [], []
    for device, from_hour, hours in zip(devices, *habits(DEVICES, np.random.default_rng(number)), strict=True):
        watts = session_watts(device)
        own, local = day_plans(day, available_slots(from_hour * 3600, hours * 3600, start_s), watts)
        options.append(own)
        costs.append(local)
        grams.append(own @ day.g_per_kwh * watts / 2000)
        firsts.append(np.argmin((start_s + 1800 * own.argmax(1) - from_hour * 3600) % DAY_S))
    planned = solve(
        options, cost=day_cost(day), local_costs=costs, beta=BETA, iterations=ITERATIONS, seed=number
    ).selected
    ways = [
        tuple(sum(each[pick] for each, pick in zip(what, picks, strict=True)) for what in (grams, options))
        for picks in (firsts, [np.argmin(each) for each in grams], planned)
    ]
    return [*ways, bound(options, grams), (0.0, np.array(day.g_per_kwh))]


def month() -> None:
    with ProcessPoolExecutor() as executor:
        *ways, grids = zip(*executor.map(one_day, range(DAYS)), strict=True)
    grams, table = [sum(g for g, _ in way) for way in ways], []
    for name, way, total in zip(WAYS, ways, grams, strict=True):
        loads = np.array([load for _, load in way])
        shares = f"{1 - total / grams[0]:.1%}", f"{(grams[0] - total) / (grams[0] - grams[-1]):.1%}"
        lonely = loads[loads < QUORUM - 1e-6].sum() / loads.sum()
        table.append([name, f"{total / 1000:.2f}", *shares, f"{loads.max():.0f}", f"{lonely:.1%}"])
    print_table(
        ["Windows", "kg CO2e", "Saving", "Of the bound's", f"Most at once (cap {CAP})", "Work with too little company"],
        table,
    )
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes, hours = figure.subplots(), 12 + np.arange(SLOTS) / 2
    for name, way in zip(WAYS[:3], ways, strict=False):
        axes.step(hours, way[0][1], where="post", label=name)
    axes.axhline(CAP, color="black", lw=0.7)
    axes.set(ylabel="devices training", xlabel="hour (UTC)", title=f"{START:%d %B %Y}, simulated")
    axes.set_xticks(range(12, 37, 3), [str(hour % 24) for hour in range(12, 37, 3)])
    axes.legend(loc="upper left")
    (other := axes.twinx()).plot(hours + 0.25, grids[0][1], color="gray", ls=":")
    other.set_ylabel("g CO2e/kWh (dotted)")
    figure.savefig(ROOT / "docs/img/green-schedule.png", dpi=80)


def training() -> None:
    """The same run with and without a schedule, begun at noon on the first of each month."""
    lay_out_fashion_mlp(folder := work_folder("green_schedule"))
    from_hour, hours = (each.tolist() for each in habits(100, np.random.default_rng(0)))
    fleet = {"data": "train.npz", "countries": "GB", "step_overhead_s": 15}
    ways = {"Whenever plugged in": None, "Scheduled": {"window_hours": 2, "max_devices": 50}}
    runs = {}
    for name, schedule in ways.items():
        task = write_task(
            folder / "task.toml",
            eval_every=120,
            stop={"max_versions": 120},
            server={"mode": "async", "concurrency": 50, "aggregation_goal": 10, "session_timeout_s": 1200},
            carbon={"intensity": str(real_data() / "grid/gb_2020.csv"), "server_country": "GB"},
            simulation=fleet | {"available_from_hour": from_hour, "available_hours": hours},
            schedule=schedule,
            sweep={"simulation.start": [START.replace(month=month).isoformat() for month in range(1, 13)]},
        )
        rows = sweep(load_grid(task), folder / "sweep")
        runs[name] = np.array(
            [(100 * r["quality"], r["duration_s"] / 3600, r["energy_j"] / 3600, r["co2e_g"]) for r in rows]
        )
    table = [[name, *(f"{mean:.1f}" for mean in figures.mean(0))] for name, figures in runs.items()]
    print_table(["Training", "Accuracy %", "Hours", "Wh", "g CO2e"], table)
    plain, scheduled = (figures[:, -1] for figures in runs.values())
    print("Saving by month:", ", ".join(f"{saving:.0%}" for saving in 1 - scheduled / plain))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["month", "training"]:
        {"month": month, "training": training}[part]()

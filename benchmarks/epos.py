"""The I-EPOS solver: its results beside the reference's, the priced variant, and its speed beside a plain loop."""

import sys
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
from common import epos_plans, print_table

from fedwatt_epos import Rss, Xcorr, solve

PLACEMENTS = 30
REFERENCE = {"gaussian": "3.22 ± 0.23", "energy": "0.094 ± 0.012", "bicycle": "0.52 ± 0.08"}
SHAPES = {
    "15 agents": {"agents": 15},
    "100 agents": {"agents": 100},
    "300 agents": {"agents": 300},
    "2 plans": {"plans": 2},
    "10 values": {"values": 10},
    "50 values": {"values": 50},
    "a fixed peak": {"peak": 5},
    "10 iterations": {"iterations": 10},
    "20 iterations": {"iterations": 20},
    "100 iterations": {"iterations": 100},
    "5 children": {"children": 5},
    "beta 0.5": {"beta": 0.5},
    "rss": {"cost": Rss},
    "xcorr": {"cost": Xcorr},
}


def final_costs(name: str, seed: int, shape: dict) -> list[float]:
    options = dict(shape)
    agents, count, values = (options.pop(key, None) for key in ("agents", "plans", "values"))
    plans = [each[:count, :values] for each in epos_plans(name, seed)[:agents]]
    if peak := options.pop("peak", 0):  # that no choice of plans can flatten
        plans = [each + peak * (np.arange(each.shape[1]) < 10) / 10 for each in plans]
    if kind := options.get("cost"):
        options["cost"] = kind(np.sin(np.linspace(0, 6, plans[0].shape[1])))
    # The best correlation is -1.
    return [
        solve(plans, seed=seed, variant=v, **options).combined_cost[-1] + (kind is Xcorr) for v in ("classic", "priced")
    ]


def paired(executor, name: str, placements: int, shape: dict) -> np.ndarray:
    return np.array(list(executor.map(final_costs, [name] * placements, range(placements), [shape] * placements))).T


def quality() -> None:
    with ProcessPoolExecutor() as executor:
        table = []
        for name, theirs in REFERENCE.items():
            classic, priced = paired(executor, name, PLACEMENTS, {})
            table.append(
                [
                    name,
                    theirs,
                    *(f"{c.mean():.3g} ± {c.std():.2g}" for c in (classic, priced)),
                    f"{priced.mean() / classic.mean() - 1:+.1%}",
                ]
            )
        print_table(["Data", "Reference", "Classic", "Priced", "Change"], table)
        table = []
        for label, shape in SHAPES.items():
            means = (paired(executor, name, 10, shape).mean(1) for name in REFERENCE)
            table.append([label, *(f"{priced / classic - 1:+.0%}" for classic, priced in means)])
        print_table(["Priced against classic", *REFERENCE], table)


def plain_loop(plans: np.ndarray, iterations: int = 40) -> float:
    """The same algorithm for two children, an agent at a time."""
    count, total = len(plans), np.zeros(plans.shape[2])
    sums, proposed, is_accepted = np.zeros((count, len(total))), np.zeros((count, len(total))), np.ones(count, bool)
    for iteration in range(iterations):
        for slot in reversed(range(count)):
            children = [child for child in (2 * slot + 1, 2 * slot + 2) if child < count]
            if iteration and children:
                patterns = np.array(list(product((0, 1), repeat=len(children))))
                costs = (total + patterns @ (proposed[children] - sums[children])).var(1)
                is_accepted[children] = patterns[costs.argmin()]
            beneath = sum(proposed[child] if is_accepted[child] else sums[child] for child in children)
            own = plans[count - 1 - slot]
            proposed[slot] = beneath + own[(total - sums[slot] + beneath + own).var(1).argmin()]
        for slot in range(count):
            is_accepted[slot] &= not slot or is_accepted[(slot - 1) // 2]
            if is_accepted[slot]:
                sums[slot] = proposed[slot]
        total = sums[0].copy()
    return total.var()


def timed(function, *arguments, **options) -> tuple[float, object]:
    start_s = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start_s, result


def speed() -> None:
    plans = np.random.default_rng(0).normal(size=(100_000, 16, 100))
    turns = [(timed(plain_loop, plans[:1000]), timed(solve, plans[:1000], variant="classic")) for _ in range(11)]
    assert np.isclose(turns[0][0][1], turns[0][1][1].global_cost[-1])
    loop_s, ours_s = (np.median([turn[at][0] for turn in turns]) for at in range(2))
    print(f"1,000 agents: {ours_s:.3f} s, and the loop {loop_s:.2f} s: {loop_s / ours_s:.1f} times")
    table = []
    for agents in 1000, 10_000, 100_000:
        seconds, _ = timed(solve, plans[:agents], variant="classic")
        tracemalloc.start()
        solve(plans[:agents], variant="classic", iterations=2)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        table.append([f"{agents:,}", f"{seconds / agents * 1e6:.0f}", f"{peak_bytes / agents / 1000:.1f}"])
    print_table(["Agents", "Microseconds an agent", "kB an agent, besides its input"], table)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["quality", "speed"]:
        {"quality": quality, "speed": speed}[part]()

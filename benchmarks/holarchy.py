"""The holarchic I-EPOS study: schemes x scale x children x lambda. Usage: holarchy.py [REPEATS]"""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
from common import ROOT, epos_plans, print_table, work_folder
from matplotlib.figure import Figure

from fedwatt_epos import Holarchy, improvement_index, relative_performance, solve

DATA, CHILDREN, LAMBDAS = ("gaussian", "energy", "bicycle"), (2, 3, 4, 5), (0, 0.25, 0.5, 0.75)
SCHEMES, SCALES = ("initialization", "runtime", "termination"), ("partial", "full")
ITERATIONS, RUNTIME_ITERATIONS, BUDGETS = 40, 10, (30_000, 50_000)
KEPT = ("global_cost", "messages", "synchronised_messages")


def experiment(name: str, children: int, lam: float, repeat: int) -> dict:
    """The baseline, five more plain iterations, and each scheme at each scale, on one placement."""
    if not (path := ROOT / f"runs/holarchy/{name}-{children}-{lam}-{repeat}.json").exists():
        plans, options = (
            epos_plans(name, repeat),
            {"children": children, "lam": lam, "seed": repeat, "variant": "classic"},
        )
        runs = {"longer": solve(plans, iterations=ITERATIONS + 5, **options)}
        for scheme, scale in product(SCHEMES, SCALES):
            holarchy = Holarchy(scheme, repeat % children if scale == "partial" else None)
            iterations = RUNTIME_ITERATIONS if scheme == "runtime" else ITERATIONS
            runs[f"{scheme} {scale}"] = solve(plans, iterations=iterations, holarchy=holarchy, **options)
        figures = {way: {key: getattr(run, key).tolist() for key in KEPT} for way, run in runs.items()}
        figures["baseline"] = {key: values[:ITERATIONS] for key, values in figures["longer"].items()}
        path.with_suffix(".part").write_text(json.dumps(figures))
        path.with_suffix(".part").rename(path)
    return {"name": name, "children": children, "lam": lam} | json.loads(path.read_text())


def chosen(results: list[dict], **keys: object) -> list[dict]:
    return [result for result in results if keys.items() <= {k: result[k] for k in keys}.items()]


def mean_of(values: list[float]) -> str:
    return f"{np.mean(values):+.3f} ± {np.std(values) / len(values) ** 0.5:.3f}" if values else "none ends"


def index(results: list[dict], way: str) -> str:
    return mean_of([improvement_index(r["baseline"]["global_cost"][-1], r[way]["global_cost"][-1]) for r in results])


def from_one_start(result: dict) -> tuple[list[float], list[float]]:
    """A holarchic first iteration begins with the baseline's, and both falls are measured from there."""
    baseline = result["baseline"]["global_cost"]
    return baseline, [baseline[0], *result["runtime partial"]["global_cost"]]


def at_budget(results: list[dict], counted: str, budget: int) -> str:
    """Each side's cost after the last iteration that the budget pays for in whole."""
    indices = []
    for result in results:
        runs = (result["baseline"], "messages"), (result["runtime partial"], counted)
        paid = [(run["global_cost"], np.searchsorted(np.cumsum(run[key]), budget, "right")) for run, key in runs]
        if all(count for _, count in paid):
            indices.append(improvement_index(*(costs[count - 1] for costs, count in paid)))
    return mean_of(indices)


if __name__ == "__main__":
    work_folder("holarchy")
    for name in DATA:
        epos_plans(name, 0)
    jobs = [
        (*each, repeat)
        for repeat in range(int(sys.argv[1]) if sys.argv[1:] else 4)
        for each in product(DATA, CHILDREN, LAMBDAS)
    ]
    with ProcessPoolExecutor() as executor:
        results = list(executor.map(experiment, *zip(*jobs, strict=True)))
    groups = {"all": {}} | {name: {"name": name} for name in DATA}
    groups |= {f"c = {c}": {"children": c} for c in CHILDREN} | {f"lambda = {lam}": {"lam": lam} for lam in LAMBDAS}
    ways = [f"{scheme} {scale}" for scheme, scale in product(SCHEMES, SCALES)]
    table = [
        [label, *(index(chosen(results, **keys), way) for way in (*ways, "longer"))] for label, keys in groups.items()
    ]
    print_table(["Improvement index", *ways, "5 more plain iterations"], table)
    table = []
    for children in 2, 5:
        ours = chosen(results, children=children, lam=0)
        runs = [result["runtime partial"] for result in ours]
        counts = (f"{np.mean([run[key][1] for run in runs]):,.0f}" for key in KEPT[1:])
        performance = np.mean([relative_performance(*from_one_start(r)) for r in ours])
        budgets = (at_budget(ours, counted, budget) for counted in KEPT[1:] for budget in BUDGETS)
        table.append([children, *counts, f"{performance:.3f}", *budgets])
    names = (f"{kind} {budget:,}" for kind in ("total", "synchronised") for budget in BUDGETS)
    print_table(["c", "Messages an iteration", "Synchronised", "Relative performance", *names], table)

    figure = Figure(figsize=(11, 3.3), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3), DATA, strict=True):
        for way in "baseline", "initialization partial", "runtime partial":
            ours = [result[way] for result in chosen(results, name=name, children=2, lam=0)]
            messages, costs = (np.mean([run[key] for run in ours], 0) for key in ("messages", "global_cost"))
            axes.loglog(np.cumsum(messages), costs, marker=".", label=way)
        axes.set(title=name, xlabel="messages", ylabel="variance")
    axes.legend()
    figure.savefig(ROOT / "docs/img/holarchy.png", dpi=80)

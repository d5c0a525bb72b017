"""`tune`: sets up the search, checks its best settings on other seeds, and writes and reports the result.

The search (`search.py`) tries settings in short simulations, called pilots. With `--method paper`, the setting comes
instead from a formula by Prakash et al., which is in `fedwatt_coordinator.delay`.
"""

import math
import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median_low, stdev
from typing import Any, Literal

from scipy import stats

from fedwatt_agent.optimizers.cost import step_bytes
from fedwatt_agent.training.loop import planned
from fedwatt_coordinator import delay
from fedwatt_coordinator.forecast import CONFIDENCE
from fedwatt_coordinator.simulation.hardware import SessionModel
from fedwatt_coordinator.simulation.world import World
from fedwatt_coordinator.task.settings import Task
from fedwatt_coordinator.tuning.costs import CostModel
from fedwatt_coordinator.tuning.pilots import Pilot, PilotRunner, as_error
from fedwatt_coordinator.tuning.plot import plot
from fedwatt_coordinator.tuning.search import Search
from fedwatt_coordinator.tuning.space import TUNED_KEYS, Key, Objective, SearchSpace, Setting, nearest_steps
from fedwatt_coordinator.tuning.task_file import TaskFile
from fedwatt_wire import FedwattError

PILOTS_PER_KEY = 8  # the default limit on pilots, for each key that is tuned
OTHER_SEEDS, FINALISTS = 2, 3  # up to FINALISTS settings are each run again on OTHER_SEEDS more seeds
MAX_OVERRUN = 2.0  # a run on another seed is halted at this multiple of the first run's cost
SEED_LUCK = 1.15  # a runner-up's mean cost over seeds is assumed to be this multiple of its first run's
PILOT_KEYS = ("has_reached", "versions", "duration_s", "co2e_g", "operations")  # reported for each pilot
MAX_BATCH = 4096
# A step is assumed to need this multiple of its ideal peak memory, as runtimes free values later than they could.
MEMORY_SLACK = 2


@dataclass(frozen=True)
class Options:
    """The options of `fedwatt tune`.

    `keep` names settings to leave as they are. `fit` adds run folders or `bench` output to the task's `simulation.fit`,
    so that the pilots use the speeds measured there.

    `method` is "measured" to search with pilots, or "paper" to take the batch size and steps from a formula.
    """

    objective: Objective = "time"
    method: Literal["measured", "paper"] = "measured"
    deadline_hours: float | None = None
    keep: Collection[Key] = ()
    fit: Sequence[str] = ()
    max_pilots: int | None = None
    threads: int | None = None


def _batch_sizes(task: Task, world: World) -> range:
    """Return the batch sizes that the model, the smallest device's memory and the largest device's rows allow."""
    manifest, members = world.bundle.manifest, world.members.values()
    memory_bytes, needs = min(m.hardware.memory_bytes for m in members), step_bytes(manifest, task.local)
    if world.lengths is not None:  # any batch may hold the longest row
        needs = needs.at(world.lengths[-1])
    max_in_memory = int((memory_bytes / MEMORY_SLACK - needs.fixed) / max(needs.per_example, 1))
    if max_in_memory < manifest.min_batch:
        raise FedwattError(
            f"a step needs about {MEMORY_SLACK * needs.of(1, manifest.min_batch) / 1e6:.3g} MB, and a device has "
            f"{memory_bytes / 1e6:.3g} MB for it; raise simulation.memory_mb, or use a smaller model"
        )
    # Tuned batch sizes are powers of two, so go far enough to include the first that holds all of a device's rows.
    max_for_data = 2 * max(member.data.size for member in members) - 1
    most = min(max_in_memory, max_for_data, manifest.executorch_max_batch or MAX_BATCH, MAX_BATCH)
    return range(manifest.min_batch, max(most, manifest.min_batch) + 1)


def _nearest_batch_size(batch_size: int, sizes: range) -> int:
    """Return the power of two in `sizes` that is nearest on a logarithmic scale."""
    powers = [size for power in range(MAX_BATCH.bit_length()) if (size := 1 << power) in sizes]
    return min(powers, key=lambda size: abs(math.log(size / batch_size)))


def _with_tuned(setting: Setting, values: dict[str, Any], tuned_keys: Collection[str]) -> Setting:
    """Return the setting with those of the `values` whose keys are being tuned."""
    return replace(setting, **{key: value for key, value in values.items() if key in tuned_keys})


def _search_space(task: Task, world: World, options: Options) -> SearchSpace:
    """Return the space to search, which starts at the allowed setting nearest to the task's own."""
    # Masked updates cannot be compressed, and the number of devices in a sum is a matter of privacy.
    fixed = ("compression", "concurrency", "mode") if task.privacy and task.privacy.masking else ()
    tuned_keys = [key for key in TUNED_KEYS[options.objective] if key not in (*options.keep, *fixed)]
    sizes = _batch_sizes(task, world)
    if "lr" in tuned_keys and not task.local.lr:
        raise FedwattError("local.lr is 0, so nothing is learnt; set a rate to start from")
    if "steps" not in tuned_keys and not task.local.steps:
        raise FedwattError("--keep steps needs a number for local.steps, as the pilots run on steps; give one")
    rows = median_low(member.data.size for member in world.members.values())
    steps = planned(rows, task.local, sizes.start).steps
    start = Setting.of(task, steps)
    nearest = {"batch_size": _nearest_batch_size(start.batch_size, sizes), "steps": nearest_steps(steps)}
    start = _with_tuned(start, nearest | {"concurrency": min(start.concurrency, len(world.members))}, tuned_keys)
    return SearchSpace(start, tuned_keys, sizes, len(world.members), rows)


def _paper_setting(task: Task, world: World, space: SearchSpace) -> Setting:
    """Return the batch size and steps that the closed form in `delay` gives for the slowest link and processor."""
    fleet = [member.hardware for member in world.members.values()]
    size_bytes = SessionModel(world.bundle, task.local, task.compression, task.personal).upload_bytes
    operations = world.step_operations(task.local).per_example
    talk_s = delay.uplink_s(size_bytes, min(hardware.uplink_bps for hardware in fleet))
    example_s = delay.compute_s(operations, 1, min(hardware.flops for hardware in fleet))
    batch_size, steps = delay.closed_form(talk_s, example_s, min(task.server.max_concurrent, len(fleet)))
    chosen = {"batch_size": _nearest_batch_size(batch_size, space.batch_sizes), "steps": steps}
    return _with_tuned(space.start, chosen, space.tuned_keys)


def _is_far_behind(first: Pilot, aim: Objective, rerun: Pilot) -> bool:
    """Return whether a `rerun` on another seed has cost so much more than the `first` run that it can be halted.

    It must also have made 2 more versions, as one extra version can double the cost of a very short run.
    """
    return rerun.cost(aim) > MAX_OVERRUN * first.cost(aim) and rerun.versions >= first.versions + 2


def _run_finalists(search: Search) -> list[list[Pilot]]:
    """Run the best setting again on other seeds, as its pilot may have been lucky.

    Do the same for the runners-up, as long as they could still win. Return a list of runs for each of these settings,
    which starts with the setting's pilot from the search.
    """
    finalists: list[list[Pilot]] = []
    for pilot in search.ranked()[:FINALISTS]:
        # Stop if an earlier finalist never missed, and costs less on average than this setting is likely to.
        if any(_misses_and_cost(search, runs) < (0, SEED_LUCK * pilot.cost(search.aim)) for runs in finalists):
            break
        # Each offset is added to the task's seed.
        should_halt, offsets = partial(_is_far_behind, pilot, search.aim), range(1, OTHER_SEEDS + 1)
        finalists.append([pilot, *(search.runner.run(pilot.setting, should_halt, offset) for offset in offsets)])
    return finalists


def _misses_and_cost(search: Search, runs: Sequence[Pilot]) -> tuple[int, float]:
    """Return how many of a setting's runs missed the target or the deadline, and their mean cost. Lower is better."""
    # The aim is time until some pilot meets the deadline. When the aim is time, a late run already has a higher cost.
    deadline_s = search.deadline_s if search.aim == "carbon" else math.inf
    misses = [run for run in runs if not run.has_reached or run.duration_s > deadline_s]
    return len(misses), _prediction(runs, search.aim)[0]


def _prediction(runs: Sequence[Pilot], objective: Objective) -> tuple[float, list[float] | None]:
    """Return the geometric mean of the runs' costs, and the interval in which a new run's cost should lie.

    A single run gives its own cost and no interval. Among several runs, the cost of a halted run is extrapolated to the
    target, by a factor of 10 at most.
    """
    costs = [max(run.cost(objective), 1e-12) for run in runs]
    if len(runs) < 2:
        return costs[0], None
    factors = [1 if run.has_reached else min(run.versions_needed / max(run.versions, 1), 10) for run in runs]
    costs = [cost * factor for cost, factor in zip(costs, factors, strict=True)]
    # Runs of equally many versions have nearly equal costs, although one may have come close to needing another. The
    # interpolated versions show that spread.
    versions = [min(run.versions_needed, 10 * run.versions + 1) for run in runs]
    log_std = max(stdev(map(math.log, costs)), stdev(map(math.log, versions)))
    # Student's prediction interval on the logarithms, which becomes a factor on either side of the mean.
    width = math.exp(stats.t.ppf((1 + CONFIDENCE) / 2, len(runs) - 1) * log_std * math.sqrt(1 + 1 / len(runs)))
    mean = geometric_mean(costs)
    return mean, [mean / width, mean * width]


def _best_quality(task: Task, pilot: Pilot) -> float | None:
    """Return the best value of the stop metric that a pilot had, or None if it was never evaluated."""
    error = pilot.curve.least_error
    # `as_error` is its own inverse, so here it turns the error back into the metric.
    return None if math.isinf(error) else as_error(task.stop, error)


def _obstacle(task: Task, runs: Sequence[Pilot], pilots: int, deadline_s: float) -> str | None:
    """Explain why the chosen setting's `runs` miss the target, the deadline or the carbon budget, if they do."""
    stop, (duration_s, _), (co2e_g, _) = task.stop, _prediction(runs, "time"), _prediction(runs, "carbon")
    if not runs[0].has_reached:
        quality = _best_quality(task, runs[0])
        best = f"{stop.metric} {quality:.4g}, in {duration_s:,.3g} s" if quality is not None else "no score"
        fix = "ease stop.target"
        if runs[0].reason.startswith("max_versions"):
            fix += ", or raise stop.max_versions"
        return f"the target of {stop.target:g} looks unreachable: the best of {pilots} pilots had {best}; {fix}"
    if len(runs) > 1 and not any(run.has_reached for run in runs[1:]):
        return "only one seed in three reached the target, so it may be unreachable; ease it or the task's limits"
    if duration_s > deadline_s:
        return (
            f"the deadline of {deadline_s / 3600:.3g} hours is unreachable: the quickest setting found needs "
            f"{duration_s / 3600:.3g} hours; raise --deadline-hours and stop.max_hours, or ease stop.target"
        )
    co2e_g += max(run.reserve_g for run in runs)
    if stop.max_co2e_g and co2e_g > stop.max_co2e_g:
        return (
            f"the target is unreachable within max_co2e_g = {stop.max_co2e_g:g}: this setting needs {co2e_g:.3g} g; "
            "allow more, or tune for carbon"
        )
    return None


def _search(file: TaskFile, world: World, options: Options, deadline_s: float) -> Search:
    """Run the search's pilots or, with --method paper, a single pilot of the setting that the formula gives."""
    task = file.task
    costs, space = CostModel(task, world), _search_space(task, world, options)
    runner = PilotRunner(task, world, costs, file.stated, options.threads)
    space = replace(space, start=runner.fit_to_timeout(space.start, may_change_steps="steps" in space.tuned_keys))
    search = Search(space, costs, runner, options.objective, deadline_s)
    if options.method == "paper":
        setting = _paper_setting(task, world, space)
        # Halt only if the setting is hopeless: after 50 versions, it still needs over 100 times as many.
        search.run_pilot(setting, lambda pilot: pilot.versions >= 50 and pilot.curve.remaining_factor() > 100)
    else:
        max_pilots = options.max_pilots or PILOTS_PER_KEY * max(len(space.tuned_keys), 1)
        search.reach_target(max_pilots)
        if search.ranked() and search.ranked()[0].versions:
            search.improve(max_pilots)
    # If no pilot could make even one version, report why the first one stopped.
    if not any(pilot.versions or pilot.has_reached for pilot in search.pilots):
        raise FedwattError(f"{file.path}: {search.pilots[0].reason}")
    if search.pilots[0].has_reached and not search.pilots[0].versions:
        raise FedwattError(f"{file.path}: the untrained model already meets stop.target; set a harder one")
    return search


def tune(
    task_file: str | os.PathLike[str], out: str | os.PathLike[str], options: Options | None = None
) -> dict[str, Any]:
    """Tune a task, write the tuned task to `out` and a plot beside it, and return what `fedwatt tune --json` prints.

    If the result's `reachable` is false, the tuned task has the best setting found, and `obstacle` says what it misses.
    """
    options = options or Options()
    file = TaskFile(Path(task_file), Path(out), options.fit)
    task = file.task
    if options.method == "paper" and options.objective != "time":
        raise FedwattError("the paper's closed form knows only time; drop --method paper, or use --objective time")
    # `file.stated` has the keys that the user wrote. The default of `stop.max_hours` is not taken as a deadline.
    limits_h = [options.deadline_hours, task.stop.max_hours if "stop.max_hours" in file.stated else None]
    deadline_s = 3600 * min((hours for hours in limits_h if hours is not None), default=math.inf)
    if not deadline_s > 0:
        raise FedwattError("--deadline-hours must be above 0")
    with ExitStack() as stack:
        search = _search(file, World(task, stack), options, deadline_s)
        finalists = _run_finalists(search)
    # The winner's runs. If no pilot reached the target, there are no finalists, and the closest pilot stands in.
    runs = min(finalists, key=partial(_misses_and_cost, search), default=[search.closest()])
    setting = runs[0].setting
    changes = search.runner.changes(setting)
    # A limit that the file leaves at its default is raised to twice what the runs needed.
    needs = {"max_versions": max(run.versions for run in runs), "max_hours": max(run.duration_s for run in runs) / 3600}
    for key, need in needs.items():
        if f"stop.{key}" not in file.stated and 2 * need > getattr(task.stop, key):
            changes[f"stop.{key}"] = math.ceil(2 * need)
    file.write(changes)
    plot(search, runs[0], Path(out).with_suffix(".png"))
    duration_s, duration_interval_s = _prediction(runs, "time")
    co2e_g, co2e_interval_g = _prediction(runs, "carbon")
    delivery_g = max(run.delivery_g for run in runs)  # a pilot that was halted has none
    obstacle = _obstacle(task, runs, len(search.pilots), deadline_s)
    all_pilots = [*search.pilots, *(rerun for finalist in finalists for rerun in finalist[1:])]
    return {
        **asdict(setting),
        "reachable": obstacle is None,
        "obstacle": obstacle,
        "changes": {key: value for key, value in changes.items() if value is not None},
        # The median device's seconds in a session: "talk" is download and upload, and "work" is training.
        "talk_s": search.costs.of(setting).talk_s,
        "work_s": search.costs.of(setting).work_s,
        "versions": median_low(run.versions for run in runs),
        "quality": _best_quality(task, runs[0]),
        "duration_s": duration_s,
        "duration_interval_s": duration_interval_s,
        "co2e_g": co2e_g + delivery_g,
        "co2e_interval_g": co2e_interval_g and [end_g + delivery_g for end_g in co2e_interval_g],
        "delivery_co2e_g": delivery_g,
        "confidence": CONFIDENCE,
        "seeds": {"run": len(runs), "reached": len([run for run in runs if run.has_reached])},
        "pilots": [asdict(pilot.setting) | {key: getattr(pilot, key) for key in PILOT_KEYS} for pilot in all_pilots],
        "task": str(out),
        "plot": str(Path(out).with_suffix(".png")),
    }

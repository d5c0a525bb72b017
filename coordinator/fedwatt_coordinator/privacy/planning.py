"""Derives a run's privacy plan from its task, its model's size and the number of its devices."""

import math

from fedwatt_coordinator.algorithms.builtin.fedavgm import FedAvgM
from fedwatt_coordinator.privacy.plan import Plan
from fedwatt_coordinator.privacy.scaling import first_scale
from fedwatt_coordinator.task.privacy import Privacy
from fedwatt_coordinator.task.settings import Task
from fedwatt_privacy.accounting import DEFAULT_DELTA, coefficients, mu_for, sensitivity
from fedwatt_wire import FedwattError
from fedwatt_wire.keepers import DEFAULT_MIN_DEVICES, MAX_WORDS
from fedwatt_wire.manifest import Manifest
from fedwatt_wire.privacy import MAX_DEVICES_IN_SUM, MAX_NOISE_MULTIPLIER, MAX_SUM, Masking, Mechanism, Terms

# Nearly every update is longer than this, so clipping normalises it. One value then suits every model and local rate.
DEFAULT_CLIP_NORM = 0.01
# The L2 distance that training is assumed to move the weights, from which the server's rate follows.
DISTANCE = 10.0
_NOISE_DEVIATIONS = 10  # a sum has room for this many deviations of its noise


def check_model(privacy: Privacy, shared: Manifest) -> None:
    """Raise if the tensors that devices send cannot be protected."""
    if privacy.epsilon is not None and shared.buffers:
        raise FedwattError(
            f"privacy.epsilon cannot cover buffers that training changes, such as {shared.buffers[0].name}; export the "
            "model with GroupNorm in place of BatchNorm, or with .eval() on just those layers, or keep them on the "
            "devices with personal.local"
        )
    if privacy.masking and sum(tensor.size for tensor in shared.weights) > MAX_WORDS // 2:
        raise FedwattError(
            f"privacy.masking takes at most {MAX_WORDS // 2:,} trained values; train fewer, as LoRA does"
        )


def devices_to_start(task: Task) -> int:
    """Return the fewest devices for which the task can be planned."""
    assert task.privacy
    least = task.privacy.min_devices or (DEFAULT_MIN_DEVICES if task.privacy.masking else 1)
    return max(task.server.aggregation_goal or 0, least)


def wanted_goal(task: Task) -> int:
    """Return the number of updates in a full version, if the fleet has that many devices."""
    server = task.server
    usual = server.max_concurrent if server.mode == "sync" else server.buffer_size
    return server.aggregation_goal or max(usual, devices_to_start(task))


def make_plan(task: Task, shared: Manifest, devices: int, keepers: tuple[str, ...] = (), available: int = 0) -> Plan:
    """Plan a task for a fleet of this many `devices`, of which at most `available` can train at once, if that is known.

    `keepers` are the addresses of those that mask, if any do.
    """
    from fedwatt_coordinator.privacy import blt  # SciPy's filters take a second to load

    privacy = task.privacy
    assert privacy
    goal, min_devices = _round_sizes(task, privacy, devices)
    if privacy.epsilon is None:
        by_examples = (task.server.weighting or ("examples" if task.server.mode == "sync" else "equal")) == "examples"
        masking = Masking(keepers, min_devices, goal, first_scale(task, goal, by_examples=by_examples), by_examples)
        return Plan(Terms(privacy.clip_norm, None, masking), devices, goal, min_devices)

    delta = privacy.delta or min(DEFAULT_DELTA, 0.1 / devices)  # well below the chance of picking one given device
    if task.schedule:  # only the devices whose windows are open can train
        available = task.schedule.max_devices or task.server.max_concurrent
    if (privacy.min_separation or 1) * min_devices > devices and task.stop.max_versions * min_devices > devices:
        raise FedwattError(
            f"privacy.min_separation = {privacy.min_separation} would soon leave fewer than {min_devices} of the "
            f"{devices} devices for a version; lower it to {devices // min_devices} or less"
        )
    limits = _limits(privacy, task.stop.max_versions, goal, devices, min(available or devices, devices))
    mechanism = _mechanism(privacy, *limits, mu_for(privacy.epsilon, delta))
    fresh = mechanism.noise_multiplier * math.sqrt(len(keepers) or 1)  # each keeper adds the full noise
    clip_norm, maybe_masking = privacy.clip_norm or DEFAULT_CLIP_NORM, None
    if keepers:
        # Buffers take back at most as much as was added, so a version's noise is at most twice the fresh noise.
        scale = int(MAX_SUM / (goal + _NOISE_DEVIATIONS * 2 * fresh))
        maybe_masking = Masking(keepers, min_devices, goal, max(scale, 1))
    # The norm of the noise in the weights, in units of the step that a version of aligned updates makes.
    error = blt.running_error(mechanism.theta, mechanism.omega, mechanism.versions)
    noise_steps = fresh * error / goal * math.sqrt(sum(tensor.size for tensor in shared.parameters))
    # As for normalised SGD, a step is the distance over the length of a random walk, here of both steps and noise.
    step = DISTANCE / math.hypot(math.sqrt(mechanism.versions), noise_steps)
    return Plan(
        terms=Terms(clip_norm, mechanism, maybe_masking),
        devices=devices,
        goal=goal,
        min_devices=min_devices,
        epsilon=privacy.epsilon,
        delta=delta,
        noise_ratio=noise_steps / mechanism.versions,
        server_lr=_server_lr(task, step / clip_norm),
    )


def _round_sizes(task: Task, privacy: Privacy, devices: int) -> tuple[int, int]:
    """Return the number of updates in a full version, and the fewest that make one."""
    needed = devices_to_start(task)
    if devices < needed:
        key = "server.aggregation_goal" if needed == task.server.aggregation_goal else "privacy.min_devices"
        raise FedwattError(f"{key} is {needed}, and the fleet has only {devices}; add devices, or lower it")
    goal = min(wanted_goal(task), devices)
    min_devices = privacy.min_devices or max(math.ceil(goal / 2), DEFAULT_MIN_DEVICES if privacy.masking else 1)
    if min_devices > goal:
        raise FedwattError(
            f"server.aggregation_goal is {goal}, but a version needs at least {min_devices} devices; raise it, or "
            "lower privacy.min_devices"
        )
    if privacy.masking and goal > MAX_DEVICES_IN_SUM:
        raise FedwattError(
            f"privacy.masking sums at most {MAX_DEVICES_IN_SUM:,} updates; lower server.aggregation_goal"
        )
    return goal, min_devices


def _limits(privacy: Privacy, versions: int, goal: int, devices: int, available: int) -> tuple[int, int, int]:
    """Return the versions, the most participations of a device, and their least separation.

    Tighter limits need less noise, but leave fewer devices to choose from. So a device may take part a fifth more often
    than the average, and again once two thirds of the `available` devices have had their turn.
    """
    separation = min(privacy.min_separation or max(2 * available // (3 * goal), 1), versions)
    participations = privacy.max_participations or math.ceil(6 * versions * goal / (5 * devices))
    return versions, min(participations, math.ceil(versions / separation)), separation


def _mechanism(privacy: Privacy, versions: int, participations: int, separation: int, mu: float) -> Mechanism:
    """Return the least noise that gives this `mu` under these limits."""
    from fedwatt_coordinator.privacy import blt

    theta, omega = ((), ()) if privacy.noise == "independent" else blt.fit(versions, participations, separation)
    multiplier = sensitivity(coefficients(theta, omega, versions), participations, separation) / mu
    if multiplier > MAX_NOISE_MULTIPLIER:
        raise FedwattError("this privacy.epsilon would need more noise than can be added; raise it")
    return Mechanism(multiplier * (1 + 1e-12), versions, participations, separation, theta, omega)


def _server_lr(task: Task, rate: float) -> float | None:
    """Return the rate with which the task's optimiser moves the weights by `rate` times a steady delta.

    Return None if the task states a rate, or has an optimiser whose steps do not scale with the delta.
    """
    server = task.server
    if server.lr is not None or server.optimizer not in ("sgd", "momentum"):
        return None
    if server.optimizer == "sgd":
        return rate
    return rate * (1 - (FedAvgM().momentum if server.momentum is None else server.momentum))

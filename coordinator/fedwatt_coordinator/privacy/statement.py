"""Puts a run's privacy plan into figures and words, for the log, the report and the dashboard."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from fedwatt_coordinator.privacy.plan import Plan
from fedwatt_privacy.accounting import epsilon_for, mu_of
from fedwatt_wire.privacy import keeper_name

MAX_NOISE_RATIO = 0.25  # a fleet counts as large enough up to this `Plan.noise_ratio`
_NOISE_FIGURES = ("noise_multiplier", "max_participations", "min_separation", "theta", "omega")

Figures = Mapping[str, Any]


def figures_of(plan: Plan) -> dict[str, Any]:
    """Return the report's `privacy`. Without differential privacy, the figures of the noise are None."""
    mechanism, masking, clip_norm = plan.terms.mechanism, plan.terms.masking, plan.terms.clip_norm
    figures: dict[str, Any] = {
        "epsilon": plan.epsilon,
        "delta": plan.delta,
        "clip_norm": clip_norm,
        **dict.fromkeys((*_NOISE_FIGURES, "max_versions", "epsilon_if_swapped", "noise_std", "is_large_enough")),
        "epsilon_with_earlier_runs": None,
        **{key: getattr(plan, key) for key in ("devices", "goal", "min_devices", "noise_ratio", "server_lr")},
        "masking": masking is not None,
        "keepers": list(map(keeper_name, masking.keepers)) if masking else [],
    }
    if mechanism and clip_norm and plan.delta:
        sources = len(masking.keepers) if masking else 1
        figures |= {key: getattr(mechanism, key) for key in _NOISE_FIGURES} | {
            "theta": list(mechanism.theta),
            "omega": list(mechanism.omega),
            "max_versions": mechanism.versions,
            # Other data can reverse an update, which moves a sum twice as far as leaving it out.
            "epsilon_if_swapped": epsilon_for(2 * mu_of(mechanism), plan.delta),
            "noise_std": mechanism.noise_multiplier * math.sqrt(sources) * clip_norm / plan.goal,
            "is_large_enough": (plan.noise_ratio or 0) <= MAX_NOISE_RATIO,
        }
        if plan.earlier_mu:
            figures["epsilon_with_earlier_runs"] = epsilon_for(
                math.hypot(mu_of(mechanism), plan.earlier_mu), plan.delta
            )
    return figures | {"guarantee": _guarantee(figures)}


def _guarantee(figures: Figures) -> str:
    """Return the guarantee in one sentence, and in two if the run continues others."""
    keepers = f"unless all the keepers ({', '.join(figures['keepers'])}) side with it"
    if figures["epsilon"] is None:
        return (
            f"A coordinator that follows the protocol learns only sums of at least {figures['min_devices']:,} devices' "
            f"updates, {keepers}; there is no differential privacy."
        )
    if figures["masking"]:
        against = f"also against the coordinator, {keepers}"
    else:
        against = "against all but the coordinator and broker"
    sentence = (
        f"This run's versions are differentially private for each device at epsilon {figures['epsilon']:g} and delta "
        f"{figures['delta']:g} (epsilon {figures['epsilon_if_swapped']:.3g} if its data is swapped instead of left "
        f"out), {against}."
    )
    if epsilon := figures["epsilon_with_earlier_runs"]:
        sentence += (
            f" They continue a series of private runs, which together add at most epsilon {epsilon:.3g} to whatever "
            "the first one's starting weights reveal."
        )
    return sentence


def limits(figures: Figures) -> str:
    """Say what noise and limits give the guarantee."""
    kind = "correlated" if figures["theta"] else "independent"
    return (
        f"Updates are clipped to a norm of {figures['clip_norm']:g}, and each sum of {figures['goal']:,} gets {kind} "
        f"noise of {figures['noise_multiplier']:.3g} times that{' from each keeper' if figures['masking'] else ''}. "
        f"In a fleet of {figures['devices']:,}, a device joins at most {figures['max_participations']:,} of the "
        f"{figures['max_versions']:,} versions, at least {figures['min_separation']:,} apart."
    )


def verdict(figures: Figures) -> str:
    """Say whether the fleet is large enough for the noise, and if not, what would be."""
    ratio = figures["noise_ratio"]
    noise = f"the noise in the weights comes to {ratio:.2g} times the furthest that the updates can move them"
    if figures["is_large_enough"]:
        return f"The fleet is large enough: {noise}."
    # The ratio falls in proportion as the goal grows, if the fleet can fill that goal under the same limits.
    goal = _rounded_up(figures["goal"] * ratio / MAX_NOISE_RATIO)
    devices = _rounded_up(goal * figures["max_versions"] / figures["max_participations"])
    needed = f"an aggregation_goal of about {goal:,}"
    otherwise = "or raise privacy.epsilon, or train fewer parameters"
    if devices > figures["devices"]:
        problem, needed = "The fleet is too small", f"about {devices:,} devices with an aggregation_goal of {goal:,}"
    else:
        problem = "The versions have too few updates"
    return f"{problem} to learn well: {noise}. It would take {needed}; {otherwise}."


def details(figures: Figures) -> Iterator[str]:
    """Yield the sentences that go with the guarantee in a report."""
    if figures["epsilon"] is not None:
        yield limits(figures)
        yield verdict(figures)
        yield (
            "The guarantee does not hide who took part and when, and does not cover other runs, table summaries, "
            "planning or tuning on the same data, nor what the starting weights reveal."
        )


def announce(plan: Plan, log: logging.Logger) -> None:
    """Say what a plan means, before the run's first session."""
    figures = figures_of(plan)
    log.info("%s", figures["guarantee"])
    if plan.epsilon is not None:
        log.info("%s", limits(figures))
        log.log(logging.INFO if figures["is_large_enough"] else logging.WARNING, "%s", verdict(figures))


def _rounded_up(count: float) -> int:
    """Round up to two significant digits."""
    unit = 10 ** max(len(str(math.ceil(count))) - 2, 0)
    return int(math.ceil(count / unit) * unit)

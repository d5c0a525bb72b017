"""Stop rules."""

from collections.abc import Mapping

from fedwatt_coordinator.settings import Stop


def goal_reached(stop: Stop, version: int, metrics: Mapping[str, float | None]) -> str | None:
    value = metrics.get(stop.metric)
    if stop.target is not None and value is not None:
        has_reached = value >= stop.target if stop.metric == "accuracy" else value <= stop.target
        if has_reached:
            return f"{stop.metric} reached {stop.target:g}"
    return f"max_versions = {stop.max_versions}" if version >= stop.max_versions else None


def budget_spent(stop: Stop, elapsed_s: float, co2e_g: float) -> str | None:
    if stop.max_co2e_g is not None and co2e_g >= stop.max_co2e_g:
        return f"max_co2e_g = {stop.max_co2e_g:g}"
    return f"max_hours = {stop.max_hours:g}" if elapsed_s >= stop.max_hours * 3600 else None

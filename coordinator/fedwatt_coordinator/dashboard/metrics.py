"""Formats a run's or a service's figures for Prometheus. No label comes from a device, so none can add series."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from fedwatt_coordinator.daemon.listing import Listed
from fedwatt_coordinator.daemon.states import State
from fedwatt_coordinator.dashboard.devices import LOST
from fedwatt_coordinator.dashboard.view import View
from fedwatt_coordinator.inventory.listing import Listing
from fedwatt_coordinator.service.health import Health

MEDIA_TYPE = "text/plain; version=0.0.4"


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float | None]) -> Metric:
    """Return a gauge with one sample for each entry of `values`, except those that are None.

    Even costs are gauges, not counters, because they can fall when a usage record replaces an estimate.
    """
    family = GaugeMetricFamily(f"fedwatt_{name}", meaning, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family


def _parts(costs: Mapping[str, float]) -> dict[str, float]:
    return {part: cost for part, cost in costs.items() if part != "total"}


def _kind_of(state: str) -> str:
    """Drop the detail from a device's state: "idle: on battery" gives "idle", and "lacks transform.Clip" "lacks"."""
    if state == LOST:
        return "offline"
    return "lacks" if state.startswith("lacks ") else state.partition(":")[0]


def _run_metrics(view: View) -> Iterator[Metric]:
    summary = view.summary
    states = Counter(dict.fromkeys(("ready", "training", "idle", "offline"), 0))
    for state, count in view.devices.states.items():
        states[_kind_of(state)] += count
    yield GaugeMetricFamily("fedwatt_version", "The latest committed version.", summary["versions"])
    yield GaugeMetricFamily("fedwatt_finished", "Whether a stop rule was met.", bool(summary["stop_reason"]))
    yield _gauges("score", "Metrics of the last version that was scored.", "metric", summary["metrics"])
    yield _gauges("sessions", "Sessions so far.", "outcome", summary["sessions"]["by_outcome"])
    yield _gauges("devices", "Devices that have checked in.", "state", states)
    # A "part" here is what used the energy, such as the server, and not a piece of the algorithm.
    yield _gauges("energy_joules", "Energy so far.", "part", _parts(summary["energy_by_part_j"]))
    yield _gauges("co2e_grams", "CO2e so far.", "part", _parts(summary["co2e_g"]))
    yield _gauges("transferred_bytes", "Bytes so far.", "direction", summary["bytes"])
    interventions = view.interventions
    yield CounterMetricFamily("fedwatt_interventions", "Sessions that were bounded or distrusted.", interventions)


def _service_metrics(tasks: Sequence[Listed], inventory: Listing) -> Iterator[Metric]:
    costs = inventory.task_costs()
    states = dict.fromkeys(get_args(State), 0) | Counter(task.state for task in tasks)
    yield _gauges("tasks", "Tasks that were submitted.", "state", states)
    yield _gauges("task_version", "The latest run's version.", "task", {task.name: task.version for task in tasks})
    for name, key in ("task_energy_joules", "energy_j"), ("task_co2e_grams", "co2e_g"):
        yield _gauges(name, "Of all the task's runs.", "task", {task: cost[key] for task, cost in costs.items()})
    yield _gauges("devices", "Devices in the inventory.", "state", inventory.counts())
    yield GaugeMetricFamily("fedwatt_aggregators", "Aggregators that are online.", len(inventory.aggregators()))


@dataclass(frozen=True)
class _Collector:
    """Offers metrics through the `collect` method that prometheus_client expects, with those of `health`."""

    metrics: Iterable[Metric]
    health: Health | None

    def collect(self) -> Iterator[Metric]:
        yield from self.metrics
        if self.health:
            yield GaugeMetricFamily("fedwatt_broker_connected", "1 while connected.", self.health.is_connected)
            dropped = self.health.dropped_messages
            yield CounterMetricFamily("fedwatt_dropped_messages", "Messages that were too large or too many.", dropped)
            yield from ProcessCollector(registry=None).collect()


def of_run(view: View, health: Health | None) -> bytes:
    """Return the body of a run's /metrics. `health` is None unless the coordinator runs in this process."""
    return generate_latest(_Collector(_run_metrics(view), health))


def of_service(tasks: Sequence[Listed], inventory: Listing, health: Health | None) -> bytes:
    """Return the body of a service's /metrics. `health` is None unless the service runs in this process."""
    return generate_latest(_Collector(_service_metrics(tasks, inventory), health))

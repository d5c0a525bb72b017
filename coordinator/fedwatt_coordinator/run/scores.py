"""How a version's metrics hold the scores from two sources: the coordinator's `eval_data`, and devices' held-out rows.

The source that the stop rules judge has the plain names, such as "loss". That is `eval_data` if there is any, and the
devices' loss is then "device_loss". With local tensors it is the devices, and the loss on `eval_data` is "global_loss".
"""

import logging
from collections.abc import Mapping, Sequence

from fedwatt_agent.training.row_floor import DEFAULT_MIN_ROWS
from fedwatt_coordinator.algorithms import Metric, Update, Version
from fedwatt_coordinator.run.evaluation import Metrics, metrics_of
from fedwatt_coordinator.task.metric_names import CENTRALISED, DEVICE, GLOBAL
from fedwatt_coordinator.task.settings import Task

log = logging.getLogger(__name__)


class Scores:
    """Names and merges the scores of a run of `task`, which has these `metrics`.

    Attributes:
        lag: How many versions behind the latest the stop rules judge. It is 1 if the devices' scores decide, as devices
            score the version that they train from, so that their scores arrive with the version after it.
    """

    def __init__(self, task: Task, metrics: Mapping[str, Metric], *, has_local_tensors: bool) -> None:
        self._metrics, self._has_local_tensors = metrics, has_local_tensors
        self._has_holdout = bool(task.local.holdout)
        self._device_prefix, self._eval_data_prefix = (DEVICE, "") if task.is_judged_on_eval_data else ("", GLOBAL)
        self.lag = 1 if task.local.holdout and not task.is_judged_on_eval_data else 0

    def awaits_devices(self, version: Version) -> bool:
        """Return whether devices are to score a version, and have not yet."""
        return self._has_holdout and f"{self._device_prefix}loss" not in version.metrics

    def has_eval_data(self, version: Version) -> bool:
        """Return whether a version has been scored on `eval_data`."""
        return f"{self._eval_data_prefix}loss" in version.metrics

    def with_eval_data(self, version: Version, scores: Metrics) -> Metrics:
        """Return a version's metrics with these `scores` on `eval_data` in place of any earlier ones."""
        kept = {name: value for name, value in version.metrics.items() if self._is_from_devices(name)}
        named = {
            name if name.startswith(CENTRALISED) else self._eval_data_prefix + name: value
            for name, value in scores.items()
        }
        return named | kept

    def with_devices(self, version: Version, updates: Sequence[Update]) -> Metrics:
        """Return a version's metrics, with the combined scores that came with the updates that were trained from it."""
        scores = metrics_of((update.score for update in updates if update.score), self._metrics)
        if not scores and version.version == 0:
            log.warning(
                "there is no score yet, as no device holds out enough rows (%d by default); raise local.holdout",
                DEFAULT_MIN_ROWS,
            )
        return {**version.metrics, **{self._device_prefix + name: value for name, value in scores.items()}}

    def _is_from_devices(self, name: str) -> bool:
        """Return whether the figure `name` came from the devices, in a run that is or was scored on `eval_data`."""
        return not name.startswith((CENTRALISED, GLOBAL)) if self._has_local_tensors else name.startswith(DEVICE)

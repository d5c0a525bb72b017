"""Which pilot to run next. Each must beat the best so far, so a poor one ends early and costs little."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from fedwatt_coordinator.tuning.convergence import Convergence
from fedwatt_coordinator.tuning.costs import Costs
from fedwatt_coordinator.tuning.pilots import Halts, Pilot, Pilots
from fedwatt_coordinator.tuning.space import LEAPS, Objective, Setting, Space
from fedwatt_wire.manifest import Array

log = logging.getLogger(__name__)

MIN_EXPECTED_GAIN = 0.003
FIRST_VERSIONS = 10
MIN_ERROR_GAIN = 0.03
FAR_OFF = 1000
_QUANTILES = np.array([NormalDist().inv_cdf((at + 0.5) / 41) for at in range(41)])


class Search:
    def __init__(self, space: Space, costs: Costs, pilots: Pilots, objective: Objective, deadline_s: float) -> None:
        self._space, self._costs, self._runner = space, costs, pilots
        self._objective, self._deadline_s = objective, deadline_s
        self.pilots: list[Pilot] = []

    @property
    def aim(self) -> Objective:
        """Until the deadline is met, only time counts."""
        is_in_time = any(pilot.has_reached and pilot.duration_s <= self._deadline_s for pilot in self.pilots)
        return self._objective if is_in_time else "time"

    def ranked(self) -> list[Pilot]:
        """Those that reached the target, the best first."""
        aim = self.aim
        fit = (p for p in self.pilots if p.has_reached and (aim == "time" or p.duration_s <= self._deadline_s))
        return sorted(fit, key=lambda pilot: (pilot.cost(aim), pilot.operations))

    def closest(self) -> Pilot:
        return min(self.pilots, key=lambda pilot: (pilot.curve.least_error, not pilot.versions))

    def fly(self, setting: Setting, halts: Halts) -> Pilot:
        self.pilots.append(pilot := self._runner.run(setting, halts))
        ending = "reached the target" if pilot.has_reached else "left off"
        log.info(
            "pilot %d: batch %d, %d steps, lr %g: %s at version %d",
            len(self.pilots),
            setting.batch_size,
            setting.steps,
            setting.lr,
            ending,
            pilot.versions,
        )
        return pilot

    def reach(self, max_pilots: int) -> None:
        """Look for any setting that reaches the target. Pilots get longer only while that brings it nearer."""

        def beyond(scores: int, operations: float) -> Halts:
            return lambda p: len(p.curve.errors) > scores and p.operations >= operations and p.curve.shortfall() >= 3

        best = self.fly(self._space.start, beyond(max(FIRST_VERSIONS // self._runner.eval_every, 2), 0))
        leaps, idle = deque(LEAPS), 0
        while not self.ranked() and len(self.pilots) < max_pilots and idle < len(leaps):
            setting, is_longer = self._space.leap(best.setting, *leaps[0]), leaps[0][1] == 1
            leaps.rotate(-1)
            idle += 1
            is_new = (
                0 < best.versions < self._runner.max_versions
                if is_longer
                else all(p.setting != setting for p in self.pilots)
            )
            if is_new and self._runner.fits_timeout(setting):
                pilot = self.fly(setting, beyond(2, (4 if is_longer else 2) * best.operations))
                is_better = pilot.curve.least_error < (1 - MIN_ERROR_GAIN) * best.curve.least_error
                if is_better or (not best.versions and setting.lr < best.setting.lr):
                    best, idle = pilot, 0
            if leaps[0] == LEAPS[0] and best.versions and best.curve.shortfall() > FAR_OFF and idle > 1:
                return

    def improve(self, max_pilots: int) -> None:
        while len(self.pilots) < max_pilots and (setting := self._most_promising()):
            self.fly(setting, self._cannot_win())

    def model(self) -> Convergence:
        seen = [pilot for pilot in self.pilots if pilot.has_reached or len(pilot.curve.errors) > 1]
        # Far from its target, a curve says little but that the setting is poor.
        versions = [min(pilot.versions_needed, 10 * (pilot.versions + 1)) for pilot in seen]
        doubts = [
            0 if p.has_reached else 0.25 * math.log(v / max(p.versions, 1)) for p, v in zip(seen, versions, strict=True)
        ]
        return Convergence([pilot.setting for pilot in seen], versions, doubts)

    def forecast(self, settings: Sequence[Setting], deviations: Array, aim: Objective) -> tuple[Array, Array]:
        """The versions and the cost to the target, for each setting at each of the `deviations` from the mean."""
        best, (mean, spread) = self.ranked()[0], self.model().log_versions(settings)
        every = self._runner.eval_every
        versions = every * np.ceil(np.exp(np.minimum(mean[:, None] + spread[:, None] * deviations, 30)) / every)
        return versions, self._cost(settings, versions, best, aim)

    def _cost(self, settings: Sequence[Setting], versions: Array, best: Pilot, aim: Objective) -> Array:
        def each(setting: Setting) -> float:
            return self._costs.of(setting).duration_s if aim == "time" else self._costs.of(setting).co2e_g

        # The best pilot shows what the cost of a version leaves out, such as the bundle's download and waiting.
        factor = best.cost(aim) / (max(best.versions, 1) * each(best.setting))
        return np.asarray(versions * np.array([factor * each(setting) for setting in settings])[:, None])

    def _is_open(self, setting: Setting) -> bool:
        """Neither tried, nor bolder than a pilot that made no version."""
        return self._runner.fits_timeout(setting) and not any(
            pilot.setting == setting
            or (
                not pilot.versions and setting.lr >= pilot.setting.lr and setting.batch_size <= pilot.setting.batch_size
            )
            for pilot in self.pilots
        )

    def _work(self, setting: Setting) -> float:
        """Of one simulated version. A step costs about 64 examples besides its own, and a session about 8 steps."""
        return setting.concurrency * (setting.steps + 8) * (setting.batch_size + 64)

    def _most_promising(self) -> Setting | None:
        best, aim = self.ranked()[0], self.aim
        if not (settings := [*filter(self._is_open, self._space.around(best.setting))]):
            return None
        versions, costs = self.forecast(settings, _QUANTILES, aim)
        gains = np.maximum(np.log(best.cost(aim) / costs), 0) * (versions <= self._runner.max_versions)
        if aim == "carbon":
            gains *= self._cost(settings, versions, best, "time") <= self._deadline_s
        # A pilot may go on until it costs what the best did. One that takes more real work must promise more.
        longest = np.minimum(best.cost(aim) * versions[:, 0] / costs[:, 0], versions[:, len(_QUANTILES) // 2])
        work = longest * np.array([self._work(setting) for setting in settings])
        expected = gains.mean(1) / np.sqrt(np.maximum(work / (best.versions * self._work(best.setting)), 0.5))
        return settings[int(expected.argmax())] if expected.max() >= MIN_EXPECTED_GAIN else None

    def _cannot_win(self) -> Halts:
        aim = self.aim
        best = self.ranked()[0].cost(aim)

        def halts(pilot: Pilot) -> bool:
            used = max(pilot.cost(aim) / best, pilot.duration_s / self._deadline_s if aim == "carbon" else 0)
            return used * (1 + 0.5 / pilot.versions) >= 1 or (
                used > 0.4 and len(pilot.curve.errors) > 4 and used * pilot.curve.shortfall() > 4
            )

        return halts

"""The Gaussian mechanism on the coordinator, for differential privacy without masking."""

import numpy as np

from fedwatt_coordinator.algorithms import ServerTransform, Update
from fedwatt_coordinator.privacy.noise import CorrelatedNoise
from fedwatt_coordinator.privacy.plan import Plan
from fedwatt_wire.manifest import Array


class ClipAndNoise(ServerTransform):
    """Clips each update, divides their sum by the plan's goal, and adds noise. It takes the outlier guard's place.

    The buffers of its `noise` are secret, and so are not in its `state`, which goes into the run folder.
    """

    noise: CorrelatedNoise

    def follow(self, plan: Plan) -> None:
        """Take the plan, before the first update."""
        assert plan.terms.mechanism
        assert plan.terms.clip_norm
        self._clip_norm, self._goal = plan.terms.clip_norm, plan.goal
        size = sum(tensor.size for tensor in self.context.manifest.parameters)
        self.noise = CorrelatedNoise(plan.terms.mechanism, size)

    def apply(self, updates: list[Update]) -> list[Update]:
        # Devices have clipped too, but compression may have lengthened an update since, and a device may be faulty.
        share = len(updates) / self._goal  # the aggregator will divide by the number of updates
        return [update.scaled(share * self._clip_norm / max(update.norm, self._clip_norm)) for update in updates]

    def apply_to_aggregate(self, delta: dict[str, Array]) -> dict[str, Array]:
        """Add the noise in float64, and round to float32, as the low bits of a floating-point sample can reveal it."""
        noise, start, noisy = self.noise.draw(), 0, {}
        noise *= self._clip_norm / self._goal
        for name, mean in delta.items():
            noisy[name] = np.asarray(mean + noise[start : start + mean.size].reshape(mean.shape), np.float32)
            start += mean.size
        return noisy

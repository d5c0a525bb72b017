"""The delay model of Prakash et al., *To Talk or to Work*."""

import math


def shannon_bps(bandwidth_hz: float, power_w: float, gain_db: float, noise_dbm_per_hz: float = -174.0) -> float:
    """The capacity in equation 6. The noise is a density, so it is multiplied by the bandwidth."""
    noise_w = 10 ** (noise_dbm_per_hz / 10 - 3) * bandwidth_hz
    return bandwidth_hz * math.log1p(power_w * 10 ** (gain_db / 10) / noise_w) / math.log(2)

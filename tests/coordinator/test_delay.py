import math
from itertools import product

import pytest

from fedwatt_coordinator import delay
from fedwatt_wire import FedwattError


def test_a_processors_constants_come_back_from_samples():
    true = delay.Processor(1e-10, 0.7, 0.4)
    assert true.frequency_hz(1e9, 2e9) == pytest.approx(1e9)
    samples = [(core, memory, true.frequency_hz(core, memory)) for core, memory in product((5e8, 1e9), (8e8, 2e9))]
    assert vars(delay.Processor.fit(samples)) == pytest.approx(vars(true), rel=1e-6, abs=0)
    with pytest.raises(FedwattError, match="each clock changes by itself"):
        delay.Processor.fit([(clock, 2 * clock, clock) for clock in (1e9, 2e9, 3e9)])


def test_a_round_worked_by_hand():
    # -174 dBm/Hz over 20 MHz is 7.962e-14 W, so 0.2 W at -100 dB is 251.2 times the noise.
    bps = delay.shannon_bps(20e6, 0.2, -100)
    assert bps == pytest.approx(20e6 * math.log2(252.19), rel=1e-5)
    step_s, talk_s = delay.compute_s(30 * 784 * 8, 10, 2e9), delay.uplink_s(1_663_370 * 4, bps)
    assert (step_s, talk_s) == pytest.approx((9.408e-4, 0.33357), rel=1e-4)
    assert delay.round_s([talk_s, 0.1], [1e-4, step_s], 20) == pytest.approx(0.35239, rel=1e-4)
    assert delay.rounds(10, 20, 10, 0.01, 1) == pytest.approx(0.5 + 100)
    assert delay.closed_form(talk_s, step_s / 10, 10) == (32, 60)


def test_the_closed_form_is_not_a_minimum():
    def total_s(batch_size, steps):
        return delay.rounds(batch_size, steps, 10) * delay.round_s([0.33], [batch_size * 1e-4], steps)

    batch_size, steps = delay.closed_form(0.33, 1e-4, 10)
    assert total_s(2 * batch_size, steps) < total_s(batch_size, steps)

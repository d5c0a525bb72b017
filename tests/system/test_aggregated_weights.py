"""Real agents, keepers and aggregators make the same weights, however many aggregators there are."""

import numpy as np

from tests.support.private_fleet import KEEPERS, keeper_address, moved, start_keeper
from tests.support.samples import blobs

DEVICES, VERSIONS = "abcd", 2
WITH_FIXED_NOISE = """
import sys
sys.path.append({root!r})
from fedwatt_coordinator.privacy import noise
from tests.support.sums import fixed_noise
noise.masks = fixed_noise()
"""


def test_one_and_four_aggregators_give_the_same_weights_also_with_noise_and_with_masks(fleet, mlp_bundle, pytestconfig):
    for number, name in enumerate(DEVICES):
        fleet.data(name, *blobs(40 + 7 * number, number))
        fleet.agent(name)
    keepers = [keeper_address(fleet, name) for name in KEEPERS]
    for name in KEEPERS:
        start_keeper(fleet, name)
    cases = {
        "plain": None,
        "noised": {"epsilon": 8, "devices": len(DEVICES), "max_participations": VERSIONS, "min_separation": 1},
        "masked": {"masking": True, "keepers": keepers, "devices": len(DEVICES)},
    }
    keys = {"server": {"aggregation_goal": len(DEVICES)}, "stop": {"max_versions": VERSIONS, "deliver": False}}
    changes = {}
    for count, new in (1, "w"), (4, "xyz"):
        for aggregator in [fleet.start("fedwatt", "aggregator", "--id", name, "--state", name) for name in new]:
            aggregator.says("is connected")
        for case, privacy in cases.items():
            fleet.task(**keys, privacy=privacy)
            fleet.run = fleet.folder / f"{case}-{count}"
            with fleet.patched(WITH_FIXED_NOISE.format(root=str(pytestconfig.rootpath))):
                fleet.serve("--remote-aggregators").ends()
            assert fleet.outcomes() == {"accepted": VERSIONS * len(DEVICES)}
            assert min(count, 2) <= len(fleet.rows("SELECT DISTINCT device FROM sessions WHERE outcome = 'aggregated'"))
            changes[case, count] = moved(fleet.run, mlp_bundle)
    for case in cases:
        assert np.abs(changes[case, 1]).max() > 1e-3
        np.testing.assert_allclose(changes[case, 4], changes[case, 1], rtol=0, atol=1e-6)

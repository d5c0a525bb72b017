"""Which files in a folder a simulation takes for its devices' data."""

from contextlib import ExitStack

import numpy as np

from fedwatt_coordinator.simulation.shards import load_shards
from fedwatt_coordinator.task.simulation import Simulation
from tests.support.samples import blobs


def test_a_jsonl_file_beside_arrays_is_no_device_of_a_model_without_text(tmp_path, mlp_bundle):
    x, y = blobs(10, 0)
    np.savez(tmp_path / "a.npz", x=x, y=y)
    (tmp_path / "log.jsonl").write_text('{"written": "a.npz"}\n')
    with ExitStack() as stack:
        assert list(load_shards(Simulation(data=(str(tmp_path),)), mlp_bundle, 0, None, stack)) == ["a"]

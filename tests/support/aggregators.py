"""Updates that move every weight alike, so that a run's weights show which of them counted."""

import numpy as np
from safetensors.numpy import load_file


def constant_delta(assign, value):
    return np.full(assign["weights"]["size_bytes"] // 4, value, np.float32).tobytes()


def change_of(fleet, bundle):
    """Return by how much the run has moved every weight."""
    final = load_file(fleet.run / "model.safetensors")
    pairs = zip(bundle.manifest.weights, bundle.initial_weights(), strict=True)
    changes = np.concatenate([(final[tensor.keys[0]] - initial).ravel() for tensor, initial in pairs])
    assert np.ptp(changes) < 1e-5
    return changes.mean()

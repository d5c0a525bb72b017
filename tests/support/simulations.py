"""Simulations that between them use every kind of state, and what to compare of their results."""

from tests.support.fleet import rows_of

ASYNC = {"mode": "async", "concurrency": 6, "aggregation_goal": 2}
_FLEET = {"devices": 10, "dropout": 0.1, "partition": "dirichlet"}
_SHARED = {"stop": {"max_versions": 5}, "simulation": _FLEET}
# They are for the bundle "awkward", which has buffers, and for the lab's own parts.
TASKS = {
    "sync": _SHARED
    | {
        "server": {"concurrency": 5, "aggregation_goal": 4, "optimizer": "adam"},
        "simulation": _FLEET | {"centralised": True},
        "device_transforms": ["rules.py:Halve"],
    },
    "async, compressed": _SHARED
    | {
        "server": ASYNC | {"optimizer": "momentum"},
        "compression": {"upload": "int8", "download": "fp16"},
        "local": {"holdout": 0.3},
        "metrics": ["macro_f1"],
    },
    "personal": _SHARED
    | {
        "eval_data": None,
        "server": ASYNC,
        "local": {"holdout": 0.3},
        "personal": {"local": "head", "epochs": 1},
        "stop": {"max_versions": 5, "max_co2e_g": 1000},
    },
    "masked": _SHARED | {"server": {"concurrency": 4}, "privacy": {"masking": True, "min_devices": 2}},
}


def result_of(run):
    """Return a simulation's model file, its versions, its ledger and its personal scores."""
    tables = {table: rows_of(run, f"SELECT * FROM {table}") for table in ("versions", "sessions", "personal_scores")}
    totals = rows_of(run, "SELECT stop_reason, elapsed_s, server_cpu_s FROM run")
    return tables | {"run": totals, "model": (run / "model.safetensors").read_bytes()}

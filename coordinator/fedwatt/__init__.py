"""Federated learning on edge devices, priced in joules and CO2e.

    fedwatt.export(model, (x, y), "bundle")     make a bundle that devices can train without PyTorch
    task = fedwatt.Task(bundle="bundle", ...)   say how to train it; or fedwatt.Task.load("task.toml")
    run = fedwatt.simulate(task, "trial")       train on a virtual fleet
    run = fedwatt.serve(task, "run")            train on real devices
    fedwatt.Service("dir").submit(task, "a")    or hand it to a `fedwatt service`, beside other tasks
    fedwatt.Run("run")                          read a run's report, learning curve and weights
    fedwatt.account(["run"], "2026", "2026")    sum the energy and CO2e of runs over a period
    with fedwatt.Agent(data=(x, y), ...):       be one of the devices

To replace a part of the algorithm, subclass `Aggregator`, `ServerOptimizer`, `Weighting`, `Selector`, `RoundPolicy`,
`ServerTransform`, `DeviceTransform`, `Metric` or `Callback`. Every error that a user can mend is a `FedwattError`.

Each name is imported on first use, so `import fedwatt` is quick and works with only the base install.
"""

from importlib import import_module

TYPE_CHECKING = False  # not from `typing`, which is slow to import; type checkers take it to be true
if TYPE_CHECKING:
    from fedwatt.accounting import account as account
    from fedwatt.run import Run as Run
    from fedwatt.running import serve as serve
    from fedwatt.running import simulate as simulate
    from fedwatt.service import Service as Service
    from fedwatt.task import Task as Task
    from fedwatt_agent.embedded import EmbeddedAgent
    from fedwatt_agent.training.transforms import DeviceTransform as DeviceTransform
    from fedwatt_coordinator.algorithms import *  # noqa: F403
    from fedwatt_export import export as export
    from fedwatt_wire import FedwattError as FedwattError

    Agent = EmbeddedAgent

# For each public name: the module that defines it, its name in that module, and the pip extra that it needs, if any.
_HOMES = {
    "Agent": ("fedwatt_agent.embedded", "EmbeddedAgent", None),
    "DeviceTransform": ("fedwatt_agent.training.transforms", "DeviceTransform", None),
    "FedwattError": ("fedwatt_wire", "FedwattError", None),
    "Run": ("fedwatt.run", "Run", "coordinator"),
    "Service": ("fedwatt.service", "Service", "coordinator"),
    "Task": ("fedwatt.task", "Task", None),
    "account": ("fedwatt.accounting", "account", "coordinator"),
    "export": ("fedwatt_export", "export", "export"),
    "serve": ("fedwatt.running", "serve", "coordinator"),
    "simulate": ("fedwatt.running", "simulate", "coordinator"),
}
# Every class of this module, such as `Aggregator`, is a public name too.
_ALGORITHMS = "fedwatt_coordinator.algorithms"


def __dir__() -> list[str]:
    """List the public names, for tab completion and `import *`."""
    return [*_HOMES, *(name for name, value in vars(import_module(_ALGORITHMS)).items() if isinstance(value, type))]


if not TYPE_CHECKING:  # or type checkers would accept any misspelt name

    def __getattr__(name: str) -> object:
        """Import a name on first use."""
        if name == "__all__":
            return __dir__()
        if name not in _HOMES and name not in __dir__():
            raise AttributeError(f"module 'fedwatt' has no attribute {name!r}")
        module, attribute, extra = _HOMES.get(name, (_ALGORITHMS, name, None))
        return import_module("fedwatt.extras").load(module, attribute, extra)

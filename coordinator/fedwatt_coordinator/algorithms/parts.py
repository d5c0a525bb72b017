"""Makes the parts that a task names: built-in ones by their names, and users' own from files or as objects."""

import inspect
import math
from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from typing import Any

from fedwatt_agent.training.transforms import by_name, load_transform
from fedwatt_common.user_code import load_object
from fedwatt_coordinator import algorithms
from fedwatt_coordinator.algorithms import Context, Metric, Part, ServerOptimizer, builtin
from fedwatt_coordinator.algorithms.builtin import fedadam, fedavg, fedavgm, fedbuff, median, metrics, sgd, weighting
from fedwatt_coordinator.algorithms.builtin.auc import Auc
from fedwatt_coordinator.algorithms.builtin.class_metrics import MacroF1, Recall
from fedwatt_coordinator.algorithms.builtin.clip_and_noise import ClipAndNoise
from fedwatt_coordinator.algorithms.builtin.error_metrics import Mae, Rmse
from fedwatt_coordinator.algorithms.builtin.fednova import FedNova
from fedwatt_coordinator.algorithms.builtin.outlier_guard import OutlierGuard
from fedwatt_coordinator.algorithms.builtin.private_rounds import PrivateRounds
from fedwatt_coordinator.algorithms.builtin.random_selection import RandomSelection
from fedwatt_coordinator.algorithms.builtin.step_normalisation import StepNormalisation
from fedwatt_coordinator.algorithms.builtin.synchronous import Synchronous
from fedwatt_coordinator.algorithms.builtin.trimmed_mean import TrimmedMean
from fedwatt_coordinator.task.metric_names import ALWAYS_REPORTED, OPTIONAL, built_in_for
from fedwatt_coordinator.task.server import BUILT_IN_PARTS, OPTIMIZER_KEYS
from fedwatt_wire import FedwattError
from fedwatt_wire.statistics import Statistic

# The built-in parts, by the names that a task gives them. Round policies are made in `Parts._policy_choice`.
BUILT_IN: dict[str, type[Part]] = {
    "random": RandomSelection,
    "examples": weighting.ByExamples,
    "equal": weighting.Equal,
    "mean": fedavg.WeightedMean,
    "median": median.Median,
    "trimmed_mean": TrimmedMean,
    "sgd": sgd.Sgd,
    "momentum": fedavgm.FedAvgM,
    "adam": fedadam.FedAdam,
    "yogi": fedadam.FedYogi,
    "macro_f1": MacroF1,
    "recall": Recall,
    "auc": Auc,
    "mae": Mae,
    "rmse": Rmse,
}


class Parts:
    """All the parts of one run, made from the task in its `context`.

    Attributes:
        aggregator: Combines the updates. Likewise, `optimizer`, `policy`, `selector` and `weighting` are one part each.
        guards: The built-in transform that deals with outliers, before any other. Under [privacy] there is none.
        transforms: The task's server transforms, which run before the weighting.
        mechanism: Under differential privacy without masking, the only one of the `transforms`.
        scaling: The built-in transforms that run after the weighting, to correct for unequal steps and staleness.
        device_transforms: The transforms that the task wants devices to apply to their updates.
        by_role: Every part that can keep state, by its role. The role is the name under which a checkpoint stores that
            state, such as "server.optimizer".
    """

    def __init__(self, context: Context) -> None:
        self.context, task, server = context, context.task, context.task.server
        self.by_role: dict[str, Part] = {}
        self.aggregator = self._make("server.aggregator", server.aggregator, algorithms.Aggregator, "trim")
        self.optimizer = self._make("server.optimizer", server.optimizer, ServerOptimizer, "lr", *OPTIMIZER_KEYS)
        self.policy = self._make("server.mode", self._policy_choice(), algorithms.RoundPolicy)
        if task.privacy:
            self.policy = self._register("privacy.rounds", PrivateRounds(self.policy))
        self.selector = self._make("server.selector", server.selector, algorithms.Selector)
        # Only a policy that takes the same number of updates for every version, as FedBuff does, has a `buffer_size`.
        usual_weighting = (
            "equal" if self.policy.buffer_size or self.aggregator.is_robust or task.privacy else "examples"
        )
        self.weighting = self._make("server.weighting", server.weighting or usual_weighting, algorithms.Weighting)

        guard = OutlierGuard(server.max_norm_ratio, server.max_weight_ratio)
        self.guards = [] if task.privacy else [self._register("outliers", guard)]
        self.transforms = self._make_all("server.transforms", server.transforms, algorithms.ServerTransform)
        self.mechanism: ClipAndNoise | None = None
        if task.privacy and not task.privacy.masking:
            self.mechanism = self._register("privacy.mechanism", ClipAndNoise())
            self.transforms.append(self.mechanism)
        self.scaling = [self._register("staleness", fedbuff.StalenessDamping())]
        if server.fednova or task.auto_steps:
            self.scaling.insert(0, self._register("steps", FedNova() if server.fednova else StepNormalisation()))

        self.device_transforms = list(by_name(map(load_transform, task.device_transforms)).values())
        self.callbacks = self._make_all("callbacks", task.callbacks, Callable)
        self.metrics = self._make_metrics()

    @property
    def device_statistics(self) -> tuple[Statistic, ...]:
        """What devices must add to the scores of their held-out rows, for the task's metrics."""
        return metrics.statistics_for(self.metrics.values()) if self.context.task.local.holdout else ()

    def copy_for_trial(self) -> "Parts":
        """Return these parts with copies of those that combine updates, for trying updates out without changing state.

        The copies share the run's context with the originals, and any attribute that cannot be copied, such as a lock.
        """
        trial, combining = copy(self), (self.transforms, self.weighting, self.scaling, self.aggregator)
        # This becomes the memo of `deepcopy`, which uses the objects in it as they are instead of copying them.
        shared = {id(self.context): self.context}
        for part in (*self.transforms, self.weighting, self.aggregator):
            shared |= {id(value): value for value in vars(part).values() if not _can_copy(value, shared)}
        trial.transforms, trial.weighting, trial.scaling, trial.aggregator = deepcopy(combining, shared)
        return trial

    def _policy_choice(self) -> object:
        """Return the built-in round policy that `server.mode` names, or else that key's value, for `_make` to load."""
        server, is_robust = self.context.task.server, self.aggregator.is_robust
        if server.mode == "sync":
            return Synchronous(server.max_concurrent, server.aggregation_goal, server.session_timeout_s)
        if server.mode == "async":
            return fedbuff.FedBuff(server.max_concurrent, server.buffer_size, server.max_staleness, is_robust)
        return server.mode

    def _make_metrics(self) -> dict[str, Metric]:
        """Return the metrics by name. Perplexity is added if a row has several labels, or the task names it.

        So is a built-in `stop.metric`, unless one of the user's own metrics has that name.
        """
        task, manifest = self.context.task, self.context.manifest
        labels_per_row = manifest.scoring.labels_per_row if manifest.scoring else math.prod(manifest.target.shape)
        choices = [metrics.Loss, metrics.Accuracy, *(each for each in task.metrics if each not in ALWAYS_REPORTED)]
        if manifest.has_perplexity and (labels_per_row > 1 or "perplexity" in (task.stop.metric, *task.metrics)):
            choices.insert(1, metrics.Perplexity)
        made: dict[str, Metric] = {}
        for metric in self._make_all("metrics", choices, Metric):
            name = metric.name or type(metric).__name__.lower()
            if name in made:
                raise FedwattError(f"metrics: two are called {name!r}; give {type(metric).__name__} another `name`")
            made[name] = metric
        for_stop = built_in_for(task.stop.metric)
        if for_stop in OPTIONAL and (for_stop in made or task.stop.metric not in made):
            # It goes last, as the report's learning curve always shows the last metric.
            made[for_stop] = made.pop(for_stop) if for_stop in made else self._make("metrics", for_stop, Metric)
        return made

    def _make_all(self, key: str, choices: Any, kind: Any) -> list[Any]:
        return [self._make(key, choice, kind) for choice in choices]

    def _make(self, key: str, choice: Any, kind: Any, *option_keys: str) -> Any:
        """Return the part that the task's `key` chooses, checked to be of the right `kind` and joined to this run.

        `choice` is a built-in name, FILE.py:NAME, a class or an object. `option_keys` are keys of [server]; those that
        the task sets are passed to a class's constructor.
        """
        server = self.context.task.server
        options = {name: getattr(server, name) for name in option_keys if getattr(server, name) is not None}
        # A task may set a key of another optimiser to 0, such as `momentum` with "adam". Leave such keys out.
        # A key that is not in `OPTIMIZER_KEYS`, such as `lr`, applies to every optimiser.
        if choice in BUILT_IN_PARTS["optimizer"]:
            options = {name: value for name, value in options.items() if choice in OPTIMIZER_KEYS.get(name, [choice])}
        part = choice
        if isinstance(choice, str):
            part = BUILT_IN.get(choice) or load_object(choice)
        if isinstance(part, type):
            part = _construct(key, part, options)
        elif options:
            raise FedwattError(f"server.{min(options)} has no effect, as {key} is an object; pass it to that instead")
        if not isinstance(part, kind):
            wanted = "a function" if kind is Callable else f"a subclass of fedwatt.{kind.__name__}, or an instance"
            raise FedwattError(f"{key}: must be {wanted}, not a {type(part).__name__}")
        return self._register(key, part) if isinstance(part, Part) else part

    def _register(self, role: str, part: Any) -> Any:
        """Give a part this run's context, enter it in `by_role`, and return it.

        An object that was used in an earlier run is reset to the `state` that it had before that run.
        """
        if role in ("server.transforms", "metrics", "callbacks"):  # in a list, each part is known by its class
            role = f"{role}:{type(part).__name__}"
        while role in self.by_role:  # a list may have several parts of one class
            role += "+"
        # A run that was stopped may still be using the object on its background thread.
        if (work := getattr(vars(part).get("context"), "slow_work", None)) and not work.done():
            raise FedwattError(f"{role}: this object's last run is still at work; wait for that, or make a new object")
        initial_state = vars(part).setdefault("_initial_state", part.state)
        vars(part).update(state=deepcopy(initial_state), context=self.context)  # works on a frozen dataclass too
        self.by_role[role] = part
        return part


def is_built_in(part: Part) -> bool:
    """Return whether a part's class is one of fedwatt's own. A user's subclass of one is not."""
    return type(part).__module__.startswith(f"{builtin.__name__}.")


def _can_copy(value: object, shared: dict[int, Any]) -> bool:
    try:
        deepcopy(value, dict(shared))
    except Exception:  # each library has its own way to refuse
        return False
    return True


def _construct(key: str, kind: type, options: Mapping[str, object]) -> object:
    """Call a part's class, and explain the two usual mistakes: a method or a constructor's argument that is missing."""
    if missing := getattr(kind, "__abstractmethods__", ()):
        raise FedwattError(f"{key}: {kind.__name__} lacks the method {min(missing)}; define it")
    try:
        inspect.signature(kind.__init__).bind(None, **options)  # type: ignore[misc]
    except TypeError as error:
        raise FedwattError(f"{key}: {kind.__name__} cannot be made ({error}); mend that, or name an instance") from None
    return kind(**options)

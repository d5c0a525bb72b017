"""What a device can do, so that the coordinator gives it only work that it will carry out in full.

A client ignores JSON keys that it does not know. Without this check, an old client would train on and silently skip a
new setting. So a device lists its capabilities when it checks in (`Hello`), under names that mirror the task file:

    local.KEY                     it honours that key of `LocalConfig`
    bundle.FEATURE                it can use a bundle with that feature; see `Manifest.features`
    compression.ENCODING          it reads and writes fp16 or int8
    compression.error_feedback    it carries the rounding errors of int8 over to its next session
    personal.local                it keeps the tensors that `Personalisation.local` names on the device
    privacy.terms                 it honours `Assign.privacy`, apart from masking
    privacy.masking               it masks its updates too
    final_model                   it keeps a finished run's model
    planning                      it plans its training window under a green schedule
    runtime.NAME                  it trains with onnx or executorch
    score.STATISTIC               it adds class_counts or errors to the score of its held-out rows
    tasks                         it takes sessions of several runs in turn, each on the dataset that `Assign` names
    transform.NAME                its owner has installed that device transform

A key that is added to `LocalConfig` needs no change here. Its default must mean "as before this key existed".
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import get_args

from fedwatt_wire.manifest import BUNDLE_FEATURES, Manifest
from fedwatt_wire.messages import Compression, Device, Encoding, Hello, LocalConfig, Personalisation
from fedwatt_wire.statistics import Statistic

# The capabilities assumed for a device that lists none, such as an agent of release 0.1.0. Never add to this set: those
# agents are already deployed, and will not learn anything new.
PROTOCOL_1 = frozenset(
    {"local.batch_size", "local.steps", "local.epochs", "local.lr", "local.momentum", "local.weight_decay"}
    | {"local.proximal_mu", "local.holdout", "compression.fp16", "compression.int8", "compression.error_feedback"}
    | {"runtime.onnx", "runtime.executorch", "bundle.table", "planning"}
)
_COORDINATOR_KEYS = ("lr_schedule", "warmup_versions")  # of `LocalConfig`; a device gets only the resulting rate
FINAL_MODEL, PRIVACY, MASKING = "final_model", "privacy.terms", "privacy.masking"
TABLE, PLANNING = "bundle.table", "planning"
TASKS = "tasks"


def supported(runtimes: Iterable[str], transforms: Iterable[str]) -> tuple[str, ...]:
    """Return the capabilities of an agent of this release that has these runtimes and device transforms."""
    names = [f"local.{key}" for key in vars(LocalConfig()) if key not in _COORDINATOR_KEYS]
    names += [f"bundle.{feature}" for feature in BUNDLE_FEATURES]
    names += [f"compression.{method}" for method in (*get_args(Encoding), "error_feedback") if method != "none"]
    names += ["personal.local", PRIVACY, MASKING, PLANNING, TASKS]
    names += [f"score.{statistic}" for statistic in get_args(Statistic)]
    names += [f"runtime.{runtime}" for runtime in runtimes]
    return (*names, FINAL_MODEL, *(f"transform.{name}" for name in transforms))


def with_implied(hello: Hello) -> Hello:
    """Return a check-in with the capabilities added that its device has without listing them.

    Tables and planning had no names while every client had to do both, and to state its watts.
    """
    if hello.capabilities is None or not isinstance(hello.device, Device):
        return hello
    return replace(hello, capabilities=(*hello.capabilities, TABLE, PLANNING))


def lacking(stated: tuple[str, ...] | None, needs: Iterable[str]) -> list[str]:
    """Return those of the `needs` that a device lacks. A need of the form "A or B" is met by either."""
    available = PROTOCOL_1 if stated is None else stated
    return [need for need in needs if not any(name in available for name in need.split(" or "))]


def missing_for_privacy(stated: tuple[str, ...] | None, *, is_masked: bool) -> list[str]:
    """Return what a device lacks to use its data for a task with a [privacy] table."""
    return [name for name in ([PRIVACY, MASKING] if is_masked else [PRIVACY]) if name not in (stated or ())]


def missing_for_delivery(
    stated: tuple[str, ...] | None, manifest: Manifest, personal: Personalisation | None = None
) -> list[str]:
    """Return what a device lacks to keep and use a final model. It need not be able to train it."""
    needed = [FINAL_MODEL, *(f"bundle.{feature}" for feature in manifest.features)]
    if personal and personal.local:
        needed.append("personal.local")
    return [name for name in needed if name not in (stated or ())]


def missing(
    stated: tuple[str, ...] | None,
    manifest: Manifest,
    local: LocalConfig,
    compression: Compression,
    transforms: Sequence[str],
    personal: Personalisation | None = None,
    statistics: Sequence[Statistic] = (),
) -> list[str]:
    """Return what a device lacks for this work, such as `["local.proximal_mu"]`. `stated` is from its `Hello`.

    A key of `local` is needed only if it differs from its default. Any one of the bundle's runtimes is enough.
    """
    defaults = vars(type(local)())
    changed = [key for key, value in vars(local).items() if value != defaults[key]]
    needed = [f"local.{key}" for key in changed if key not in _COORDINATOR_KEYS]
    needed += [f"bundle.{feature}" for feature in manifest.features]
    needed += [f"compression.{encoding}" for encoding in sorted({compression.upload, compression.download} - {"none"})]
    if compression.keeps_residual:
        needed.append("compression.error_feedback")
    needed += [f"score.{statistic}" for statistic in statistics]
    needed += [f"transform.{name}" for name in transforms]
    if personal and personal.local:
        needed.append("personal.local")
    needed.append(" or ".join(f"runtime.{runtime}" for runtime in manifest.runtimes))
    return lacking(stated, needed)

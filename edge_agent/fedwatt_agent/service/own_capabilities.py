"""The capabilities that this device states, given what is installed, and the check of a session against them."""

from collections.abc import Iterable

from fedwatt_agent.privacy.demands import can_mask
from fedwatt_agent.runtimes.errors import UnusableError
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_wire import capabilities
from fedwatt_wire.manifest import Manifest
from fedwatt_wire.messages import Assign
from fedwatt_wire.schema import as_text


def own_capabilities(runtimes: RuntimeSelection, transforms: Iterable[str]) -> tuple[str, ...]:
    """Return all that this release supports, apart from what needs a package that is missing here."""
    supported = capabilities.supported(runtimes.usable, transforms)
    # Scoring held-out rows and predicting need ONNX Runtime, so a device without it offers neither.
    lacking = [] if runtimes.can_score() else ["local.holdout", capabilities.FINAL_MODEL]
    lacking += [] if can_mask() else [capabilities.MASKING]
    return tuple(name for name in supported if name not in lacking)


def require_capabilities(stated: tuple[str, ...], assign: Assign, manifest: Manifest) -> None:
    """Raise `UnusableError` if a session needs a capability that the device has not `stated`."""
    terms = assign.recipe, assign.compression, assign.transforms, assign.personal
    lacking = capabilities.missing(stated, manifest, *terms)
    if assign.privacy:
        lacking += capabilities.missing_for_privacy(stated, is_masked=bool(assign.privacy.masking))
    if lacking:
        raise UnusableError(as_text(f"it lacks {', '.join(lacking)}, which this task needs"))

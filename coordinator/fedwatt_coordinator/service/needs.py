"""Says which capabilities a client lacks to train for a served run."""

from dataclasses import replace

from fedwatt_coordinator.run.base import Run
from fedwatt_coordinator.task.personal import for_training
from fedwatt_wire import capabilities


def lacking_for(run: Run, stated: tuple[str, ...] | None) -> list[str]:
    """Return what the run's task needs beyond the capabilities that a client has `stated` in its check-in."""
    task, parts = run.task, run.parts
    # With `local.steps = "auto"` the steps are unset until a session starts. Any number makes the check ask for the
    # capability `local.steps`.
    local = replace(task.local, steps=1) if task.auto_steps else task.local
    transforms = [transform.name for transform in parts.device_transforms]
    extras = transforms, for_training(task.personal, run.split), parts.device_statistics
    lacking = capabilities.missing(stated, run.bundle.manifest, local, task.compression, *extras)
    if task.privacy:
        lacking += capabilities.missing_for_privacy(stated, is_masked=task.privacy.masking)
    if task.schedule and capabilities.PLANNING not in (capabilities.PROTOCOL_1 if stated is None else stated):
        lacking.append(capabilities.PLANNING)
    return lacking

"""Says which devices a served run wants, and which capabilities they need to train for it."""

from dataclasses import replace

from fedwatt_coordinator.dispatch.notices import Interest
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.task.personal import for_training
from fedwatt_wire import capabilities
from fedwatt_wire.privacy import keeper_name


def needs_of(run: ServedRun) -> tuple[str, ...]:
    """Return the capabilities that the run's training takes, for `capabilities.lacking`."""
    task, parts = run.task, run.parts
    # With `local.steps = "auto"` the steps are unset until a session starts. Any number makes the check ask for the
    # capability `local.steps`.
    local = replace(task.local, steps=1) if task.auto_steps else task.local
    transforms = [transform.name for transform in parts.device_transforms]
    extras = transforms, for_training(task.personal, run.split), parts.device_statistics
    needs = capabilities.missing((), run.bundle.manifest, local, task.compression, *extras)
    if task.privacy:
        needs += capabilities.missing_for_privacy((), is_masked=task.privacy.masking)
    if task.schedule:
        needs.append(capabilities.PLANNING)
    return tuple(needs)


def interest_of(run: ServedRun) -> Interest:
    """Return what the dispatcher must know of a run."""
    task = run.task
    return Interest(
        run=run.id,
        name=run.name,
        priority=task.priority,
        dataset=task.dataset,
        tags=task.tags,
        # A client that keeps only one model may have had a newer one since this run finished.
        requires=(*task.requires, capabilities.TASKS) if run.stays_finished else task.requires,
        needs=needs_of(run),
        keepers=tuple(map(keeper_name, task.privacy.keepers)) if task.privacy else (),
        is_scheduled=task.schedule is not None,
    )

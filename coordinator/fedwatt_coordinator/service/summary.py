"""Describes a served task to the people whom the page asks to join it."""

from collections.abc import Iterator

from fedwatt_coordinator.fleet.serving import TaskSummary
from fedwatt_coordinator.service.needs import interest_of
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import capabilities
from fedwatt_wire.compression import encoded_bytes
from fedwatt_wire.frozen import blobs_of
from fedwatt_wire.manifest import session_files, suffix_file
from fedwatt_wire.prediction import PREDICT_GRAPH
from fedwatt_wire.prefix import with_halves

_NOT_IN_BROWSERS = (capabilities.TABLE, capabilities.MASKING, capabilities.PLANNING, capabilities.TASKS)
BROWSER_CAPABILITIES = tuple(name for name in capabilities.supported(["onnx"], ()) if name not in _NOT_IN_BROWSERS)


def summary_of(run: ServedRun) -> TaskSummary:
    """Return what the page must know of a run before any session."""
    task, manifest, interest = run.task, run.bundle.manifest, interest_of(run)
    names = [*session_files("onnx", task.local), PREDICT_GRAPH]
    if manifest.prefix:  # a browser then fetches only the halves of each graph
        names = [name for name in with_halves(manifest, names) if suffix_file(name) not in manifest.files]
    blobs = blobs_of(manifest, [name for name in names if name in manifest.files])
    download_bytes = encoded_bytes(manifest, task.compression.download)
    return TaskSummary(
        run=run.id,
        name=run.name,
        priority=interest.priority,
        dataset=interest.dataset,
        tags=interest.tags,
        class_names=manifest.class_names or None,
        takes_photos=manifest.images is not None,
        arrays=manifest.columns,
        labels=manifest.labels,
        holdout=task.local.holdout,
        first_download_bytes=run.bundle.manifest_blob.size_bytes + sum(b.size_bytes for b in blobs) + download_bytes,
        download_bytes=download_bytes,
        upload_bytes=encoded_bytes(run.split.shared, task.compression.upload),
        sends=tuple(_what_is_sent(task, counts_classes="class_counts" in run.parts.device_statistics)),
        privacy=_protection(task),
        lacks=tuple(capabilities.lacking(BROWSER_CAPABILITIES, (*interest.needs, *interest.requires))),
    )


def _what_is_sent(task: Task, *, counts_classes: bool) -> Iterator[str]:
    yield "The changes that training on your data makes to the model."
    if not task.privacy:
        yield "How many examples you have, and how well the model fits them."
        if task.local.holdout and counts_classes:
            yield "The model's errors on some of your examples, which can show how many you have of each class."
    yield "This device's make and model, its memory and time zone, and the time and bytes that each round took."


def _protection(task: Task) -> str | None:
    if not (task.privacy and task.privacy.epsilon):
        return None
    return (
        f"Noise is added, so that the trained model reveals little about any one device (epsilon "
        f"{task.privacy.epsilon:g}). Each further run that you join reveals a little more. The operator's server sees "
        "your changes before it adds that noise."
    )

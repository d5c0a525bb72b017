"""The timing model of the simulator: how long a session takes on a device, and how many bytes it moves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedwatt_agent.data.text.batches import tokenizer_files
from fedwatt_agent.optimizers.cost import step_operations
from fedwatt_agent.training.loop import planned
from fedwatt_coordinator.engine.timeouts import Phase
from fedwatt_coordinator.simulation.lengths import padded_length
from fedwatt_coordinator.simulation.prefix_work import ALL_CACHED, Uncached
from fedwatt_coordinator.task.personal import Personal, split_of
from fedwatt_power.model import BUSY_CORES
from fedwatt_privacy.fixed_point import WORD, word_count
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.compression import encoded_bytes
from fedwatt_wire.frozen import blobs_of
from fedwatt_wire.manifest import Array, session_files
from fedwatt_wire.messages import Compression, Device, LocalConfig, Usage
from fedwatt_wire.prefix import suffix_of, with_halves
from fedwatt_wire.privacy import Terms

# How one session differs from the device's mean: factors for its download, compute and upload times, and then extra
# seconds. The simulator adds those seconds to the session's length, but they are no part of its `Usage`.
Jitter = tuple[float, float, float, float]
DEFAULT_MEMORY_BYTES = 500e6
# Quantising a value, or adding one mask to it, takes as long as this many operations of a training step.
# benchmarks/masking.py measures it.
MASK_OPERATIONS = 60
STEADY: Jitter = (1.0, 1.0, 1.0, 0.0)  # a session that is exactly the mean


@dataclass(frozen=True, slots=True)
class Hardware:
    """A simulated device's speed and links. The defaults are assumptions for a mid-range phone on Wi-Fi."""

    device: Device
    flops: float = 10e9
    step_overhead_s: float = 2e-4
    memory_bytes: float = DEFAULT_MEMORY_BYTES  # the memory that training may use
    uplink_bps: float = 5e6
    downlink_bps: float = 20e6
    latency_s: float = 0.05
    busy_cores: float = BUSY_CORES  # CPU seconds for each second of compute
    session_overhead_s: float = 0.0  # compute time outside the steps, in every session
    loading_s: float = 0.0  # in the first session only, to load the graph and the data
    jitters: tuple[Jitter, ...] = (STEADY,)  # each session draws one

    def work_s(self, steps: int, operations: int) -> float:
        """Return the time for a number of steps that take `operations` floating-point operations in all."""
        return steps * self.step_overhead_s + operations / self.flops

    def transfer_s(self, size_bytes: int, bps: float) -> float:
        """Return the time of a transfer, which is 0 if there is nothing to send."""
        return self.latency_s + 8 * size_bytes / bps if size_bytes else 0


@dataclass(frozen=True)
class ServerCost:
    """The time and CPU time that the simulated coordinator takes."""

    update_cpu_s: float = 0.002  # for each update that it receives
    version_s: float = 0.01  # to make a version, during which it hands out no work
    start_s: float = 0.0  # from the start of the run to its first session
    start_cpu_s: float = 0.0  # spent once, to start the run


class SessionModel:
    """The bytes and arithmetic that a bundle's sessions need, from which `usage` times a session on any hardware.

    `data` are the devices' files. If they hold text, devices also download the tokenizer. `terms` are those of
    the run's privacy.
    """

    def __init__(
        self,
        bundle: Bundle,
        local: LocalConfig,
        compression: Compression,
        personal: Personal | None = None,
        data: Sequence[str] = (),
        terms: Terms | None = None,
    ) -> None:
        manifest = bundle.manifest
        # With a frozen prefix, every step runs the suffix, and the prefix runs only on rows that are not cached.
        self._manifest = suffix_of(manifest) if manifest.prefix else manifest
        self._prefix_operations = manifest.prefix.operations if manifest.prefix else None
        # Every simulated device is taken to download the graph for the fastest runtime, which is listed first.
        names = with_halves(manifest, session_files(manifest.runtimes[0], local))
        blobs = blobs_of(manifest, [*names, *(name for path in data for name in tokenizer_files(Path(path), manifest))])
        self.bundle_bytes = bundle.manifest_blob.size_bytes + sum(blob.size_bytes for blob in blobs)
        self.download_bytes = encoded_bytes(manifest, compression.download)
        shared = split_of(personal, manifest).shared
        self.upload_bytes, self._masking_operations = encoded_bytes(shared, compression.upload), 0
        self._has_full_batches = bool(terms and terms.mechanism)
        if terms and terms.masking:
            self.upload_bytes = word_count(shared, terms) * WORD.itemsize
            self._masking_operations = word_count(shared, terms) * (1 + len(terms.masking.keepers)) * MASK_OPERATIONS

    def usage(
        self,
        hardware: Hardware,
        local: LocalConfig | None,
        rows: int,
        held_rows: int = 0,
        *,
        lengths: Array | None = None,
        has_bundle: bool = True,
        has_weights: bool = False,
        uncached: Uncached = ALL_CACHED,
        jitter: Jitter = STEADY,
    ) -> Usage:
        """Return the times and bytes of a whole session, which trains on `rows` and scores `held_rows`.

        Without `local`, the session only scores. `has_bundle`, `has_weights` and `uncached` say what the device has.
        `lengths` are the `sorted_lengths` of its sequences.

        In the result, `batched` counts the examples in all batches, and `stepping_s` is the training steps' part of
        `compute_s`.
        """
        manifest, steps, batched, stepping_s = self._manifest, 0, 0, 0.0
        if local:
            plan = planned(max(rows, local.batch_size) if self._has_full_batches else rows, local, manifest.min_batch)
            steps, batched = plan.steps, plan.batched
            operations = step_operations(manifest, local).at(padded_length(lengths, local.batch_size))
            stepping_s = hardware.work_s(steps, operations.of(steps, batched))
        scoring_s, prefix_rows = 0.0, None
        if held_rows:  # these are sorted by length, so each is padded about as little as in a batch of its own
            scoring_s = hardware.work_s(1, manifest.eval_operations.at(padded_length(lengths, 1)).of(1, held_rows))
        if self._prefix_operations:
            row_s = self._prefix_operations.at(padded_length(lengths, 1)).per_example / hardware.flops
            prefix_rows = uncached.training_rows(local, rows, batched) if local else 0
            stepping_s += row_s * prefix_rows
            scoring_s += row_s * uncached.held * held_rows
        masking_s = hardware.work_s(0, self._masking_operations) if local else 0
        compute_s = jitter[1] * (stepping_s + scoring_s + masking_s + hardware.session_overhead_s)
        download_bytes = 0 if has_weights else self.download_bytes
        if not has_bundle:
            compute_s += hardware.loading_s
            download_bytes += self.bundle_bytes
        upload_bytes = self.upload_bytes if local else 0
        return Usage(
            download_s=jitter[0] * hardware.transfer_s(download_bytes, hardware.downlink_bps),
            compute_s=compute_s,
            upload_s=jitter[2] * hardware.transfer_s(upload_bytes, hardware.uplink_bps),
            cpu_s=compute_s * hardware.busy_cores,
            download_bytes=download_bytes,
            upload_bytes=upload_bytes,
            steps=steps,
            batched=batched,
            stepping_s=jitter[1] * stepping_s,
            prefix_rows=prefix_rows,
            runtime="simulated",
        )


def busy_s(usage: Usage) -> float:
    """Return the length of a session's three phases together."""
    return usage.download_s + usage.compute_s + usage.upload_s


def phase_after(whole: Usage, after_s: float) -> Phase:
    """Return the phase that a session is in after `after_s` seconds, given the usage of the `whole` session."""
    if after_s < whole.download_s:
        return "download"
    return "training" if after_s < whole.download_s + whole.compute_s else "upload"


def cut_short(whole: Usage, after_s: float) -> Usage:
    """Return the usage of a session that is stopped after `after_s` seconds, given that of the `whole` session."""
    shares = []
    for phase_s in whole.download_s, whole.compute_s, whole.upload_s:
        if after_s >= phase_s:
            shares.append(1.0)
        else:
            shares.append(after_s / phase_s if after_s > 0 else 0.0)
        after_s -= phase_s
    # Scale each figure by the share that is done of the phase to which it belongs.
    download, compute, upload = shares
    times = {"download_s": download, "compute_s": compute, "cpu_s": compute, "stepping_s": compute, "upload_s": upload}
    counts = {"download_bytes": download, "steps": compute, "batched": compute, "upload_bytes": upload}
    done: dict[str, Any] = {name: getattr(whole, name) * share for name, share in times.items()}
    done |= {name: int(getattr(whole, name) * share) for name, share in counts.items()}
    if whole.prefix_rows:
        done["prefix_rows"] = whole.prefix_rows * compute
    return replace(whole, **done)

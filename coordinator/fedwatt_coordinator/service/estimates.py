"""Estimates a session's usage from what the coordinator saw of it, until its device sends a usage record.

In this module a "log" is that usage record, after the name of its message on the wire.
"""

import math
from dataclasses import dataclass, replace

from fedwatt_coordinator.engine.timeouts import Phase
from fedwatt_wire.aggregators import Progress
from fedwatt_wire.messages import RADIO_TAIL_S, SNAPSHOT_EVERY_S, Device, Offer, Usage, radio_s

MAX_CORES, MAX_WATTS = 1024, 10_000  # beyond any real device, so a log that implies more is false


@dataclass
class ObservedUsage:
    """What the coordinator or its aggregators saw of a session. Times are on the run's clock.

    Attributes:
        moved_s: When the session last made progress: its start, its latest chunk of a file, or its offer.
        has_weights: Whether the device has all of the version's weights.
        offer: The message in which the device announced its update, once that has come.
        offered_after_s: The time from the end of the download to the offer, which is taken as the time of training.
        left_s: When the device went offline, or None while it is online.
        is_in_doubt: Whether the device was quiet, and so may be gone, and has sent nothing since its assignment.
    """

    moved_s: float
    has_weights: bool = False
    download_s: float = 0.0
    upload_s: float = 0.0
    download_bytes: int = 0
    upload_bytes: int = 0
    offer: Offer | None = None
    offered_after_s: float = 0.0
    left_s: float | None = None
    is_in_doubt: bool = False

    @property
    def has_begun(self) -> bool:
        """Whether the device is taken to have got its assignment. Until then, the session costs nothing."""
        return not self.is_in_doubt or self.download_bytes > 0 or self.offer is not None

    @property
    def phase(self) -> Phase:
        """The phase that the session appears to be in."""
        if self.offer:
            return "upload"
        return "training" if self.has_weights else "download"

    def saw_download(self, size_bytes: int, now_s: float) -> None:
        self.download_s += self._gap_s(now_s)
        self.download_bytes += size_bytes

    def saw_offer(self, offer: Offer, now_s: float) -> None:
        self.offer, self.offered_after_s, self.moved_s = offer, now_s - self.moved_s, now_s

    def saw_upload(self, size_bytes: int, now_s: float) -> None:
        self.upload_s += self._gap_s(now_s)
        self.upload_bytes += size_bytes

    def catch_up(self, before: Progress, latest: Progress, now_s: float) -> Progress:
        """Add what an aggregator has seen since its report `before`. Return whichever report is the later."""
        downloaded, uploaded = latest.download_bytes - before.download_bytes, latest.upload_bytes - before.upload_bytes
        if min(downloaded, uploaded) < 0 or downloaded == uploaded == 0:
            return before
        self.download_s += max(latest.download_s - before.download_s, 0.0)
        self.upload_s += max(latest.upload_s - before.upload_s, 0.0)
        self.download_bytes += downloaded
        self.upload_bytes += uploaded
        self.has_weights = self.has_weights or latest.has_weights
        self.moved_s = max(self.moved_s, now_s - latest.quiet_s)
        if downloaded and latest.offered_after_s:  # the offer came before the news of the download's end
            self.offered_after_s = min(self.offered_after_s, latest.offered_after_s)
        return latest

    def transfers(self) -> Usage:
        """Return the times and bytes of the transfers so far."""
        return Usage(
            self.download_s, upload_s=self.upload_s, download_bytes=self.download_bytes, upload_bytes=self.upload_bytes
        )

    def impute(self, device: Device, usual: Usage | None, now_s: float) -> Usage:
        """Estimate the session's usage so far. `usual` is that of the device's last complete session.

        Transfers are as they were seen. Compute runs from the last chunk of the weights to the offer. Without an offer
        it runs until now, or until the device left, but no longer than usual. The screen is lit if it usually is.
        """
        usage = self._work(device, usual, now_s) if self.has_begun else Usage()
        if usual and usual.screen_s:
            return replace(usage, screen_s=usage.download_s + usage.compute_s + usage.upload_s)
        return usage

    def _work(self, device: Device, usual: Usage | None, now_s: float) -> Usage:
        usage = self.transfers()
        if self.offer:
            compute_s = self.offered_after_s
            usage = replace(usage, examples=self.offer.examples, steps=self.offer.steps, loss=self.offer.loss)
        elif self.has_weights:
            compute_s = min(max((self.left_s or now_s) - self.moved_s, 0.0), usual.compute_s if usual else math.inf)
        else:  # still downloading; a radio stays powered for a moment after its last packet
            return replace(usage, download_s=usage.download_s + RADIO_TAIL_S)
        # Assume as many busy cores as in the device's last session or, without one, all its threads.
        busy_cores = min(usual.cpu_s / usual.compute_s if usual and usual.compute_s else math.inf, device.threads)
        return replace(usage, compute_s=compute_s, cpu_s=compute_s * busy_cores)

    def _gap_s(self, now_s: float) -> float:
        """Note that a chunk passed now. Return how much of the time since the last one counts as transfer time."""
        gap_s, self.moved_s = now_s - self.moved_s, now_s
        return radio_s(gap_s)


def is_impossible(usage: Usage, lease_s: float, files_bytes: int) -> bool:
    """Return whether a log claims more than any device could do in a lease. Such a log could spend the CO2e budget.

    `files_bytes` is the total size of the files in the bundle.
    """
    busy_s = usage.download_s + usage.compute_s + usage.upload_s
    measured_j = sum(filter(None, (usage.measured_download_j, usage.measured_compute_j, usage.measured_upload_j)))
    return (
        busy_s > 2 * lease_s + 60  # every bound has a wide margin, so that no honest log is refused
        or usage.cpu_s > MAX_CORES * (usage.compute_s + 1)
        or measured_j > MAX_WATTS * (busy_s + 1)
        or max(usage.download_bytes, usage.upload_bytes) > 2 * most_bytes(files_bytes)
    )


def most_bytes(files_bytes: int) -> int:
    """Return the most that a session may download: ten times its files, for repeats on a bad link, plus 16 MiB."""
    return 10 * files_bytes + 2**24


def with_last_moments(snapshot: Usage, estimate: Usage) -> Usage:
    """Complete the log of an agent that was killed in a session.

    An agent saves its log every `SNAPSHOT_EVERY_S`, so the `snapshot` that it sends later may lack up to that much
    work. The coordinator's own `estimate` fills in the missing time, and CPU time and energy grow in proportion.
    """
    extra_s = min(max(estimate.compute_s - snapshot.compute_s, 0.0), SNAPSHOT_EVERY_S)
    has_rates = snapshot.compute_s >= 1  # a shorter snapshot says too little of the cores and watts in use
    sample, measured_j = snapshot if has_rates else estimate, snapshot.measured_compute_j if has_rates else None
    return replace(
        snapshot,
        compute_s=snapshot.compute_s + extra_s,
        cpu_s=snapshot.cpu_s + (extra_s * sample.cpu_s / sample.compute_s if extra_s else 0),
        measured_compute_j=measured_j * (1 + extra_s / snapshot.compute_s) if measured_j else None,
        download_s=max(snapshot.download_s, estimate.download_s),
        upload_s=max(snapshot.upload_s, estimate.upload_s),
        download_bytes=max(snapshot.download_bytes, estimate.download_bytes),
        upload_bytes=max(snapshot.upload_bytes, estimate.upload_bytes),
    )

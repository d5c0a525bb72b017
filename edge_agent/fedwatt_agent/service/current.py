"""What the agent's main loop holds for the session that is under way, and how it reads that session's usage."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fedwatt_agent.service.download import Downloader
from fedwatt_agent.service.job import Job
from fedwatt_agent.service.metering import EnergyMeter
from fedwatt_wire.messages import Assign, Blob, Stale, Usage


@dataclass
class CurrentSession:
    """The transfers, the training job and the meters of one session.

    The process of an agent that `is_embedded` also works for its app, so only the job's own CPU time counts.
    """

    assign: Assign
    energy: EnergyMeter
    is_embedded: bool
    downloader: Downloader | None = None
    job: Job | None = None
    download_bytes: int = 0
    upload_bytes: int = 0
    is_charged: bool = False  # whether the update is in the privacy account
    delta: Blob | None = None  # the hash and size of the file to upload, once training has finished
    _stale: Stale | None = None  # the coordinator's latest word on how to weight a masked update
    _cpu_before_s: float = 0.0  # the whole process's CPU time when the job was submitted
    _computed: Usage = field(default_factory=Usage)  # the counters of training, as last read from the job

    def begin_job(self, submit: Callable[[], Job]) -> None:
        """Start the meters of the computing phase, and then `submit` the job."""
        self._cpu_before_s, self.energy.phase = time.process_time(), "compute"
        self.job = submit()
        self.job.stale = self._stale

    def end_job(self) -> None:
        """Keep the last counters of a job that has ended, and let go of it."""
        self._read_job()
        self.job = None

    def note_stale(self, stale: Stale) -> None:
        self._stale = stale
        if self.job:
            self.job.stale = stale

    def usage(self, *, reads_sensors: bool) -> Usage:
        """Return the counters so far. Without `reads_sensors`, the sensors are read only if that is due."""
        self.energy.sample(time.monotonic(), is_due=reads_sensors)
        self._read_job()
        counters = replace(self._computed, download_bytes=self.download_bytes, upload_bytes=self.upload_bytes)
        return self.energy.added_to(counters)

    def _read_job(self) -> None:
        if job := self.job:
            self._computed = Usage(
                cpu_s=job.cpu_s if self.is_embedded else time.process_time() - self._cpu_before_s,
                stepping_s=job.stepping_s,
                runtime=job.runtime,
                prefix_rows=job.prefix_rows,
                **vars(job.progress),
            )

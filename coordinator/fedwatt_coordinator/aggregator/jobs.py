"""Works out the answer to one job. That takes long, so it runs on a thread of its own, and changes no shared state."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedwatt_coordinator.aggregation import sums
from fedwatt_coordinator.aggregator.spool import Held
from fedwatt_wire import FedwattError
from fedwatt_wire.aggregators import Job, Layout, Result
from fedwatt_wire.files import blob_at
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.schema import as_text, from_json


@dataclass
class Summing:
    """A job that can begin. `inputs` are the files of its request and of its addends, and `out` is its answer's.

    `manifest` has only the shared tensors.
    """

    job: Job
    layout: Layout
    manifest: Manifest
    held: Sequence[Held]
    inputs: Sequence[Path]
    out: Path

    def run(self) -> tuple[Result, float]:
        """Return the result, and the CPU time that it took."""
        start_s, number = time.thread_time(), self.job.number
        try:
            self._write()
            result = Result(number, blob_at(self.out))
        except sums.InvalidSumError as error:
            culprit = self.job.addends[self.inputs.index(error.path) - 1].holder
            result = Result(number, fault=as_text(str(error)), culprit=culprit)
        except (FedwattError, OSError, ValueError, LookupError, MemoryError) as error:
            result = Result(number, fault=as_text(getattr(error, "strerror", None) or str(error) or "out of memory"))
        return result, time.thread_time() - start_s

    def _write(self) -> None:
        request = from_json(self.inputs[0].read_bytes(), sums.SumRequest)
        asked = set(request.sessions)
        paths = {each.session: each.file.path for each in self.held if each.session in asked and each.is_intact()}
        if len(paths) != self.job.updates:
            raise FedwattError(f"it has {len(paths):,} intact updates instead of {self.job.updates:,}")

        def read(session: str) -> Iterator[Array]:
            return sums.read_upload(self.manifest, self.layout.upload, paths[session], is_masked=self.layout.is_masked)

        if self.job.is_total:
            sums.write_total(request, self.manifest, read, paths, self.out, self.inputs[1:])
        else:
            sums.write_partial_sum(request, self.manifest, read, paths, self.out)

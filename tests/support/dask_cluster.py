"""A real Dask cluster on loopback."""

import os

from tests.support.brokers import free_port
from tests.support.fleet import BIN, Process

_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class DaskCluster:
    """A scheduler and its `workers`, which run in a `folder` that has none of a task's files.

    The workers' temporary files go in `scratch`.
    """

    def __init__(self, folder, workers=2):
        self._folder, self.scratch, port = folder, folder / "scratch", free_port()
        self.scratch.mkdir()
        self.address, self.workers = f"tcp://127.0.0.1:{port}", []
        self.scheduler = self._start("scheduler", "scheduler", "--port", port)
        try:
            for worker in [self.add_worker() for _ in range(workers)]:
                worker.says("Registered to")
        except BaseException:
            self.close()
            raise

    def add_worker(self):
        name = f"worker-{len(self.workers)}"
        self.workers.append(self._start(name, "worker", self.address, "--nthreads", 1, "--no-nanny"))
        return self.workers[-1]

    def close(self):
        for process in self.scheduler, *self.workers:
            process.kill()
            process.wait()

    def _start(self, name, *arguments):
        environment = os.environ | {"TMPDIR": str(self.scratch)}
        log = self._folder / f"{name}.log"
        return Process([BIN / "dask", *arguments, *_LOOPBACK], log, cwd=self._folder, env=environment)

"""A real `fedwatt service` beside the agents of a `Fleet`."""

import sqlite3

import psutil

import fedwatt
from fedwatt_coordinator.daemon.folder import ServiceFolder
from tests.support.fleet import rows_of, write_task
from tests.support.waiting import until


class Service:
    """The service on the folder `name` of a fleet. Tasks are managed through the Python API, which is quicker."""

    def __init__(self, fleet, name="dir"):
        self.fleet, self.folder, self.process = fleet, fleet.folder / name, None
        self.api = fedwatt.Service(self.folder)

    def start(self, *options):
        self.process = self.fleet.start("fedwatt", "service", "--dir", self.folder, *options)
        return self.process

    def submit(self, name, replace=False, **keys):
        return self.api.submit(write_task(self.fleet.folder, self.fleet.bundle, keys), name, replace=replace)

    def task(self, name):
        return next(task for task in self.api.tasks() if task["name"] == name)

    def reaches(self, name, state, timeout_s=120):
        """Wait until a task is in `state`, and return its listing. Any other end fails the test at once."""
        queue, ends = ServiceFolder(self.folder).queue, {state, "failed"}  # a listing would read every run
        until(lambda: queue.get(name).state in ends or self.process.poll() is not None, timeout_s)
        task = self.task(name)
        assert task["state"] == state, task
        return task

    def rows(self, run, query, *values):
        try:
            return rows_of(self.folder / "runs" / run, query, *values)
        except sqlite3.OperationalError:  # not there yet
            return []

    def children(self, module="daemon.child"):
        """Return the service's processes that run this module."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            try:
                found += [child] if module in " ".join(child.cmdline()) else []
            except psutil.Error:  # it has just ended
                continue
        return found

    @property
    def logs(self):
        return "\n".join(f"--- {path}\n{path.read_text()}" for path in sorted(self.folder.glob("logs/*")))

"""Moves the runs of a service's folder on by hand, and runs the commands that look after that folder."""

from contextlib import closing

from click.testing import CliRunner

from fedwatt.cli import upkeep
from fedwatt_coordinator.service.served_run import ServedRun
from tests.support.runs import add_version


def opened(folder, name):
    entry = folder.queue.get(name)
    return closing(ServedRun(folder.task_of(entry), folder.latest_run(entry)))


def train(folder, name, versions, reason=None):
    with opened(folder, name) as run:
        for _ in range(versions):
            add_version(run)
        if reason:
            run.finish(reason)
        run.db.commit()
        return run.latest


def cli(name, *arguments):
    return CliRunner().invoke(getattr(upkeep, name), list(map(str, arguments)), catch_exceptions=False)


def files_of(path):
    return {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}

import json
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from tests.support.puppet import Puppet
from tests.support.waiting import until

BIN = Path(sys.executable).parent
TRAINING = "sessions WHERE " + " AND ".join(
    f"session NOT LIKE '%-{mark}-%'" for mark in ("final", "keeper", "aggregator")
)
_THEN_RUN_THE_PROGRAM = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


def command(*arguments, programs=BIN, **options):
    name, *rest = map(str, arguments)
    return subprocess.run([programs / name, *rest], capture_output=True, text=True, timeout=300, **options)


def assert_one_message(result, *words):
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    [message] = [line for line in result.stderr.splitlines() if line.startswith("Error")]
    for word in words:
        assert str(word) in message


def write_task(folder, bundle, keys):
    import tomlkit  # the agent's tests run without it

    held_out = {"eval_data": "test.npz"} if (folder / "test.npz").exists() else {}
    keys = {key: value for key, value in ({"bundle": str(bundle)} | held_out | keys).items() if value is not None}
    (folder / "task.toml").write_text(tomlkit.dumps(keys))
    return folder / "task.toml"


def rows_of(run, query, *values):
    with closing(sqlite3.connect(f"file:{run}/run.db?mode=ro", uri=True)) as db:
        db.row_factory = sqlite3.Row
        return [dict(row) for row in db.execute(query, values)]


class Process(subprocess.Popen):
    def __init__(self, arguments, log, **options):
        self._log = log
        with log.open("w") as file:
            super().__init__(list(map(str, arguments)), stdout=file, stderr=file, **options)

    @property
    def output(self):
        return self._log.read_text()

    def says(self, text):
        until(lambda: text in self.output or self.poll() is not None)
        assert text in self.output

    def ends(self, status=0, timeout_s=90):
        assert self.wait(timeout_s) == status, self.output
        assert "Traceback" not in self.output


class Fleet:
    """Real coordinator and agent processes in one folder. Without a `url` they use the fleet folder there."""

    def __init__(self, folder, url, bundle):
        self.folder, self.url, self.bundle = folder, url, bundle
        self.run = folder / "run"
        self.wrapper = []  # a command that runs the next processes
        self._processes, self._puppets = [], []

    def close(self):
        for puppet in self._puppets:
            puppet.close()
        for process in self._processes:
            process.kill()
            process.wait()

    @property
    def output(self):
        return "\n".join(f"--- {' '.join(process.args)}\n{process.output}" for process in self._processes)

    def data(self, name, x, y):
        np.savez(self.folder / f"{name}.npz", x=x, y=y)

    def task(self, **sections):
        write_task(self.folder, self.bundle, sections)

    def serve(self, *options):
        return self._start(BIN / "fedwatt", "serve", "task.toml", "--out", self.run, *options)

    def agent(self, name, *options, programs=BIN):
        identity = ["--id", name, "--data", f"{name}.npz", "--state", f"state-{name}", "--threads", 1]
        identity += ["--provider", "cpu", "--no-sensors", *["--identity", f"{name}.fedwatt"] * (not self.url)]
        return self._start(programs / "fedwatt-agent", "run", *identity, *options)

    def start(self, program, *arguments):
        return self._start(BIN / program, *arguments)

    def start_offline(self, program, *arguments):
        """Start a command that takes no broker."""
        return self._start(BIN / program, *arguments, has_broker=False)

    def spawn(self, arguments):
        """Start any command line, as it is."""
        log = self.folder / f"process-{len(self._processes)}.log"
        self._processes.append(Process(arguments, log, cwd=self.folder))
        return self._processes[-1]

    @contextmanager
    def patched(self, code):
        """Have each program that the block starts run this Python code first."""
        own, self.wrapper = self.wrapper, [sys.executable, "-c", f"{code}\n{_THEN_RUN_THE_PROGRAM}"]
        yield
        self.wrapper = own

    def operate(self, *arguments):
        """Run a `fedwatt` command to its end, and return its JSON."""
        result = command("fedwatt", *arguments, "--json", cwd=self.folder)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def puppet(self, name, **hello):
        self._puppets.append(Puppet(self.url, name, **hello))
        return self._puppets[-1]

    def report(self):
        return self.operate("report", self.run)

    def rows(self, query, *values):
        try:
            return rows_of(self.run, query, *values)
        except sqlite3.OperationalError:  # not there yet
            return []

    def sessions(self, device):
        """Return a device's sessions of training. Those that deliver the final model are left out."""
        return self.rows(f"SELECT * FROM {TRAINING} AND device = ? ORDER BY started_s", device)

    def outcomes(self):
        """Count the sessions of training by their outcome."""
        return dict(Counter(row["outcome"] for row in self.rows(f"SELECT outcome FROM {TRAINING}")))

    def _start(self, *arguments, has_broker=True):
        broker = ["--broker", self.url] if self.url and has_broker else []
        return self.spawn([*self.wrapper, *arguments, *broker])

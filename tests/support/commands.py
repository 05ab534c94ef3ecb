"""The command as a process of its own, for tests that signal it or that make it start engines."""

import json
import os
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from tests.support.forked import PATIENCE_SECONDS, exit_code, fork, picca_tui


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Command:
    def __init__(self, arguments, cwd, environment, scratch, fork_jobs):
        self._out, self._err = Path(scratch, "out"), Path(scratch, "err")
        target = partial(picca_tui, fork_jobs=fork_jobs)
        self.process = fork(target, *arguments, cwd=cwd, output=self._out, errors=self._err, **environment)

    def signal(self, number):
        os.kill(self.process.pid, number)

    def ended(self):
        return Result(exit_code(self.process), self._out.read_text(), self._err.read_text())


def wait_for(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


@contextmanager
def started(*arguments, cwd, fork_jobs=True, **environment):
    """Whatever happens in the test, neither the command nor its engines outlive it."""
    with tempfile.TemporaryDirectory() as scratch:
        command = Command(arguments, cwd, environment, scratch, fork_jobs)
        try:
            yield command
        finally:
            if command.process.is_alive():
                with suppress(psutil.Error):
                    for child in psutil.Process(command.process.pid).children(recursive=True):
                        child.kill()
                command.process.kill()


def completed(*arguments, cwd, **environment):
    with started(*arguments, cwd=cwd, **environment) as command:
        return command.ended()


def engine_of(run):
    """Waits until an engine has taken the run and written its first event."""

    def engine():
        with suppress(psutil.NoSuchProcess):
            if run.is_run() and (pid := run.record()["pid"]) and run.state().start:
                return run.state().status == "running" and psutil.Process(pid)
        return None

    return wait_for(engine)

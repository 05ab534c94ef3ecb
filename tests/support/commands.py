"""The command as a process of its own, for tests that signal it."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

PATIENCE_SECONDS = 240


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


@contextmanager
def started(*arguments, cwd, **environment):
    """Whatever happens in the test, neither the command nor its engines outlive it."""
    command = [sys.executable, "-m", "picca_tui", *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=cwd, env=os.environ | environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(psutil.Error):
                for child in (
                    psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ()
                ):
                    child.send_signal(signal.SIGKILL)
            process.kill()


def ended(process):
    out, err = process.communicate(timeout=PATIENCE_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def engine_of(run):
    """Waits until an engine has taken the run and written its first event."""

    def engine():
        with suppress(psutil.NoSuchProcess):
            if run.is_run() and (pid := run.record()["pid"]) and run.state().start:
                return run.state().status == "running" and psutil.Process(pid)
        return None

    return wait_for(engine)

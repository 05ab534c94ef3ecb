"""Stops a run from outside: by a request in its folder, or by killing an engine that hangs."""

import math
import os
import signal
import socket
import sys
import time
from contextlib import suppress

import psutil

from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import PiccaError
from picca_tui.output import open_console, say, tell

PATIENCE_SECONDS = 20.0
GRACE_SECONDS = 3.0
# The kernel counts a process's start in ticks of 10 ms.
SAME_START_SECONDS = 0.005


def stop_run(folder: RunFolder, *, force: bool) -> None:
    console = open_console(sys.stdout)
    if not folder.liveness.is_alive():
        say(console, f"{folder.name} is not running; its status is {folder.state().status}")
        return
    folder.request("stop")
    if not _ends_within(folder, GRACE_SECONDS if force else PATIENCE_SECONDS):
        if force:
            _kill(folder)
        else:
            tell(
                f"{folder.name} has not stopped yet. The request stands if you leave with Ctrl-C; "
                "--force kills a hung engine."
            )
            _ends_within(folder, math.inf)
    say(console, _what_happened(folder))


def _ends_within(run: RunFolder, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while run.liveness.is_alive():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _kill(run: RunFolder) -> None:
    engine = _engine_process(run)
    try:
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            # An engine that another program started shares that program's group, which must live.
            if os.getpgid(engine.pid) == engine.pid:
                os.killpg(engine.pid, signal.SIGKILL)
            else:
                engine.kill()
    except (PermissionError, psutil.AccessDenied):
        raise PiccaError(f"{run.path}: process {engine.pid} is another user's; ask them to stop it") from None
    if not _ends_within(run, PATIENCE_SECONDS):
        raise PiccaError(
            f"{run.path}: process {engine.pid} was killed, but still holds {run.liveness.lock_file}; "
            "a process stuck in a driver or on a network disk ends only when that answers"
        )
    run.liveness.stop_beating()


def _engine_process(run: RunFolder) -> psutil.Process:
    """Returns the run's engine, or raises without proof that it is, as a pid may have been reused."""
    record = run.record()
    host = run.liveness.other_host() or record.get("host") or socket.gethostname()
    if host != socket.gethostname():
        raise PiccaError(f"{run.path}: its engine runs on {host}; use --force there. The request stands")
    with suppress(psutil.Error, KeyError, TypeError, ValueError):
        process = psutil.Process(int(record["pid"]))
        is_same = abs(process.create_time() - record["pid_started"]) < SAME_START_SECONDS
        if is_same and run.liveness.is_locked():
            return process
    raise PiccaError(
        f"{run.record_file}: pid {record.get('pid')} is not the process that took this run, so nothing was "
        f"killed; find what holds {run.liveness.lock_file} with lsof or fuser. The request stands"
    )


def _what_happened(run: RunFolder) -> str:
    state = run.state()
    if state.status == "finished":
        return f"{run.name} finished before it could stop"
    saved = f"its last checkpoint is of step {state.saved.step:,}" if state.saved else "it has no checkpoint"
    how = {"crashed": "ended without saving", "running": "was resumed"}.get(state.status, state.status)
    reason = f"\n{state.end.message}" if state.end and state.status == "failed" else ""
    return f"{run.name} {how} at step {state.step:,}; {saved}{reason}\nTo go on: {run.resume_command()}"

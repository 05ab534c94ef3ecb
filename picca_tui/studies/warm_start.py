"""Forks a study's engines from one process that has imported torch, which takes as long as a short run."""

import gc
import os
import runpy
import signal
import sys
from collections.abc import Mapping
from multiprocessing import forkserver, get_context, resource_tracker
from multiprocessing.connection import Connection
from typing import Any

from picca_engine.contract.code_version import code_version
from picca_engine.contract.new_run import PlannedRun
from picca_engine.contract.run_folder import RunFolder
from picca_tui.headless.slots import installed_gpus
from picca_tui.launch import start_engine

PRELOADED = ["picca_engine.training.assembly", "picca_engine.training.engine", __name__]
STOPPING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}
_imported_code: dict[str, str] = {}


def can_fork(plans: list[PlannedRun]) -> bool:
    """Neither CUDA nor macOS's frameworks survive a fork."""
    devices = {plan.profile.train.device for plan in plans}
    on_cpu = devices <= {"cpu"} or (devices <= {"cpu", "auto"} and not installed_gpus())
    return sys.platform == "linux" and on_cpu and all(plan.profile.train.devices == 1 for plan in plans)


def start_forked(run: RunFolder, *, detach: bool, environment: Mapping[str, str]) -> Any:
    """As `start_engine`, for a run that `can_fork`."""
    profile = run.profile()
    code = code_version(profile)
    if _imported_code.setdefault(profile.method.name, code) != code:
        # The run would record the code on disk, and compute with what was imported before it was edited.
        return start_engine(run, detach=detach, environment=environment)
    _start_server(environment)
    return ForkedEngine(run, {**os.environ, **environment})


class ForkedEngine:
    """What a batch uses of a `Popen`."""

    def __init__(self, run: RunFolder, environment: dict[str, str]) -> None:
        context = get_context("forkserver")
        self.returncode: int | None = None
        with Connection(run.liveness.claim()) as lock:
            run.withdraw()
            their_stdin, self.stdin = context.Pipe(duplex=False)
            arguments = (str(run.path), str(run.log_file), lock, their_stdin, environment)
            self._process = context.Process(target=_become_engine, args=arguments)
            with their_stdin:
                try:
                    self._process.start()
                except EOFError:
                    raise OSError("the process that imports torch has died") from None
        self.pid = self._process.pid

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = self._process.exitcode
            if self.returncode is not None:
                self._process.close()
        return self.returncode


def _start_server(environment: Mapping[str, str]) -> None:
    forkserver.set_forkserver_preload(PRELOADED)
    resource_tracker.ensure_running()
    # Thread counts are read on import. A safe path is `python -P`.
    ours = dict(os.environ)
    os.environ.update(environment, PYTHONSAFEPATH="1")
    # It must outlast a Ctrl-C, to report the ends of the engines; it leaves when they and we have.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        _set_environment(ours)


def _set_environment(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)


def _become_engine(
    run: str, log: str, lock: Connection, stdin: Connection, environment: dict[str, str]
) -> None:
    os.setsid()
    # Or the first collection would copy every page of torch's objects.
    gc.freeze()
    for number in STOPPING:
        # Drops a signal that was meant for the study's group, whose answer will be to close stdin.
        signal.signal(number, signal.signal(number, signal.SIG_IGN))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    for source, target in ((stdin.fileno(), 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    _set_environment(environment)
    sys.argv = ["picca_engine", run, "--lock-fd", str(lock.fileno()), "--stop-with-stdin"]
    runpy.run_module("picca_engine", run_name="__main__")

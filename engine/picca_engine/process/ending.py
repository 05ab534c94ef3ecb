"""How an engine process ends: signals, and the final event for whatever ended its run."""

import errno
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from picca_engine.contract import events
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import ExitCode, PiccaError
from picca_engine.settings.presence import as_typed, check_command
from picca_engine.training.controls import Stopped
from picca_engine.training.journal import Journal


def on_stop_signals(stop: Callable[[str], None]) -> None:
    """Calls `stop` with the reason at each stop signal. Slurm usually warns of a job's end by SIGUSR1."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda number, _: stop(f"it received {signal.Signals(number).name}"))


def keep_from_children(lock: int) -> None:
    """Closes the lock in forks, as a loader that held it would make a killed engine look alive."""
    os.set_inheritable(lock, False)
    engine = os.getpid()
    os.register_at_fork(after_in_child=lambda: os.close(lock) if os.getppid() == engine else None)


def leave(code: int) -> NoReturn:
    """Kills the children and exits at once, as loaders ignore SIGTERM and a library's thread may hang."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)


def abandon(journal: Journal, end: events.End) -> NoReturn:
    """Ends a run from a thread, while the main one is stuck in a collective that cannot be interrupted."""
    try:
        journal.close(end)
    finally:
        with suppress(OSError):
            journal.run.liveness.stop_beating()
        leave(end.exit_code)


NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NO_HOST_MEMORY = re.compile(r"can't allocate memory|Cannot allocate memory|not enough memory|bad_alloc")
NO_GPU_MEMORY = re.compile(r"out of memory|ALLOC_FAILED")


def final_event(error: BaseException, run: RunFolder, *, has_trained: bool = False) -> events.End:
    if isinstance(error, Stopped | KeyboardInterrupt):
        return events.End(
            status="stopped", exit_code=ExitCode.INTERRUPTED, message=str(error) or "it was interrupted"
        )
    if isinstance(error, PiccaError):
        command = check_command(str(run.profile_file))
        reported = PiccaError(*(as_typed(problem, command) for problem in error.problems))
        with suppress(OSError):
            reported.report()
        # Exit code 2 promises that nothing was trained.
        code = ExitCode.FAILED if has_trained else error.exit_code
        return events.End(status="failed", exit_code=code, message=str(reported))
    with suppress(OSError):
        traceback.print_exception(error)
    return events.End(status="failed", exit_code=ExitCode.FAILED, message=_explain(error, run))


def _explain(error: BaseException, run: RunFolder) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return (
            f"{error.filename or run.path}: the disk is full ({error.strerror}); make room "
            "(`picca-tui cache clear` may), or move the run's folder, and resume"
        )
    if isinstance(error, MemoryError) or NO_HOST_MEMORY.search(text):
        return (
            f"out of memory on the host ({text[:200] or type(error).__name__}); free some, or resume with "
            "--set cache.memory_gb=0, fewer train.workers or, if it trains on the CPU, "
            "--set train.gradient_checkpointing=true"
        )
    if type(error).__name__ == "OutOfMemoryError" or NO_GPU_MEMORY.search(text):
        return (
            f"out of memory on the GPU ({text[:200]}); free some, or resume with "
            "--set train.gradient_checkpointing=true or a smaller evaluation.batch_size"
        )
    cause = f"{type(error).__name__}: {text[:500]}"
    return f"{cause}; the traceback is in {run.log_file}. Remove the cause and resume"

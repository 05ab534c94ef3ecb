"""From whatever ended a run to its final event, with the way out."""

import errno
import re
import traceback
from contextlib import suppress

from picca_engine.contract import events
from picca_engine.contract.errors import ExitCode, PiccaError
from picca_engine.contract.presence import as_typed, check_command
from picca_engine.contract.run_folder import RunFolder
from picca_engine.training.controls import Stopped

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
        told = PiccaError(*(as_typed(problem, command) for problem in error.problems))
        with suppress(OSError):
            told.report()
        # Exit code 2 promises that nothing was trained.
        code = ExitCode.FAILED if has_trained else error.exit_code
        return events.End(status="failed", exit_code=code, message=str(told))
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

"""From whatever ended a run to its final event, with the way out."""

import errno
import re
import traceback
from contextlib import suppress

from picca_engine.contract import events
from picca_engine.contract.errors import ExitCode, PiccaError
from picca_engine.contract.run_folder import RunFolder
from picca_engine.training.controls import Stopped

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|Cannot allocate memory|ALLOC_FAILED|bad_alloc"
)
LOST_WORKER = re.compile(
    r"DataLoader worker .* (killed|exited)|Pin memory thread exited|shared memory|</torch_"
)


def final_event(error: BaseException, run: RunFolder, *, has_trained: bool = False) -> events.End:
    if isinstance(error, Stopped | KeyboardInterrupt):
        return events.End(
            status="stopped", exit_code=ExitCode.INTERRUPTED, message=str(error) or "it was interrupted"
        )
    if isinstance(error, PiccaError):
        with suppress(OSError):
            error.report()
        # Exit code 2 promises that nothing was trained.
        code = ExitCode.FAILED if has_trained else error.exit_code
        return events.End(status="failed", exit_code=code, message=str(error))
    with suppress(OSError):
        traceback.print_exception(error)
    return events.End(status="failed", exit_code=ExitCode.FAILED, message=_explain(error, run))


def _explain(error: BaseException, run: RunFolder) -> str:
    text = " ".join(str(error).split())
    if LOST_WORKER.search(text) or _broke_between_processes(error):
        return (
            f"an image loader process died ({text[:200] or type(error).__name__}). A lack of memory "
            "or of room in /dev/shm does that; resume, with fewer loaders if it recurs: --set train.workers=2"
        )
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return (
            f"{error.filename or run.path}: the disk is full ({error.strerror}); make room "
            "(`picca-tui cache clear` may), or move the run's folder, and resume"
        )
    if (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or OUT_OF_MEMORY.search(text)
    ):
        return (
            f"out of memory ({text[:200] or 'on the host'}); free some, or resume with "
            "--set train.micro_batch=8, --set train.gradient_checkpointing=true "
            "or a smaller evaluation.batch_size"
        )
    cause = f"{type(error).__name__}: {text[:500]}"
    return f"{cause}; the traceback is in {run.log_file}. Remove the cause and resume"


def _broke_between_processes(error: BaseException) -> bool:
    """A batch is fetched from its worker after the queue has announced it; by then the worker may be dead."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, OSError | EOFError) and any(
        file.endswith("resource_sharer.py") for file in files
    )

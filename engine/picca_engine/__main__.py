"""`python -m picca_engine RUN_FOLDER`: start or resume a run in this process."""

import argparse
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from picca_engine.contract.errors import PiccaError
from picca_engine.contract.run_folder import find_run
from picca_engine.training.controls import StopSignal
from picca_engine.training.engine import run_engine


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m picca_engine", description=__doc__)
    parser.add_argument("run", type=Path, help="A run folder.")
    parser.add_argument("--lock-fd", type=int, help="The run's lock, where the launcher holds it already.")
    parser.add_argument("--stop-with-stdin", action="store_true", help="Save and stop when stdin closes.")
    arguments = parser.parse_args()

    stop = StopSignal()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: stop.set(f"it received {signal.Signals(number).name}"))
    if arguments.stop_with_stdin:
        threading.Thread(target=_stop_when_stdin_closes, args=[stop], daemon=True).start()
    # So that NVML and CUDA number the GPUs alike.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    try:
        run = find_run(arguments.run, Path("logs"))
        lock = arguments.lock_fd
        if lock is None:
            lock = run.liveness.claim()
            run.withdraw()
        _keep_from_children(lock)
        return run_engine(run, stop)
    except PiccaError as error:
        return error.report()


def _stop_when_stdin_closes(stop: StopSignal) -> None:
    # Not sys.stdin: a forked loader worker closes that, and would wait for its lock for ever.
    with suppress(OSError):
        while os.read(0, 1024):
            pass
    stop.set("the command that started it ended")


def _keep_from_children(lock: int) -> None:
    """A loader worker that held the lock would make a killed engine look alive."""
    os.set_inheritable(lock, False)
    engine = os.getpid()
    os.register_at_fork(after_in_child=lambda: os.close(lock) if os.getppid() == engine else None)


def _leave(code: int) -> None:
    """Loader workers ignore SIGTERM, and a library's thread may hang: neither may keep the GPU."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    _leave(main())

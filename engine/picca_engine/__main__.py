"""`python -m picca_engine RUN_FOLDER`: start or resume a run in this process."""

import argparse
import os
import threading
from contextlib import suppress
from pathlib import Path

from picca_engine.contract.run_folder import find_run
from picca_engine.errors import PiccaError
from picca_engine.process import torchrun
from picca_engine.process.ending import keep_from_children, leave, on_stop_signals
from picca_engine.process.engine import run_engine
from picca_engine.training.controls import StopSignal


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m picca_engine", description=__doc__)
    parser.add_argument("run", type=Path, help="A run folder.")
    parser.add_argument("--lock-fd", type=int, help="The run's lock, where the launcher holds it already.")
    parser.add_argument("--stop-with-stdin", action="store_true", help="Save and stop when stdin closes.")
    arguments = parser.parse_args()

    stop = StopSignal()
    on_stop_signals(stop.set)
    if arguments.stop_with_stdin:
        threading.Thread(target=_stop_when_stdin_closes, args=[stop], daemon=True).start()
    try:
        run = find_run(arguments.run, Path("logs"))
        lock = arguments.lock_fd
        if lock is None:
            lock = run.liveness.claim()
            run.withdraw()
        keep_from_children(lock)
        return run_engine(run, stop)
    except PiccaError as error:
        return error.report()


def _stop_when_stdin_closes(stop: StopSignal) -> None:
    # Not sys.stdin: a forked loader worker closes that, and would wait for its lock for ever.
    with suppress(OSError):
        while os.read(0, 1024):
            pass
    stop.set("the command that started it ended")


if __name__ == "__main__":
    # So that NVML and CUDA number the GPUs alike.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    leave(torchrun.main() if torchrun.is_rank() else main())

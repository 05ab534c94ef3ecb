"""`train.devices = N`: the engine that holds the run starts torchrun, and sees that nothing outlives it."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial

import psutil

from picca_engine.contract import events
from picca_engine.contract.launching import PYTHON
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import ExitCode
from picca_engine.host.resources import usable_cores
from picca_engine.process.team import GRACE_SECONDS, death_of
from picca_engine.training.controls import StopSignal
from picca_engine.training.journal import Journal

POLL_SECONDS = 0.05
# Long enough for torchrun to say in the log how a rank ended.
REPORT_SECONDS = 3.0


def supervise(run: RunFolder, stop: StopSignal) -> ExitCode:
    """Runs the ranks under torchrun while the caller holds the lock. However they end, the events say how."""
    earlier = run.reader().catch_up().end
    count = run.profile().train.devices
    with (
        tempfile.TemporaryDirectory(prefix="picca-torchrun-") as scratch,
        subprocess.Popen(
            _command(run, count, scratch),
            stdin=subprocess.PIPE,
            bufsize=0,
            env=_environment(count),
            # Slurm sends it to every process, and torchrun would die of it before the ranks have saved.
            preexec_fn=partial(signal.signal, signal.SIGUSR1, signal.SIG_IGN),
        ) as torchrun,
    ):
        ranks = _Ranks(torchrun, count)
        try:
            ranks.wait(stop)
        finally:
            ranks.kill()
    end = run.reader().catch_up().end
    # torchrun answers a follower's death with SIGTERM, which a leader still starting takes for a stop.
    if end is None or end == earlier or (end.status == "stopped" and ranks.first_gone and not stop.reason):
        end = _end_for(ranks.first_gone, stop, run)
        Journal(run).close(end)
    run.liveness.stop_beating()
    return ExitCode(end.exit_code)


class _Ranks:
    def __init__(self, torchrun: subprocess.Popen[bytes], count: int) -> None:
        self.torchrun, self.count = torchrun, count
        self.processes: dict[int, psutil.Process] = {}
        self.first_gone: int | None = None

    def wait(self, stop: StopSignal) -> None:
        deadline = math.inf
        told = False
        while self.torchrun.poll() is None and time.monotonic() < deadline:
            if stop.reason and not told and self.torchrun.stdin:
                told = True
                with suppress(OSError):
                    self.torchrun.stdin.write(stop.reason.encode(errors="replace"))
            if gone := self._gone():
                self.first_gone = gone[0] if self.first_gone is None else self.first_gone
                # A leader that has lost a follower needs time to say so.
                deadline = min(deadline, time.monotonic() + REPORT_SECONDS + GRACE_SECONDS * (gone[0] > 0))
            time.sleep(POLL_SECONDS)

    def kill(self) -> None:
        self._gone()
        self.torchrun.kill()
        for process in self.processes.values():
            # Its group holds its loader workers.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        deadline = time.monotonic() + GRACE_SECONDS
        while any(map(_lives, self.processes.values())) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _gone(self) -> list[int]:
        if len(self.processes) < self.count and self.torchrun.poll() is None:
            with suppress(psutil.Error, KeyError):
                for child in psutil.Process(self.torchrun.pid).children():
                    self.processes.setdefault(int(child.environ()["RANK"]), child)
        return sorted(rank for rank, process in self.processes.items() if not _lives(process))


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _command(run: RunFolder, count: int, scratch: str) -> list[str]:
    return [
        *(*PYTHON, "-u", "-m", "torch.distributed.run", f"--nproc-per-node={count}", f"--log-dir={scratch}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python"),
        *(*PYTHON, "-u", "-m", "picca_engine", str(run.path), "--supervised"),
    ]


def _environment(count: int) -> dict[str, str]:
    defaults = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": str(max(1, usable_cores() // count)),
    }
    return defaults | {name: value for name, value in os.environ.items() if name != "RANK"}


def _end_for(dead: int | None, stop: StopSignal, run: RunFolder) -> events.End:
    if stop.reason:
        return events.End(status="stopped", exit_code=ExitCode.INTERRUPTED, message=stop.reason)
    cause = "torchrun ended before the run did" if dead is None else death_of(dead)
    message = f"{cause}. torchrun's report is in {run.log_file}"
    return events.End(status="failed", exit_code=ExitCode.FAILED, message=message)

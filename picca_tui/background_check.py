"""`picca-tui check` in a process of its own, with output that a screen can follow."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress

from picca_engine.contract.launching import PYTHON
from picca_engine.contract.new_run import PlannedRun

MOST_BYTES = 1024 * 1024


class BackgroundCheck:
    def __init__(self, plan: PlannedRun) -> None:
        # A file, since a full pipe would hold the check up.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._process = subprocess.Popen(
            [
                *PYTHON,
                "-u",
                "-m",
                "picca_tui",
                "check",
                *(f"--set={one}" for one in plan.overrides),
                *([f"--from={plan.parent}"] if plan.parent else []),
                "--",
                plan.source,
            ],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            env={**os.environ, "PYTHONIOENCODING": "utf-8"},
        )

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def lines(self) -> list[str]:
        return os.pread(self._output.fileno(), MOST_BYTES, 0).decode(errors="replace").splitlines()

    def close(self) -> None:
        if self.exit_code is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._output.close()

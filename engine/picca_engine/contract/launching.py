"""Starts an engine on a run, or a job for a one-shot command. All that needs torch happens in those."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import ExitCode

# -P keeps the working folder off sys.path, where a user's `random.py` would shadow Python's.
PYTHON = (sys.executable, "-P")
ARGUMENTS_FILE, RESULT_FILE = "arguments.json", "result.json"


def start_engine(
    run: RunFolder, *, detach: bool, environment: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Starts or resumes a run, in a session of its own. Refuses a run that is live.

    Unless detached, the engine saves and stops when the returned process's stdin closes,
    which the death of this process brings about too.
    """
    run.refuse_unless_resumable()
    lock = run.liveness.claim()
    try:
        run.withdraw()
        command = [*PYTHON, "-u", "-m", "picca_engine", str(run.path), "--lock-fd", str(lock)]
        with run.log_file.open("ab") as log:
            return subprocess.Popen(
                command if detach else [*command, "--stop-with-stdin"],
                stdin=subprocess.DEVNULL if detach else subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,
                env={**os.environ, **(environment or {})},
            )
    finally:
        os.close(lock)


class Job:
    """`picca_engine.jobs.<name>.main(**arguments)` in a process that ends with this object's `with` block.

    Files carry the arguments and the result, which may outgrow a command line. `options` are Popen's.
    """

    def __init__(self, name: str, arguments: Mapping[str, Any], **options: Any) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="picca-job-")
        self._folder = Path(self._scratch.name)
        (self._folder / ARGUMENTS_FILE).write_text(json.dumps(arguments, default=str))
        self.process = subprocess.Popen([*PYTHON, "-m", "picca_engine.jobs", name, self._folder], **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._scratch.cleanup()

    def wait(self) -> int:
        """Waits for the job's end, and returns its exit code."""
        try:
            code = self.process.wait()
        except KeyboardInterrupt:
            return ExitCode.INTERRUPTED
        return code if code >= 0 else ExitCode.FAILED

    def result(self) -> dict[str, Any]:
        """Returns what `main` returned in place of an exit code, or else an empty dict."""
        file = self._folder / RESULT_FILE
        return dict(json.loads(file.read_bytes())) if file.exists() else {}


def run_job(name: str, **arguments: Any) -> int:
    """Runs a job on this terminal, and returns its exit code."""
    with Job(name, arguments) as job:
        return job.wait()

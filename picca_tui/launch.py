"""Starts engine processes. Everything that needs torch happens in one of those."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from picca_engine.contract.errors import ExitCode
from picca_engine.contract.run_folder import RunFolder

# -P keeps the working folder off sys.path, where a user's `random.py` would shadow Python's.
PYTHON = (sys.executable, "-P")


def start_engine(
    run: RunFolder, *, detach: bool, environment: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Start or resume a run, in a session of its own. Refuses a run that is live.

    Unless detached, the engine saves and stops when the returned process's stdin closes,
    which the death of this process brings about too.
    """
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


def job_command(job: str, **arguments: Any) -> list[str]:
    return [*PYTHON, "-m", "picca_engine.jobs", job, json.dumps(arguments, default=str)]


def run_job(job: str, **arguments: Any) -> int:
    """Call `picca_engine.jobs.<job>.main(**arguments)` on this terminal; returns its exit code."""
    try:
        code = subprocess.run(job_command(job, **arguments), check=False).returncode
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    return code if code >= 0 else ExitCode.FAILED


def has_terminal() -> bool:
    """Whether a full-screen app can draw and read keys here."""
    streams = (sys.stdin, sys.stdout, sys.stderr)
    return all(stream and stream.isatty() for stream in streams) and os.environ.get("TERM") != "dumb"

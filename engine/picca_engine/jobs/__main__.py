"""`python -m picca_engine.jobs NAME FOLDER`: the engine's side of `contract.launching.Job`."""

import atexit
import gc
import io
import json
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

from picca_engine.contract.launching import ARGUMENTS_FILE, RESULT_FILE
from picca_engine.errors import ExitCode, PiccaError
from picca_engine.process.ending import leave


def perform(name: str, arguments: dict[str, Any]) -> int | dict[str, Any]:
    """Runs a job, and returns its result or else an exit code."""
    try:
        outcome: int | dict[str, Any] = import_module(f"picca_engine.jobs.{name}").main(**arguments)
    except PiccaError as error:
        return error.report()
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    return outcome


def main(name: str, folder: str) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal's encoding may lack the letters of a class name or a path.
        sys.stdout.reconfigure(errors="backslashreplace")
    outcome = perform(name, json.loads(Path(folder, ARGUMENTS_FILE).read_bytes()))
    if isinstance(outcome, int):
        return outcome
    Path(folder, RESULT_FILE).write_text(json.dumps(outcome))
    return ExitCode.DONE


if __name__ == "__main__":
    # Importing torch makes a million lasting objects, which every full collection would walk.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    # The first hook runs last, when threads have ended and all that is left is to take the libraries apart.
    atexit.register((last_hook := ExitStack()).close)
    last_hook.callback(leave, main(*sys.argv[1:]))

"""`python -m picca_engine.jobs JOB ARGUMENTS`, where ARGUMENTS is a JSON object."""

import json
import sys
from importlib import import_module

from picca_engine.contract.errors import ExitCode, PiccaError


def main(job: str, arguments: str) -> int:
    try:
        return int(import_module(f"picca_engine.jobs.{job}").main(**json.loads(arguments)))
    except PiccaError as error:
        return error.report()
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

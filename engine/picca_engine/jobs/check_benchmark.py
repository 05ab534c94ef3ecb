"""Reads a benchmark's data as an engine would, so that a batch finds faults before it trains anything."""

import json
from pathlib import Path

from picca_engine.contract.benchmark_settings import BenchmarkSettings
from picca_engine.contract.errors import ExitCode, InputError
from picca_engine.data.stream import load_stream


def main(benchmark_file: str, problems_file: str) -> int:
    """Files carry both, as a benchmark with its class names may outgrow a command line."""
    try:
        load_stream(BenchmarkSettings.model_validate_json(Path(benchmark_file).read_bytes()))
    except InputError as error:
        Path(problems_file).write_text(json.dumps(error.problems))
        return ExitCode.BAD_INPUT
    return ExitCode.DONE

"""Reads a benchmark's data as an engine would, so that a batch finds faults before it trains anything."""

from picca_engine.data.stream import load_stream
from picca_engine.errors import InputError
from picca_engine.settings.benchmark import BenchmarkSettings


def main(benchmark: str) -> dict[str, list[str]]:
    try:
        load_stream(BenchmarkSettings.model_validate_json(benchmark))
    except InputError as error:
        return {"problems": error.problems}
    return {"problems": []}

"""Reads a benchmark's data as an engine would, so that a batch finds faults before it trains anything."""

from picca_engine.data.stream import load_stream
from picca_engine.errors import collecting
from picca_engine.settings.benchmark import BenchmarkSettings


def main(benchmark: str) -> dict[str, list[str]]:
    problems: list[str] = []
    with collecting(problems):
        load_stream(BenchmarkSettings.model_validate_json(benchmark))
    return {"problems": problems}

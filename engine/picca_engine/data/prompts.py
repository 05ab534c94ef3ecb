"""Class names and templates."""

from picca_engine.contract.benchmark_settings import BenchmarkSettings, TaskSettings
from picca_engine.data.dataset import Dataset

PLAIN = ("a photo of a {}.",)


def spoken(name: str) -> str:
    return name.replace("_", " ")


def benchmark_prompts(
    entry: TaskSettings, dataset: Dataset, benchmark: BenchmarkSettings
) -> tuple[list[str], tuple[str, ...]]:
    return [spoken(name) for name in dataset.classes], PLAIN

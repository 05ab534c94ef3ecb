"""Finds and reads the dataset that a profile's entry means."""

from pathlib import Path

from picca_engine.contract.benchmark_settings import BenchmarkSettings, TaskSettings
from picca_engine.contract.errors import InputError, Progress
from picca_engine.data.catalogue import CATALOGUE
from picca_engine.data.dataset import Dataset, Request
from picca_engine.data.layouts import read_path


def read_entry(entry: TaskSettings, benchmark: BenchmarkSettings, progress: Progress) -> Dataset:
    request = Request(Path(benchmark.root) if benchmark.root else None, entry.images, progress=progress)
    if entry.path:
        return read_path(Path(entry.path), request)
    for place in CATALOGUE[entry.name].places if entry.name in CATALOGUE else ():
        if request.root and (request.root / place).exists():
            return read_path(request.root / place, request)
    raise InputError(f"not found under {request.root}")


def read_place(path: str, request: Request) -> Dataset:
    return read_path(Path(path), request)

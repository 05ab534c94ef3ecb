"""Finds and reads the dataset that a profile's entry means."""

from dataclasses import replace
from os.path import isdir
from pathlib import Path

from picca_engine.data.dataset import Dataset, ReadOptions
from picca_engine.data.demo import DEMO_SETS, read_demo
from picca_engine.data.download import fetch_source
from picca_engine.data.layouts import explained, read_first, read_path
from picca_engine.data.listed_images import ImagesNotFoundError
from picca_engine.data.readers import coop
from picca_engine.data.readers.concepts import read_construct
from picca_engine.data.remote import fetch_remote
from picca_engine.data.selection import Reading
from picca_engine.data.task_records import TaskRecord
from picca_engine.errors import InputError, Progress, suggest
from picca_engine.settings.benchmark import BenchmarkSettings, Columns, Layout, TaskSettings
from picca_engine.settings.catalogue import CATALOGUE, SOURCES, Known
from picca_engine.settings.presence import fetched_copy, is_remote, paths_under


class NotOnDiskError(InputError):
    """A catalogue set, or every image of it, is nowhere under the root."""


def read_entry(
    entry: TaskSettings,
    benchmark: BenchmarkSettings,
    progress: Progress,
    record: TaskRecord | None,
    layout: Layout | None,
) -> Dataset:
    """Reads an entry's dataset. `record` is what a run knows of it, if one has read it before."""
    request = ReadOptions(
        root=benchmark.root_folder,
        kind=benchmark.rules.kind,
        any_kind=entry in benchmark.holdout or bool(benchmark.rules.other_kinds),
        split_source=benchmark.split_source,
        seed=benchmark.seed,
        images=entry.images,
        columns=entry.columns or Columns(),
        progress=progress,
        layout=layout,
        catalogued=entry.path is None,
        accounts=record is None,
        had_splits=Reading.of(record).had_splits,
    )
    known = CATALOGUE.get(entry.name)
    if entry.path is not None:
        dataset = (known and _read_checklist(known, [Path(entry.path)], request)) or read_location(
            entry.path, request
        )
    elif known is not None:
        dataset = _read_known(entry.name, known, request)
    elif entry.name in DEMO_SETS:
        dataset = replace(read_demo(entry.name), published=True)
    else:
        hint = suggest(entry.name, [*CATALOGUE, *DEMO_SETS])
        hint = hint if hint.endswith("?") else "docs/benchmarks.md lists those."
        raise InputError(f'not a catalogue name; {hint} For data of your own, add path = "..."')
    return replace(dataset, test_share=known.test_share) if known else dataset


def read_location(path: str, request: ReadOptions) -> Dataset:
    on_disk = fetch_remote(path, request.root, request.progress) if is_remote(path) else Path(path)
    return read_path(on_disk, request)


def download_entry(entry: TaskSettings, benchmark: BenchmarkSettings, progress: Progress) -> bool:
    """Fetches a catalogue set that is not on disk. Returns False if it has no source or no root."""
    root = benchmark.root_folder
    if repository := CATALOGUE[entry.name].hub:
        fetch_remote(f"hf:{repository}", root, progress)
    elif root and (source := SOURCES.get(entry.name)):
        # CoOp's split files have to be fetched by hand, and their images belong beside them.
        waiting = filter(coop.split_files, _paths_under(root, CATALOGUE[entry.name]))
        fetch_source(source, next(waiting, root / source.folder), progress)
    else:
        return False
    return True


def _read_known(name: str, known: Known, request: ReadOptions) -> Dataset:
    root = request.root
    paths = _paths_under(root, known) if root else []
    source = f"Source: {known.origin}{known.also and f'. {known.also}'}"
    fetch = "`picca-tui check PROFILE --download` fetches it. " if name in SOURCES or known.hub else ""
    try:
        dataset = (
            _read_checklist(known, paths, request) if known.checklist_files else read_first(paths, request)
        )
    except ImagesNotFoundError as error:
        raise NotOnDiskError(f"{error}. {fetch}{source}") from None
    if dataset is None and known.hub and (copy := fetched_copy(f"hf:{known.hub}", root)):
        columns = request.columns.model_copy(
            update={"caption": request.columns.caption or known.caption_column}
        )
        dataset = read_path(copy, replace(request, columns=columns))
    if dataset is not None:
        return dataset
    if root is None:
        fault = "there is no data root to look in; set benchmark.root or $PICCA_DATA"
    elif paths:
        expected = f", such as {known.checklist_files[0]}" if known.checklist_files else ""
        fault = f"{paths[0]} has none of its files{expected}"
    else:
        fault = f"not found; looked for {', '.join(known.locations)} in {root}"
        fault += "" if isdir(root) else ", which is not a folder"  # noqa: PTH112 (never raises)
    raise NotOnDiskError(f"{fault}. {fetch}{source}")


def _read_checklist(known: Known, paths: list[Path], request: ReadOptions) -> Dataset | None:
    for path in paths if known.checklist_files else ():
        with explained(path):
            if dataset := read_construct(known.checklist_files, path, request):
                return dataset
    return None


def _paths_under(root: Path, known: Known) -> list[Path]:
    with explained(root):
        return paths_under(root, known)

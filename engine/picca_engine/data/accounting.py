"""Holds a dataset against the folder that it was read from: what is there and is not used, and why."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from picca_engine.data.dataset import Dataset, ReadOptions, marks_unlabelled, split_and_rest
from picca_engine.data.files import is_image, walk_files
from picca_engine.data.readers.class_folders import NO_LABELS
from picca_engine.data.readers.manifests import names_images
from picca_engine.data.readers.table_folders import is_submission
from picca_engine.data.readers.tables import SPREADSHEETS
from picca_engine.errors import InputError, counted, some_of
from picca_engine.host.text import read_text

TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".tar", *SPREADSHEETS)
OTHER_IMAGES = (
    *(".dcm", ".dicom", ".nii", ".nii.gz", ".svs", ".fits", ".exr", ".hdr", ".psd", ".svg", ".eps", ".jxl"),
    *(".ico", ".pcx", ".dds", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".raw"),
)
OTHER_FORMAT = "their format is not read"
MOST_LEFT_OUT = 0.5
MOST_IN_OTHER_FORMATS = 0.05


def account_for(dataset: Dataset, folder: Path, request: ReadOptions) -> list[str]:
    """Returns notes on what a dataset leaves out, and refuses much unless the task has chosen its layout."""
    images, others, tables = _unused(dataset, folder)
    unlisted = "no table lists them" if dataset.tables else "they are in none of its class folders"
    unlisted = "they have no caption" if dataset.kind == "captions" and not dataset.tables else unlisted
    unlisted = dataset.unlisted or unlisted
    withheld = {word for table in tables if _withholds(table, dataset) for word in _words(table)}
    by_reason = defaultdict(list, {OTHER_FORMAT: others} if others else {})

    @cache
    def excuse(directory: Path) -> str:
        folders = [parent for parent in (directory, *directory.parents) if folder in parent.parents]
        reason = next((dataset.left_out[parent] for parent in folders if parent in dataset.left_out), "")
        bare = any(_is_for_predictions(parent.name, dataset) for parent in folders)
        return reason or (NO_LABELS if bare else unlisted)

    for path in images:
        by_reason[NO_LABELS if path.stem in withheld else excuse(path.parent)].append(path)
    notes = {
        reason: f"{counted(len(paths), 'image')} left out, as {reason}: {_where(paths, folder)}"
        for reason, paths in by_reason.items()
    }
    if not request.layout and not dataset.published:
        used = len({example.image.name for example in dataset.examples()})
        for reason, most in ((unlisted, MOST_LEFT_OUT), (OTHER_FORMAT, MOST_IN_OTHER_FORMATS)):
            if (count := len(by_reason.get(reason, ()))) > most * (used + count):
                way_out = "Convert them to PNG" if reason == OTHER_FORMAT else "Set path to what you mean"
                raise InputError(
                    f"{folder}: {counted(used, 'image')} would be used, and {notes[reason]}. {way_out}, "
                    f'or set layout = "{dataset.setting}" on the task to go on without them'
                )
        _refuse_larger_parquet(dataset, tables)
    return [*notes.values(), *_table_notes(tables, dataset, folder)]


def _unused(dataset: Dataset, folder: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """Returns a folder's unused (images, images in other formats, tables)."""
    real = cache(os.path.realpath)

    def resolved(path: str) -> str:
        directory, _, name = path.rpartition("/")
        return f"{real(directory)}/{name}"

    used = {resolved(example.image.name) for example in dataset.examples()}
    used |= {resolved(str(table)) for table in (*dataset.tables, dataset.location)}
    images, others, texts = [], [], []
    for entry in walk_files(folder):
        if resolved(entry.path) in used:
            continue
        if entry.name.lower().endswith(OTHER_IMAGES):
            others.append(entry.path)
        elif entry.name.lower().endswith((*TABLES, ".json", ".txt", ".xml")) and entry.is_file():
            texts.append(entry.path)
        elif is_image(entry):
            images.append(Path(entry.path))
    # A camera's raw file, or an image's own notes, lie beside it under the same name.
    stems = {path.rpartition(".")[0] for path in (*used, *map(resolved, map(str, images))) if others or texts}
    others, texts = (
        [p for p in paths if resolved(p).rpartition(".")[0] not in stems] for paths in (others, texts)
    )
    tables = [file for file in map(Path, texts) if file.name.lower().endswith(TABLES) or names_images(file)]
    return images, list(map(Path, others)), [] if dataset.published else tables


def _refuse_larger_parquet(dataset: Dataset, tables: list[Path]) -> None:
    """Refuses class folders beside larger Parquet files, as they may be a repository's figures."""
    packed = [table for table in tables if table.suffix.lower() == ".parquet"]
    if not packed or dataset.layout != "class folders":
        return
    loose = (Path(example.image.name) for example in dataset.examples())
    if sum(file.stat().st_size for file in packed) > sum(
        file.stat().st_size for file in loose if file.exists()
    ):
        raise InputError(
            f"{packed[0]}: it may be the dataset, and so may the folders of images beside it; "
            f'set layout = "table" or layout = "{dataset.setting}" on the task'
        )


def _withholds(table: Path, dataset: Dataset) -> bool:
    is_text = table.suffix.lower() in (".csv", ".tsv", ".txt")
    return is_text and (is_submission(table) or (table in dataset.left_out and "test" in table.name.lower()))


def _words(table: Path) -> Iterator[str]:
    return (Path(cell).stem for cell in re.split(r'[\n\t,;"]', read_text(table)))


def _is_for_predictions(name: str, dataset: Dataset) -> bool:
    """Tells whether a folder's name is that of the images which a competition wants answered."""
    if marks_unlabelled(name) or re.search(r"(^|[\W_])pred", name.lower()):
        return True
    return split_and_rest(name)[0] == "test" and not dataset.splits.get("test")


def _where(paths: list[Path], folder: Path) -> str:
    """Names the folders that hold the images, with the first image as an example."""
    shared = Path(os.path.commonpath([path.parent for path in paths]))
    tops = dict.fromkeys(path.relative_to(folder).parts[0] for path in paths if path.parent != folder)
    folders = [f"{shared.relative_to(folder)}/"] if shared != folder else [f"{top}/" for top in tops]
    return f"{some_of(folders)}{', such as ' * bool(folders)}{paths[0].relative_to(folder)}"


def _table_notes(tables: list[Path], dataset: Dataset, folder: Path) -> Iterator[str]:
    by_reason = defaultdict(list)
    for table in tables:
        reason = "it is a submission" if is_submission(table) else "set path to it if it is the dataset"
        by_reason[dataset.left_out.get(table, reason)].append(str(table.relative_to(folder)))
    for reason, names in by_reason.items():
        yield f"{some_of(names)}: not used; {reason}"

"""Finds the datasets in a folder, for `picca-tui init`."""

import os
from collections.abc import Sequence
from pathlib import Path

from picca_engine.data.dataset import SPLIT_NAMES, UNSPLIT, Dataset, ReadOptions, split_named_in
from picca_engine.data.files import entries
from picca_engine.data.images import IMAGE_SUFFIXES
from picca_engine.data.layouts import explained, read_first
from picca_engine.data.readers.manifests import names_images
from picca_engine.data.readers.table_folders import is_list, is_submission
from picca_engine.data.readers.tables import SPREADSHEETS
from picca_engine.errors import collecting

# Such a name says nothing of a dataset, so the folder round it is the task.
NAMELESS = {
    "all",
    "annotations",
    "captions",
    "data",
    "dataset",
    "images",
    "imgs",
    "jpegimages",
    "labels",
    "manifest",
    "metadata",
}


def survey(folder: Path, known: Sequence[Path] = ()) -> tuple[dict[Path, Dataset], list[str]]:
    """Returns the datasets in `folder`, or itself if it is one, and the problems of unreadable ones.

    The `known` ones are left out. They may have lost their training images, or be gone.
    """
    taken = {Path(os.path.realpath(path)) for path in known}
    if folder.resolve() in taken:
        return {}, []
    with explained(folder):
        children = [Path(e.path) for e in entries(folder) if not e.name.lower().endswith(IMAGE_SUFFIXES)]
    around = {*taken, *(parent for path in taken for parent in path.parents)}
    old = [child for child in children if Path(os.path.realpath(child)) in around]
    datasets, problems = _read_all([child for child in children if child not in old], folder)
    # An old month's list still tells whose images a folder holds.
    datasets |= _read_all([child for child in old if child.is_file()], folder)[0]
    # Splits, and the image folders of listings, are parts of a dataset.
    homes = {(path, e.image.name.rpartition("/")[0]) for path in datasets for e in datasets[path].examples()}
    listed = [Path(home) for path, home in homes if not Path(home).is_relative_to(path)]
    tasks = {
        path: dataset
        for path, dataset in datasets.items()
        if not (
            path in old or _is_split(path, datasets) or any(inner.is_relative_to(path) for inner in listed)
        )
    }
    # Beside a folder called train, the others are its splits or its fellow classes.
    named = any(path.name.lower() in SPLIT_NAMES for path in tasks)
    if (len(tasks) > 1 and not named) or folder.resolve() in around:
        return tasks, problems
    whole, whole_problems = _read_all([folder], folder.parent)
    if whole and (not tasks or named or _explains(whole[folder], *next(iter(tasks.items())))):
        # What it uses, or has a note on, is no fault of its own.
        return whole, []
    if whole_problems and all(path.stem.lower() in NAMELESS for path in tasks):
        # The folder round images/ is the task, and its labels are at fault.
        return {}, whole_problems
    return tasks, problems if tasks else whole_problems or problems


def _explains(whole: Dataset, path: Path, part: Dataset) -> bool:
    """Tells whether a folder is meant as one dataset, though a part of it reads as one too.

    Any folder of datasets also reads as class folders, with one class for each dataset.
    """
    images = [{example.image.name for example in dataset.examples()} for dataset in (whole, part)]
    is_named = path.stem.lower() not in NAMELESS and split_named_in(path.stem) == UNSPLIT
    # Labels that lie beside the part belong to it.
    if not all(table.is_relative_to(path) for table in whole.tables):
        return True
    if is_named and images[0] == images[1] and (whole.kind == part.kind or len(whole.classes) == 1):
        # The first month of many: the folder only wraps it.
        return False
    if whole.layout != "class folders" or UNSPLIT not in whole.splits:
        return True
    return part.location in whole.left_out


def _read_all(paths: list[Path], root: Path) -> tuple[dict[Path, Dataset], list[str]]:
    datasets = {}
    problems: list[str] = []
    for path in paths:
        with collecting(problems):
            may_be_one = path.is_dir() or _may_list_images(path)
            dataset = read_first([path], ReadOptions(root)) if may_be_one else None
            if dataset and dataset.kind and any(dataset.splits.values()):
                datasets[path] = dataset
    return datasets, problems


def _may_list_images(file: Path) -> bool:
    is_table = file.suffix.lower() in (
        ".csv",
        ".tsv",
        ".jsonl",
        ".ndjson",
        ".json",
        ".parquet",
        ".xml",
        *SPREADSHEETS,
    )
    return (is_table or (is_list(file) and names_images(file))) and not is_submission(file)


def _is_split(path: Path, datasets: dict[Path, Dataset]) -> bool:
    """Tells whether a dataset is a split: "train" beside "test" is, and "blood-test" alone is not."""
    named = [other for other in datasets if split_named_in(other.stem) != UNSPLIT]
    return path in named and len(named) > 1

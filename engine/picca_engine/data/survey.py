"""Finds the datasets in a folder, for `picca-tui init`."""

from pathlib import Path

from picca_engine.data.dataset import SPLIT_NAMES, UNSPLIT, Dataset, ReadOptions, split_named_in
from picca_engine.data.files import entries
from picca_engine.data.images import IMAGE_SUFFIXES
from picca_engine.data.layouts import explained, read_first
from picca_engine.data.readers.manifests import names_images
from picca_engine.data.readers.table_folders import is_list, is_submission
from picca_engine.errors import InputError


def survey(folder: Path) -> tuple[dict[Path, Dataset], list[str]]:
    """(the datasets in `folder`, or itself if it is one; what is wrong with those that cannot be read)"""
    with explained(folder):
        children = [Path(e.path) for e in entries(folder) if not e.name.lower().endswith(IMAGE_SUFFIXES)]
    found, problems = _read_all(children, folder)
    # Splits, and the image folders of listings, are parts of a dataset.
    listed = [_first_image(dataset) for path, dataset in found.items() if path.is_file()]
    tasks = {
        path: dataset
        for path, dataset in found.items()
        if not _is_split(path, found) and not any(image.is_relative_to(path) for image in listed)
    }
    # Beside a folder called train, the others are its splits or its fellow classes.
    named = any(path.name.lower() in SPLIT_NAMES for path in tasks)
    if len(tasks) > 1 and not named:
        return tasks, problems
    own, own_problems = _read_all([folder], folder.parent)
    if own and (not tasks or named or _explains(own[folder], *tasks.values())):
        # What it uses, or has a note on, is no fault of its own.
        return own, []
    return tasks, problems if tasks else own_problems or problems


def _explains(whole: Dataset, part: Dataset) -> bool:
    """Any folder of datasets also reads as class folders, one class for each dataset."""
    if whole.layout != "class folders" or UNSPLIT not in whole.splits:
        return True
    return part.location in whole.left_out


def _read_all(paths: list[Path], root: Path) -> tuple[dict[Path, Dataset], list[str]]:
    found, problems = {}, []
    for path in paths:
        try:
            dataset = (
                read_first([path], ReadOptions(root)) if path.is_dir() or _may_list_images(path) else None
            )
        except InputError as error:
            problems += error.problems
        else:
            if dataset and dataset.kind and any(dataset.splits.values()):
                found[path] = dataset
    return found, problems


def _may_list_images(file: Path) -> bool:
    is_table = file.suffix.lower() in (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
    return (is_table or (is_list(file) and names_images(file))) and not is_submission(file)


def _is_split(path: Path, found: dict[Path, Dataset]) -> bool:
    """ "train" beside "test" is one, but "blood-test" beside "x-ray" is not."""
    named = [other for other in found if split_named_in(other.stem) != UNSPLIT]
    return path in named and len(named) > 1


def _first_image(dataset: Dataset) -> Path:
    return Path(next(examples[0].image.name for examples in dataset.splits.values() if examples))

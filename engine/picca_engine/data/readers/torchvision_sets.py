"""MTIL's datasets as torchvision lays them out, with the splits that ZSCL takes from it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from picca_engine.data.dataset import Dataset, Example, ReadOptions
from picca_engine.data.files import files_in, holding, read_json, read_lines, shaped, subfolders
from picca_engine.data.images import FileImage
from picca_engine.data.prompts import official
from picca_engine.data.readers.class_folders import label_files, list_classes, list_images
from picca_engine.data.splits import torch_random_split
from picca_engine.errors import InputError

Listed = dict[str, Iterable[tuple[str, int]]]
"""For each split, (path in the image folder, label)."""


def read_aircraft(folder: Path, request: ReadOptions) -> Dataset | None:
    if not (location := holding(folder, "images_variant_test.txt", "data", "fgvc-aircraft-2013b/data")):
        return None
    classes = read_lines(location / "variants.txt")
    listed: Listed = {}
    for split in ("train", "val", "test"):
        rows = [line.split(" ", 1) for line in _lines_if_there(location / f"images_variant_{split}.txt")]
        listed[split] = [(f"{stem}.jpg", classes.index(variant)) for stem, variant in rows]
    # CoOp reads the same files.
    return replace(_dataset(location, "images", listed, classes), layout="FGVC-Aircraft", source="")


def read_caltech101(folder: Path, request: ReadOptions) -> Dataset | None:
    if not (location := holding(folder, "101_ObjectCategories", "caltech101", "caltech-101")):
        return None
    by_class = list_classes(location / "101_ObjectCategories", request)
    return _randomly_split(location, by_class, sorted(by_class.keys() - {"BACKGROUND_Google"}))


def read_dtd(folder: Path, request: ReadOptions) -> Dataset | None:
    if not (location := holding(folder, "labels/test1.txt", "dtd")):
        return None
    paths = {split: _lines_if_there(location / f"labels/{split}1.txt") for split in ("train", "val", "test")}
    return _by_first_folder(location, paths)


def read_eurosat(folder: Path, request: ReadOptions) -> Dataset | None:
    # Class folders named by number may have a "2750" too, but with no folders in it.
    if not (folder / "2750").is_dir() or not subfolders(folder / "2750"):
        return None
    by_class = list_classes(folder / "2750", request)
    return _randomly_split(folder, by_class, sorted(by_class))


def read_flowers(folder: Path, request: ReadOptions) -> Dataset | None:
    if not (folder / "setid.mat").is_file():
        return None
    labels = _matlab(folder / "imagelabels.mat")["labels"].ravel()
    numbers = _matlab(folder / "setid.mat")
    listed: Listed = {
        split: [
            (f"image_{number:05d}.jpg", int(labels[number - 1]) - 1)
            for number in numbers[key].ravel().tolist()
        ]
        for split, key in (("train", "trnid"), ("val", "valid"), ("test", "tstid"))
    }
    return _dataset(folder, "jpg", listed, official()["flowers"]["classes"][: int(labels.max())])


def read_food(folder: Path, request: ReadOptions) -> Dataset | None:
    if not (location := holding(folder, "meta/test.json", "food-101")):
        return None
    paths = {
        split: [
            f"{stem}.jpg"
            for stems in shaped(file, read_json(file), dict[str, list[str]]).values()
            for stem in stems
        ]
        for split in ("train", "test")
        if (file := location / f"meta/{split}.json").is_file()
    }
    return _by_first_folder(location, paths)


def read_pets(folder: Path, request: ReadOptions) -> Dataset | None:
    if not (folder / "annotations/trainval.txt").is_file():
        return None
    rows = {
        split: [line.split()[:2] for line in read_lines(folder / f"annotations/{file}.txt")]
        for split, file in (("train", "trainval"), ("test", "test"))
    }
    breeds = {int(number): stem.rsplit("_", 1)[0] for listed in rows.values() for stem, number in listed}
    numbers = sorted(breeds)
    listed: Listed = {
        split: [(f"{stem}.jpg", numbers.index(int(number))) for stem, number in split_rows]
        for split, split_rows in rows.items()
    }
    return _dataset(folder, "images", listed, [breeds[number].title() for number in numbers])


def read_cars(folder: Path, request: ReadOptions) -> Dataset | None:
    if not (folder / "devkit/cars_meta.mat").is_file():
        # Class folders in cars_train/ need no devkit.
        if files_in(_undoubled(folder / "cars_train"), ".jpg") and not files_in(folder, ".csv", ".json"):
            raise InputError(
                f"{folder}: cars_train/ and cars_test/ have no labels, as devkit/cars_meta.mat, "
                "devkit/cars_train_annos.mat and cars_test_annos_withlabels.mat are missing; add them, "
                "or use a copy that has a folder for each class"
            )
        return None
    folders = {split: _undoubled(folder / f"cars_{split}").relative_to(folder) for split in ("train", "test")}
    labelled = "cars_test_annos_withlabels.mat"
    files = {
        "train": folder / "devkit/cars_train_annos.mat",
        "test": (holding(folder, labelled, "devkit") or folder) / labelled,
    }
    listed: Listed = {
        split: [
            (f"{folders[split]}/{row['fname'].item()}", int(row["class"].item()) - 1)
            for row in _matlab(file)["annotations"].ravel()
        ]
        for split, file in files.items()
    }
    names = _matlab(folder / "devkit/cars_meta.mat")["class_names"].ravel()
    return _dataset(folder, "", listed, [name.item().strip() for name in names])


def _undoubled(folder: Path) -> Path:
    """Steps into the inner folder of Kaggle's cars_train/cars_train."""
    return folder / folder.name if (folder / folder.name).is_dir() else folder


def read_sun397(folder: Path, request: ReadOptions) -> Dataset | None:
    if not (location := holding(folder, "ClassName.txt", "SUN397")):
        return None
    folders = {line[3:]: location / line[1:] for line in read_lines(location / "ClassName.txt")}
    listed = list_images({name: path for name, path in folders.items() if path.is_dir()}, request)
    # The folder of one class may hold that of another.
    by_class = {
        name: {key: path for key, path in paths.items() if key.startswith(f"{name}/sun_")}
        for name, paths in listed.items()
    }
    caveat = "ZSCL's SUN397 split follows the order of files on its authors' disk, so ours has other images"
    dataset = _randomly_split(location, by_class, list(folders))
    return dataset and replace(dataset, caveats=[caveat])


def _dataset(location: Path, images: str, listed: Listed, classes: Sequence[str]) -> Dataset:
    folder = location / images
    splits = {
        split: [Example(FileImage(f"{folder}/{key}"), key, label) for key, label in rows]
        for split, rows in listed.items()
    }
    return Dataset("torchvision", location, "classes", splits, classes, source="torchvision")


def _by_first_folder(location: Path, paths: dict[str, list[str]]) -> Dataset:
    classes = sorted({path.split("/")[0] for names in paths.values() for path in names})
    listed: Listed = {
        split: [(path, classes.index(path.split("/")[0])) for path in names] for split, names in paths.items()
    }
    return _dataset(location, "images", listed, classes)


def _randomly_split(
    location: Path, by_class: dict[str, dict[str, str]], classes: list[str]
) -> Dataset | None:
    splits = torch_random_split(label_files(by_class, classes))
    return (
        Dataset("torchvision", location, "classes", splits, classes, source="torchvision")
        if by_class
        else None
    )


def _lines_if_there(file: Path) -> list[str]:
    return read_lines(file) if file.is_file() else []


def _matlab(file: Path) -> Any:
    from scipy.io import loadmat  # It takes half a second to import.
    from scipy.io.matlab import MatReadError

    with file.open("rb") as stream:
        try:
            return loadmat(stream)
        except MatReadError as error:
            raise ValueError(f"{file.name}: {error}") from error


READERS = (
    read_aircraft,
    read_caltech101,
    read_dtd,
    read_eurosat,
    read_flowers,
    read_food,
    read_pets,
    read_cars,
    read_sun397,
)

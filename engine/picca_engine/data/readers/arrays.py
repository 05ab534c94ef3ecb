"""Datasets kept as arrays of pixels: MNIST's idx files and CIFAR's pickles."""

import gzip
from pathlib import Path

import numpy as np

from picca_engine.data.dataset import Dataset, Example, ReadOptions
from picca_engine.data.files import holding
from picca_engine.data.images import PixelImage
from picca_engine.data.pickles import read_pickle
from picca_engine.errors import InputError
from picca_engine.host.cache_folder import file_version

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def read_mnist(folder: Path, request: ReadOptions) -> Dataset | None:
    for location in (folder, folder / "raw", folder / "MNIST/raw"):
        splits = {}
        for split, prefix in (("train", "train"), ("test", "t10k")):
            if images := _idx_file(location, f"{prefix}-images", 3):
                labels = (
                    _idx_file(location, f"{prefix}-labels", 1) or location / f"{prefix}-labels-idx1-ubyte"
                )
                splits[split] = _examples(images, split, _read_idx(images, 3), _read_idx(labels, 1).tolist())
        if splits:
            count = max(max((e.label for examples in splits.values() for e in examples), default=0) + 1, 10)
            classes = [f"number {DIGITS[label] if label < 10 else label}" for label in range(count)]
            return Dataset("MNIST idx", location, "classes", splits, classes)
    return None


def read_cifar100(folder: Path, request: ReadOptions) -> Dataset | None:
    location = holding(folder, "meta", "cifar-100-python")
    if location is None or not (location / "meta").is_file():
        return None
    splits = {}
    for split in ("train", "test"):
        if (location / split).is_file():
            batch = read_pickle(location / split)
            pixels = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            splits[split] = _examples(location / split, split, pixels, batch["fine_labels"])
    return Dataset(
        "CIFAR pickles", location, "classes", splits, read_pickle(location / "meta")["fine_label_names"]
    )


def _examples(file: Path, split: str, pixels: np.ndarray, labels: list[int]) -> list[Example]:
    if len(pixels) != len(labels):
        raise InputError(
            f"{file}: it has {len(pixels):,} images for {len(labels):,} labels; fetch both again"
        )
    origins = (file_version(str(file)),)
    return [
        Example(PixelImage(f"{file}#{row}", pixels[row], origins), f"{split}#{row}", label)
        for row, label in enumerate(labels)
    ]


def _idx_file(folder: Path, stem: str, dimensions: int) -> Path | None:
    names = (f"{stem}{mark}idx{dimensions}-ubyte{packed}" for packed in ("", ".gz") for mark in "-.")
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _read_idx(file: Path, dimensions: int) -> np.ndarray:
    content = file.read_bytes()
    try:
        content = gzip.decompress(content) if file.suffix == ".gz" else content
        magic, *shape = np.frombuffer(content, ">u4", 1 + dimensions).tolist()
        if magic != 0x800 + dimensions:
            raise ValueError("wrong magic number")
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (ValueError, EOFError, gzip.BadGzipFile) as error:
        raise InputError(f"{file}: not a whole idx file ({error}); fetch it again") from None

"""Images that each have their captions in a text file of the same name, one a line."""

import os
from pathlib import Path

from picca_engine.data.dataset import Dataset, ReadOptions, are_numbers
from picca_engine.data.files import is_image, walk_files
from picca_engine.data.images import FileImage
from picca_engine.data.readers.class_folders import split_folders
from picca_engine.data.readers.records import Row, build_dataset
from picca_engine.host.text import composed, read_text

SUFFIXES = (".caption", ".txt")


def read(folder: Path, request: ReadOptions) -> Dataset | None:
    rows: list[Row] = []
    for split, location in split_folders(folder, request).items():
        files = {entry.path: entry for entry in walk_files(location)}
        images = [path for path, entry in files.items() if is_image(entry)]
        for path in images:
            if sidecar := next((file for file in _sidecars_of(path) if file in files), None):
                if len(rows) % 1_000 == 0:
                    request.progress(f"Reading {folder.name}", len(rows), 0)
                key = composed(path[len(str(location)) + 1 :])
                captions = read_text(Path(sidecar)).split("\n")
                rows.append(Row(sidecar, None, FileImage(path), key, split, caption=captions))
    # Detectors keep their boxes in such files.
    if all(are_numbers(" ".join(row.caption).split()) for row in rows):
        return None
    return build_dataset("caption files", folder, "captions", rows)


def _sidecars_of(image: str) -> list[str]:
    """Returns where an image's captions may lie: beside it, or in captions/ beside its images/."""
    stem = os.path.splitext(image)[0]  # noqa: PTH122
    apart = "/captions/".join(stem.rsplit("/images/", 1))
    return [start + suffix for start in (stem, image, apart) for suffix in SUFFIXES]

"""Finds the images that a split file, manifest or caption file names."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from os.path import expanduser, isfile
from pathlib import Path

from picca_engine.data.dataset import SPLIT_NAMES, UNSPLIT, ReadOptions, split_named_in
from picca_engine.data.files import composed, subfolders
from picca_engine.data.images import FileImage
from picca_engine.errors import InputError

Finder = Callable[[str], tuple[FileImage, str]]
"""From a name as it is written to the image and its key."""

_ABSOLUTE = re.compile("/|[A-Za-z]:/")


class ImagesNotFoundError(InputError):
    """Not one of a listing's images is in any likely place."""


def image_finder(
    listing: Path, names: Sequence[str], request: ReadOptions, usual: Iterable[Path] = ()
) -> Finder:
    """Looks in `request.images` if that is set, else in the `usual` places and around the listing."""
    places = _places(listing, request, list(usual))
    # Spread over the whole list, as the training images in it may have been deleted.
    for count in (50, 2000):
        sample = [name.replace("\\", "/") for name in names[:: len(names) // count + 1]]
        for foreign in _foreign_prefixes(sample):
            hits = [sum(isfile(_path(place, name, foreign)) for name in sample) for place in places]  # noqa: PTH113
            if max(hits) or not names:
                best = [place for place, hit in zip(places, hits, strict=True) if hit == max(hits)]
                return finder_in(_one_of(best, listing, sample, request, usual), foreign)
    looked = ", ".join(str(place) for place in dict.fromkeys([*places[:3], *places[-2:]]))
    raise ImagesNotFoundError(
        f"{listing}: its images, such as {names[0]}, are not in {looked}; "
        'put them there, or give their folder as images = "..."'
    )


def finder_in(folder: Path, foreign: str = "") -> Finder:
    @cache
    def key_of(directory: str) -> str:
        return re.sub(r"^(\.\.?/)+", "", os.path.relpath(directory or "/", folder) + "/")

    def find(name: str) -> tuple[FileImage, str]:
        path = _path(folder, name.replace("\\", "/"), foreign)
        directory, _, file = path.rpartition("/")
        return FileImage(path), composed(key_of(directory) + file)

    return find


def _path(folder: Path, name: str, foreign: str) -> str:
    name = name.removeprefix(foreign).removeprefix("./")
    path = name if name.startswith("/") else f"{folder}/{name}"
    if name.isascii() or isfile(path):  # noqa: PTH113 (never raises)
        return path
    start = path.removesuffix(name)
    spellings = (start + unicodedata.normalize("NFC", name), start + unicodedata.normalize("NFD", name))
    return next(filter(isfile, spellings), path)


def _places(listing: Path, request: ReadOptions, usual: list[Path]) -> list[Path]:
    starts = [start for start in (listing.parent, request.root) if start]
    if request.images is not None:
        return [start / expanduser(request.images.replace("\\", "/")) for start in starts]  # noqa: PTH111
    own = split_named_in(listing.stem)
    # train.csv and test.csv may both name "1.jpg", each in its own folder.
    beside = [
        child
        for child in subfolders(listing.parent)
        if own == UNSPLIT or SPLIT_NAMES.get(child.name.lower(), own) == own
    ]
    return list(dict.fromkeys([*usual, listing.parent, *beside, listing.parent.parent, *starts]))


def _foreign_prefixes(sample: list[str]) -> list[str]:
    """Nothing, then ever more of the folder that absolute paths from another machine share."""
    shared = posixpath.commonprefix([name for name in sample if _ABSOLUTE.match(name)])
    return ["", *(shared[: slash.end()] for slash in re.finditer("/", shared))]


def _one_of(
    best: list[Path], listing: Path, sample: list[str], request: ReadOptions, usual: Iterable[Path]
) -> Path:
    rivals = [place for place in best if place.parent == listing.parent != place]
    settled = request.images or best[0] in usual or best[0] not in rivals
    if settled or len({place.resolve() for place in rivals}) < 2:
        return best[0]
    named = [place for place in rivals if place.name.lower() in ("images", "imgs", "img")]
    if len(named) == 1:
        return named[0]
    raise InputError(
        f"{listing}: names such as {sample[0]} fit both {rivals[0]} and {rivals[1]}; "
        'give the right folder as images = "..."'
    )

"""Finds the images that a split file, manifest or caption file names."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from os.path import expanduser, isdir, isfile
from pathlib import Path
from urllib.parse import unquote

from picca_engine.data.dataset import SPLIT_NAMES, UNSPLIT, ReadOptions, split_and_rest, split_named_in
from picca_engine.data.files import subfolders, walk_images
from picca_engine.data.images import IMAGE_SUFFIXES, FileImage
from picca_engine.errors import InputError
from picca_engine.host.text import composed

Finder = Callable[[str], tuple[FileImage, str]]
"""Returns the image and its key for a name as it is written."""

SCATTERED_BELOW = 0.8
_ABSOLUTE = re.compile("/|[A-Za-z]:/")
# Label Studio's two kinds of address, and those of buckets and web servers.
_ADDRESS = re.compile(
    r"(?:\w+://[^/]+)?/data/(?:local-files/\?d=(?P<local>.+)|(?P<upload>upload/.+))|\w+://(?P<web>[^?]+).*"
)
_UPLOADED = re.compile("^[0-9a-f]{8}-")
"""What Label Studio puts before an uploaded file's name."""


class ImagesNotFoundError(InputError):
    """None of a listing's images is in any likely folder."""


def image_finder(
    listing: Path,
    names: Sequence[str],
    request: ReadOptions,
    usual: Sequence[Path] = (),
    *,
    scattered: bool = False,
) -> Finder:
    """Returns a finder that looks in `request.images`, or else in `usual` and around the listing.

    With `scattered`, bare names may lie in several folders, where each fits only one image.
    """
    folders = _likely_folders(listing, request, usual)
    loosely = _LooseNames()

    def by_name(hits: int, sample: list[str]) -> Finder | None:
        # A few missing images are no reason to search.
        if not scattered or hits > SCATTERED_BELOW * len(sample) or any("/" in name for name in sample):
            return None
        homes = folders if request.images else usual[-1:]
        paths = _by_name(next(filter(isdir, homes), listing.parent), split_named_in(listing.stem))
        if hits >= SCATTERED_BELOW * sum(composed(name).casefold() in paths for name in sample):
            return None
        return lambda name: (FileImage(paths.get(composed(name).casefold(), name)), composed(name))

    # The sample is spread over the whole list, as the training images in it may have been deleted.
    for count, loose in ((50, False), (50, True), (2000, False)):
        sample = [_as_path(name) for name in names[:: len(names) // count + 1]]
        for foreign in _foreign_prefixes(sample):
            hits = []
            for folder in folders:
                paths = [_path(folder, name, foreign) for name in sample]
                hits.append(sum(map(isfile, filter(None, map(loosely, paths)) if loose else paths)))
                if hits == [len(sample)]:
                    return finder_in(folder, foreign, loosely)
            if max(hits):
                if find := by_name(max(hits), sample):
                    return find
                best = [folder for folder, hit in zip(folders, hits, strict=True) if hit == max(hits)]
                return finder_in(_one_of(best, listing, sample, request, usual), foreign, loosely)
    if find := by_name(0, sample):
        return find
    looked = ", ".join(str(folder) for folder in dict.fromkeys([*folders[:3], *folders[-2:]]))
    raise ImagesNotFoundError(
        f"{listing}: its images, such as {names[0]}, are not in {looked}; "
        'put them there, or give their folder as images = "..."'
    )


def _by_name(folder: Path, split: str) -> dict[str, str]:
    """Returns the path for each name, with or without its suffix, that only one image in a folder has."""
    paths = defaultdict(list)
    for path in walk_images(folder):
        *steps, name = composed(path[len(str(folder)) :]).casefold().split("/")
        if split == UNSPLIT or all(SPLIT_NAMES.get(step, split) == split for step in steps):
            for spelling in {name, name.rpartition(".")[0]}:
                paths[spelling].append(path)
    return {name: fitting[0] for name, fitting in paths.items() if len(fitting) == 1}


def finder_in(folder: Path, foreign: str = "", loosely: "_LooseNames | None" = None) -> Finder:
    @cache
    def key_of(directory: str) -> str:
        return re.sub(r"^(\.\.?/)+", "", os.path.relpath(directory or "/", folder) + "/")

    def find(name: str) -> tuple[FileImage, str]:
        path = _path(folder, _as_path(name), foreign)
        directory, _, file = path.rpartition("/")
        # The key is the name as written, which stays when the image is deleted.
        return FileImage((loosely and loosely(path)) or path), composed(key_of(directory) + file)

    return find


class _LooseNames:
    """Finds the file that a path means in any letter case, as on Windows, or as an id without a suffix."""

    def __init__(self) -> None:
        self._names = cache(self._list)
        self._spellings = cache(self._spell)
        self._folder = cache(lambda path: path if isdir(path or "/") else self(path))  # noqa: PTH112

    def __call__(self, path: str) -> str | None:
        directory, slash, name = path.rpartition("/")
        if not slash or (folder := self._folder(directory)) is None:
            return None
        if name not in self._names(folder):
            spellings = self._spellings(folder)
            loose = composed(name).casefold()
            fitting = spellings.get(loose) or spellings.get(_UPLOADED.sub("", loose), [])
            if len(fitting) > 1:
                raise InputError(
                    f"{folder}: {name} fits both {fitting[0]} and {fitting[1]}; list the file's whole name"
                )
            if not fitting:
                return None
            name = fitting[0]
        return f"{folder}/{name}"

    def _list(self, folder: str) -> frozenset[str]:
        try:
            return frozenset(os.listdir(folder or "/"))  # noqa: PTH208
        except (OSError, ValueError):
            return frozenset()

    def _spell(self, folder: str) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in sorted(self._names(folder)):
            loose = composed(name).casefold()
            spellings.setdefault(loose, []).append(name)
            if loose.endswith(IMAGE_SUFFIXES):
                spellings.setdefault(loose.rpartition(".")[0], []).append(name)
        return spellings


def _as_path(name: str) -> str:
    """Turns a listed name into a path. An address becomes a path from another machine."""
    if address := _ADDRESS.fullmatch(name):
        return "/" + unquote(address["local"] or address["upload"] or address["web"]).lstrip("/")
    return name.replace("\\", "/")


def _path(folder: Path, name: str, foreign: str) -> str:
    name = name.removeprefix(foreign).removeprefix("./")
    path = name if name.startswith("/") else f"{folder}/{name}"
    if name.isascii() or isfile(path):  # noqa: PTH113 (never raises)
        return path
    start = path.removesuffix(name)
    spellings = (start + unicodedata.normalize("NFC", name), start + unicodedata.normalize("NFD", name))
    return next(filter(isfile, spellings), path)


def _likely_folders(listing: Path, request: ReadOptions, usual: Sequence[Path]) -> list[Path]:
    starts = [start for start in (listing.parent, request.root) if start]
    if request.images is not None:
        return [start / expanduser(request.images.replace("\\", "/")) for start in starts]  # noqa: PTH111
    split = split_named_in(listing.stem)
    # train.csv and test.csv may both name "1.jpg", each in its own folder.
    beside = [
        child
        for child in subfolders(listing.parent)
        if split == UNSPLIT or SPLIT_NAMES.get(child.name.lower(), split) == split
    ]
    # An unpacked archive often doubles its folder.
    doubled = [child / child.name for child in beside if (child / child.name).is_dir()]
    apart = filter(isdir, [listing.parent.parent / "images"])
    return list(
        dict.fromkeys([*usual, listing.parent, *beside, *doubled, listing.parent.parent, *starts, *apart])
    )


def _foreign_prefixes(sample: list[str]) -> list[str]:
    """Returns no prefix, then ever more of the folder that paths from another machine share."""
    shared = posixpath.commonprefix([name for name in sample if _ABSOLUTE.match(name)])
    return ["", *(shared[: slash.end()] for slash in re.finditer("/", shared))]


def _one_of(
    best: list[Path], listing: Path, sample: list[str], request: ReadOptions, usual: Iterable[Path]
) -> Path:
    rivals = [folder for folder in best if listing.parent in folder.parents]
    settled = request.images or best[0] in usual or best[0] not in rivals
    if settled or len({folder.resolve() for folder in rivals}) < 2:
        return best[0]
    split = split_named_in(listing.stem)
    named = [folder for folder in rivals if folder.name.lower() in ("images", "imgs", "img")]
    if split != UNSPLIT:
        named = [folder for folder in rivals if split_and_rest(folder.name) == (split, "")] or named
    if len(named) == 1:
        return named[0]
    raise InputError(
        f"{listing}: names such as {sample[0]} fit both {rivals[0]} and {rivals[1]}; "
        'give the right folder as images = "..."'
    )

"""WebDataset shards. Their members are grouped into samples by name, and images are read in place."""

import json
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

from picca_engine.data.dataset import UNSPLIT, Dataset, ReadOptions, split_named_in
from picca_engine.data.files import files_in, read_lines, subfolders
from picca_engine.data.images import IMAGE_SUFFIXES, EncodedImage
from picca_engine.data.readers.columns import MissingColumnError, read_columns
from picca_engine.data.readers.records import build_dataset, rows_of
from picca_engine.errors import InputError, counted, import_extra
from picca_engine.host.cache_folder import file_version
from picca_engine.host.text import decode

PURPOSE = "A WebDataset"
TEXTS = ("json", "cls", "txt")


class MemberImage(EncodedImage):
    __slots__ = ("member", "offset", "shard", "size")

    def __init__(self, shard: str, member: tarfile.TarInfo) -> None:
        super().__init__()
        self.shard = shard
        self.member = member.name
        self.offset, self.size = member.offset_data, member.size

    @property
    def name(self) -> str:
        return f"{self.shard}#{self.member}"

    @property
    def cache_key(self) -> str:
        return f"{file_version(self.shard)}#{self.offset}"

    @property
    def origins(self) -> tuple[str, ...]:
        return (file_version(self.shard),)

    def read(self) -> bytes:
        with Path(self.shard).open("rb") as stream:
            stream.seek(self.offset)
            return stream.read(self.size)


def expand(pattern: str) -> list[str]:
    """Returns the names that "shard-{000..127}.tar" stands for."""
    return list(import_extra("braceexpand", "hub", PURPOSE).braceexpand(pattern))


def read_folder(folder: Path, request: ReadOptions) -> Dataset | None:
    shards = [shard for location in (folder, *subfolders(folder)) for shard in files_in(location, ".tar")]
    return read_shards(shards, folder, request) if shards else None


def read_shards(shards: Sequence[Path], folder: Path, request: ReadOptions) -> Dataset:
    """Reads shards. `folder` holds them, and any list of class names or templates."""
    splits = [split_named_in(str(shard.relative_to(folder))) for shard in shards]
    rows = []
    kinds = set()
    passed: list[str] = []
    for number, (shard, split) in enumerate(zip(shards, splits, strict=True)):
        request.progress(f"Reading {folder.name}", number, len(shards))
        samples = list(_samples(shard, passed))
        header = list(dict.fromkeys(["image", *(name for _, _, fields in samples for name in fields)]))
        cells = [[fields.get(name) for _, _, fields in samples] for name in header]
        cells[0] = []
        try:
            kind, columns = read_columns(shard, header, cells.__getitem__, request)
        except MissingColumnError:
            members = ", ".join([*(image.member for image, _, _ in samples[:1]), *passed[-2:]])
            raise InputError(
                f"{shard}: its members ({members}, ...) lack what the task needs; give each image a "
                "member of its name that ends in .cls for its label, .txt for captions or .json for columns"
            ) from None
        kinds.add(kind)
        images = [(image, f"{shard.name}#{key}") for image, key, _ in samples]
        default = split if len(set(splits)) > 1 else UNSPLIT
        if "split" in columns:
            columns["split"] = [default if cell is None else cell for cell in columns["split"]]
        # A member's name says more than its row.
        rows += [
            row._replace(source=row.image.name) for row in rows_of("", repeat(None), images, columns, default)
        ]
    if len(kinds) > 1:
        raise InputError(
            f"{folder}: some of its shards have labels and some captions; give them all the same"
        )
    dataset = build_dataset("WebDataset", folder, kinds.pop(), rows, _listed(folder, "classnames.txt"))
    templates = _listed(folder, "zeroshot_classification_templates.txt")
    spare = [name for name in passed if name.lower().endswith(IMAGE_SUFFIXES)]
    notes = [f"{counted(len(spare), 'image')} left out, as a sample has one: {name}" for name in spare[:1]]
    templates = [template.replace("{c}", "{}") for template in templates]
    return replace(dataset, templates=templates, tables=shards, notes=notes)


def _listed(folder: Path, name: str) -> list[str]:
    return next(
        (read_lines(location / name) for location in (folder, folder.parent) if (location / name).is_file()),
        [],
    )


def _samples(shard: Path, passed: list[str]) -> Iterator[tuple[MemberImage, str, dict[str, Any]]]:
    """Yields a shard's (image, key, fields), and adds the members that belong to none to `passed`."""
    try:
        with tarfile.open(shard, "r:") as archive:
            for key, members in _groups(archive):
                images = [member for member in members if member.name.lower().endswith(IMAGE_SUFFIXES)]
                texts = [member for member in members if _suffix(member) in TEXTS]
                # As in WebDataset the first dot ends a key, unless images have texts of their whole name.
                by_stem: dict[str, list[tarfile.TarInfo]] = {}
                for text in texts:
                    by_stem.setdefault(_stem(text), []).append(text)
                paired = {_stem(image): image for image in reversed(images) if _stem(image) in by_stem}
                if len(paired) > 1:
                    samples = [(image, stem, by_stem[stem]) for stem, image in reversed(paired.items())]
                    passed += [image.name for image in images if paired.get(_stem(image)) is not image]
                else:
                    samples = [(image, key, texts) for image in images[:1]]
                    passed += [
                        other.name for other in members if other not in images[:1] and other not in texts
                    ]
                for image, sample_key, sample_texts in samples:
                    yield (
                        MemberImage(str(shard), image),
                        sample_key,
                        _fields(shard, archive, key, sample_texts),
                    )
    except tarfile.TarError as error:
        raise InputError(
            f"{shard}: not a whole, uncompressed tar file ({error}); unpack or replace it"
        ) from None


def _groups(archive: tarfile.TarFile) -> list[tuple[str, list[tarfile.TarInfo]]]:
    """Groups members by key, in whatever order they lie. A name that comes again begins another sample."""
    groups: dict[tuple[str, int], list[tarfile.TarInfo]] = {}
    counts: Counter[str] = Counter()
    for member in archive:
        folder, slash, name = member.name.rpartition("/")
        if member.isfile() and not name.startswith("."):
            groups.setdefault((folder + slash + name.partition(".")[0], counts[member.name]), []).append(
                member
            )
            counts[member.name] += 1
    return [(key, members) for (key, _), members in groups.items()]


def _stem(member: tarfile.TarInfo) -> str:
    return member.name.rpartition(".")[0]


def _suffix(member: tarfile.TarInfo) -> str:
    return member.name.rpartition(".")[2].lower()


def _fields(
    shard: Path, archive: tarfile.TarFile, key: str, members: list[tarfile.TarInfo]
) -> dict[str, Any]:
    texts = {}
    for suffix in TEXTS:
        fitting = [member for member in members if _suffix(member) == suffix]
        fitting = [member for member in fitting if _stem(member) == key] or fitting
        if len(fitting) > 1 and suffix != "json":
            raise InputError(
                f"{shard}: {fitting[0].name} and {fitting[1].name} belong to one image; keep one"
            )
        if fitting and (stream := archive.extractfile(fitting[0])):
            texts[suffix] = decode(stream.read(), f"{shard}#{fitting[0].name}")
    try:
        extra = json.loads(texts.get("json", "{}"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{shard}: the .json of {key} is not valid JSON ({error}); repair it") from None
    fields = extra if isinstance(extra, dict) else {}
    if "cls" in texts:
        fields["label"] = texts["cls"].strip()
    if "txt" in texts:
        fields["caption"] = texts["txt"].splitlines()
    return fields

"""WebDataset shards. The library groups their members into samples; images are then read in place."""

import json
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from picca_engine.data.dataset import UNSPLIT, Dataset, ReadOptions, split_named_in
from picca_engine.data.files import files_in, read_lines, subfolders
from picca_engine.data.images import IMAGE_SUFFIXES, EncodedImage
from picca_engine.data.readers.records import Row, build_dataset, choose_kind, match_columns
from picca_engine.errors import InputError, import_extra
from picca_engine.host.cache_folder import file_version

PURPOSE = "A WebDataset"


class MemberImage(EncodedImage):
    __slots__ = ("member", "offset", "shard", "size")

    def __init__(self, shard: str, member: tarfile.TarInfo) -> None:
        super().__init__()
        self.shard, self.member, self.offset, self.size = shard, member.name, member.offset_data, member.size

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
    """The names that "shard-{000..127}.tar" stands for."""
    return list(import_extra("braceexpand", "hub", PURPOSE).braceexpand(pattern))


def read_folder(folder: Path, request: ReadOptions) -> Dataset | None:
    shards = [shard for place in (folder, *subfolders(folder)) for shard in files_in(place, ".tar")]
    return read_shards(shards, folder, request) if shards else None


def read_shards(shards: Sequence[Path], folder: Path, request: ReadOptions) -> Dataset:
    """`folder` holds the shards, and any list of class names or templates."""
    splits = [split_named_in(str(shard.relative_to(folder))) for shard in shards]
    rows, kinds = [], set()
    for number, (shard, split) in enumerate(zip(shards, splits, strict=True)):
        request.progress(f"Reading {folder.name}", number, len(shards))
        samples = list(_samples(shard))
        header = list(dict.fromkeys(name for _, _, fields in samples for name in fields))
        kinds.add(choose_kind(shard, ["image", *header], request))
        columns = {role: header[at] for role, at in match_columns(header, request).items()}
        for line, (image, key, fields) in enumerate(samples, 1):
            own = fields.get(columns.get("split", ""), split if len(set(splits)) > 1 else UNSPLIT)
            texts = (fields.get(columns.get(role, "")) for role in ("label", "caption", "negative"))
            rows.append(Row(str(shard), line, image, f"{shard.name}#{key}", own, *texts))
    if len(kinds) > 1:
        raise InputError(
            f"{folder}: some of its shards have labels and some captions; give them all the same"
        )
    dataset = build_dataset("WebDataset", folder, kinds.pop(), rows, _listed(folder, "classnames.txt"))
    templates = _listed(folder, "zeroshot_classification_templates.txt")
    return replace(dataset, templates=[template.replace("{c}", "{}") for template in templates])


def _listed(folder: Path, name: str) -> list[str]:
    return next(
        (read_lines(place / name) for place in (folder, folder.parent) if (place / name).is_file()), []
    )


def _samples(shard: Path) -> Iterator[tuple[MemberImage, str, dict[str, Any]]]:
    group_by_keys = import_extra("webdataset.tariterators", "hub", PURPOSE).group_by_keys
    try:
        with tarfile.open(shard, "r:") as archive:
            members = (
                {"fname": member.name, "data": member, "__url__": str(shard)}
                for member in archive
                if member.isfile() and not Path(member.name).name.startswith(".")
            )
            for sample in group_by_keys(members):
                if image := next((sample[key] for key in sample if f".{key}".endswith(IMAGE_SUFFIXES)), None):
                    yield MemberImage(str(shard), image), sample["__key__"], _fields(archive, sample)
    except tarfile.TarError as error:
        raise InputError(
            f"{shard}: not a whole, uncompressed tar file ({error}); unpack or replace it"
        ) from None


def _fields(archive: tarfile.TarFile, sample: dict[str, Any]) -> dict[str, Any]:
    texts = {
        key: stream.read().decode("utf-8-sig")
        for key in ("json", "cls", "txt")
        if key in sample and (stream := archive.extractfile(sample[key]))
    }
    extra = json.loads(texts.get("json", "{}"))
    fields = (
        {name: value for name, value in extra.items() if name != "image"} if isinstance(extra, dict) else {}
    )
    if "cls" in texts:
        fields["label"] = texts["cls"].strip()
    if "txt" in texts:
        fields["caption"] = texts["txt"].splitlines()
    return fields

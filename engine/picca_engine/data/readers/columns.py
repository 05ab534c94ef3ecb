"""Which of a table's columns holds what: by its name, or else by what is in it."""

import ast
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from picca_engine.data.dataset import SPLIT_NAMES, UNSPLIT, ReadOptions, split_and_rest
from picca_engine.data.images import IMAGE_SUFFIXES
from picca_engine.errors import InputError
from picca_engine.protocols import Kind

Cells = dict[str, Sequence[Any]]
"""A column's cells, by its role or its name."""

# The earlier a name stands, the more it is preferred.
COLUMN_NAMES = {
    "image": (
        *("image", "filepath", "imagepath", "imgpath", "path", "filename", "file", "img", "imagename"),
        *("imagefile", "photo", "picture", "jpg", "png", "webp"),
    ),
    "label": (
        *("classname", "labelname", "label", "class", "category", "finelabel", "variant", "labels", "cls"),
    ),
    "caption": (
        *("caption", "captions", "captionenriched", "positive", "pos", "truecaption", "text", "title"),
        *("prompt", "sentences", "comment", "description", "txt"),
    ),
    "negative": ("negativecaption", "negative", "neg", "falsecaption"),
    "split": ("split", "set", "subset", "partition"),
}
# These count only where no column is more plainly the one.
LOOSE_NAMES = {
    "image": ("filepaths", "filenames", "imageid", "imgid", "imgname", "idcode", "imageurl", "id"),
    "label": (
        "choice",
        "breed",
        "species",
        "diagnosis",
        "target",
        "classes",
        "classid",
        "categoryid",
        "labelid",
    ),
}
NEEDED: dict[Kind, tuple[str, ...]] = {
    "concepts": ("caption", "negative"),
    "captions": ("caption",),
    "classes": ("label",),
}
_FLAGS = {**dict.fromkeys(("1", "1.0", "true"), True), **dict.fromkeys(("0", "0.0", "false"), False)}
_SPLIT_CELLS = SPLIT_NAMES | {"publictest": "val", "privatetest": "test", "holdout": "test"}
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED.pattern})[\s,]*+)*+\]")
SAMPLE = 200


class MissingColumnError(InputError):
    """The table is sound, but has not what the task needs."""


def bare(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def names_an_image(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().lower().endswith(IMAGE_SUFFIXES)


@lru_cache(1024)
def split_in_cell(cell: str) -> str | None:
    split, rest = split_and_rest(cell)
    return _SPLIT_CELLS.get(bare(cell)) or (split if split != UNSPLIT and not rest else None)


def match_columns(header: Sequence[str], request: ReadOptions) -> dict[str, int]:
    """Returns {role: index} for the roles that the header has a column for."""
    names = [bare(name) for name in header]
    indices = {}
    for role, usual in COLUMN_NAMES.items():
        chosen = getattr(request.columns, role)
        candidates = (*usual, *LOOSE_NAMES.get(role, ()))
        if name := next(
            (name for name in (candidates if chosen is None else [bare(chosen)]) if name in names), ""
        ):
            indices[role] = names.index(name)
    return indices


def read_columns(
    location: Path | str, header: Sequence[str], column: Callable[[int], Sequence[Any]], request: ReadOptions
) -> tuple[Kind, Cells]:
    """Returns what a table is read as, and the cells for each role. `column` gives those at an index."""
    matched = match_columns(header, request)
    for role, index in matched.items():
        if [bare(name) for name in header].count(bare(header[index])) > 1:
            raise InputError(f"{location}: two columns are named {header[index]!r}; keep one for the {role}")
    cells = {role: column(index) for role, index in matched.items()}
    spare = {name: column(at) for at, name in enumerate(header) if at not in matched.values()}
    _infer(location, {role: bare(header[at]) for role, at in matched.items()}, cells, spare, request)
    offered = [kind for kind, roles in NEEDED.items() if all(role in cells for role in roles)]
    kind = request.kind or "classes"
    if offered and request.any_kind and (request.kind is None or kind not in offered):
        kind = offered[0]
    chosen = {role: name for role, name in request.columns.model_dump().items() if name}
    for role in ("image", *NEEDED[kind], *chosen):
        if role not in cells:
            raise MissingColumnError(
                f"{location}: it has no {chosen.get(role, role)!r} column, "
                f"only {', '.join(map(repr, header[:12]))}; "
                f'name one so in the first line, or set columns = {{ {role} = "..." }}'
            )
    return kind, cells


def _infer(
    location: Path | str, named: dict[str, str], by_role: Cells, spare: Cells, request: ReadOptions
) -> None:
    """Adds to `by_role` what the spare columns plainly hold, in the roles that the task leaves open."""
    chosen = request.columns
    spare = {name: cells for name, cells in spare.items() if cells}
    if chosen.image is None and named.get("image", "id") in LOOSE_NAMES["image"]:
        files = [name for name, cells in spare.items() if all(map(names_an_image, cells[:SAMPLE]))]
        if len(files) == 1 and not all(map(names_an_image, by_role.get("image", [""])[:SAMPLE])):
            by_role["image"] = spare.pop(files[0])
    if chosen.split is None and "split" not in by_role:
        splits = {name: as_splits for name, cells in spare.items() if (as_splits := _as_splits(name, cells))}
        if len(splits) > 1:
            raise InputError(
                f"{location}: both {' and '.join(map(repr, list(splits)[:2]))} say train or test; "
                'set columns = { split = "..." } to one of them'
            )
        for name in splits:
            by_role["split"] = splits[name]
            del spare[name]
    if chosen.label is None and "label" not in by_role and (labels := _one_hot(spare)):
        by_role["label"] = labels
    for role in by_role.keys() & {"label", "caption", "negative"}:
        by_role[role] = [
            _as_list(cell) if type(cell) is str and cell[:1] in ("[", "{") else cell for cell in by_role[role]
        ]
    if chosen.caption is None and "negative" not in by_role:
        stem = re.sub(r"s?\d*$", "", named.get("caption", "")) or "caption|text|sentence"
        if more := [cells for name, cells in spare.items() if re.fullmatch(rf"({stem})s?\d+", bare(name))]:
            rows = zip(*([by_role["caption"]] if "caption" in by_role else []), *more, strict=True)
            by_role["caption"] = [[text for cell in row for text in cell_values(cell)] for row in rows]


def _as_splits(name: str, cells: Sequence[Any]) -> Sequence[Any]:
    """Reads splits from a column such as "phase", with train or test, or "is_valid", with yes or no."""
    counts = Counter(map(str, cells))
    if len(counts) > 20:
        return ()
    flagged, rest = split_and_rest(name)
    if flagged != UNSPLIT and rest == "is" and (flags := _flags(cells)) and len(set(flags)) > 1:
        return [flagged if flag else "test" if flagged == "train" else "train" for flag in flags]
    splits = {cell: split for cell in counts if (split := split_in_cell(cell))}
    most = 2 * sum(counts[cell] for cell in splits) > len(cells)
    return cells if most and {"train"} < set(splits.values()) else ()


def _flags(cells: Sequence[Any]) -> list[bool]:
    if not all(cell.strip().lower() in _FLAGS for cell in set(map(str, cells))):
        return []
    return [_FLAGS[str(cell).strip().lower()] for cell in cells]


def _one_hot(spare: Cells) -> list[list[str]]:
    """Returns each row's classes, where there is a column of 0 and 1 for each class."""
    flagged = {name: flags for name, cells in spare.items() if (flags := _flags(cells))}
    rows = [
        [name for name, flag in zip(flagged, row, strict=True) if flag]
        for row in zip(*flagged.values(), strict=True)
    ]
    return rows if len(flagged) > 1 and 2 * sum(map(bool, rows)) > len(rows) else []


def _as_list(cell: str) -> list[str] | str:
    """Parses a list in a cell. pandas writes it as Python or numpy prints it, and Label Studio as JSON."""
    listed = cell.removeprefix('{"choices":').removesuffix("}").strip() if cell.startswith("{") else cell
    if _LIST.fullmatch(listed):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(text) for text in _QUOTED.findall(listed)]
    return cell


def cell_values(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]

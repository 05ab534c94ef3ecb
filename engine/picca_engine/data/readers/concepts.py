"""True and false captions: SugarCrepe, VL-CheckList, and ConStruct-VL's tasks on the latter."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from picca_engine.data.dataset import UNSPLIT, Dataset, Example, ReadOptions, Splits
from picca_engine.data.files import files_in, holding, read_json, shaped
from picca_engine.data.listed_images import image_finder
from picca_engine.data.pickles import read_pickle
from picca_engine.data.readers.manifests import read_objects
from picca_engine.data.splits import draw
from picca_engine.host.text import plain_text

GENOME_FOLDERS = ("vg", "visual_genome", "vl-checklist", "VG", "visual-genome", "visualgenome")
WORDS = 40


class _Texts(TypedDict):
    POS: list[str]
    NEG: list[str]


def read_sugarcrepe(folder: Path, request: ReadOptions) -> Dataset | None:
    """Reads all of SugarCrepe's subsets together."""
    for location in (folder, folder / "data"):
        files = [
            f for f in files_in(location, ".json") if re.fullmatch("(add|replace|swap)_(att|obj|rel)", f.stem)
        ]
        if files:
            records = [
                record for file in files for record in shaped(file, read_json(file), dict[str, Any]).values()
            ]
            return replace(_sugarcrepe(files[0], records, request), location=location)
    return None


def parse_sugarcrepe(file: Path, content: Any, request: ReadOptions) -> Dataset | None:
    records = list(content.values()) if isinstance(content, dict) else []
    if not records or not isinstance(records[0], dict) or "negative_caption" not in records[0]:
        return None
    return _sugarcrepe(file, records, request)


def _sugarcrepe(file: Path, records: list[Any], request: ReadOptions) -> Dataset:
    starts = [start for start in (request.root, *file.parents[1:3]) if start]
    usual = [start / inner for start in starts for inner in ("coco/val2017", "coco/images/val2017")]
    return read_objects("SugarCrepe", file, records, replace(request, kind="concepts"), usual)


def parse_checklist(file: Path, content: Any, request: ReadOptions) -> Dataset | None:
    first = content[0] if isinstance(content, list) and content else None
    if not isinstance(first, list) or len(first) != 2 or not isinstance(first[1], dict):
        return None
    return Dataset("VL-CheckList", file, "concepts", {UNSPLIT: _checklist(file, content, request)})


def read_construct(files: Sequence[str], folder: Path, request: ReadOptions) -> Dataset | None:
    """Reads one of ConStruct-VL's tasks from those of `files` that exist, split 80/10/10 by picture."""
    location = next(filter(None, (holding(folder, name, "data") for name in files)), None)
    if location is None:
        return None
    present = [location / name for name in files if (location / name).is_file()]
    records = [record for file in present for record in shaped(file, read_json(file), list[Any])]
    shipped = holding(location, "split_file.pickle", "..")
    listed = read_pickle(shipped / "split_file.pickle")["image_splits"] if shipped else {}
    splits: Splits = defaultdict(list)
    for example in _checklist(present[0], records, request):
        lot = draw(f"{request.seed}:construct", example.key)
        splits[("train", "val", "test")[listed.get(example.key, (lot >= 0.8) + (lot >= 0.9))]].append(example)
    caveats = ["published scores come from BLIP's matching head, and ours from CLIP's pairwise rule"]
    if not shipped:
        caveats.append(f"ConStruct-VL's split_file.pickle is not in {location}, so the split is our own")
    return Dataset("VL-CheckList", location, "concepts", dict(splits), caveats=caveats, published=True)


def _checklist(file: Path, records: list[Any], request: ReadOptions) -> list[Example]:
    records = shaped(file, records, list[tuple[str, _Texts]])
    starts = [start for start in (request.root, *file.parents[3:5]) if start]
    usual = list(dict.fromkeys([*(start / name for start in starts for name in GENOME_FOLDERS), *starts]))
    find = image_finder(file, [name for name, _ in records], request, usual)
    return [
        Example(*find(name), captions=(_tidy(true), _tidy(false)))
        for name, texts in records
        for true, false in zip(texts["POS"], texts["NEG"], strict=False)
    ]


def _tidy(text: str) -> str:
    return " ".join(re.sub(r'[.!"()*#:;~]', " ", plain_text(text).lower()).split()[:WORDS])

"""COCO's, Karpathy's and Flickr's caption files."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NotRequired

from typing_extensions import TypedDict

from picca_engine.data.dataset import SPLIT_NAMES, UNSPLIT, Dataset, Example, ReadOptions, Splits
from picca_engine.data.files import files_in, read_json, read_lines, shaped, subfolders
from picca_engine.data.listed_images import Finder, finder_in, image_finder
from picca_engine.data.readers.records import merge_captions
from picca_engine.errors import InputError
from picca_engine.host.text import plain_text

TOKEN_SUFFIXES = (".token.txt", ".token")


class _Sentence(TypedDict):
    raw: Any


class _KarpathyImage(TypedDict):
    filename: str
    filepath: NotRequired[str | None]
    split: NotRequired[Any]
    sentences: list[_Sentence]


class _CocoImage(TypedDict):
    id: int | str
    file_name: str


class _CocoCaption(TypedDict):
    image_id: int | str
    caption: Any


class _Coco(TypedDict):
    images: list[_CocoImage]
    annotations: list[_CocoCaption]


def read_karpathy(folder: Path, request: ReadOptions) -> Dataset | None:
    files = [file for location in (folder, folder / "annotations") for file in files_in(location, ".json")]
    files = [file for file in files if re.fullmatch(r"dataset(_\w+)?\.json", file.name)]
    chosen = [file for file in files if file.stem == f"dataset_{folder.name.lower()}"] or files
    if len(chosen) > 1:
        raise InputError(f"{folder}: it has {chosen[0].name} and {chosen[1].name}; set path to one of them")
    return parse_karpathy(chosen[0], read_json(chosen[0]), request) if chosen else None


def parse_karpathy(file: Path, content: Any, request: ReadOptions) -> Dataset | None:
    match content:
        case {"images": [{"sentences": _}, *_]}:
            images = shaped(file, content["images"], list[_KarpathyImage])
        case _:
            return None
    names = [f"{image.get('filepath') or '.'}/{image['filename']}" for image in images]
    find = image_finder(file, names, request, _beside(file))
    splits: Splits = defaultdict(list)
    for name, image in zip(names, images, strict=True):
        split = SPLIT_NAMES.get(plain_text(image["split"]).lower()) if "split" in image else UNSPLIT
        if split is None:
            raise InputError(
                f"{file}: {image['filename']} has the split {image['split']!r}; use train, val or test"
            )
        splits[split] += _captioned(find, name, [sentence["raw"] for sentence in image["sentences"]])
    return Dataset("Karpathy captions", file, "captions", dict(splits))


def read_coco(folder: Path, request: ReadOptions) -> Dataset | None:
    """Reads COCO's folder, or one of the image folders in it."""
    for above in (folder.parent, folder.parent.parent):
        if (file := above / "annotations" / f"captions_{folder.name}.json").is_file():
            return _coco(folder, {UNSPLIT: _coco_file(file, folder)})
    for year in ("2017", "2014"):
        splits = {}
        for split in ("train", "val"):
            if (file := folder / "annotations" / f"captions_{split}{year}.json").is_file():
                base = folder / (request.images or ("images" if (folder / "images").is_dir() else ""))
                splits[split] = _coco_file(file, base / f"{split}{year}")
        if splits:
            return _coco(folder, splits)
    return None


def parse_coco(file: Path, content: Any, request: ReadOptions) -> Dataset | None:
    if not isinstance(content, dict) or not {"images", "annotations"} <= content.keys():
        return None
    annotations = shaped(file, content["annotations"], list[dict[str, Any]])
    if annotations and not any("caption" in annotation for annotation in annotations):
        return None
    content = shaped(file, content, _Coco)
    name = file.stem.removeprefix("captions_")
    usual = [file.parent.parent / name, file.parent.parent / "images" / name, *_beside(file)]
    find = image_finder(file, [image["file_name"] for image in content["images"]], request, usual)
    return _coco(file, {UNSPLIT: _coco_examples(content, find)})


def read_flickr(folder: Path, request: ReadOptions) -> Dataset | None:
    for location in (folder, *subfolders(folder)[:8]):
        # Flickr8k also ships its captions as lemmas.
        if files := [file for file in files_in(location, *TOKEN_SUFFIXES) if "lemma" not in file.name]:
            return read_tokens(files[0], request)
    return None


def read_tokens(file: Path, request: ReadOptions) -> Dataset:
    """Reads lines of "image.jpg#0", a tab and a caption, and the split lists beside them."""
    lines = [re.fullmatch(r"(.+?)#\d+\s+(.*)", line) or line for line in read_lines(file)]
    if wrong := [line for line in lines if isinstance(line, str)]:
        raise InputError(f"{file}: {wrong[0][:80]!r} is not a file name, #number, a tab and a caption")
    pairs = [(line[1], line[2]) for line in lines if not isinstance(line, str)]
    find = image_finder(file, [name for name, _ in pairs], request, _beside(file))
    examples = merge_captions(example for name, text in pairs for example in _captioned(find, name, [text]))
    splits = {}
    for listing in files_in(file.parent, ".txt"):
        if (word := re.sub(r".*\.|images$", "", listing.stem.lower())) in SPLIT_NAMES:
            listed = {Path(name).stem for name in read_lines(listing)}
            splits[SPLIT_NAMES[word]] = [example for example in examples if Path(example.key).stem in listed]
    return Dataset("Flickr captions", file, "captions", splits or {UNSPLIT: examples})


def _beside(file: Path) -> list[Path]:
    """Returns the folders next to the annotations' folder, where they have one to themselves."""
    apart = re.search("annotation|text|caption", file.parent.name.lower()) and not subfolders(file.parent)
    return subfolders(file.parent.parent) if apart else []


def _captioned(find: Finder, name: str, texts: list[str]) -> list[Example]:
    """Returns the image as an example, or nothing if it has no caption."""
    captions = tuple(filter(None, map(plain_text, texts)))
    return [Example(*find(name), captions=captions)] if captions else []


def _coco(location: Path, splits: Splits) -> Dataset:
    return Dataset("COCO captions", location, "captions", splits)


def _coco_file(file: Path, images: Path) -> list[Example]:
    return _coco_examples(shaped(file, read_json(file), _Coco), finder_in(images))


def _coco_examples(content: _Coco, find: Finder) -> list[Example]:
    texts = defaultdict(list)
    for annotation in content["annotations"]:
        texts[annotation["image_id"]].append(annotation["caption"])
    return [
        e for image in content["images"] for e in _captioned(find, image["file_name"], texts[image["id"]])
    ]

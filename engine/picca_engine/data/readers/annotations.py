"""The formats in which labelling tools export labels: CVAT, COCO, FiftyOne, YOLO, Pascal VOC and LabelMe."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import yaml

from picca_engine.data.dataset import are_numbers
from picca_engine.data.files import files_in, read_json, read_lines
from picca_engine.data.readers.columns import COLUMN_NAMES, bare, cell_values
from picca_engine.data.readers.manifests import NAME_LISTS, names_images
from picca_engine.errors import InputError, some_of
from picca_engine.host.text import read_text

LABEL_WORDS = 3
BARE_LABELS = "label files"


class Marked(NamedTuple):
    """An image, with what a tool has marked on it."""

    name: str
    labels: list[Any]
    are_boxes: bool = True
    subset: str = ""

    def label(self, file: Path) -> str:
        """Returns the image's one class, or nothing. Raises if it has several."""
        labels = sorted({str(label) for label in self.labels if label is not None})
        if len(labels) > 1:
            what = "boxes of several classes, as in detection data" if self.are_boxes else "several labels"
            raise InputError(
                f"{file}: {self.name} has {what} ({some_of(labels)}); a task gives each image one class, "
                "so cut the objects out or choose one, and list them in a table of image,label"
            )
        return "".join(labels)


def read_tree(file: Path) -> Any:
    """Returns the content of a JSON or XML file, and None for any other."""
    if file.suffix.lower() != ".xml":
        return read_json(file) if file.suffix.lower() == ".json" else None
    try:
        return ElementTree.fromstring(read_text(file).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{file}: not valid XML ({error}); repair it or export it again") from None


def parse_export(file: Path, tree: Any) -> tuple[str, list[Marked]] | None:
    """Returns the layout and the images of a file that lists many, or None if no known tool wrote it."""
    with _blamed(file):
        match tree:
            case ElementTree.Element(tag="annotations") if tree.findall("image[@name]") or tree.findall(
                "track"
            ):
                return "CVAT", list(_cvat(tree))
            case {"images": list(), "annotations": list(), "categories": [_, *_]}:
                return "COCO categories", _coco(tree)
            case {"classes": classes, "labels": dict(targets)}:
                return "FiftyOne", [_fiftyone(name, cell_values(targets[name]), classes) for name in targets]
    return None


def _cvat(root: ElementTree.Element) -> Iterator[Marked]:
    """Yields CVAT's images with their tags, or with their shapes where the file has no tag."""
    marks = "*[@label]" if root.find("image/tag") is None else "tag"
    for image in root.iterfind("image"):
        labels = [mark.attrib["label"] for mark in image.iterfind(marks)]
        yield Marked(image.attrib["name"], labels, marks != "tag", image.get("subset", ""))


def _coco(tree: dict[str, Any]) -> list[Marked]:
    names = {category["id"]: category["name"] for category in tree["categories"]}
    labels: dict[Any, list[str]] = defaultdict(list)
    for annotation in tree["annotations"]:
        # A panoptic file keeps an image's objects in one annotation.
        marks = [mark for mark in annotation.get("segments_info", [annotation]) if "caption" not in mark]
        labels[annotation["image_id"]] += [names[mark["category_id"]] for mark in marks]
    return [Marked(image["file_name"], labels[image["id"]]) for image in tree["images"]]


def _fiftyone(name: str, targets: list[Any], classes: list[str] | None) -> Marked:
    labels = [target["label"] if isinstance(target, dict) else target for target in targets]
    labels = [
        dict(enumerate(classes))[label] if classes and type(label) is int else label for label in labels
    ]
    return Marked(
        name, labels, any(isinstance(target, dict) and "bounding_box" in target for target in targets)
    )


def parse_sidecar(file: Path, image: str, names: dict[str, str]) -> tuple[str, Marked] | None:
    """Returns the layout and the marks of one image's label file. `names` are those of YOLO's numbers."""
    with _blamed(file):
        match tree := read_tree(file):
            case None:
                return _text_sidecar(read_lines(file), image, names)
            case ElementTree.Element(tag="annotation"):
                return "Pascal VOC", Marked(image, [name.text for name in tree.iterfind("object/name")])
            case {"shapes": list(shapes), "imagePath": _}:
                flags = [flag for flag, is_set in (tree.get("flags") or {}).items() if is_set]
                return "LabelMe", Marked(image, flags or [shape["label"] for shape in shapes], not flags)
            case dict() if keys := [key for key in tree if bare(key) in COLUMN_NAMES["label"]]:
                labels = cell_values(tree[keys[0]])
                if all(isinstance(label, str | int) for label in labels):
                    return BARE_LABELS, Marked(image, labels, are_boxes=False)
    return None


def _text_sidecar(lines: list[str], image: str, names: dict[str, str]) -> tuple[str, Marked] | None:
    rows = [line.split() for line in lines]
    # A YOLO row is a class's number, then coordinates as shares of the image's sides.
    if all(are_numbers(row) and len(row) >= 5 and max(map(float, row[1:5])) < 2 for row in rows):
        numbers = [str(int(float(row[0]))) for row in rows]
        return "YOLO", Marked(image, [names[number] if names else number for number in numbers])
    if len(rows) == 1 and len(rows[0]) <= LABEL_WORDS:
        return BARE_LABELS, Marked(image, [names.get(lines[0], lines[0])], are_boxes=False)
    return None


def yolo_names(folder: Path) -> dict[str, str]:
    """Returns the class name for each number, from a data.yaml, an obj.names or a classes.txt in a folder."""
    for file in files_in(folder, ".yaml", ".yml", ".names", ".labels", *NAME_LISTS):
        listed: Any = None if names_images(file) else read_lines(file)
        if file.suffix.lower() in (".yaml", ".yml"):
            listed = None
            # The base loader keeps "no" and "0" as text. Other programs' files need not be valid.
            with suppress(yaml.YAMLError, LookupError, TypeError):
                listed = yaml.load(read_text(file), yaml.BaseLoader)["names"]
        if listed and isinstance(listed, list | dict):
            return listed if isinstance(listed, dict) else {str(n): name for n, name in enumerate(listed)}
    return {}


@contextmanager
def _blamed(file: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        fault = f"it lacks {error}, or a name for it" if isinstance(error, KeyError) else error
        raise InputError(f"{file}: not as its format should be ({fault}); export it again") from error

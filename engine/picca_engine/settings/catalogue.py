"""The datasets that a profile can name: their locations under the root, official sizes and downloads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Sizes(NamedTuple):
    """Official counts; None where there is none, or none is known."""

    classes: int | None = None
    train: int | None = None
    test: int | None = None
    total: int | None = None


@dataclass(frozen=True)
class Known:
    locations: tuple[str, ...]
    """Folders or files under the root; the first part may be in any case."""
    origin: str
    """Where to get it, short enough for a table."""
    sizes: Mapping[str, Sizes] = field(default_factory=dict)
    """Its official counts, by `Dataset.source`."""
    hub: str = ""
    """The Hugging Face dataset that stands in for a folder under the root."""
    caption_column: str | None = None
    test_share: float = 0.2
    checklist_files: tuple[str, ...] = ()
    also: str = ""
    """What else it needs."""


_OXFORD = "https://www.robots.ox.ac.uk/~vgg/data"
_COOP_SPLITS = "CoOp's split files are linked from DATASETS.md at github.com/KaiyangZhou/CoOp"
_BUNDLE = "modelscope.cn/datasets/ForestLuo/X-TAIL"


def _two_splits(locations: tuple[str, ...], origin: str, torchvision: Sizes, coop: Sizes) -> Known:
    return Known(locations, origin, {"torchvision": torchvision, "coop": coop}, also=_COOP_SPLITS)


def _on_hub(name: str, repository: str, column: str, sizes: Sizes | None = None, share: float = 0.2) -> Known:
    origin = f"hf:{repository}"
    return Known((name,), origin, {"": sizes or Sizes()}, repository, column, share)


def _construct(pairs: int | None, *files: str) -> Known:
    origin = "github.com/jamessealesmith/ConStruct-VL"
    also = "Visual Genome's VG_100K and VG_100K_2 folders go in vg/ under the root"
    return Known(("vl-checklist",), origin, {"": Sizes(total=pairs)}, checklist_files=files, also=also)


def _attribute(pairs: int | None, name: str) -> Known:
    return _construct(pairs, f"Attribute/vg/{name}.json", f"Attribute/vaw/{name}.json")


def _sugarcrepe(pairs: int, file: str = "") -> Known:
    locations = tuple(f"{top}/data/{file}".rstrip("/") for top in ("sugar-crepe", "sugarcrepe"))
    also = "COCO's images go in coco/val2017 under the root"
    return Known(locations, "github.com/RAIVNLab/sugar-crepe", {"": Sizes(total=pairs)}, also=also)


_CLASSIFICATION = {
    "aircraft": Known(
        ("fgvc-aircraft-2013b", "fgvc_aircraft", "aircraft"),
        f"{_OXFORD}/fgvc-aircraft",
        {"": Sizes(100, 3334, 3333)},
    ),
    "caltech101": _two_splits(
        ("caltech101", "caltech-101"),
        "https://data.caltech.edu/records/mzrjq-6wc02",
        Sizes(101, 6941, 1736),
        Sizes(100, 4128, 2465),
    ),
    "cifar100": Known(
        ("cifar-100-python", "cifar100"),
        "https://www.cs.toronto.edu/~kriz/cifar.html",
        {"": Sizes(100, 50000, 10000)},
    ),
    "dtd": _two_splits(("dtd",), f"{_OXFORD}/dtd", Sizes(47, 1880, 1880), Sizes(47, 2820, 1692)),
    "eurosat": _two_splits(
        ("eurosat",),
        "https://huggingface.co/datasets/torchgeo/eurosat",
        Sizes(10, 21600, 5400),
        Sizes(10, 13500, 8100),
    ),
    "flowers": _two_splits(
        ("flowers-102", "oxford_flowers", "flowers"),
        f"{_OXFORD}/flowers/102",
        Sizes(102, 1020, 6149),
        Sizes(102, 4093, 2463),
    ),
    "food": _two_splits(
        ("food-101", "food"),
        "http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz",
        Sizes(101, 75750, 25250),
        Sizes(101, 50500, 30300),
    ),
    "mnist": Known(
        ("MNIST",), "https://ossci-datasets.s3.amazonaws.com/mnist/", {"": Sizes(10, 60000, 10000)}
    ),
    "pets": _two_splits(
        ("oxford-iiit-pet", "oxford_pets", "pets"),
        f"{_OXFORD}/pets",
        Sizes(37, 3680, 3669),
        Sizes(37, 2944, 3669),
    ),
    "cars": _two_splits(
        ("stanford_cars", "StanfordCars", "cars"),
        f"dead link; try {_BUNDLE}",
        Sizes(196, 8144, 8041),
        Sizes(196, 6509, 8041),
    ),
    "sun397": _two_splits(
        ("SUN397",),
        "dead link; try huggingface.co/datasets/1aurent/SUN397",
        Sizes(397, 87003, 21751),
        Sizes(397, 15880, 19850),
    ),
}
_RETRIEVAL = {
    "flickr30k": _on_hub("flickr30k", "nlphuji/flickr30k", "caption", Sizes(test=1000)),
    "coco": Known(
        ("coco", "mscoco", "coco2017"), "https://cocodataset.org/#download", {"": Sizes(test=5000)}
    ),
    "pets-captions": _on_hub(
        "pets-captions",
        "visual-layer/oxford-iiit-pet-vl-enriched",
        "caption_enriched",
        Sizes(None, 3680, 3669),
    ),
    "lexica": _on_hub("lexica", "vera365/lexica_dataset", "prompt"),
    "simpsons": _on_hub("simpsons", "Norod78/simpsons-blip-captions", "text"),
    "wikiart": _on_hub("wikiart", "fusing/wikiart_captions", "text"),
    "kream": _on_hub("kream", "hahminlew/kream-product-blip-captions", "text", share=0.5),
    "sketch": _on_hub("sketch", "zoheb/sketch-scene", "text"),
    "flickr8k": Known(
        ("flickr8k",), "Hodosh, Young and Hockenmaier's Flickr8k", {"": Sizes(None, 6000, 1000)}
    ),
    "ucm": Known(("UCM_captions", "ucm"), "Qu, Li, Tao and Lu's UCM-captions", {"": Sizes(None, 1680, 210)}),
}
_CONCEPTS = {
    "construct-spatial": _construct(30650, "Relation/vg/spatial.json"),
    "construct-size": _attribute(18016, "size"),
    "construct-material": _attribute(14305, "material"),
    "construct-action-relation": _construct(12733, "Relation/vg/action.json"),
    "construct-color": _attribute(None, "color"),
    "construct-state": _attribute(5880, "state"),
    "construct-action-attribute": _attribute(4931, "action"),
    "sugarcrepe": _sugarcrepe(7511),
    "sugarcrepe-add-att": _sugarcrepe(692, "add_att.json"),
    "sugarcrepe-add-obj": _sugarcrepe(2062, "add_obj.json"),
    "sugarcrepe-replace-att": _sugarcrepe(788, "replace_att.json"),
    "sugarcrepe-replace-obj": _sugarcrepe(1652, "replace_obj.json"),
    "sugarcrepe-replace-rel": _sugarcrepe(1406, "replace_rel.json"),
    "sugarcrepe-swap-att": _sugarcrepe(666, "swap_att.json"),
    "sugarcrepe-swap-obj": _sugarcrepe(245, "swap_obj.json"),
}
CATALOGUE = _CLASSIFICATION | _RETRIEVAL | _CONCEPTS


@dataclass(frozen=True)
class Source:
    folder: str
    """Where it goes under the root, as torchvision would lay it out."""
    files: Mapping[str, str | None]
    """Each address with its MD5, where one is published."""
    inner: str = ""
    """The folder inside the archives that becomes `folder`."""
    nested: str = ""
    """An archive inside the archives that is unpacked in turn."""


_CALTECH = "https://data.caltech.edu/records/mzrjq-6wc02/files"
_MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist"
_EUROSAT = "https://huggingface.co/datasets/torchgeo/eurosat/resolve/c877bcd43f099cd0196738f714544e355477f3fd"

SOURCES = {
    "aircraft": Source(
        "fgvc-aircraft-2013b",
        {f"{_OXFORD}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz": None},
        inner="fgvc-aircraft-2013b",
    ),
    "caltech101": Source(
        "caltech101",
        {f"{_CALTECH}/caltech-101.zip": "3138e1922a9193bfa496528edbbc45d0"},
        inner="caltech-101",
        nested="caltech-101/101_ObjectCategories.tar.gz",
    ),
    "cifar100": Source(
        "cifar-100-python",
        {"https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
        inner="cifar-100-python",
    ),
    "dtd": Source("dtd", {f"{_OXFORD}/dtd/download/dtd-r1.0.1.tar.gz": "fff73e5086ae6bdbea199a49dfb8a4c1"}),
    "eurosat": Source("eurosat", {f"{_EUROSAT}/EuroSAT.zip": "c8fa014336c82ac7804f0398fcb19387"}),
    "flowers": Source(
        "flowers-102",
        {
            f"{_OXFORD}/flowers/102/102flowers.tgz": "52808999861908f626f3c1f4e79d11fa",
            f"{_OXFORD}/flowers/102/imagelabels.mat": "e0620be6f572b9609742df49c70aed4d",
            f"{_OXFORD}/flowers/102/setid.mat": "a5357ecc9cb78c4bef273ce3793fc85c",
        },
    ),
    "food": Source(
        "food-101",
        {"http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz": "85eeb15f3717b99a5da872d97d918f87"},
        inner="food-101",
    ),
    "mnist": Source(
        "MNIST/raw",
        {
            f"{_MNIST}/train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            f"{_MNIST}/train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            f"{_MNIST}/t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            f"{_MNIST}/t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "pets": Source(
        "oxford-iiit-pet",
        {
            f"{_OXFORD}/pets/data/images.tar.gz": "5c4f3ee8e5d25df40f4fd59a7f44e54c",
            f"{_OXFORD}/pets/data/annotations.tar.gz": "95a8c909bbe2e81eed6a22bccdf3f68f",
        },
    ),
}

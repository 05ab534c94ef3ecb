"""Where the classification sets can be downloaded: torchvision's addresses and checksums."""

from collections.abc import Mapping
from dataclasses import dataclass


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


_OXFORD = "https://www.robots.ox.ac.uk/~vgg/data"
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

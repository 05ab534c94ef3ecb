"""Miniatures of MTIL's eleven datasets, in torchvision's layout and in CoOp's."""

import json
import pickle

import numpy as np
from scipy.io import savemat

from tests.support.datasets import noise, write_images, write_text

SPLITS = {"train": range(3), "val": range(3, 4), "test": range(4, 6)}
VARIANTS = ("707-320", "Cessna 172", "A300B4")
CALTECH = ("BACKGROUND_Google", "Faces", "Faces_easy", "Leopards", "airplanes", "car_side", "sea_horse")
PETS = ("Abyssinian", "american_bulldog", "Bengal")
CARS = ("AM General Hummer SUV 2000", "Acura RL Sedan 2012")
SCENES = ("/a/abbey", "/c/church/indoor", "/c/church/outdoor", "/b/bus_interior")
COOP = {
    "caltech-101": ("Caltech101", "101_ObjectCategories", ("face", "leopard", "car_side", "pizza")),
    "dtd": ("DescribableTextures", "images", ("banded", "bumpy")),
    "eurosat": ("EuroSAT", "2750", ("Annual Crop Land", "Forest", "Sea or Lake")),
    "oxford_flowers": ("OxfordFlowers", "jpg", ("passion flower", "water lily")),
    "food-101": ("Food101", "images", ("apple_pie", "pizza")),
    "oxford_pets": ("OxfordPets", "images", ("abyssinian", "american_bulldog")),
    "stanford_cars": ("StanfordCars", "", ("2000 AM General Hummer SUV", "2012 Acura RL Sedan")),
    "sun397": ("SUN397", "SUN397", ("abbey", "indoor church")),
}


def write_torchvision_tree(root):
    _aircraft(root / "fgvc-aircraft-2013b/data")
    _cifar100(root / "cifar-100-python")
    _mnist(root / "MNIST/raw")
    files = [f"{name}/image_{number:04d}.jpg" for name in CALTECH for number in range(1, 6)]
    write_images(root / "caltech101/101_ObjectCategories", files)
    files = [
        f"{name}/{name}_{number}.jpg"
        for name in ("AnnualCrop", "Forest", "SeaLake")
        for number in range(8, 14)
    ]
    write_images(root / "eurosat/2750", files)
    write_images(root / "SUN397", [f"{scene[1:]}/sun_{letter}.jpg" for scene in SCENES for letter in "abcde"])
    write_text(root / "SUN397/ClassName.txt", _lines(SCENES))
    for write in (_dtd, _flowers, _food, _pets, _cars):
        write(root)
    return root


def write_coop_tree(root):
    _aircraft(root / "fgvc_aircraft")
    _cifar100(root / "cifar100")
    _mnist(root / "mnist")
    for folder, (title, images, classes) in COOP.items():
        rows = {
            split: [
                [f"{title}{label}/{n}.jpg", label, name]
                for label, name in enumerate(classes)
                for n in numbers
            ]
            for split, numbers in SPLITS.items()
        }
        write_images(root / folder / images, [row[0] for own in rows.values() for row in own])
        write_text(root / folder / f"split_zhou_{title}.json", json.dumps(rows))
    return root


def _lines(lines):
    return "".join(f"{line}\n" for line in lines)


def _aircraft(folder):
    write_text(folder / "variants.txt", _lines(VARIANTS))
    for split, numbers in SPLITS.items():
        rows = {f"00{label}{n}": variant for label, variant in enumerate(VARIANTS) for n in numbers}
        write_images(folder / "images", [f"{stem}.jpg" for stem in rows])
        write_text(folder / f"images_variant_{split}.txt", _lines(map(" ".join, rows.items())))


def _cifar100(folder):
    folder.mkdir(parents=True)
    for split, count in (("train", 9), ("test", 6)):
        data = np.stack([noise((split, row), 32).ravel() for row in range(count)])
        batch = {"data": data, "fine_labels": [row % 3 for row in range(count)]}
        (folder / split).write_bytes(pickle.dumps(batch, protocol=2))
    (folder / "meta").write_bytes(
        pickle.dumps({"fine_label_names": ["apple", "aquarium_fish", "baby"]}, protocol=2)
    )


def _mnist(folder):
    folder.mkdir(parents=True)
    for prefix, count in (("train", 20), ("t10k", 10)):
        images = np.stack([noise((prefix, row), 28)[..., 0] for row in range(count)])
        for name, array in (("images-idx3", images), ("labels-idx1", np.arange(count, dtype=np.uint8) % 10)):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            (folder / f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())


def _dtd(root):
    for split, numbers in SPLITS.items():
        files = [f"{name}/{name}_{n:04d}.jpg" for name in ("bumpy", "banded") for n in numbers]
        write_images(root / "dtd/dtd/images", files)
        write_text(root / f"dtd/dtd/labels/{split}1.txt", _lines(files))


def _flowers(root):
    folder = write_images(root / "flowers-102/jpg", [f"image_{n:05d}.jpg" for n in range(1, 19)]).parent
    savemat(folder / "imagelabels.mat", {"labels": np.array([3, 1, 2] * 6, np.uint8)})
    numbers = np.arange(1, 19, dtype=np.uint16)
    savemat(folder / "setid.mat", {"trnid": numbers[9:], "valid": numbers[:3], "tstid": numbers[3:9]})


def _food(root):
    for split in ("train", "test"):
        stems = {name: [f"{name}/{n}" for n in SPLITS[split]] for name in ("pizza", "apple_pie")}
        write_images(root / "food-101/images", [f"{stem}.jpg" for own in stems.values() for stem in own])
        write_text(root / f"food-101/meta/{split}.json", json.dumps(stems))


def _pets(root):
    for split, file in (("train", "trainval"), ("test", "test")):
        rows = {f"{breed}_{n}": label for label, breed in enumerate(PETS, 1) for n in SPLITS[split]}
        write_images(root / "oxford-iiit-pet/images", [f"{stem}.jpg" for stem in rows])
        lines = _lines(f"{stem} {label} 1 1" for stem, label in rows.items())
        write_text(root / f"oxford-iiit-pet/annotations/{file}.txt", lines)


def _cars(root):
    folder = root / "stanford_cars"
    (folder / "devkit").mkdir(parents=True)
    savemat(folder / "devkit/cars_meta.mat", {"class_names": np.array(CARS, dtype=object)})
    for split, file in (("train", "devkit/cars_train_annos.mat"), ("test", "cars_test_annos_withlabels.mat")):
        rows = [(0, n % 2 + 1, f"{n:05d}.jpg") for n in range(1, 7)]
        write_images(folder, [f"cars_{split}/{name}" for _, _, name in rows])
        savemat(
            folder / file, {"annotations": np.array(rows, [("bbox_x1", "O"), ("class", "O"), ("fname", "O")])}
        )

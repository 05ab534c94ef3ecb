import os
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from torchvision import datasets

from picca_engine.data.demo import DEMO_SETS
from picca_engine.data.prompts import official
from picca_engine.data.splits import torch_random_split
from picca_engine.data.stream import load_stream
from picca_engine.data.tasks import fill
from picca_engine.settings.catalogue import CATALOGUE, Sizes
from picca_engine.settings.loading import load_profile, shipped_profiles
from tests.support.datasets import contents, load, refusal, write_class_folders, write_text

SPLIT_BY_NAME = {
    "aircraft": (datasets.FGVCAircraft, {"split": "train"}, {"split": "test"}),
    "cifar100": (datasets.CIFAR100, {"train": True}, {"train": False}),
    "dtd": (datasets.DTD, {"split": "train"}, {"split": "test"}),
    "flowers": (datasets.Flowers102, {"split": "train"}, {"split": "test"}),
    "food": (datasets.Food101, {"split": "train"}, {"split": "test"}),
    "mnist": (datasets.MNIST, {"train": True}, {"train": False}),
    "pets": (datasets.OxfordIIITPet, {"split": "trainval"}, {"split": "test"}),
    "cars": (datasets.StanfordCars, {"split": "train"}, {"split": "test"}),
}


@pytest.fixture
def _no_checksums(monkeypatch):
    """torchvision would reject a miniature for its MD5."""
    for module in (datasets.cifar, datasets.flowers102):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)


def ours(split):
    return sorted(
        (image.open().tobytes(), label) for image, label in zip(split.images, split.labels, strict=True)
    )


def theirs(dataset):
    return sorted((image.convert("RGB").tobytes(), label) for image, label in dataset)


def zscl_split(dataset):
    cut = int(0.8 * len(dataset))
    return torch.utils.data.random_split(
        dataset, [cut, len(dataset) - cut], torch.Generator().manual_seed(42)
    )


@pytest.mark.usefixtures("_no_checksums")
@pytest.mark.parametrize("name", SPLIT_BY_NAME)
def test_pixels_labels_and_names_agree_with_torchvision(torchvision_tree, name):
    kind, *arguments = SPLIT_BY_NAME[name]
    train, test = (kind(str(torchvision_tree), **own) for own in arguments)
    task = load(name, root=torchvision_tree)
    assert (ours(task.train), ours(task.test)) == (theirs(train), theirs(test))
    assert task.classes == [name.replace("_", " ") for name in train.classes[: len(task.classes)]]


@pytest.mark.usefixtures("_no_checksums")
@pytest.mark.parametrize("name", ["aircraft", "dtd", "flowers"])
def test_official_validation_splits_agree_with_torchvision(torchvision_tree, name):
    expected = SPLIT_BY_NAME[name][0](str(torchvision_tree), split="val")
    assert ours(load(name, root=torchvision_tree, split="val").test) == theirs(expected)


@pytest.mark.parametrize(
    ("name", "kind"), [("caltech101", datasets.Caltech101), ("eurosat", datasets.EuroSAT)]
)
def test_random_splits_are_the_ones_zscl_draws(torchvision_tree, name, kind):
    train, test = zscl_split(kind(str(torchvision_tree)))
    task = load(name, root=torchvision_tree)
    assert (ours(task.train), ours(task.test)) == (theirs(train), theirs(test))


@pytest.mark.parametrize("count", [8_677, 27_000, 108_754])
def test_the_shuffle_is_torchs_at_the_real_sizes(count):
    train, test = zscl_split(range(count))
    assert torch_random_split(range(count)) == {"train": train.indices, "test": test.indices}


def test_sun397_agrees_with_torchvision_but_for_the_split(torchvision_tree):
    task = load("sun397", root=torchvision_tree)
    assert sorted(ours(task.train) + ours(task.test)) == theirs(datasets.SUN397(str(torchvision_tree)))
    assert task.classes == ["abbey", "church/indoor", "church/outdoor", "bus interior"]
    assert any("order of files" in caveat for caveat in task.caveats)


@pytest.mark.parametrize(
    "folder", ["fgvc-aircraft-2013b", "dtd", "flowers-102", "stanford_cars", "cifar-100-python"]
)
def test_a_path_alone_tells_the_layout(torchvision_tree, folder):
    name = next(name for name, known in CATALOGUE.items() if folder in known.locations)
    assert contents(load(torchvision_tree / folder), "test") == contents(
        load(name, root=torchvision_tree), "test"
    )


def test_mtil_has_zscls_wording(torchvision_tree):
    stream = load_stream(load_profile("mtil", [f"benchmark.root={torchvision_tree}"]).benchmark)
    tasks = {task.name: task for task in stream.tasks}
    assert [len(task.templates) for task in stream.tasks] == [2, 34, 18, 8, 3, 1, 1, 1, 1, 9, 2]
    assert tasks["caltech101"].classes[:5] == [
        "off-center face",
        "centered face",
        "leopard",
        "airplane",
        "side of a car",
    ]
    assert tasks["eurosat"].classes == ["annual crop land", "forest", "lake or sea"]
    assert (
        fill(tasks["mnist"].templates[0], tasks["mnist"].classes[7]) == 'a photo of the number: "7 - seven".'
    )
    # torchvision's copy of the list has a question mark after one name.
    assert official()["flowers"]["classes"] == [name.rstrip("?") for name in datasets.Flowers102.classes]


def test_xtail_has_one_template_and_its_two_edits(coop_tree):
    stream = load_stream(load_profile("xtail", [f"benchmark.root={coop_tree}"]).benchmark)
    tasks = {task.name: task for task in stream.tasks}
    assert {tuple(task.templates) for task in stream.tasks} == {("a photo of a {}.",)}
    assert tasks["eurosat"].classes[0] == "Annual Crop Land satellite location"
    assert tasks["mnist"].classes[0] == 'number: "0 - zero"'
    assert tasks["caltech101"].classes == ["face", "leopard", "car side", "pizza"]


def test_plain_prompts_ignore_the_benchmarks_wording(torchvision_tree):
    mnist, eurosat = (load(name, root=torchvision_tree, prompts="plain") for name in ("mnist", "eurosat"))
    assert (mnist.classes[0], eurosat.classes[0]) == ("number zero", "AnnualCrop")
    assert mnist.templates == eurosat.templates == ("a photo of a {}.",)


def test_split_source_chooses_where_both_are_on_disk(coop_tree):
    assert load("eurosat", root=coop_tree).layout == "CoOp split"
    assert load("eurosat", root=coop_tree, split_source="torchvision").layout == "torchvision"


def test_other_counts_and_the_other_split_are_marked(coop_tree, torchvision_tree):
    counts, split = load("pets", root=coop_tree, split_source="torchvision").caveats
    assert "2 classes (official: 37)" in counts and "4 test images (official: 3,669)" in counts
    assert split == "torchvision's split is not on disk, so CoOp's is used"
    assert "CoOp's split is not on disk" in load("pets", root=torchvision_tree, protocol="xtail").caveats[1]


def test_only_a_whole_set_with_the_official_counts_is_comparable(tmp_path, monkeypatch):
    for split in ("train", "test"):
        write_class_folders(tmp_path / "cifar100" / split, ["apple", "baby", "bear"])
    monkeypatch.setitem(CATALOGUE, "cifar100", replace(CATALOGUE["cifar100"], sizes={"": Sizes(3, 30, 30)}))
    assert load("cifar100", root=tmp_path, shots=2).caveats == []
    fewer = load({"name": "cifar100", "classes": ["apple", "bear"]}, root=tmp_path)
    assert fewer.caveats == ["only 2 of its 3 classes are kept"]
    write_text(tmp_path / "cifar100/test/baby/0.png", "spoilt")
    assert load("cifar100", root=tmp_path).caveats == ["1 of its images cannot be read"]


def test_every_missing_set_is_reported_at_once_with_its_source(tmp_path):
    first, second, third = refusal("dtd", "cars", "eurosta", root=tmp_path).splitlines()
    assert str(tmp_path) in first and "--download" in first and "robots.ox.ac.uk" in first
    assert "stanford_cars" in second and "--download" not in second
    assert "did you mean eurosat?" in third


@pytest.mark.parametrize("name", shipped_profiles())
@pytest.mark.parametrize("overrides", [[], ["model.name=bridge", "train.steps=2", "method.name=lora"]])
def test_shipped_profiles_load_and_name_known_sets(name, overrides):
    benchmark = load_profile(name, overrides).benchmark
    assert {entry.name for entry in benchmark.tasks if not entry.path} <= {*CATALOGUE, *DEMO_SETS}


def test_a_pickle_that_would_run_code_is_refused(torchvision_tree, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = shutil.copytree(torchvision_tree / "cifar-100-python", tmp_path / "cifar")
    (folder / "test").write_bytes(pickle.dumps(MakesAFolder()))
    assert "asks to run" in refusal(folder)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "file", ["MNIST/raw/t10k-images-idx3-ubyte", "flowers-102/setid.mat", "cifar-100-python/test"]
)
def test_a_file_that_was_cut_short_is_bad_input(torchvision_tree, tmp_path, file):
    top = file.split("/")[0]
    shutil.copytree(torchvision_tree / top, tmp_path / top)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:150])
    assert top in refusal(tmp_path / top)

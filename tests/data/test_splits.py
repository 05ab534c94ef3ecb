import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from picca_engine import limits
from picca_engine.data.demo import DEMO_SETS, PICTURES, crop_box
from picca_engine.data.stream import load_pairs, load_scored, load_stream
from picca_engine.errors import InputError
from tests.support.datasets import (
    benchmark_of,
    contents,
    identities,
    load,
    refusal,
    write_class_folders,
    write_split_folders,
    write_text,
)

ANIMALS = ("cat", "dog", "red_fox", "sea_lion", "yak")


@pytest.fixture(scope="module")
def animals(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("animals"), ANIMALS, each=20)


def test_a_seeded_split_is_a_fifth_of_each_class_wherever_the_data_lies(animals, tmp_path):
    task = load(animals)
    assert set(Counter(task.test.labels).values()) == {4} and len(task.train) == 80
    assert not identities(task.train) & identities(task.test)
    moved = shutil.copytree(animals, tmp_path / "wrapper" / "moved").parent
    among_others = load_stream(benchmark_of({"name": "first", "path": animals}, moved)).tasks[1]
    assert contents(among_others, "test") == contents(task, "test")
    assert identities(load(animals, seed=7).test) != identities(task.test)


def test_tasks_that_share_images_never_train_on_each_others_test_images(animals, tmp_path):
    names = [f"{name}/{number}.png" for name in ANIMALS for number in range(20)]
    shutil.copytree(animals, tmp_path / "images")
    rows = "".join(f"images/{name},{name[0]}\n" for name in names)
    by_kind = load(write_text(tmp_path / "kind.csv", f"image,label\n{rows}"))
    rows = "".join(f"../images/{name},{'ab'[row % 2]}\n" for row, name in enumerate(reversed(names[:70])))
    by_turn = load(write_text(tmp_path / "other/turn.csv", f"image,label\n{rows}"))
    assert identities(by_turn.test) <= identities(by_kind.test)
    assert identities(by_turn.train) <= identities(by_kind.train)


def test_shots_are_nested_and_leave_the_test_split_alone(animals):
    two, five, every = (load(animals, shots=shots) for shots in (2, 5, 0))
    assert set(Counter(five.train.labels).values()) == {5}
    assert identities(two.train) < identities(five.train) < identities(every.train)
    assert identities(two.test) == identities(every.test)


def test_validation_images_come_out_of_training_and_never_out_of_test(animals):
    tuning, final = load(animals, split="val"), load(animals)
    assert identities(tuning.train) | identities(tuning.test) == identities(final.train)
    assert not identities(tuning.train) & identities(tuning.test)


def test_folds_share_out_train_and_val_evenly(tmp_path):
    write_split_folders(tmp_path, ("train", "val", "test"))
    pool = identities(load(tmp_path).train) | identities(load(tmp_path, split="val").test)
    folds = [load(tmp_path, split="val", folds=5, fold=fold) for fold in range(5)]
    assert set().union(*(identities(task.test) for task in folds)) == pool and len(pool) == 20
    for task in folds:
        assert Counter(task.test.labels) == {0: 2, 1: 2}
        assert identities(task.train) == pool - identities(task.test)


def test_val_stands_in_for_a_missing_test_folder_and_is_then_never_tuned_on(tmp_path):
    write_split_folders(tmp_path, ("Train", "valid"))
    assert {Path(image.name).parts[-3] for image in load(tmp_path).test.images} == {"valid"}
    assert {Path(image.name).parts[-3] for image in load(tmp_path, split="val").test.images} == {"Train"}


def test_a_class_called_train_is_a_class(tmp_path):
    assert load(write_class_folders(tmp_path, ["bus", "train"])).classes == ["bus", "train"]


def test_parts_cut_by_class_and_keep_the_wholes_split(animals):
    parts = load_stream(benchmark_of({"path": animals, "parts": 2})).tasks
    assert [(task.name, task.classes) for task in parts] == [
        ("ours 1/2", ["cat", "dog", "red fox"]),
        ("ours 2/2", ["sea lion", "yak"]),
    ]
    assert sorted(contents(parts[0], "test") + contents(parts[1], "test")) == contents(load(animals), "test")


@pytest.mark.parametrize("names", [["ox", "vixen"], {"yak": "ox", "Red Fox": "vixen"}])
def test_classes_are_chosen_ordered_and_renamed(animals, names):
    task = load(
        {"path": animals, "classes": ["yak", "red_fox"], "class_names": names, "templates": ["{} art"]}
    )
    assert (task.classes, task.templates) == (["ox", "vixen"], ("{} art",))
    folders = {
        (Path(image.name).parent.name, label)
        for image, label in zip(task.test.images, task.test.labels, strict=True)
    }
    assert folders == {("yak", 0), ("red_fox", 1)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"classes": ["dgo"]}, "did you mean dog?"),
        ({"class_names": ["one"]}, "1 names for 5 classes"),
        ({"parts": 6}, "there are 5 classes"),
    ],
)
def test_class_settings_that_do_not_fit_are_refused(animals, keys, message):
    assert message in refusal({"path": animals, **keys})


def test_the_class_limit_holds_for_each_part(animals, monkeypatch):
    monkeypatch.setattr(limits, "CLASSES_PER_TASK", 3)
    assert "the limit for a task is 3" in refusal(animals)
    assert len(load({"path": animals, "parts": 2}).classes) == 3


def test_a_held_out_set_without_a_split_is_scored_whole(animals):
    benchmark = benchmark_of(animals, holdout=[{"name": "other", "path": animals}])
    held_out = load_stream(benchmark).holdout[0]
    assert (len(held_out.train), len(held_out.test)) == (0, 100)
    assert contents(load_scored(benchmark.holdout[0], benchmark)[0], "test") == contents(held_out, "test")


def test_empty_missing_and_unsuitable_tasks_are_all_reported(animals, tmp_path):
    (tmp_path / "empty/cat").mkdir(parents=True)
    tasks = {
        "empty": (tmp_path / "empty", "no images"),
        "gone": (tmp_path / "gone", "does not exist"),
        "bare": (animals / "cat", "no classes or captions"),
        "lonely": (write_class_folders(tmp_path / "lonely", each=1), "no images to score"),
        "untrainable": (write_split_folders(tmp_path / "scored", ["test"]), "no training images"),
    }
    lines = refusal(*({"name": name, "path": path} for name, (path, _) in tasks.items())).splitlines()
    for line, (name, (_, fault)) in zip(lines, tasks.items(), strict=True):
        assert line.startswith(f"{name}: ") and fault in line
    assert 'protocol = "incremental" or "mtil"' in refusal(animals, protocol="retrieval")


@pytest.mark.parametrize("listing", ["folders", "coop", "manifest", "two manifests"])
def test_scoring_needs_no_training_images(tmp_path, listing):
    write_split_folders(tmp_path)
    rows = {
        split: [
            (f"{split}/{name}/{n}.png", label, name)
            for label, name in enumerate(("cat", "dog"))
            for n in range(5)
        ]
        for split in ("train", "test")
    }
    if listing == "coop":
        write_text(tmp_path / "split_zhou_Ours.json", json.dumps(rows))
    elif listing == "manifest":
        lines = "".join(f"{file},{name},{split}\n" for split in rows for file, _, name in rows[split])
        write_text(tmp_path / "all.csv", f"image,label,split\n{lines}")
    elif listing == "two manifests":
        for split, own in rows.items():
            lines = "".join(f"{file.partition('/')[2]},{name}\n" for file, _, name in own)
            write_text(tmp_path / f"{split}.csv", f"image,label\n{lines}")
    benchmark = benchmark_of(tmp_path)
    before = load_stream(benchmark).tasks[0]
    assert not identities(before.train) & identities(before.test)
    shutil.rmtree(tmp_path / "train")
    for after in (
        load_scored(benchmark.tasks[0], benchmark)[0],
        load_stream(benchmark, trained=["ours"]).tasks[0],
    ):
        assert (after.classes, after.test, len(after.train)) == (before.classes, before.test, 0)
    with pytest.raises(InputError):
        load_stream(benchmark)


def test_a_seeded_validation_split_cannot_outlive_its_training_folder(tmp_path):
    benchmark = benchmark_of(write_split_folders(tmp_path, ["test"]), split="val")
    with pytest.raises(InputError, match="training split"):
        load_scored(benchmark.tasks[0], benchmark)


def test_pairs_are_every_image_or_a_fixed_sample(animals):
    every, some = load_pairs(str(animals), None), load_pairs(str(animals), None, limit=30)
    assert (len(every.test), len(some.test), len(set(some.test.labels))) == (100, 30, 5)
    assert some.test == load_pairs(str(animals), None, limit=30).test
    with pytest.raises(InputError, match="no classes or captions"):
        load_pairs(str(animals / "cat"), None)
    assert len(load_pairs(str(animals / "cat"), None, need_text=False).test) == 20


def test_the_demos_sets_need_no_root_and_keep_train_and_test_apart():
    for task in load_stream(benchmark_of(*DEMO_SETS)).tasks:
        assert 100 <= len(task.train) <= 300 and 100 <= len(task.test) <= 200
        assert not identities(task.train) & identities(task.test)
    for picture in (picture for pictures in PICTURES.values() for picture in pictures):
        train, test = (
            [crop_box(box, str(key)) for key in range(50)] for box in (picture.train, picture.test)
        )
        assert max(box[2] for box in train) <= min(box[0] for box in test)

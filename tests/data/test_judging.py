"""What a task is refused for, and what is left out of it with a note."""

import json
import shutil

import pytest

from picca_engine.data.readers import class_folders
from tests.support.datasets import (
    contents,
    load,
    refusal,
    write_class_folders,
    write_images,
    write_rows,
    write_split_folders,
    write_text,
)


def labelled(folder, labels, each=5):
    rows = [(f"img/{n}.png", f'"{label}"') for n, label in enumerate(labels * each)]
    return write_rows(folder / "labels.csv", "image,label", rows)


def sizes(task):
    return len(task.train), len(task.test)


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["cat"], "one class"),
        (["cat", "NA"], "marks a missing value"),
        (["cat", "dog", "None"], "marks a missing value"),
        (["cat", "dog", "cat, dog"], "several labels"),
        (["cat|indoor", "dog|outdoor"], "several labels"),
        (["cat, indoor", "indoor, cat", "dog"], "several labels"),
        (["batch_1", "batch_2"], "named like a store of images"),
        (["scab", "rust", "scab rust"], "several labels"),
        (["a", "A"], "read alike"),
        (["1.1", "1.10"], "read alike"),
    ],
)
@pytest.mark.parametrize("write", [labelled, write_class_folders])
def test_a_senseless_task_is_refused_whichever_reader_made_it(tmp_path, write, classes, message):
    assert message in refusal(write(tmp_path, classes))


@pytest.mark.parametrize(
    "classes",
    [
        ["blood test", "bullet train"],
        ["invalid", "valid"],
        ["C", "C++", "C-"],
        ["1-10", "11-0"],
        ["-1", "1"],
        ["none", "scratch"],
        ["Größe", "niño", "кошка", "猫"],
        ["apple", "juice", "lime", "orange", "orange juice", "pear"],
    ],
)
def test_names_that_only_look_doubtful_are_kept(tmp_path, classes):
    assert load(labelled(tmp_path, classes)).classes == classes


def test_each_refusal_of_names_has_a_way_out(tmp_path):
    names = ["NA", "seg test", "seg train"]
    assert "named like splits" in refusal(file := labelled(tmp_path, names))
    assert load({"path": file, "classes": names}).classes == names
    renamed = {"NA": "None", "seg test": "a; b"}
    assert load({"path": file, "class_names": renamed}).classes == ["None", "a; b", "seg train"]
    letters = {"path": labelled(tmp_path, ["a", "A"]), "class_names": {"a": "small a", "A": "capital a"}}
    assert load(letters).classes == ["capital a", "small a"]


@pytest.mark.parametrize(
    "spellings", [["sea_lion", "Sea Lion", "sea-lion.", "\uff53ealion"], ["1", "01", "1.0", "1E+00"]]
)
def test_spellings_of_one_name_are_one_class(tmp_path, spellings):
    task = load(labelled(tmp_path, [*spellings, "yak"]))
    assert len(task.classes) == 2 and [*task.train.labels, *task.test.labels].count(0) == 20
    assert "are read as one class" in task.notes[0]


def test_a_class_alone_is_learned_where_the_other_tasks_classes_compete(tmp_path):
    assert load({"path": write_class_folders(tmp_path), "parts": 2}, protocol="xtail").classes == ["cat"]


def test_scored_classes_must_be_trained_on(tmp_path):
    write_split_folders(tmp_path, ["train"])
    assert "share nothing" in refusal(write_split_folders(tmp_path, ["val"], ["images"]))


def test_one_image_has_one_label(tmp_path):
    rows = [(f"{n}.png", label) for n in range(5) for label in ("cat", "dog")]
    assert "0.png is 'cat', and also 'dog'" in refusal(write_rows(tmp_path / "both.csv", "image,label", rows))
    folder = write_class_folders(tmp_path / "folders")
    shutil.copy(folder / "cat/3.png", folder / "dog/again.png")
    assert "cat/3.png" in (message := refusal(folder)) and "dog/again.png" in message


def test_unlabelled_images_are_no_class(tmp_path):
    task = load(write_class_folders(tmp_path / "cvat", ["cat", "dog", "no_label"]))
    assert task.classes == ["cat", "dog"] and "10 images left out" in task.notes[0]
    write_split_folders(tmp_path / "contest", ["train", "val"])
    task = load(write_split_folders(tmp_path / "contest", ["test"], ["unknown"]))
    assert task.classes == ["cat", "dog"] and all("/val/" in image.name for image in task.test.images)
    assert "5 images left out, as they have no labels: test/unknown/" in task.notes[0]


def test_wordnet_ids_become_words(tmp_path):
    task = load(write_class_folders(tmp_path, ["n01440764", "n02012849", "n03126707"], each=3))
    assert task.classes[0] == "tench" and "wading bird" in task.classes[1] and "lifts" in task.classes[2]


def test_imbalance_is_noted(tmp_path):
    notes = load(write_images(write_class_folders(tmp_path, ["good"], each=20), ["dent/0.png"])).notes
    assert "no scored image for 1 of its classes: 'dent'" in notes and "mean score per class" in notes[-1]


def test_what_is_left_out_is_named_and_much_is_refused(tmp_path):
    task = load(write_split_folders(tmp_path, ["train", "test", "train_extra"]))
    assert (
        sizes(task) == (10, 10) and "10 images left out" in task.notes[0] and "train_extra/" in task.notes[0]
    )
    write_split_folders(tmp_path, ["march", "april"])
    assert 'layout = "split folders"' in refusal(tmp_path)
    assert sizes(load({"path": tmp_path, "layout": "split folders"})) == (10, 10)


def test_images_count_by_their_content_and_other_formats_are_not_lost(tmp_path):
    (write_class_folders(tmp_path) / "cat/0.png").rename(tmp_path / "cat/download_17")
    for name in ("cat/README", "cat/1.cr2"):
        write_text(tmp_path / name, "no image")
    assert (sizes(task := load(tmp_path)), task.notes) == ((16, 4), [])
    for number in range(4):
        write_text(tmp_path / f"bird/{number}.dcm", "")
    assert "4 images left out, as their format is not read: bird/" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("recheck.csv", "file,label\ncat/0.png,cat\ndog/0.png,dog\n"),
        ("credits.csv", "file,licence\n" + "".join(f"cat/{n}.png,CC{n % 2}\n" for n in range(10))),
        ("sample_submission.csv", "file,label\ncat/0.png,dog\n"),
        ("recheck.json", json.dumps([{"file": "cat/0.png", "label": "cat"}])),
    ],
)
def test_a_stray_table_does_not_replace_class_folders(tmp_path, name, text):
    write_text(write_class_folders(tmp_path) / name, text)
    task = load(tmp_path)
    assert sizes(task) == (16, 4) and task.notes[0].startswith(f"{name}: not used")


def test_where_a_table_and_the_folders_both_fit_the_task_decides(tmp_path):
    rows = [(f"{name}/{n}.png", name) for name in ("cat", "dog") for n in range(7)]
    write_rows(write_class_folders(tmp_path) / "labels.csv", "image,label", rows)
    assert 'layout = "table" or layout = "class folders"' in refusal(tmp_path)
    for layout, count in (("table", 14), ("class folders", 20)):
        assert sum(sizes(load({"path": tmp_path, "layout": layout}))) == count
    write_rows(tmp_path / "labels.csv", "image,Farbe", [(row[0], "ab"[n % 2]) for n, row in enumerate(rows)])
    assert "set columns" in refusal(tmp_path)


def test_a_table_of_labels_whose_columns_are_all_unknown_is_not_passed_over(tmp_path):
    rows = "".join(f"{n},{'ab'[n % 2]}\n" for n in range(10))
    write_text(write_class_folders(tmp_path, ["monday", "friday"]) / "labels.csv", f"Nr,Tier\n{rows}")
    assert "set columns" in refusal(tmp_path)


def test_a_folder_called_train_is_a_class_a_split_or_a_question(tmp_path):
    write_split_folders(tmp_path, ["bus", "train"], ["day", "night"])
    assert "may be a split, or a class" in refusal(tmp_path)
    assert load({"path": tmp_path, "layout": "split folders"}).classes == ["day", "night"]
    assert load(write_split_folders(tmp_path, ["car"], ["day", "night"])).classes == ["bus", "car", "train"]


def test_splits_of_bare_images_are_not_classes(tmp_path):
    assert "in test1/ and train/ have no classes" in refusal(
        write_class_folders(tmp_path, ["train", "test1"])
    )


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.csv", "image,caption,caption_2\n", "{0}.png,one {0},two {0}\n"),
        ("a.csv", "image,caption_0,caption_1,caption_2\n", "{0}.png,one {0},two {0},\n"),
        ("a.csv", "image,captions\n", "{0}.png,\"['one {0}', 'two {0}']\"\n"),
        ("a.csv", "image,captions\n", "{0}.png,['one {0}' 'two {0}']\n"),
        ("{}.txt", "", "one {0}\r\ntwo {0}\r\n"),
    ],
)
def test_an_images_captions_are_all_read(tmp_path, name, header, row):
    write_images(tmp_path, [f"{n}.png" for n in range(6)])
    for n in range(6):
        with (tmp_path / name.format(n)).open("a") as file:
            file.write(header * (not n) + row.format(n))
    task = load(tmp_path, protocol="retrieval")
    found = {
        image.name[-5]: own
        for s in (task.train, task.test)
        for image, own in zip(s.images, s.captions, strict=True)
    }
    assert found == {str(n): (f"one {n}", f"two {n}") for n in range(6)}


def test_a_quote_swallows_no_rows_and_nan_is_no_caption(tmp_path):
    captions = ['"Dawn, oil on', "a boat", 'a ruler, 12"', '"Open" sign']
    write_images(tmp_path, [f"{n}.png" for n in range(4)])
    text = "image\tcaption\n" + "".join(f"{n}.png\t{caption}\n" for n, caption in enumerate(captions))
    task = load(write_text(tmp_path / "a.tsv", text), protocol="retrieval")
    assert {own[0] for _, own in contents(task, "train") + contents(task, "test")} == set(captions)
    file = write_text(tmp_path / "a.csv", text.replace("\t", ";"))
    assert "row 2 has a stray quote" in refusal(file, protocol="retrieval")
    file = write_text(tmp_path / "a.jsonl", '{"image": "0.png", "caption": NaN}')
    assert "row 1 has no caption" in refusal(file, protocol="retrieval")


def test_kaggles_copies_of_stanford_cars(tmp_path, torchvision_tree):
    cars = shutil.copytree(torchvision_tree / "stanford_cars", tmp_path / "stanford_cars")
    for name in ("cars_train", "cars_test"):
        (cars / name).rename(cars / "inner")
        (cars / name).mkdir()
        (cars / "inner").rename(cars / name / name)
    assert contents(load("cars", root=tmp_path), "test") == contents(
        load("cars", root=torchvision_tree), "test"
    )
    shutil.rmtree(cars / "devkit")
    assert "devkit/cars_meta.mat" in refusal("cars", root=tmp_path)


def test_a_misshapen_file_is_blamed_and_a_readers_own_fault_is_not(tmp_path, monkeypatch):
    content = {"images": [{"id": 1, "file_name": None}], "annotations": []}
    assert "images.0.file_name" in refusal(write_text(tmp_path / "a/captions.json", json.dumps(content)))
    monkeypatch.setattr(class_folders, "label_files", lambda: None)
    with pytest.raises(TypeError):
        load(write_class_folders(tmp_path / "b"))

import json

import pytest

from tests.support.datasets import contents, load, refusal, write_class_folders, write_images, write_text

ROWS = [
    ("img/a 1.png", "tabby, striped", "train"),
    ("img/caf\u00e9.png", "dog", "train"),
    ("img/c.png", "tabby, striped", "test"),
    ("img/d.png", "dog", "test"),
]
CLEAN = "image,label,split\n" + "".join(f'{image},"{label}",{split}\n' for image, label, split in ROWS)
OBJECTS = [dict(zip(("image", "label", "split"), row, strict=True)) for row in ROWS]


def joined(delimiter):
    return "\n".join(delimiter.join(row) for row in [("image", "label", "split"), *ROWS])


@pytest.fixture
def folder(tmp_path):
    return write_images(tmp_path, [image for image, _, _ in ROWS])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("no-header.csv", CLEAN.partition("\n")[2]),
        ("spelt-otherwise.csv", CLEAN.replace('"dog",train', "\uff24og.,train")),
        ("other-case.csv", CLEAN.replace("img/", "IMG/").replace(".png", ".PNG")),
        ("no-suffix.csv", CLEAN.replace(".png", "").replace("image,", "id,")),
        ("phase.csv", CLEAN.replace("split", "phase")),
        ("unknown-image-column.csv", CLEAN.replace("image,", "Foto,")),
        ("label-studio.csv", CLEAN.replace("img/", "/data/local-files/?d=img/").replace("a 1", "a%201")),
        ("bucket.csv", CLEAN.replace("img/", "s3://ours/2024/img/")),
        ("old-mac.csv", CLEAN.replace("\n", "\r")),
        ("title-of-files.csv", "All our .png files\n" + CLEAN),
        ("uploads.csv", CLEAN.replace("img/", "/data/upload/3/0a1b2c3d-")),
        ("choices.csv", CLEAN.replace('"dog"', '"{""choices"": [""dog""]}"')),
        ("bom.csv", "\ufeff" + CLEAN),
        ("crlf.csv", CLEAN.replace("\n", "\r\n")),
        ("semicolons.csv", joined(";")),
        ("hinted.csv", "sep=;\n" + joined(";")),
        ("tabs.TSV", joined("\t")),
        ("tabs.csv", joined("\t")),
        ("empty-rows.csv", CLEAN.replace("\n", "\n\n,,\n")),
        ("trailing-commas.csv", CLEAN.replace("\n", ",,\n")),
        ("title.csv", "Our images, March\n\n" + CLEAN),
        ("header-case.csv", CLEAN.replace("image,label,split", "File Name, LABEL ,Split")),
        ("pandas-index.csv", "".join(f"{row or ''},{line}\n" for row, line in enumerate(CLEAN.splitlines()))),
        ("padded.csv", CLEAN.replace('.png,"', '.png , "').replace("train", " Train ")),
        ("backslashes.csv", CLEAN.replace("img/", ".\\img\\")),
        ("drive.csv", CLEAN.replace("img/", "C:\\Users\\me\\data\\img\\")),
        ("other-machine.csv", CLEAN.replace("img/", "/home/nobody/data/img/")),
        ("bare-names.csv", CLEAN.replace("img/", "")),
        ("decomposed.csv", CLEAN.replace("\u00e9", "e\u0301")),
        ("invisible.csv", CLEAN.replace('"dog",test', "dog\0\u200b,test")),
        ("cut-emoji.jsonl", "\n".join(map(json.dumps, OBJECTS)).replace('"dog"', '"dog\\ud83d"', 1)),
        ("lines.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, OBJECTS))),
        ("list.json", json.dumps(OBJECTS)),
    ],
)
def test_a_manifest_as_people_save_it_reads_like_a_clean_one(folder, name, text):
    task, clean = load(write_text(folder / name, text)), load(write_text(folder / "clean.csv", CLEAN))
    assert task.classes == ["dog", "tabby, striped"] and len(task.train) == len(task.test) == 2
    assert [contents(task, split) for split in ("train", "test")] == [
        contents(clean, split) for split in ("train", "test")
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("label", "animal"), "no 'label' column, only 'image', 'animal', 'split'"),
        ("img/c.png,small,dog\nimg/d.png,large,cat\n", "no 'label' column"),
        (CLEAN.replace("split", "Label"), "two columns are named"),
        ("image,label\n", "lists no images"),
        ("", "is empty"),
        (CLEAN.replace('"', ""), "row 2 has 4 cells under 3 columns"),
        (CLEAN.replace('"dog",train', '"dog,train'), "row 3 has a stray quote"),
        (CLEAN.replace('"dog",test', ",test"), "row 5 has no label"),
        (CLEAN.replace('"dog",test', "#N/A,test"), "row 5 has the label '#N/A', which marks a missing value"),
        (CLEAN.replace('"dog",test', "dog,tset"), "row 5 has the split 'tset'"),
        (CLEAN.replace('"dog",test', "dog,"), "row 5 has the split ''"),
        (CLEAN.replace("img/d.png", ""), "row 5 names no image"),
        (CLEAN.replace("img/", "photos/"), "such as photos/a 1.png, are not in"),
    ],
)
def test_a_fault_is_named_with_its_row(folder, text, message):
    assert message in refusal(write_text(folder / "faulty.csv", text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_excels_encodings_are_read(folder, encoding):
    (folder / "old.csv").write_bytes(CLEAN.replace("dog", "b\u0153uf \u00e0 5 \u20ac").encode(encoding))
    assert load(folder / "old.csv").classes == ["b\u0153uf \u00e0 5 \u20ac", "tabby, striped"]


def test_columns_and_the_image_folder_can_be_named(folder):
    text = CLEAN.replace("image,label", "Foto,Tier").replace("img/", "")
    manifest = write_text(folder / "lists/deep/own.csv", text)
    task = load({"path": manifest, "columns": {"image": "foto", "label": "Tier"}, "images": "../../img"})
    assert task.classes == ["dog", "tabby, striped"]


def test_a_label_in_an_encoding_that_is_not_read_is_not_trained_on(folder):
    (folder / "old.csv").write_bytes(CLEAN.replace("\u00e9", "e").replace("dog", "собака").encode("cp1251"))
    write_images(folder, ["img/cafe.png"])
    assert "save the file as UTF-8" in refusal(folder / "old.csv")


def test_names_that_fit_two_folders_are_not_guessed_at(folder):
    write_images(folder / "masks", [image.removeprefix("img/") for image, _, _ in ROWS])
    (folder / "img").rename(folder / "scans")
    assert "fit both" in refusal(write_text(folder / "own.csv", CLEAN.replace("img/", "")))


@pytest.mark.parametrize("labels", [["9", "10"], ["9.0", "10.0"], ["9E+00", "1.0E+01"]])
def test_numbered_labels_keep_their_numeric_order(folder, labels):
    text = CLEAN.replace("dog", labels[1]).replace("tabby, striped", labels[0])
    assert load(write_text(folder / "own.csv", text)).classes == labels
    assert load(write_class_folders(folder / "folders", labels, each=2)).classes == labels


def test_an_images_captions_are_gathered_and_kept_whole(folder):
    long = "very " * 500 + "long"
    text = f'image,caption\nimg/c.png,a cat, asleep\nimg/d.png,{long}\nimg/c.png,"a ""fat""\ncat"\n'
    task = load(write_text(folder / "captions.txt", text).parent, protocol="retrieval")
    assert sorted([*task.train.captions, *task.test.captions]) == [("a cat, asleep", 'a "fat" cat'), (long,)]


def test_one_table_serves_each_protocol_it_has_columns_for(folder):
    rows = [row | {"caption": f"a {row['label']}", "negative_caption": ["a bus", "a car"]} for row in OBJECTS]
    manifest = write_text(folder / "rich.jsonl", "\n".join(map(json.dumps, rows)))
    assert load(manifest).classes == ["dog", "tabby, striped"]
    dogs = {"path": manifest, "classes": ["dog"]}
    assert load(dogs, protocol="retrieval").test.captions == [("a dog",)]
    assert load(dogs, protocol="concepts").test.captions == [("a dog", "a bus"), ("a dog", "a car")]

"""Labels beside the images are read, or refused by their file's name, and never lose to upload folders."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import openpyxl
import pytest

from picca_engine.data.stream import load_scored, load_stream
from picca_engine.data.task_records import TaskRecord
from picca_engine.errors import InputError
from picca_engine.jobs.init import main as init
from picca_engine.settings.loading import load_profile
from tests.support.datasets import benchmark_of, contents, load, refusal, write_images, write_text

CLASSES = ["bolt", "no", "washer"]
BOX = "0.5 0.5 0.9 0.9"


def items(*folders):
    """{path: label} for 18 images, whose folders say nothing of their labels."""
    return {
        f"{folders[n // 3 % len(folders)]}/img {n:03d}.png".lstrip("/"): CLASSES[n % 3] for n in range(18)
    }


UPLOADS, SPLITS = items("leeds", "york"), items("train", "train", "valid")


def of_split(split):
    return {Path(name).name: label for name, label in SPLITS.items() if name.startswith(split)}


def write_json(file, content):
    return write_text(file, json.dumps(content))


def write_xlsx(file, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file


def cvat(labels, mark="tag", subset=lambda name: "default", more=""):
    images = (
        f'<image name="{name}" subset="{subset(name)}"><{mark} label="{label}"/>{more}</image>'
        for name, label in labels.items()
    )
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{"".join(images)}</annotations>'


def coco(labels, boxes=lambda label: [label, label]):
    names = ["parts", *reversed(CLASSES)]
    return {
        "categories": [{"id": 3 * n, "name": name} for n, name in enumerate(names)],
        "images": [{"id": n, "file_name": name} for n, name in enumerate(labels)],
        "annotations": [
            {"image_id": n, "category_id": 3 * names.index(box)}
            for n, label in enumerate(labels.values())
            for box in boxes(label)
        ],
    }


def sidecars(folder, labels, suffix, text):
    for name, label in labels.items():
        write_text((folder / name).with_suffix(suffix), text(label))


def yolo(folder, labels):
    sidecars(folder, labels, ".txt", lambda label: f"{CLASSES.index(label)} {BOX}\r\n" * 2)


def cvat_tags_beside_boxes(folder):
    write_images(folder / "images", UPLOADS)
    return write_text(folder / "annotations.xml", cvat(UPLOADS, more='<box label="scratch"/>'))


def cvat_boxes(folder):
    return write_text(write_images(folder, UPLOADS) / "job 7.xml", cvat(UPLOADS, "polygon"))


def cvat_tasks(folder):
    for site in ("leeds", "york"):
        labels = {Path(name).name: label for name, label in UPLOADS.items() if name.startswith(site)}
        write_images(folder / site / "images", labels)
        write_text(folder / site / "annotations.xml", cvat(labels))


def cvat_coco(folder):
    write_images(folder / "images/default", UPLOADS)
    write_json(folder / "annotations/person_keypoints_default.json", coco(UPLOADS))
    return write_json(folder / "annotations/instances_default.json", coco(UPLOADS))


def label_studio_coco(folder):
    write_images(folder / "images", UPLOADS)
    return write_json(folder / "result.json", coco({f"images/{n}": label for n, label in UPLOADS.items()}))


def fiftyone(folder, target=CLASSES.index, classes=CLASSES):
    write_images(folder / "data", labels := items(""))
    targets = {name.removesuffix(".png"): target(label) for name, label in labels.items()}
    return write_json(folder / "labels.json", {"classes": classes, "labels": targets})


def fiftyone_with_confidence(folder):
    return fiftyone(folder, lambda label: {"label": label, "confidence": 0.9}, None)


def fiftyone_detections(folder):
    return fiftyone(folder, lambda label: [{"label": CLASSES.index(label), "bounding_box": [0, 0, 1, 1]}])


def excel_with_a_title_and_bare_names(folder):
    rows = [
        ["Our parts"],
        [],
        [None, "File name", "Class"],
        *([None, Path(n).name, c] for n, c in UPLOADS.items()),
    ]
    write_text(write_images(folder, UPLOADS) / "~$Mappe1.xlsx", "lock")
    return write_xlsx(folder / "Mappe1.xlsx", notes=[["See a.png"]], parts=rows)


def csv_in_a_folder(folder):
    rows = "".join(f"{name},{label}\n" for name, label in UPLOADS.items())
    write_images(folder / "images", UPLOADS)
    return write_text(folder / "annotations/parts.csv", f"image,label\n{rows}")


def json_mapping(folder):
    return write_json(write_images(folder, UPLOADS) / "parts.json", UPLOADS)


def label_img(folder):
    yolo(write_images(folder, UPLOADS), UPLOADS)
    write_text(folder / "classes.txt", "\n".join(CLASSES))


def pascal_voc(folder):
    write_images(folder / "JPEGImages", UPLOADS)
    sidecars(
        folder / "Annotations",
        items(""),
        ".xml",
        "<annotation><object><name>{}</name></object></annotation>".format,
    )


def label_me(folder):
    write_images(folder, UPLOADS)
    sidecars(
        folder,
        UPLOADS,
        ".json",
        lambda c: json.dumps({"shapes": [], "flags": {c: True, "x": False}, "imagePath": ""}),
    )


def a_word_for_each_image(folder):
    sidecars(write_images(folder, UPLOADS), UPLOADS, ".txt", str)


def cvat_project(folder):
    write_images(folder / "images", SPLITS)
    labels = of_split("train") | of_split("valid")
    write_text(
        folder / "annotations.xml",
        cvat(labels, subset=lambda n: "train" if n in of_split("train") else "valid"),
    )


def roboflow_coco(folder):
    for split in ("train", "valid"):
        write_json(write_images(folder, SPLITS) / split / "_annotations.coco.json", coco(of_split(split)))


def coco_by_year(folder):
    for split in ("train", "valid"):
        write_images(folder / f"{split}2017", of_split(split))
        write_json(folder / f"annotations/instances_{split}2017.json", coco(of_split(split)))


def ultralytics(folder):
    write_images(folder / "images", SPLITS)
    yolo(folder / "labels", SPLITS)
    write_text(folder / "train.txt", "".join(f"data/images/train/{name}\n" for name in of_split("train")))
    return write_text(folder / "data.yaml", "train: train.txt\nnames:\n  0: bolt\n  1: no\n  2: washer\n")


def roboflow_yolo(folder):
    for split in ("train", "valid"):
        write_images(folder / split / "images", of_split(split))
        yolo(folder / split / "labels", of_split(split))
    write_text(folder / "data.yaml", f"train: ../train/images\nnc: 3\nnames: {CLASSES}\n")


def darknet(folder):
    yolo(write_images(folder / "obj", items("")), items(""))
    write_text(folder / "obj.names", "\n".join(CLASSES))
    for split in ("train", "valid"):
        write_text(folder / f"{split}.txt", "".join(f"data/obj/{name}\n" for name in of_split(split)))


def a_sheet_for_each_split(folder):
    write_images(folder / "photos", items(""))
    sheets = {split: [["image", "label"], *of_split(split).items()] for split in ("train", "valid")}
    return write_xlsx(folder / "labels.xlsx", **sheets)


WITH_SPLITS = [
    cvat_project,
    roboflow_coco,
    coco_by_year,
    ultralytics,
    roboflow_yolo,
    darknet,
    a_sheet_for_each_split,
]
WITHOUT = [
    *(cvat_tags_beside_boxes, cvat_boxes, cvat_tasks, cvat_coco, label_studio_coco),
    *(fiftyone, fiftyone_with_confidence, fiftyone_detections),
    *(excel_with_a_title_and_bare_names, csv_in_a_folder, json_mapping),
    *(label_img, pascal_voc, label_me, a_word_for_each_image),
]


def labels_in(task, *splits):
    return sorted(
        (Path(image.name).name, task.classes[label])
        for split in splits or (task.train, task.test)
        for image, label in zip(split.images, split.labels, strict=True)
    )


@pytest.mark.parametrize("export", [*WITHOUT, *WITH_SPLITS])
def test_an_export_gives_each_image_its_label_by_folder_by_file_and_through_init(tmp_path, export):
    file = export(folder := tmp_path / "parts")
    # Under "table", text files beside the images are captions.
    layout = None if export is a_word_for_each_image else "table"
    for task in (load(folder), load({"path": folder, "layout": layout}), load(file or folder)):
        assert labels_in(task) == sorted(items("").items())
        assert export in WITHOUT or labels_in(task, task.test) == sorted(of_split("valid").items())
    init(str(folder))
    # Where each upload folder has labels of its own, each is a task.
    tasks = load_stream(load_profile(folder / "picca.toml").benchmark).tasks
    assert len(tasks) == 1 + (export in (cvat_tasks, label_img, label_me, a_word_for_each_image))
    assert export is a_word_for_each_image or all(task.classes == CLASSES for task in tasks)


@pytest.mark.parametrize("export", WITH_SPLITS)
def test_an_exports_scored_images_outlive_its_training_ones(tmp_path, export):
    export(tmp_path)
    task, benchmark = load(tmp_path), benchmark_of(tmp_path)
    for image in task.train.images:
        Path(image.name).unlink()
    records = {task.name: replace(TaskRecord.of(task), reading=task.reading)}
    (after,) = load_scored(benchmark.tasks[0], benchmark, records=records)
    assert contents(after, "test") == contents(task, "test")


def test_a_spreadsheets_numbers_are_ids_and_labels(tmp_path):
    write_images(tmp_path, [f"{'ab'[n // 9]}/{n}.png" for n in range(18)])
    write_xlsx(tmp_path / "parts.xlsx", parts=[["id", "class"], *([n, n % 3] for n in range(18))])
    assert labels_in(load(tmp_path)) == sorted((f"{n}.png", str(n % 3)) for n in range(18))


def test_sheets_named_after_classes_are_refused_until_they_are_chosen(tmp_path):
    sheets = {label: [["image"], *([name] for name in names)] for label, names in BY_CLASS.items()}
    write_xlsx(write_images(tmp_path, UPLOADS) / "a.xlsx", **sheets)
    assert "a.xlsx: it has no 'label' column, only 'image', 'sheet'" in refusal(tmp_path)
    assert labels_in(load({"path": tmp_path, "columns": {"label": "sheet"}})) == sorted(items("").items())


def test_a_merged_cell_labels_each_of_its_rows(tmp_path):
    rows = sorted(UPLOADS.items(), key=lambda row: row[1])
    book = openpyxl.load_workbook(file := write_xlsx(tmp_path / "a.xlsx", parts=[["image", "label"], *rows]))
    book["parts"].merge_cells("B2:B7")
    book.save(file)
    assert labels_in(load(write_images(tmp_path, UPLOADS))) == sorted(items("").items())


def test_a_tables_fault_is_not_hidden_by_the_tables_beside_it(tmp_path):
    for split, column in (("train", "Teil"), ("valid", "label")):
        rows = "".join(f"{split}/{name},{label}\n" for name, label in of_split(split).items())
        write_text(write_images(tmp_path, SPLITS) / f"{split}.csv", f"image,{column}\n{rows}")
    assert "train.csv: it has no 'label' column" in refusal(tmp_path)


def test_unlabelled_images_are_left_out_with_a_note(tmp_path):
    write_json(write_images(tmp_path, UPLOADS) / "a.json", coco(UPLOADS, lambda c: [c] * (c != "no")))
    task = load(tmp_path)
    assert (
        task.classes == ["bolt", "washer"]
        and "6 images left out, as a.json gives them no label" in task.notes[0]
    )


BY_CLASS = {label: [name for name in UPLOADS if UPLOADS[name] == label] for label in CLASSES}
NESTED = {name: {"regions": [{"at": name, "attributes": {"kind": UPLOADS[name]}}]} for name in UPLOADS}
ROWS = "".join(f"{name},{label}\n" for name, label in UPLOADS.items())


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", json.dumps(coco(UPLOADS, lambda label: [label, "bolt"])), "detection data"),
        ("a.xml", cvat(UPLOADS, "box", more='<box label="bolt"/>'), "detection data"),
        ("leeds/img 000.txt", f"0 {BOX}\n1 {BOX}\n", "detection data"),
        ("a.xml", cvat(UPLOADS, more='<tag label="rusty"/>'), "several labels"),
        ("a.xml", cvat(dict.fromkeys(UPLOADS, "part")), "every image the class 'part'"),
        ("a.xml", cvat(UPLOADS)[:-9], "not valid XML"),
        ("a.xml", cvat(UPLOADS).replace(".png", "x.jpg"), "are not in"),
        ("a.xml", '<annotations><track label="car"/></annotations>', "gives no image a label"),
        ("a.json", json.dumps(coco(UPLOADS) | {"categories": [{"id": 0, "name": "a"}]}), "not as its format"),
        ("a.json", json.dumps(BY_CLASS), "no format that is read"),
        ("a.yaml", ROWS.replace(",", ": "), "no format that is read"),
        ("labels.txt", ROWS.replace(".png,", " "), "no format that is read"),
        ("meta/a.csv", f"image,Teil\n{ROWS}", "set columns"),
        ("runs/a.csv", f"image,label\n{ROWS}", "set path to it"),
        ("via.json", json.dumps(NESTED), "no 'label' column"),
        (
            "a.csv",
            "".join(f"{','.join(row)}\n" for row in [CLASSES, *zip(*BY_CLASS.values(), strict=True)]),
            "column",
        ),
        ("good.txt", "\n".join(BY_CLASS["bolt"] + BY_CLASS["no"]), "no format that is read"),
        ("labels.xlsx", "cut short", "not a spreadsheet"),
        ("labels.mat", "MATLAB", "no format that is read"),
    ],
    ids=lambda value: value[:20],
)
def test_labels_that_cannot_be_read_are_refused_by_name_with_a_way_out(tmp_path, name, text, cause):
    file = write_text(write_images(tmp_path, UPLOADS) / name, text)
    message = refusal(tmp_path)
    assert f"{file}: " in message and cause in message and 'layout = "class folders"' in message
    assert load({"path": tmp_path, "layout": "class folders"}).classes == ["leeds", "york"]


def test_init_does_not_take_the_upload_folders_of_detection_data(tmp_path):
    write_images(tmp_path / "images", UPLOADS)
    write_json(tmp_path / "annotations/instances.json", coco(UPLOADS, lambda label: [label, "bolt"]))
    with pytest.raises(InputError, match=r"instances\.json.*detection data"):
        init(str(tmp_path))


def test_two_files_that_disagree_are_both_named(tmp_path):
    cvat_boxes(tmp_path)
    write_json(tmp_path / "old.json", coco(UPLOADS | {"leeds/img 000.png": "washer"}))
    assert "job 7.xml" in (message := refusal(tmp_path)) and "old.json" in message


FOLDERS = {f"{label}/{n}.png": label for label in CLASSES for n in range(5)}


@pytest.mark.parametrize(
    "files",
    [
        {"annotations.xml": cvat(FOLDERS)},
        {"meta/labels.json": json.dumps({n: {"path": n, "labels": [c]} for n, c in FOLDERS.items()})},
        {name.replace("png", "txt"): f"{CLASSES.index(label)} {BOX}" for name, label in FOLDERS.items()},
        {name.replace("png", "txt"): f"a long caption of {name}" for name in FOLDERS},
        {name.replace("png", "json"): json.dumps({"url": name, "width": 16}) for name in FOLDERS},
        {"meta/files.txt": "\n".join(FOLDERS), "labels.json": json.dumps(dict(enumerate("abcde")))},
        {"meta/hashes.json": json.dumps({name: name[::-1] for name in FOLDERS})},
        {"meta/credits.xml": f"<a>{' '.join(FOLDERS)}</a>", "config.yaml": "size: [1, 2, 3, 4"},
        {
            "annotations/captions.json": json.dumps(
                coco(FOLDERS) | {"annotations": [{"image_id": 1, "caption": "a"}]}
            )
        },
    ],
)
def test_files_that_agree_or_hold_no_labels_leave_class_folders_as_they_are(tmp_path, files):
    before = load(write_images(tmp_path / "a", FOLDERS))
    folder = shutil.copytree(tmp_path / "a", tmp_path / "b")
    for name, text in files.items():
        write_text(folder / name, text)
    assert (task := load(folder)).layout == "class folders" and contents(task, "test") == contents(
        before, "test"
    )

"""One dataset, laid out in many ways at once, is always the same task."""

import json
import random
import shutil
from dataclasses import replace

import pytest

from picca_engine.data.images import digest
from picca_engine.data.stream import load_scored
from picca_engine.data.task_records import TaskRecord
from tests.support.datasets import benchmark_of, contents, load, png, write_images, write_text

CLASSES = ("barn owl", "cat", "yak")
ITEMS = [
    (split, name, n) for split, each in (("train", 3), ("test", 2)) for name in CLASSES for n in range(each)
]
SPLIT_FOLDERS = [
    ("train", "test"),
    ("Training", "valid"),
    ("seg_train", "seg_test"),
    ("TrainSet", "TestSet"),
    ("train_images", "val_images"),
]
SPELLINGS = [str, str.title, lambda name: name.replace(" ", "_"), lambda name: name.upper().replace(" ", "-")]


class Layout:
    """Each method is a way to lay `ITEMS` out. What a way leaves open is drawn."""

    def __init__(self, folder, seed):
        self.pick = (lots := random.Random(seed)).choice
        self.shuffle, self.identities = lots.shuffle, {}
        self.folder = folder / self.pick(["", "", "archive", "archive/pets"])
        self.splits = dict(zip(("train", "test"), self.pick(SPLIT_FOLDERS), strict=True))
        self.spell = {split: self.pick(SPELLINGS) for split in self.splits}

    def put(self, item, folder):
        split, name, number = item
        path = f"{folder}/{len(self.identities)} {number}.png"
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_bytes(png(item, 4))
        self.identities[digest(png(item, 4))] = item
        return path, self.spell[split](name)

    def table(self, name, header, rows):
        self.shuffle(rows)
        as_written = self.pick(
            [str, str, str.upper, lambda path: path.replace("/", "\\"), lambda path: path[:-4]]
        )
        rows = [[as_written(row[0]), *map(str, row[1:])] for row in rows]
        if self.pick(range(4)) == 0:
            lines, name = [json.dumps(dict(zip(header, row, strict=True))) for row in rows], f"{name}.jsonl"
        else:
            lines, name = list(map(self.pick([",", ", ", ";", "\t"]).join, [header, *rows])), f"{name}.csv"
            lines = [*self.pick([[], ["Our pets", ""]]), *lines, ""]
        encoding = self.pick(["utf-8", "utf-8-sig", "cp1252", "utf-16"])
        (self.folder / name).write_bytes(self.pick(["\n", "\r\n"]).join(lines).encode(encoding))

    def header(self):
        return [
            self.pick(["image", "File Name", "image_id", "filepaths"]),
            self.pick(["label", "Class", "breed"]),
        ]

    def class_folders(self, splits=("train", "test")):
        doubled, deeper = self.pick([1, 2]), self.pick(["", "/images"])
        for item in (item for item in ITEMS if item[0] in splits):
            self.put(item, f"{self.splits[item[0]]}/" * doubled + self.spell[item[0]](item[1]) + deeper)

    def splits_within_classes(self):
        names = {"train": self.pick(["train", "training_set"]), "test": self.pick(["test", "val"])}
        for item in ITEMS:
            self.put(item, f"{item[1]}/{names[item[0]]}")

    def split_column(self):
        rows = [[*self.put(item, "images"), item[0]] for item in ITEMS]
        column = self.pick(["split", "phase", "data set", "is_valid"])
        rows = [[*row[:2], row[2] == "test"] for row in rows] if column == "is_valid" else rows
        self.table("labels", [*self.header(), column], rows)

    def splits_in_paths(self):
        self.table("metadata", self.header(), [self.put(item, item[0]) for item in ITEMS])

    def table_for_each_split(self, splits=("train", "test")):
        for split in splits:
            rows = [self.put(item, self.splits[split]) for item in ITEMS if item[0] == split]
            self.table(f"{split}_labels", self.header(), rows)

    def folders_and_a_table(self):
        self.class_folders(["train"])
        self.table_for_each_split(["test"])

    def one_hot(self):
        for split, folder in self.splits.items():
            own = [
                (self.put(item, folder)[0].partition("/")[2], item[1]) for item in ITEMS if item[0] == split
            ]
            rows = [[path, *(int(name == label) for name in CLASSES)] for path, label in own]
            self.table(f"{folder}/_classes", ["filename", *CLASSES], rows)

    def lists(self):
        write_text(self.folder / "classes.txt", "\n".join(CLASSES))
        numbered, gap = self.pick([True, False]), self.pick(" \t")
        for split in self.splits:
            own = [(*self.put(item, "images"), item[1]) for item in ITEMS if item[0] == split]
            lines = [
                f"{path}{gap}{CLASSES.index(name) if numbered else label}\n" for path, label, name in own
            ]
            write_text(self.folder / f"{split}.txt", "".join(lines))

    def label_studio(self):
        tasks = [
            {
                "data": {"image": f"/data/local-files/?d={path.replace(' ', '%20')}", "split": item[0]},
                "annotations": [{"result": [{"value": {"choices": [label]}}]}],
            }
            for item in ITEMS
            for path, label in [self.put(item, "images")]
        ]
        write_text(self.folder / "project-1.json", json.dumps(tasks))

    def clutter(self):
        if self.pick([0, 1]):
            write_images(self.folder, ["unlabeled/a.png", "unlabeled/b.png"])
        for name, text in (
            ("README.txt", "See cat/0.png for an example."),
            ("sample_submission.csv", "image,label\na.png,cat\nb.png,cat\n"),
            ("credits.csv", "file,licence\na.png,CC0\n"),
            ("class_counts.csv", "id,label,count\n0,cat,5\n1,yak,5\n"),
            ("train_log.csv", "epoch,loss\n1,2\n1,2\n2,1\n2,1\n"),
            ("__MACOSX/._a.png", ""),
        ):
            if self.pick([0, 1]):
                write_text(self.folder / name, text)

    def read(self, task):
        """In the words of `ITEMS`."""
        return sorted(
            (split, name.lower().replace("-", " "), self.identities.get(identity, "???")[:2])
            for split in ("train", "test")
            for identity, name in contents(task, split)
        )


WAYS = [
    Layout.class_folders,
    Layout.splits_within_classes,
    Layout.split_column,
    Layout.splits_in_paths,
    Layout.table_for_each_split,
    Layout.folders_and_a_table,
    Layout.one_hot,
    Layout.lists,
    Layout.label_studio,
]
MEANT = sorted((split, name, (split, name)) for split, name, _ in ITEMS)


@pytest.mark.parametrize("way", WAYS)
def test_every_layout_is_the_same_task(tmp_path, way):
    for seed in range(20):
        way(layout := Layout(folder := tmp_path / str(seed), seed))
        assert layout.read(load(folder)) == MEANT, seed
        layout.clutter()
        assert layout.read(load(folder)) == MEANT, seed


@pytest.mark.parametrize("way", WAYS)
def test_in_every_layout_the_scored_images_outlive_the_training_ones(tmp_path, way):
    for seed in range(8):
        way(layout := Layout(folder := tmp_path / str(seed), seed))
        task, benchmark = load(folder), benchmark_of(folder)
        for image in task.train.images:
            (file := folder / image.name).unlink()
            if not list(file.parent.glob("*.png")):
                shutil.rmtree(file.parent)
        records = {task.name: replace(TaskRecord.of(task), reading=task.reading)}
        (after,) = load_scored(benchmark.tasks[0], benchmark, records=records)
        assert (after.classes, after.test) == (task.classes, task.test), (seed, layout.splits)

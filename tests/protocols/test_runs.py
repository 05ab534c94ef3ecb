"""Whole runs of a tiny open_clip model."""

import json
import os

import open_clip
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize
from torchmetrics.functional.classification import multiclass_accuracy

from picca_engine.data.stream import load_stream
from picca_engine.settings.loading import load_profile
from picca_engine.settings.profile import TrainSettings
from picca_engine.training.step import learning_rate
from tests.protocols.reference import recalls
from tests.support.datasets import caption_tasks, write_images, write_text
from tests.support.engine import train
from tests.support.official_trees import write_coop_tree, write_torchvision_tree
from tests.support.tiny import write_tiny_clip, write_tiny_profile

MTIL = [
    "aircraft",
    "caltech101",
    "cifar100",
    "dtd",
    "eurosat",
    "flowers",
    "food",
    "mnist",
    "pets",
    "cars",
    "sun397",
]


def lora_profile(folder, **tables):
    """With the cheapest method that trains."""
    return write_tiny_profile(folder, **{"method": {"name": "lora"}, "monitor": {"enabled": False}, **tables})


def nulls(matrix):
    return ["".join("." if score is None else "x" for score in row) for row in matrix]


@pytest.fixture
def library(tmp_path):
    """The `[model]` table of saved weights, and open_clip's own way to embed with them."""
    name = write_tiny_clip(tmp_path / "saved")["name"]
    torch.manual_seed(0)
    net, _, transform = open_clip.create_model_and_transforms(name, load_weights=False)
    torch.save(net.eval().state_dict(), tmp_path / "weights.pt")
    tokenize = open_clip.get_tokenizer(name)

    @torch.no_grad()
    def embed(split, texts):
        pixels = torch.stack([transform(Image.open(image.name)) for image in split.images])
        return normalize(net.encode_image(pixels)), normalize(net.encode_text(tokenize(texts)))

    return {"name": name, "pretrained": str(tmp_path / "weights.pt")}, embed


@pytest.mark.parametrize("write_tree", [write_torchvision_tree, write_coop_tree])
@pytest.mark.parametrize("name", ["mtil", "xtail"])
def test_the_shipped_profiles_run_through_every_task(tmp_path, monkeypatch, name, write_tree):
    monkeypatch.chdir(tmp_path)
    model = [f"model.{key}={value}" for key, value in write_tiny_clip(tmp_path / "model").items()]
    summary = train(
        name, f"benchmark.root={write_tree(tmp_path / 'root')}", *model, "train.steps=1"
    ).summary()
    tasks = [task for task in MTIL if name == "mtil" or task != "cifar100"]
    assert (summary["status"], summary["protocol"], summary["tasks"]) == ("finished", name, tasks)
    assert nulls(summary["matrix"]) == ["x" * len(tasks)] * len(tasks)
    assert not summary["comparable"] and "official: 3,334" in summary["caveats"][0]


@pytest.mark.parametrize("split", ["test", "val"])
def test_zero_shot_accuracy_is_that_of_open_clip_and_torchmetrics(tmp_path, library, split):
    model, embed = library
    templates = ["a photo of a {}.", "{} written by hand", "the digit {}"]
    path = lora_profile(tmp_path, model=model, method={"name": "zero-shot"})
    overrides = [f"benchmark.tasks.{n}.templates={json.dumps(templates)}" for n in range(3)]
    overrides += [f"benchmark.split={split}", "benchmark.protocol=mtil"]
    expected = []
    for task in load_stream(load_profile(path, overrides).benchmark).tasks:
        images, texts = embed(task.test, [text.format(name) for name in task.classes for text in templates])
        logits = images @ normalize(texts.view(len(task.classes), 3, -1).mean(dim=1)).T
        labels = torch.tensor(task.test.labels)
        expected.append(100 * multiclass_accuracy(logits, labels, len(task.classes), average="micro").item())
    summary = train(path, *overrides).summary()
    assert summary["split"] == split and summary["zero_shot"] == pytest.approx(expected)


@pytest.mark.parametrize("gallery", ["task", "pooled"])
def test_zero_shot_recalls_are_those_of_open_clip_and_torchmetrics(tmp_path, library, gallery):
    model, embed = library
    benchmark = {"protocol": "retrieval", "tasks": caption_tasks(tmp_path)}
    path = lora_profile(tmp_path, model=model, benchmark=benchmark, evaluation={"gallery": gallery})
    splits = [task.test for task in load_stream(load_profile(path).benchmark).tasks]
    splits = splits if gallery == "pooled" else splits[:1]
    embedded = [embed(split, [text for own in split.captions for text in own]) for split in splits]
    images, texts = map(torch.cat, zip(*embedded, strict=True))
    expected = recalls(images, texts, [own for split in splits for own in split.captions], len(splits[0]))
    summary = train(path).summary()
    found = {name: further["zero_shot"][0] for name, further in summary["further"].items()}
    assert {"i2t_r1": summary["zero_shot"][0], **found} == pytest.approx(expected)
    assert (summary["gallery"], summary["metric"]) == (gallery, "Image-to-text R@1")


def test_concepts_report_both_kinds_of_forgetting(tmp_path):
    benchmark = {"protocol": "concepts", "tasks": caption_tasks(tmp_path)}
    summary = train(lora_profile(tmp_path, benchmark=benchmark)).summary()
    (learnt, _), (kept, _) = summary["matrix"]
    assert learnt > summary["zero_shot"][0] and summary["metric"] == "Pair accuracy"
    assert summary["metrics"]["forgetting"] == summary["metrics"]["stepwise_forgetting"] == learnt - kept


@pytest.mark.parametrize("protocol", ["xtail", "retrieval"])
def test_scoring_less_leaves_null_cells_and_changes_no_other(tmp_path, protocol):
    benchmark = {"protocol": protocol} | ({"tasks": caption_tasks(tmp_path)} if protocol != "xtail" else {})
    path = lora_profile(tmp_path, benchmark=benchmark, evaluation={"gallery": "pooled"})
    whole = train(path).summary()["matrix"]
    for override, patterns in {
        "evaluation.tasks=seen": {"xtail": ["x..", "xx.", "xxx"], "retrieval": ["x.", "xx"]},
        "evaluation.every=2": {"xtail": ["...", "xxx", "xxx"], "retrieval": ["..", "xx"]},
    }.items():
        summary = train(path, override).summary()
        assert nulls(summary["matrix"]) == patterns[protocol]
        assert summary["metrics"]["transfer"] is summary["metrics"]["average"] is None
        for row, full in zip(summary["matrix"], whole, strict=True):
            assert all(score in (None, other) for score, other in zip(row, full, strict=True))


def test_a_task_overrides_its_length_and_learning_rate(tmp_path):
    path = lora_profile(tmp_path, train={"schedule": "constant", "warmup": 0.0, "learning_rate": 0.01})
    overrides = ["tasks.0.steps=2", "tasks.1.epochs=2", "tasks.1.learning_rate=0.003"]
    run = train(path, *(f"benchmark.{override}" for override in overrides))
    events = map(json.loads, run.events_file.read_text().splitlines())
    steps = [(event["task"], event["learning_rate"]) for event in events if event["type"] == "step"]
    # The second task has 24 images, in batches of 8.
    assert steps == [(0, 0.01)] * 2 + [(1, 0.003)] * 6 + [(2, 0.01)] * 4


@pytest.mark.parametrize(
    ("stated", "steps", "rising"), [({}, 2, 5), ({}, 20, 5), ({}, 200, 20), ({"warmup": 0.1}, 20, 2)]
)
def test_a_short_task_warms_up_for_five_steps_unless_told_otherwise(stated, steps, rising):
    rates = [learning_rate(TrainSettings(**stated), 1.0, step, steps) for step in range(min(steps, rising))]
    assert rates == pytest.approx([(step + 1) / rising for step in range(len(rates))])


def test_a_run_on_validation_images_never_opens_a_test_image(tmp_path):
    path = lora_profile(tmp_path, benchmark={"split": "val"})
    for file in tmp_path.glob("data/*/test/*/*.png"):
        file.write_bytes(b"spoilt")
    summary = train(path).summary()
    assert (summary["status"], summary["skipped_images"]) == ("finished", {})


def test_a_run_takes_odd_images_and_a_lone_one_and_counts_the_unreadable(tmp_path):
    path = lora_profile(tmp_path, tasks=("low",))
    folder = write_images(tmp_path / "data/low/train", ["caf\u00e9 lone/only one.PNG"])
    (folder / "two/0.png").rename(folder / "two" / os.fsdecode(b"latin-1 \xe9.png"))
    (folder / "../test/two/8.png").rename(folder / "../test/two" / os.fsdecode(b"latin-1 \xe9.png"))
    for name, mode in (
        ("cmyk.JPG", "CMYK"),
        ("clear.png", "RGBA"),
        ("palette.gif", "P"),
        ("deep.tif", "I;16"),
    ):
        Image.new(mode, (9, 50)).save(folder / "zero" / name)
    write_text(folder / "one/page.jpg", "<html>")
    summary = train(path).summary()
    assert (summary["status"], summary["skipped_images"]) == ("finished", {"low": 1})

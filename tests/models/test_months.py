"""The manual's story, month by month, in a short form of benchmarks/months.py."""

import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import picca_engine
from benchmarks.months import Month, Story, disagreements, manual_blocks
from picca_engine.host import cache_folder
from picca_engine.stored import read_json
from tests.support.libraries import KINDS, write_model
from tests.support.tiny import DIGITS, write_digit_task


def test_each_month_serves_the_score_that_it_reports_and_a_gate_stops_bad_labels(tmp_path):
    digits = write_digit_task(tmp_path / "digits", range(10), train=24, test=6)

    def examples(split, classes, part=slice(None)):
        return [(file, one) for one in classes for file in sorted((digits / split / one).iterdir())[part]]

    def described(split):
        return [(file, f"a handwritten {one}") for file, one in examples(split, DIGITS[2:7], slice(1))]

    first, again = ("zero", "one"), ("zero", "one", "seven")
    months = [
        Month("jan", examples("train", first, slice(6)), examples("test", first)),
        Month("feb", described("train"), described("test"), captions=True, towers="text"),
        Month("mar", examples("train", again, slice(6, None)), examples("test", again), shuffled=True),
    ]
    model = write_model(KINDS[0], tmp_path / "base")
    settings = [f"model.{key}={value}" for key, value in model.items()]
    settings += ["train.steps=12", "train.batch_size=8"]
    settings += ["head.name=ridge", "head.features=256", "head.ridge=0.001"]
    story = Story(tmp_path, sys.executable, [*settings, "monitor.enabled=false", "train.device=cpu"])
    found = [story.live_through(month) for month in months]

    assert [(disagreements(one), one["answered_differently"]) for one in found] == [([], 0)] * 3
    assert [(one["classes"], one["reindex_images"]) for one in found] == [(2, True), (2, False), (3, True)]
    assert not any(month["forced"] for month in found)
    assert "worst_class_forgetting" in found[2]["stopped_by"][0]
    assert "zero" in found[2]["diff"]
    assert found[2]["reported"][2] > 50
    files = [file for file, _ in months[2].test]
    jan, feb, mar = (picca_engine.load_checkpoint(tmp_path / "served" / month.name) for month in months)
    assert torch.equal(jan.embed_images(files), feb.embed_images(files))
    run = picca_engine.load_model(tmp_path / "logs" / "mar")
    torch.testing.assert_close(mar.classify(files), run.classify(files), atol=1e-3, rtol=0)
    card = (tmp_path / "served/feb/README.md").read_text()
    assert "Against the parent run, jan" in card and "before the parent run was not measured" in card
    assert "For feb, the score is: Image-to-text R@1" in card


def test_with_every_image_deleted_each_month_the_estimates_stop_bad_labels(tmp_path, monkeypatch):
    monkeypatch.setenv("PICCA_CACHE", str(tmp_path / "cache"))
    digits = write_digit_task(tmp_path / "digits", range(2), train=40, test=24)

    def month(name, train, test):
        examples = (
            [
                (file, label)
                for label in DIGITS[:2]
                for file in sorted((digits / split / label).iterdir())[part]
            ]
            for split, part in (("train", train), ("test", test))
        )
        return Month(name, *examples)

    def images_left():
        cached = [entry for entry in cache_folder.entries() if bytes(tmp_path / "data") in entry.read_bytes()]
        return [*(tmp_path / "data").iterdir(), *cached]

    jan, feb = month("jan", slice(10), slice(12)), month("feb", slice(10, None), slice(12, None))
    settings = [f"model.{key}={value}" for key, value in write_model(KINDS[0], tmp_path / "base").items()]
    settings += ["train.steps=2", "train.batch_size=8", "train.device=cpu", "logging.tensorboard=true"]
    story = Story(tmp_path, sys.executable, settings)
    first, (init, batch, export, *deletions) = manual_blocks("Deleting test images too")
    jan.write(tmp_path / "data")
    for line in first:
        story.run(line, jan)
    story.done.append(jan)
    assert not images_left()

    feb.write(tmp_path / "data", shuffled=True)
    story.run(init, feb)
    measured = " --require forgetting<=10 --require worst_class_forgetting<=20"
    stopped = story.run(batch + measured, feb, 3)
    for key in ("estimated.forgetting", "estimated.worst_class_forgetting"):
        assert f"; {key} needs no old image, and is " in stopped.err
    assert not any(verdict["holds"] for verdict in story.read(feb).verdicts)
    story.run(export, feb, 2)
    diff, _ = (story.run(line, feb) for line in manual_blocks()[2])
    assert "Estimated classes" in diff.out

    feb.write(tmp_path / "data")
    table = story.run(batch, feb).out
    for line in (export, *deletions):
        story.run(line, feb)
    assert not images_left()
    summary = story.read(feb).summary
    cell, merged = (summary[key]["matrix"][1][0] for key in ("estimated", "estimated_without_head"))
    assert "≈{score:.1f} [{low:.1f}, {high:.1f}]".format(**cell) in table and "Forgetting, estimated" in table
    results = read_json(tmp_path / "served/feb/export.json")["results"]
    assert [results[key]["scores"] for key in ("estimated", "estimated_with_head")] == [
        {"jan": merged},
        {"jan": cell},
    ]
    assert results["scores"][0]["after"] is None and results["metrics"]["forgetting"] is None
    card = (tmp_path / "served/feb/README.md").read_text(encoding="utf-8")
    assert "≈{score:.1f} ({low:.1f} to {high:.1f})".format(**cell) in card
    mirror = EventAccumulator(str(tmp_path / "logs/feb/tensorboard")).Reload()
    assert mirror.Scalars("no_image_estimate/jan/low")[-1].value == pytest.approx(cell["low"])

"""The manual's story, month by month, in a short form of benchmarks/months.py."""

import sys

import torch

import picca_engine
from benchmarks.months import Month, Story, disagreements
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
    assert "Against the parent run, jan" in card and "the base model made is not valid" in card
    assert "For feb, the score is: Image-to-text R@1" in card

"""The served model's confidence, its refusals, and classes of very different sizes."""

import json
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import picca_engine
from picca_engine.batches.feed import _shuffle
from picca_engine.contract.requirements import figures_of
from picca_engine.evaluation.heads import BaseTexts, GaussianFit, HeadInputs
from picca_engine.evaluation.serving import calibration_error
from picca_engine.settings.profile import HeadSettings
from picca_tui.dashboard.panels.accuracy import accuracy_table
from picca_tui.drawing.lines import Room
from tests.formats.samples import SMALL, write_inputs
from tests.support.commands import completed
from tests.support.engine import train
from tests.support.tiny import write_digit_task

DIM, CLASSES = 48, 6


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("served")).parent
    write_digit_task(folder / "digits", (0, 1, 2), train=40, test=30)
    (folder / "foreign").mkdir()
    draws = np.random.default_rng(0)
    for number in range(12):
        Image.fromarray(draws.integers(0, 256, (4, 4, 3), np.uint8)).save(folder / f"foreign/{number}.png")
    Image.new("RGB", (32, 32), "white").save(folder / "foreign/blank.png")
    (folder / "digits.toml").write_text(
        "[model]\nname = 'local-dir:model'\n[[benchmark.tasks]]\nname = 'digits'\npath = 'digits'\n"
        "[[benchmark.holdout]]\nname = 'foreign'\npath = 'foreign'\n"
        "[[benchmark.holdout]]\nname = 'rest'\npath = 'data/rest'"
    )
    return train(folder / "digits.toml", *SMALL, "train.steps=5", "logging.tensorboard=true")


def test_every_interface_gives_the_labels_and_confidences_that_the_run_reported(run):
    folder = run.path.parents[1]
    known, foreign = sorted(folder.glob("digits/test/*/*.png")), sorted(folder.glob("foreign/*.png"))
    wanted = picca_engine.load_model(run.path).predict([*known, *foreign])
    assert wanted[len(known) :] == [(None, 0)] * len(foreign)
    refused = 100 * sum(label is None for label, _ in wanted[: len(known)]) / len(known)
    serving = run.summary()["serving"]
    assert serving["refused_of"] == {"digits": pytest.approx(refused), "foreign": 100, "rest": ANY}
    assert refused < 25

    printed = completed("predict", run.path, *known, *foreign, "--json", cwd=folder).lines
    record = picca_engine.export(run.path, folder / "export", onnx=True)
    assert record["results"]["serving"] == serving
    page = (folder / "export/README.md").read_text()
    assert [line for line in page.splitlines() if "| foreign" in line] == ["| foreign, held out |  | 100.0 |"]
    exec(record["onnx"]["lines"], card := {"folder": str(folder / "export")})
    for answers in (
        [(line["label"], line["confidence"]) for line in printed],
        picca_engine.load_checkpoint(folder / "export").predict([*known, *foreign]),
        card["predict"]([*known, *foreign]),
    ):
        assert answers == [(label, pytest.approx(confidence, abs=0.2)) for label, confidence in wanted]
    confidence = np.array([line["after"][0]["score"] / 100 for line in printed[: len(known)]])
    hits = np.array(
        [line["after"][0]["label"] == file.parent.name for line, file in zip(printed, known, strict=False)]
    )
    assert serving["calibration_error"] == pytest.approx(calibration_error(confidence, hits), abs=0.05)
    assert "(none of these)" in completed("predict", run.path, foreign[0], cwd=folder).out


def test_a_foreign_set_shows_its_share_refused_and_voids_no_figure(run):
    summary = run.summary()
    assert (summary["no_accuracy"], summary["comparable"]) == (["foreign"], True)
    assert summary["metrics"]["holdout"] == summary["holdout"]["rest"]["after"] is not None
    assert None not in (summary["metrics"]["holdout_change"], figures_of(summary)["holdout_without_head"])

    texts = [completed(command, run.path, cwd=run.path.parent).out for command in ("resume", "compare")]
    table = accuracy_table(run.state(), Room(70, 10))
    texts.append("\n".join("".join(text for text, _ in line) for line in [*table.figures, *table.lines]))
    for text in texts:
        (row,) = [line for line in text.splitlines() if "foreign" in line and "warning" not in line]
        assert "refused" in row and "100.0" in row and "calibration error" in text.lower()
    mirror = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert mirror.Scalars("refused/foreign")[-1].value == 100
    error = mirror.Scalars("serving/calibration_error")[-1].value
    assert error == pytest.approx(summary["serving"]["calibration_error"])


def test_the_shares_refused_can_be_gated(run):
    gates = ("holdout.foreign.refused>=95", "refused<=25", "calibration_error<0")
    options = [word for gate in gates for word in ("--require", gate)]
    assert completed("resume", run.path, *options, cwd=run.path.parent).code == 3
    assert [verdict["holds"] for verdict in json.loads(run.record_file.read_text())["verdicts"]] == [
        True,
        True,
        False,
    ]
    run.update_record(verdicts=[])


def test_a_label_that_was_not_learned_is_never_refused(run):
    model, blank = picca_engine.load_model(run.path), run.path.parents[1] / "foreign/blank.png"
    assert model.predict([blank], ["cat", "dog"])[0].label is not None


def drawn(means, sizes, spread=1.0):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return torch.nn.functional.normalize(means[labels] + spread * torch.randn(len(labels), DIM)), labels


def answered(fit, features, logits=None):
    logits = torch.zeros(len(features), fit.learned) if logits is None else logits
    head = fit.fitted([("task", "class")] * fit.learned)
    return head.blend(HeadInputs(logits, features, logits), [[column] for column in range(fit.learned)])


def fitted(tasks, **settings):
    fit = GaussianFit(HeadSettings(**settings), DIM, torch.device("cpu"))
    for features, labels in tasks:
        classes = int(labels.max()) + 1
        fit.learn(features, labels, classes, BaseTexts(torch.zeros(classes, DIM), torch.eye(DIM)))
    return fit


@pytest.mark.parametrize("share", [0, 0.05, 0.2])
def test_the_first_month_stays_calibrated_and_refused_as_asked_while_classes_are_added(share):
    torch.manual_seed(0)
    months = [0.4 * torch.randn(CLASSES, DIM) + torch.randn(DIM) for _ in range(4)]
    fit = fitted([drawn(means, [300] * CLASSES) for means in months], refuse=share)
    features, labels = drawn(months[0], [500] * CLASSES)
    scores, is_refused = answered(fit, features)
    confidence, answers = scores.max(dim=1)
    assert 0.6 < (answers == labels).float().mean() < 0.9
    assert calibration_error(confidence.numpy(), (answers == labels).numpy()) < 5
    assert is_refused.float().mean() == pytest.approx(share, abs=0.4 * share)


def test_a_class_of_one_image_does_not_take_a_large_ones_images():
    torch.manual_seed(0)
    means = torch.randn(3, DIM)
    fit = fitted([training := drawn(means, [60, 60, 1], 0.3)])

    def logits_of(labels):
        """The model cannot tell the second class from the small one, and leans to that."""
        return torch.tensor([[5.0, 0, 0], [0, 5, 6], [0, 5, 8]])[labels] + 0.1 * torch.randn(len(labels), 3)

    features, labels = drawn(means, [50] * 3, 0.3)
    assert 1 not in answered(fit, features, logits_of(labels)).scores.argmax(dim=1)
    fit.handicap_small_classes(logits_of(training[1]), training[1])
    assert (answered(fit, features, logits_of(labels)).scores.argmax(dim=1) == labels).float().mean() > 0.95


def test_uneven_classes_are_drawn_equally_often_and_even_ones_as_they_are():
    labels = np.repeat([0, 1, 3], [200, 9, 1])
    epochs = np.stack([_shuffle(0, 0, len(labels), labels, epoch) for epoch in range(20)])
    assert np.bincount(labels[epochs[0]]).tolist() == [70, 70, 0, 70]
    assert len(np.unique(epochs)) == len(labels)
    assert sorted(_shuffle(0, 0, 24, np.repeat([0, 1], [16, 8]), 0)) == list(range(24))

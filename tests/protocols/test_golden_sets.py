"""Under `incremental`, a held-out image of a learned class is scored as `predict` answers it."""

import shutil

import pytest

import picca_engine
from picca_engine.contract.breakdown import read_breakdown
from picca_engine.jobs import audit
from tests.support.engine import train
from tests.support.tiny import write_digit_task, write_tiny_profile

MONTHS = {"jan": (0, 1, 2, 3), "feb": (4, 5, 6)}
HELD_OUT = {"golden": (0, 1), "mixed": (2, 4, 8, 9), "lone": (3,)}
SETTINGS = ("method.name=lora", "head.name=ridge", "head.features=64", "train.steps=2", "monitor.every=1")


def profile_of(folder, month):
    holdout = [{"name": name, "path": str(folder / name / "test")} for name in HELD_OUT]
    tasks = [{"name": month, "path": str(folder / month)}]
    return write_tiny_profile(
        folder, (), benchmark={"protocol": "incremental", "tasks": tasks, "holdout": holdout}
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    for name, digits in MONTHS.items():
        write_digit_task(folder / name, digits)
    for name, digits in HELD_OUT.items():
        shutil.rmtree(write_digit_task(folder / name, digits, train=20, test=12) / "train")
    return folder


@pytest.fixture(scope="module")
def jan(folder):
    return train(profile_of(folder, "jan"), *SETTINGS)


@pytest.fixture(scope="module")
def feb(folder, jan):
    return train(profile_of(folder, "feb"), *SETTINGS, parent=jan.path)


def hits(model, images, labels=None):
    labels = labels or model.classes
    answers = model.classify(images, labels).argmax(dim=1).tolist()
    return sum(labels[answer] == image.parent.name for answer, image in zip(answers, images, strict=True))


def score(model, folder, name):
    images = sorted((folder / name).rglob("*.png"))
    return pytest.approx(100 * hits(model, images) / len(images))


@pytest.mark.parametrize("name", ["golden", "lone"])
def test_before_and_after_are_the_answers_of_the_parent_and_of_the_run(folder, jan, feb, name):
    before, after = (score(picca_engine.load_model(run.path), folder, name) for run in (jan, feb))
    assert feb.summary()["holdout"][name] == {"before": before, "after": after}
    assert feb.state().estimates[-1].holdout[name] == after
    untrained = picca_engine.load_model(jan.path).untrained
    assert jan.summary()["holdout"][name] == {"before": score(untrained, folder, name), "after": before}


def test_each_class_of_a_mixed_set_meets_its_own_labels_before_and_after(folder, jan, feb):
    old, new = (picca_engine.load_model(run.path) for run in (jan, feb))
    images = {place.name: sorted(place.iterdir()) for place in sorted((folder / "mixed/test").iterdir())}
    own = list(images)
    labels_met = {
        0: (old, {"two": old.classes, "four": new.classes, "eight": own, "nine": own}),
        1: (new, {"two": new.classes, "four": new.classes, "eight": own, "nine": own}),
    }
    for row, (model, labels) in labels_met.items():
        counted = {name: hits(model, images[name], labels[name]) for name in images}
        assert {one.name: one.hits for one in read_breakdown(feb, row).sets["mixed"].classes} == counted


@pytest.mark.parametrize("exported", [False, True])
def test_an_audit_scores_it_alike(folder, feb, exported):
    tuned, base, pairs = str(feb.path), None, []
    if exported:
        picca_engine.export(feb.path, folder / "export")
        tuned = base = str(folder / "export")
        pairs = [str(folder / "golden")]
    pairs = pairs or ["golden"]
    result = audit.main(tuned, base, None, str(folder), pairs, None, [], None, 2, "cpu")["audit"]
    assert result["figures"]["accuracy"] == score(picca_engine.load_model(feb.path), folder, "golden")

"""`diff` and the gates on classes, over two months of a real engine."""

import json
import shutil
from pathlib import Path

import pytest

import picca_engine
from picca_engine.contract.requirements import read_verdicts
from picca_engine.jobs.__main__ import perform
from picca_tui.commands import results
from tests.support.engine import new_run, resume
from tests.support.recorded import write_profile
from tests.support.tiny import write_digit_task, write_tiny_profile

SETTINGS = {
    "method": {"name": "lora"},
    "head": {"name": "ridge", "features": 512, "ridge": 0.001},
    "monitor": {"enabled": False},
    "benchmark": {"protocol": "incremental"},
}


def month(folder, name, parent):
    profile = write_profile(folder, f"[[benchmark.tasks]]\nname = '{name}'\npath = '{name}'", f"{name}.toml")
    run = new_run(profile, parent=parent.path, name=name)
    assert resume(run) == 0, run.summary()["message"]
    return run


@pytest.fixture(scope="module")
def months(tmp_path_factory):
    """jan has zero, one and two. feb has two again, and three and four."""
    folder = tmp_path_factory.mktemp("months")
    jan = new_run(write_tiny_profile(folder, ("low",), **SETTINGS), name="jan")
    assert resume(jan) == 0
    write_digit_task(folder / "feb", (2, 3, 4), train=14, test=10)
    return folder, jan, month(folder, "feb", jan)


@pytest.fixture(autouse=True)
def _jobs_run_in_this_process(monkeypatch):
    """Which spares each the import of torch."""

    class Here:
        def __init__(self, name, arguments):
            self.outcome = perform(name, json.loads(json.dumps(arguments, default=str)))

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def wait(self):
            return self.outcome if isinstance(self.outcome, int) else 0

        def result(self):
            return json.loads(json.dumps(self.outcome))

    monkeypatch.setattr(results, "Job", Here)


def right(run, files):
    model = picca_engine.load_model(run.path)
    answers = model.classify(files, model.classes).argmax(dim=1).tolist()
    return {
        file
        for file, label in zip(files, answers, strict=True)
        if model.classes[label] == Path(file).parent.name
    }


def test_the_images_that_broke_are_those_that_the_served_models_disagree_on(months, picca):
    folder, jan, feb = months
    (printed,) = picca("diff", feb.path, "--json").lines
    files = [str(file) for file in folder.glob("data/low/test/*/*")]
    before, after = right(jan, files), right(feb, files)
    assert before != after
    assert set(printed["broken"]) & set(files) == before - after
    assert set(printed["fixed"]) & set(files) == after - before
    classes = printed["classes"]
    assert {name: one["images"] for name, one in classes.items()} == {
        "zero": 6,
        "one": 6,
        "two": 16,
        "three": 10,
        "four": 10,
    }
    assert classes["one"]["before"] == pytest.approx(100 * sum("/one/" in file for file in before) / 6)
    earlier = printed["tasks"]["low"]["classes"]
    assert [task["classes"]["two"]["images"] for task in printed["tasks"].values()] == [6, 10]
    assert printed["worst_class_change"] == min(counts["change"] for counts in earlier.values())
    net = sum(one["images"] * (one["after"] - one["before"]) / 100 for one in classes.values())
    assert net == pytest.approx(len(printed["fixed"]) - len(printed["broken"]))
    for task, score in zip(printed["tasks"].values(), feb.summary()["matrix"][-1], strict=True):
        assert (task["after"], task["within"] + task["taken"]) == pytest.approx((score, task["change"]))

    (stored,) = picca("diff", feb.path, jan.path, "--json", "--stored").lines
    assert (stored["classes"], stored["tasks"], stored["broken"]) == (classes, printed["tasks"], None)
    for key in ("old_on_old", "new_on_old", "new_on_new"):
        assert stored["index"][key] == pytest.approx(printed["index"][key])


def test_a_model_differs_in_nothing_from_itself_and_a_first_run_meets_the_base_model(months, picca):
    _, jan, feb = months
    (same,) = picca("diff", feb.path, feb.path, "--json").lines
    assert (same["broken"], same["fixed"], same["worst_class_change"]) == ([], [], 0)
    assert same["index"]["new_on_old"] == same["index"]["old_on_old"]
    (first,) = picca("diff", jan.path, "--json").lines
    assert (first["before"], first["tasks"]["low"]["before"]) == (
        "the base model",
        jan.summary()["zero_shot"][0],
    )
    wrong = picca("diff", feb.path, "--since", "lwo")
    assert (wrong.code, "did you mean low?" in wrong.err) == (2, True)


def test_figures_outlive_the_images_and_the_parent_and_moved_images_are_found(months, picca, tmp_path):
    folder, jan, feb = months
    (whole,) = picca("diff", feb.path, "--json", "--stored").lines
    shutil.move(folder / "data/low", tmp_path / "low")
    shutil.move(jan.path, tmp_path / "jan")
    try:
        orphan = picca("diff", feb.path)
        shutil.move(tmp_path / "jan", jan.path)
        (gone,) = picca("diff", feb.path, "--json").lines
        (moved,) = picca(
            "diff", feb.path, "--json", "--set", f"benchmark.tasks.0.path={tmp_path / 'low'}"
        ).lines
    finally:
        shutil.move(tmp_path / "low", folder / "data/low")
    assert orphan.code == 0 and "a model cannot be opened" in orphan.out and "three" in orphan.out
    assert gone["classes"] == whole["classes"] == moved["classes"]
    assert "images of low cannot be read" in gone["notes"][0] and moved["notes"] == []
    assert gone["fixed"] and all("/feb/" in path for path in gone["fixed"])


def test_a_misspelt_class_is_refused_before_training(months, picca, tmp_path):
    folder, jan, _ = months
    gates = ("--require=class.ZERO>=0", "--require=class.four.change>=0", "--require=class.thre>=0")
    result = picca("batch", folder / "feb.toml", "--from", jan.path, *gates)
    assert (result.code, result.err.count("error:"), "did you mean three?" in result.err) == (2, 1, True)
    assert not (tmp_path / "logs").exists()


def test_a_month_with_mixed_up_labels_is_stopped_by_the_class_that_it_broke(months, picca):
    folder, _, feb = months
    write_digit_task(folder / "mar", (0, 3, 4), train=60, test=15)
    train = folder / "mar/train"
    for old, new in (("zero", "spare"), ("three", "zero"), ("four", "three"), ("spare", "four")):
        (train / old).rename(train / new)
    mar = month(folder, "mar", feb)
    gates = ("--require=worst_class_change>=-20", "--require=class.Four.change>=-20", "--require=index>=0")
    assert picca("resume", mar.path, *gates).code == 3
    verdicts = {one.key: one.holds for one in read_verdicts(mar)}
    assert verdicts == {"worst_class_change": False, "class.four.change": False, "index": True}
    # This random model loses a class in February too, but not that one.
    assert picca("resume", feb.path, *gates[1:]).code == 0

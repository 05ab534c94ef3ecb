"""No image is both trained on and scored, and a run keeps to the images that it began with."""

import shutil
from pathlib import Path

import pytest

from picca_engine.data.stream import load_entry
from picca_engine.data.task_records import TaskRecord
from picca_engine.errors import ignore_progress
from tests.resume.streams import STEPS, stop_after
from tests.support.datasets import (
    benchmark_of,
    identities,
    load,
    refusal,
    write_class_folders,
    write_split_folders,
)
from tests.support.engine import new_run, resume, train
from tests.support.tiny import write_tiny_profile


def with_copies(folder):
    for file in list(write_class_folders(folder, each=5).rglob("*.png")):
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    return folder


@pytest.mark.parametrize("keys", [{}, {"shots": 2}, {"split": "val"}, {"split": "val", "folds": 2}])
def test_our_splits_keep_copies_on_one_side(tmp_path, keys):
    task = load(with_copies(tmp_path), **keys)
    assert not identities(task.train) & identities(task.test)
    assert len(task.test) == 2 * len(identities(task.test))
    assert "split" not in keys or not identities(load(tmp_path).test) & identities(task.train)


def test_copies_of_training_images_are_not_scored_unless_the_split_is_published(tmp_path):
    folder = write_split_folders(tmp_path / "pets")
    shutil.copy(folder / "train/cat/0.png", folder / "test/cat/copy.png")
    assert len(load(folder).test) == len(load({"name": "pets", "path": folder}).test) == 10
    published = load("pets", root=tmp_path)
    assert len(published.test) == 11 and "as in the published split" in published.notes[0]
    shutil.rmtree(folder / "test")
    shutil.copytree(folder / "train", folder / "test")
    assert "leaves none to score" in refusal(folder)


def test_a_run_says_what_it_left_out_and_scores_the_same_images_without_its_training_data(tmp_path):
    profile = write_tiny_profile(tmp_path, ("low", "mid"), method={"name": "lora"}, train={"steps": STEPS})
    low = tmp_path / "data/low"
    shutil.copy(low / "train/one/0.png", low / "test/one/copy.png")
    run = stop_after(STEPS + 1, new_run(profile))
    shutil.rmtree(low / "train")
    assert resume(run) == 0, run.summary()["message"]
    (note,) = run.summary()["notes"]
    assert note.startswith("low: 1 of its 19 scored images") and note in [
        n.message for n in run.state().notices
    ]
    later = write_tiny_profile(tmp_path / "later", ("high",), method={"name": "lora"})
    child = train(later, f"model.name=local-dir:{tmp_path / 'model'}", parent=run.path)
    assert child.state().plan.scored_images["low"] == 18 and not child.summary()["caveats"]


def test_a_run_that_recorded_no_copies_keeps_the_split_that_it_was_given(tmp_path):
    def as_known(folder):
        benchmark, record = benchmark_of(folder), TaskRecord("ours", "classes", [], [], None, None)
        return load_entry(benchmark.tasks[0], benchmark, ignore_progress, records={"ours": record})[0]

    scored = as_known(with_copies(tmp_path / "copies")).test.images
    # These are the images that the first release scored.
    assert ["/".join(Path(image.name).parts[-2:]) for image in scored] == [
        "cat/0.png",
        "cat/2 copy.png",
        "dog/0 copy.png",
        "dog/1 copy.png",
    ]
    assert as_known(write_class_folders(tmp_path / "lone", ["cat"])).classes == ["cat"]

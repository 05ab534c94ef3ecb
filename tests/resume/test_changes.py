"""What has changed since a run was stopped or finished: its place, its data, its weights, its defaults."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from open_clip import create_model

from picca_engine.contract.run_folder import RunFolder
from tests.resume.streams import STEPS, assert_same_run, choosing, events, stop_after, summary, write_stream
from tests.support.engine import new_run, resume, train
from tests.support.recorded import write_profile
from tests.support.tiny import write_digit_task


def test_a_moved_run_resumes_without_the_training_images_that_it_is_done_with(
    stopped, uninterrupted, tmp_path, picca
):
    root = shutil.copytree(uninterrupted("picca").path.parent.parent / "data", tmp_path / "data")
    shutil.rmtree(root / "low" / "train")
    moves = [f"--set=benchmark.tasks.{place}.path={root / name}" for place, name in enumerate(("low", "mid"))]
    result = picca("resume", stopped.path, "--json", "--require", "last>=0", *moves)
    assert (result.code, result.lines[0]["run_dir"]) == (0, str(stopped.path)), result.err
    assert_same_run(stopped, uninterrupted("picca"))


def test_a_requeued_batch_finds_its_data_under_a_new_root(tmp_path, picca):
    profile = write_stream(tmp_path, ("low",))
    same = ["method.name=lora", "benchmark.tasks.0.path=low", "benchmark.holdout.0.path=rest"]
    run = stop_after(1, new_run(profile, *same, f"benchmark.root={tmp_path / 'data'}", name="exp"))
    (tmp_path / "data").rename(tmp_path / "scratch")
    again = ("batch", profile, "--name", "exp", "--resume", *(f"--set={one}" for one in same))
    result = picca(*again, PICCA_DATA=str(tmp_path / "scratch"))
    assert (result.code, "exp: resumed" in result.err) == (0, True), result.err
    assert run.profile().benchmark.tasks[0].path == str(tmp_path / "scratch" / "low")


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (
            lambda low: shutil.copy(low / "train/one/0.png", low / "train/two/0.png"),
            "training images or labels",
        ),
        (lambda low: next(low.glob("test/one/*")).unlink(), "scored images or labels"),
        (
            lambda low: [(low / split / "two").rename(low / split / "zwei") for split in ("train", "test")],
            "class names",
        ),
    ],
    ids=["an image", "a test image", "a class name"],
)
def test_changed_data_is_refused(change, told, tmp_path):
    run = stop_after(1, new_run(write_stream(tmp_path, ("low",)), "method.name=lora"))
    change(tmp_path / "data" / "low")
    assert resume(run) == 2
    assert f"low: its {told}" in summary(run)["message"]
    assert run.state().step == 1


def test_changed_weights_are_refused_and_moved_ones_are_not(tmp_path, picca):
    profile, model = write_stream(tmp_path, ("low",)), tmp_path / "model"
    tensors = create_model(f"local-dir:{model}").state_dict()
    safetensors.torch.save_file(tensors, model / "open_clip_model.safetensors")
    run = stop_after(1, new_run(profile, "method.name=lora", "model.pretrained=own"))
    moved = shutil.copytree(model, tmp_path / "moved" / "model")
    tensors["text_projection"] += torch.finfo().eps
    safetensors.torch.save_file(tensors, model / "open_clip_model.safetensors")
    assert resume(run) == 2
    assert "its weights are not those that" in summary(run)["message"]
    result = picca("resume", run.path, "--set", f"model.name=local-dir:{moved}")
    assert result.code == 0, result.err


def next_month(folder, name, digits, more=""):
    write_digit_task(folder / name, digits)
    return write_profile(
        folder, f"{more}\n[[benchmark.tasks]]\nname = '{name}'\npath = '{name}'", f"{name}.toml"
    )


@pytest.mark.parametrize("protocol", ["mtil", "xtail"])
def test_a_line_of_runs_goes_on_when_its_ancestors_and_their_data_are_gone(protocol, tmp_path, picca):
    profile = write_stream(tmp_path, ("low",))
    first = train(
        profile,
        *choosing("picca", profile),
        f"benchmark.protocol={protocol}",
        "head.name=ridge",
        "head.features=64",
    )
    second = train(next_month(tmp_path, "mid", (3, 4, 5)), parent=first.path)
    kept = RunFolder(shutil.copytree(second.path, tmp_path / "kept"))
    for gone in ("logs", "data/low", "data/rest", "mid/train"):
        shutil.rmtree(tmp_path / gone)
    conditions = ("task.mid.change>=-100", "task.low>=0")
    result = picca(
        "run",
        next_month(tmp_path, "high", (6, 7)),
        "--from",
        kept.path,
        "--json",
        *(f"--require={one}" for one in conditions),
    )
    assert result.code == 3, result.err
    assert "task.mid.change>=-100 holds" in result.err and "task.low is null" in result.err
    (third,) = result.lines
    assert (third["tasks"], third["unscored"]) == (["low", "mid", "high"], ["low", "rest"])
    assert (third["parent"], third["status"]) == (str(kept.path), "finished")
    assert [score is None for score in third["matrix"][-1]] == [True, False, False]
    assert third["matrix"][0][:2] == summary(kept)["matrix"][0]
    if protocol == "mtil":
        assert third["before"][:2] == summary(kept)["matrix"][-1]


def test_a_continued_run_resumes_without_its_parent(stream, uninterrupted, tmp_path):
    parent = shutil.copytree(uninterrupted("picca").path, tmp_path / "parent")
    later = next_month(tmp_path, "odd", (1, 9))
    whole, cut = train(later, parent=parent), stop_after(STEPS - 1, new_run(later, parent=parent))
    shutil.rmtree(parent)
    assert resume(cut) == 0
    assert_same_run(cut, whole)


def test_the_parents_sets_are_found_under_its_root_when_the_new_tasks_have_another(tmp_path):
    profile = write_stream(tmp_path, ("low",))
    (tmp_path / "data" / "low").rename(tmp_path / "data" / "mnist")
    parent = train(
        profile, "method.name=lora", f"benchmark.root={tmp_path / 'data'}", "benchmark.tasks=[{name='mnist'}]"
    )
    child = train(next_month(tmp_path / "march", "mid", (3, 4), "benchmark.root = '.'"), parent=parent.path)
    assert summary(child)["unscored"] == []


def test_a_held_out_set_can_become_a_task_and_a_changed_test_set_is_a_caveat(tmp_path):
    parent = train(write_stream(tmp_path, ("low",)), "method.name=lora")
    next((tmp_path / "data" / "low").glob("test/one/*")).unlink()
    later = write_profile(tmp_path, "[[benchmark.tasks]]\nname = 'rest'\npath = 'data/rest'")
    child = train(later, parent=parent.path)
    assert (summary(child)["tasks"], summary(child)["holdout"]) == (["low", "rest"], {})
    assert len(events(child, "step")) == STEPS
    assert "low: its scored images are not those of the parent run" in summary(child)["caveats"]


@pytest.mark.parametrize("file", ["tasks.json", "checkpoints/task-001-step-000002.json"])
def test_a_newer_format_is_refused_by_name_and_left_alone(file, stopped):
    path = stopped.path / file
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format": 2}))
    assert resume(stopped) == 2
    assert f"{path}: format 2 is newer" in summary(stopped)["message"]
    assert path.exists()

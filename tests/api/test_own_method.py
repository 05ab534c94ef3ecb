"""The methods of docs/methods.md, run as they are written."""

import re

import pytest

from picca_engine.contract.run_folder import RunFolder
from tests.resume.streams import STEPS, assert_same_run, events, stop_after, write_stream
from tests.support.commands import completed
from tests.support.engine import adapter_of, new_run, resume, train
from tests.support.libraries import python_blocks


@pytest.fixture
def profile(pytestconfig, tmp_path):
    page = (pytestconfig.rootpath / "docs" / "methods.md").read_text(encoding="utf-8")
    for name, block in zip(("ewc.py", "distil.py", "watched.py"), python_blocks(page), strict=True):
        (tmp_path / name).write_text(block)
    (table,) = re.findall(r"^```toml\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    profile = write_stream(tmp_path, ("low", "mid"))
    profile.write_text(f"{profile.read_text()}\n{table}")
    return profile


def losses(run, name):
    return [step["losses"].get(name) for step in events(run, "step")]


def test_ewc_runs_under_batch_and_resumes_exactly(profile, tmp_path):
    whole = completed("batch", profile, "--json", cwd=tmp_path)
    assert whole.code == 0, whole.err
    stopped = stop_after(STEPS + 1, new_run(profile))
    assert completed("resume", stopped.path, "--headless", cwd=tmp_path).code == 0
    assert_same_run(stopped, RunFolder(tmp_path / whole.lines[0]["run_dir"]))

    penalty = losses(stopped, "ewc")
    assert penalty[: STEPS + 1] == [None] * STEPS + [0]
    assert min(penalty[STEPS + 1 :]) > 0

    mistyped = completed("batch", profile, "--set", "method.wieght=1", cwd=tmp_path)
    assert (mistyped.code, "method.weight" in mistyped.err) == (2, True), mistyped.err


def test_ewc_holds_the_weights_that_mattered_to_the_first_task(profile):
    def movement(weight):
        """Over the second task: in all, and as the first task's Fisher information weighs it."""
        run = train(profile, "train.steps=12", "monitor.enabled=false", f"method.weight={weight}")
        first, second = adapter_of(run, 1), adapter_of(run, 2)
        plain = sum((second[name] - first[name]).square().sum() for name in first)
        return plain, losses(run, "ewc")[-1] / weight

    (held, held_weighted), (free, free_weighted) = movement(1e6), movement(1e-6)
    assert 0 < held < free
    assert 0 < held_weighted < free_weighted / 10


def test_the_distillation_s_two_teachers_differ_and_it_resumes_exactly(profile):
    named = f"method.name={profile.parent / 'distil.py'}:Distil"
    whole, stopped = train(profile, named), stop_after(STEPS + 1, new_run(profile, named))
    assert resume(stopped) == 0
    assert_same_run(stopped, whole)

    images, prompts = losses(whole, "images"), losses(whole, "prompts")
    # As the second task begins, the model is the previous task's, and no longer the base model.
    assert (images[0], prompts[STEPS]) == pytest.approx((0, 0), abs=1e-9)
    assert min(images[STEPS], prompts[STEPS + 1]) > 1e-5


def test_the_subclass_of_picca_logs_its_figure(profile):
    run = train(profile, f"method={{name='{profile.parent}/watched.py:Watched'}}")
    assert all(0 < step["figures"]["task share"] <= 1 for step in events(run, "step"))

"""The dashboard says why a score fell."""

import pytest

from picca_engine.contract import events
from picca_engine.contract.breakdown import (
    Breakdown,
    ClassFigures,
    Mistake,
    SetFigures,
    breakdown_file,
    write_breakdown,
)
from picca_engine.contract.new_run import create_run
from tests.support.recorded import append_events, write_profile
from tests.support.screens import opened

TASKS = ["dtd", "eurosat"]


def textures(hits, within, taken=0):
    """Of 100 images, in two classes."""
    mistakes = [Mistake("eurosat", "forest", taken // 2) if taken else Mistake("dtd", "woven", 9)]
    classes = [ClassFigures(name, 50, hits // 2, mistakes) for name in ("banded", "[b]dotted")]
    answered_by = {"eurosat": taken} if taken else {}
    return SetFigures(images=100, hits=hits, hits_within=within, answered_by=answered_by, classes=classes)


def record(logs, last, *, best=None, finished=True, protocol="xtail", metrics=None):
    """dtd goes from 44 to 66 and then to `last`. Its live sample scores two points more until then."""
    tasks = "".join(f"[[benchmark.tasks]]\nname = '{name}'\n" for name in TASKS)
    run = create_run(write_profile(logs.parent, tasks), [], logs, name="story")
    start = events.Start(protocol=protocol, method="lora", model="ViT-B-16", seed=0, tasks=TASKS)
    append_events(
        run, start, events.Plan(steps=[1, 2], metric="Accuracy", device="cpu", metrics=metrics or {})
    )
    for row, whole in enumerate((textures(44, 46), best or textures(66, 66), last), -1):
        sample = last if row == 1 else textures(whole.hits + 2, whole.hits_within + 2)
        if row >= 0:
            append_events(run, events.Step(step=row + 1, task=row, task_step=1, losses={"task": 1.0}))
        for live, figures in ((True, sample), (False, whole))[: 1 if row == 1 and not finished else 2]:
            write_breakdown(run, Breakdown(step=row + 1, row=row, sets={"dtd": figures}), live=live)
            scores = {"step": row + 1, "scores": [figures.hits, 50], "within": [figures.hits_within, 50]}
            append_events(
                run, events.Estimate(task=row, **scores) if live else events.Evaluation(row=row, **scores)
            )
    if finished:
        append_events(run, events.End(status="finished", exit_code=0))
    return run


def said(user):
    return " ".join(user.text.replace("│", " ").split())


async def test_one_key_explains_a_fall_to_another_task_at_80_by_24(logs):
    async with opened(record(logs, textures(0, 56, taken=100))) as user:
        assert "dtd ▼ 66.0, mostly from images taken by other tasks' classes" in user.text
        await user.press("enter")
        assert (
            "dtd fell from 66.0 to 0.0, mostly because eurosat's labels took 56 of its 100 images. "
            "Within its own classes it fell from 66.0 to 56.0." in said(user)
        )
        assert "within its own classes 66.0 56.0 ▼ 10.0 taken by other tasks 0.0 56.0 ▼ 56.0" in said(user)
        assert "[b]dotted 50 66.0 0.0 ▼ 66.0 forest (eurosat) ×50" in said(user)
        await user.press("/", "b", "a", "enter")
        assert "banded" in user.text and "dotted" not in user.text
        await user.press("escape", "right")
        assert "eurosat scores 50.0" in user.text
        await user.press("escape", "up", "enter")
        assert "dtd fell" in user.text


async def test_a_fall_is_put_down_to_the_images_that_it_is_made_of(logs):
    """Four images get eurosat's labels. One of them is wrong anyway, and two were lost before."""
    run = record(logs, textures(63, 66, taken=4), best=textures(64, 66, taken=2))
    async with opened(run) as user:
        await user.press("enter")
        assert (
            "dtd fell from 64.0 to 63.0 because eurosat's labels took 1 more of its 100 images (3 in all). "
            "Within its own classes it still scores 66.0." in said(user)
        )
        assert "taken by other tasks 2.0 3.0 ▼ 1.0" in said(user)


async def test_two_causes_of_like_size_are_both_named(logs):
    async with opened(record(logs, textures(0, 30, taken=100))) as user:
        assert "dtd ▼ 66.0, from both confusion and other tasks' classes" in user.text
        await user.press("enter")
        assert "took 30 of its 100 images, and within its own classes it fell from 66.0 to 30.0." in said(
            user
        )


async def test_a_cell_of_the_matrix_opens_its_own_row(logs):
    async with opened(record(logs, textures(40, 42, taken=4))) as user:
        assert "dtd ▼ 26.0, mostly from confusion within the task" in user.text
        await user.press("m", "down", "enter")
        assert "dtd rose from 44.0 to 66.0" in user.text
        await user.press("escape", "down", "enter")
        assert "mostly from confusion among its own classes. 4 of its 100 images went to" in said(user)
        assert "but 2 of those would be wrong anyway" in said(user) and "diff --since dtd" in user.text


@pytest.mark.parametrize("keys", [["enter"], ["m", "end", "enter"]])
async def test_during_training_the_sample_is_set_against_the_same_sample(keys, logs):
    run = record(logs, textures(20, 60, taken=70), finished=False)
    with run.liveness.held():
        async with opened(run) as user:
            await user.press(*keys)
            assert "dtd fell from ~68.0 to ~20.0, mostly because eurosat's labels took 40 of" in said(user)
            assert "banded 50 68.0 20.0" in said(user)


async def test_a_damaged_breakdown_is_named_and_the_task_s_figures_remain(logs):
    run = record(logs, textures(0, 56, taken=100))
    breakdown_file(run, 1).write_text("{}")
    async with opened(run, (200, 24)) as user:
        await user.press("enter")
        assert "after-002.json" in user.text and "fell from 66.0 to 56.0" in user.text


async def test_a_task_of_captions_among_tasks_of_labels_is_not_called_accuracy(logs):
    metrics = {"dtd": "Accuracy", "eurosat": "Image-to-text R@1"}
    run = record(logs, textures(60, 60), protocol="incremental", metrics=metrics)
    assert run.summary()["metric"] == "Accuracy / Image-to-text R@1"
    async with opened(run) as user:
        assert "Accuracy" not in user.text and "dtd acc" in said(user) and "eurosat R@1" in said(user)
        await user.press("down", "enter")
        assert "Image-to-text R@1" in user.text and "It has no classes." in user.text

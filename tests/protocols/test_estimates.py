"""Earlier tasks' scores as a run estimates them with none of their images."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import picca_engine
from picca_engine.contract.breakdown import read_breakdown
from picca_engine.contract.checkpoints import Checkpoints
from picca_engine.evaluation.gaussians import ClassGaussians, rows_to_sum, typical_patches
from picca_engine.geometry.sums import FEWEST_IMAGES
from picca_engine.models.open_clip import towers
from tests.formats.samples import SMALL, write_inputs
from tests.support.commands import completed
from tests.support.engine import train
from tests.support.steps import Stepper
from tests.support.tiny import write_digit_task

GATES = ("estimated.forgetting<=10", "estimated.worst_class_forgetting<=30")


def month(folder, name, digits, *, images=(16, 24), exchanged=False):
    """Its images follow those of any shorter month of the same digits."""
    write_digit_task(folder / name, digits, *images)
    for split in (folder / name).iterdir() if exchanged else ():
        first, second = sorted(split.iterdir())[:2]
        first.rename(split / "-")
        second.rename(first)
        (split / "-").rename(second)
    (folder / f"{name}.toml").write_text(
        f"[model]\nname = 'local-dir:model'\n[train]\nsteps = 30\nbatch_size = 16\n[monitor]\nevery = 10\n"
        f"[[benchmark.tasks]]\nname = '{name}'\npath = '{name}'"
    )
    return folder / f"{name}.toml"


@pytest.fixture(scope="module")
def january(tmp_path_factory):
    """A finished month whose images, test images too, are all deleted."""
    folder = write_inputs(tmp_path_factory.mktemp("months")).parent
    run = train(month(folder, "january", (0, 1)), *SMALL, "lora.rank=8")
    shutil.rmtree(folder / "january")
    return run


def gated(january, profile):
    options = [word for gate in GATES for word in ("--require", gate)]
    arguments = ("batch", profile, "--from", january.path, "--name", profile.stem, *options)
    result = completed(*arguments, "--set", "alerts.forgetting=10", cwd=profile.parent)
    return result, type(january)(profile.parent / "logs" / profile.stem)


def test_a_month_of_exchanged_labels_is_stopped_with_no_old_image(january, tmp_path):
    result, run = gated(
        january, month(january.path.parents[1], "mixed", (0, 1), images=(60, 24), exchanged=True)
    )
    assert result.code == 3, result.err
    assert [verdict["holds"] for verdict in run.record()["verdicts"]] == [False, False]
    summary, state = run.summary(), run.state()
    assert summary["matrix"][1][0] is None and summary["metrics"]["forgetting"] is None
    write_digit_task(tmp_path, (0, 1), 16, 24)
    files = sorted(tmp_path.glob("test/*/*"))
    model = picca_engine.load_model(run.path)
    answers = [model.classes[index] for index in model.classify(files).argmax(dim=1)]
    now = (
        100
        * sum(answer == file.parent.name for answer, file in zip(answers, files, strict=True))
        / len(files)
    )
    assert (lost := january.summary()["matrix"][0][0] - now) > 30
    assert summary["estimated"]["forgetting"] == pytest.approx(lost, abs=10)
    assert [alert.subject for alert in state.alerts if "estimated" in alert.message] == ["january"]
    live = [estimate.estimated["january"].score for estimate in state.estimates]
    assert len(live) == 4 and live[0] == pytest.approx(january.summary()["matrix"][0][0], abs=0.01)
    assert {each.name: each.mistaken_for[0][1] for each in read_breakdown(run, 1).estimated["january"]} == {
        "one": "zero",
        "zero": "one",
    }


def test_a_sound_month_passes(january):
    result, run = gated(january, month(january.path.parents[1], "sound", (0, 1), images=(60, 24)))
    assert result.code == 0, result.out + result.err
    assert not [alert for alert in run.state().alerts if alert.kind == "forgetting"]


@pytest.mark.parametrize("overrides", [(), ("lora.blocks=0",), ("benchmark.protocol=mtil",)], ids=str)
def test_intervals_hold_what_is_measured(january, overrides, tmp_path):
    shutil.copytree(january.path.parents[1] / "model", tmp_path / "model")
    profile = month(tmp_path, "low", (0, 1, 2))
    month(tmp_path, "mid", (3, 4, 5))
    profile.write_text(profile.read_text() + "\n[[benchmark.tasks]]\nname = 'mid'\npath = 'mid'")
    summary = train(profile, "method.name=lora", "train.learning_rate=0.01", *overrides).summary()
    (start, _), (end, _) = summary["matrix"]
    (first, none), (cell, _) = summary["estimated"]["matrix"]
    assert none is None and first["score"] == pytest.approx(start, abs=0.01)
    assert start - end > 10 and start - cell["score"] > 3
    assert cell["low"] <= end <= cell["high"]


def test_few_test_images_are_stood_in_for_by_training_images_and_too_few_by_nothing(january):
    folder = january.path.parents[1]
    run = train(month(folder, "few", (2, 3), images=(8, 2)), "train.steps=2", parent=january.path)
    run = train(month(folder, "fewer", (4, 5), images=(4, 2)), "train.steps=2", parent=run.path)
    assert [cell is not None for cell in run.summary()["estimated"]["matrix"][-1]] == [True, True, False]
    result, run = gated(run, month(folder, "next", (6, 7), images=(4, 2)))
    assert result.code == 3 and "these have no estimate: fewer" in run.record()["verdicts"][0]["message"]


def test_what_is_stored_grows_with_the_classes_alone(january):
    carried = safetensors.torch.load_file(Checkpoints(january.checkpoints).final(1).carried_file)
    rows = {len(carried[f"stand_in.0.{name}"]) for name in ("inputs", "head_features", "shifts")}
    assert rows == {2 + (48 - 2) // 4}
    images = torch.randn(4000, 96)
    assert len(ClassGaussians.of(images, images, images, torch.arange(4000) % 2, 2, 1).inputs) == 2 + 48


def test_no_sum_is_of_too_few_images_or_differs_from_the_whole_by_too_few():
    sizes = [1, 4, 5, 64, 65, 68, 69, 300]
    labels = np.repeat(np.arange(len(sizes)), sizes)
    identities = list(map(str, range(len(labels))))
    rows = rows_to_sum(np.append(labels, [1] * 3), identities + identities[1:4])
    assert np.bincount(labels[rows]).tolist() == [0, 0, FEWEST_IMAGES, 64, 65, 68, 64, 64]


def test_an_outlier_gets_no_direction():
    torch.manual_seed(0)
    images, labels = torch.randn(40, 64), torch.arange(40) % 2
    images[0] *= 30
    gaussians = ClassGaussians.of(images, images, images[:, :0], labels, 2, 1)
    basis = torch.linalg.qr(gaussians.inputs[2:].float().T).Q
    assert (images[0] @ basis).norm() < 0.8 * images[0].norm()


def test_a_patch_that_few_images_have_is_not_stored():
    torch.manual_seed(0)
    patches = torch.randn(40, 8, 16)
    patches[:4] = 20 + 0.1 * patches[:4]
    typical = typical_patches(patches)
    assert 0 < len(typical) < 10 and typical.max() < 5


def test_the_last_stage_gives_the_towers_embeddings(january, monkeypatch):
    monkeypatch.setattr(towers, "PATCH_STRIDE", 1)
    stepper = Stepper(january.path.parents[1] / "tiny.toml", method="lora").in_second_task()
    model, images = stepper.model, next(stepper.batches).images
    with model.adapters.merged():
        torch.testing.assert_close(
            model.embed_last_inputs(model.last_inputs(images)), model.embed_images(images)
        )
        inputs, patches = model.last_inputs(images[:1]), model.last_patches(images[:1])[0]
        regathered = model.backbone.regathered(inputs, patches, torch.ones(1, len(patches)))
        torch.testing.assert_close(regathered[:, 32:], inputs[:, 32:])

"""Dropping, renaming and merging classes, and the runs that follow."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import picca_engine
from picca_engine.contract.breakdown import read_breakdown
from picca_engine.contract.new_run import plan_edits
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError
from picca_engine.training.dropping import _drop_from_gaussian
from tests.formats.samples import SMALL, unpack, write_inputs
from tests.models.test_none_of_these import answered, drawn, fitted
from tests.resume.streams import choosing
from tests.support.commands import completed
from tests.support.engine import new_run, resume, train
from tests.support.screens import opened
from tests.support.tiny import write_digit_task

MONTHS = {"may": (0, 1, 2), "june": (2, 3, 4, 5), "july": (6,)}
EDITS = (
    "--drop",
    "Zero",
    "--drop",
    "six",
    "--rename",
    "one=uno",
    "--rename",
    "three=four",
    "--rename",
    "five=two",
)
NAMES = {"one": "uno", "three": "four", "five": "two"}


def write_months(folder, months, more=""):
    for name, digits in months.items():
        write_digit_task(folder / name, digits, train=20, test=10)
    tasks = "".join(f"[[benchmark.tasks]]\nname = '{name}'\npath = '{name}'\n" for name in months)
    (file := folder / f"until-{name}.toml").write_text(tasks + more)
    return file


def edited(parent, drops=(), renames=()):
    run = plan_edits(parent, drops, renames, parent.path.parent).create(parent.path.parent)
    assert resume(run) == 0, run.summary()["message"]
    return run


def listed(run):
    return {line["class"]: line for line in completed("classes", run.path, "--json", cwd=run.path).lines}


def carried(run):
    return safetensors.torch.load_file(max(run.checkpoints.glob("carried-*")))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("classes")).parent


@pytest.fixture(scope="module")
def parent(home):
    profile = write_months(home, MONTHS, "[model]\nname = 'local-dir:model'")
    return train(profile, *SMALL, *choosing("picca", profile), "train.steps=4")


@pytest.fixture(scope="module")
def run(home, parent):
    gates = ("--require", "class.four.change>=0", "--require", "forgetting<=100")
    result = completed("classes", parent.name, *EDITS, "--name", "edited", *gates, cwd=home)
    assert result.code == 0, result.err
    assert "'three' is merged into 'four'" in result.err
    return RunFolder(home / "logs/edited")


@pytest.fixture(scope="module")
def photos(home, parent):
    return sorted(
        [*home.glob("may/test/*/*.png"), *home.glob("june/test/*/*.png"), *home.glob("data/rest/test/*/*")]
    )


def assert_interfaces_agree(run, photos):
    model, folder = picca_engine.load_model(run.path), run.path / "export"
    wanted = model.predict(photos)
    record = picca_engine.export(run.path, folder, onnx=True)
    exec(record["onnx"]["lines"], card := {"folder": str(folder)})
    printed = completed("predict", run.path, *photos, "--json", cwd=run.path).lines
    for answers in (
        [(line["label"], line["confidence"]) for line in printed],
        picca_engine.load_checkpoint(folder).predict(photos),
        card["predict"](photos),
    ):
        assert answers == [(label, pytest.approx(confidence, abs=0.2)) for label, confidence in wanted]
    assert (record["classes"], record["reindex_images"]) == (model.classes, False)
    return model


def test_every_interface_agrees_with_the_scores_after_a_drop_a_rename_and_a_merge(home, run, photos):
    model = assert_interfaces_agree(run, photos)
    assert model.classes == ["uno", "two", "four"]
    assert not any(
        "zero" in file.read_text().replace("zero-shot", "") for file in run.path.glob("export/*.md")
    )
    for task, score in zip(("may", "june"), run.summary()["matrix"][-1], strict=False):
        files = [file for file in home.glob(f"{task}/test/*/*.png") if file.parent.name != "zero"]
        answers = [model.classes[best] for best in model.classify(files).argmax(dim=1)]
        hits = [
            answer == NAMES.get(file.parent.name, file.parent.name)
            for answer, file in zip(answers, files, strict=True)
        ]
        assert score == pytest.approx(100 * sum(hits) / len(hits))
    rows = {name: (line["tasks"], line["images"]) for name, line in listed(run).items()}
    assert rows == {"uno": (["may"], 10), "two": (["may", "june"], 30), "four": (["june"], 20)}


def test_a_rename_changes_only_the_name_and_a_merge_adds_up_the_scores(parent, photos):
    before = picca_engine.load_model(parent.path)
    after = picca_engine.load_model(
        edited(parent, renames=["zero=one", "one=zero", "two=a\\=b", "four=Three"]).path
    )
    assert after.classes == ["zero", "a=b", "one", "five", "three", "six"]
    for template in (None, "a {}"):
        scores = before.classify(photos, template=template)
        scores[:, 4] += scores[:, 5]
        torch.testing.assert_close(after.classify(photos, template=template), scores[:, [0, 1, 2, 3, 4, 6]])
    refusals = [[label is None for label, _ in model.predict(photos)] for model in (before, after)]
    assert refusals[0] == refusals[1] and any(refusals[0])


def test_a_dropped_class_leaves_no_row_no_prompt_and_no_trace_in_its_tasks_centre(parent, run):
    before, after = carried(parent), carried(run)
    assert (
        after["head.means"].equal(before["head.means"][[0, 1, 3, 4, 5, 6]])
        and len(after["head.centres"]) == 2
    )
    torch.testing.assert_close(after["head.centres"][0], after["head.means"][:2].mean(dim=0))
    assert (
        after["stand_in.0.inputs"].equal(
            before["stand_in.0.inputs"][torch.arange(len(before["stand_in.0.inputs"])) != 2]
        )
        and "stand_in.2.inputs" not in after
    )
    prompts = json.loads(after["method.prompts"].numpy().tobytes())
    assert prompts == [f"a photo of a {name}." for name in ("one", "two", "five", "four", "three")]
    assert torch.linalg.matrix_rank(after["method.boundary.tv"], rtol=1e-5) == len(prompts)
    assert {path.name for path in run.checkpoints.iterdir() if path.is_dir()} == {"after-task-003", "images"}


def test_earlier_rows_are_counted_again_and_diff_compares_with_the_parent(home, parent, run):
    figures = read_breakdown(parent, 0).sets["may"]
    summary = run.summary()
    assert summary["matrix"][0][0] == 5 * sum(counts.hits for counts in figures.classes[:2])
    assert summary["further"]["without_head"]["matrix"][0][0] == 5 * sum(figures.merged_by_class[:2])
    assert summary["before"][1] == parent.summary()["matrix"][-1][1] < summary["matrix"][-1][1]
    assert None not in (summary["metrics"]["forgetting"], summary["estimated"]["forgetting"])
    (diff,) = completed("diff", run.path, "--json", cwd=home).lines
    june = diff["tasks"]["june"]
    assert (june["before"], june["after"]) == (summary["before"][1], summary["matrix"][-1][1])
    assert (summary["unscored"], summary["no_accuracy"]) == ([], ["july"])
    assert completed("diff", run.path, "--since", "may", cwd=home).code == 0


async def test_the_dashboard_and_the_report_show_a_run_that_took_no_step(home, run):
    async with opened(run, logs=home / "logs") as user:
        assert "finished" in await user.look()
        for page in "2345":
            await user.press(page)
            await user.look()
    assert completed("report", run.path, "--to", "report", cwd=home).code == 0


def test_a_later_month_follows_the_edits(home, run):
    folder = write_digit_task(home / "august", (0, 1, 3, 7), train=40, test=10)
    shutil.copytree(folder / "train/one", folder / "train/uno")
    for file in folder.glob("train/*/*.png"):
        if int(file.stem) < 30 or int(file.stem) % 2 == (file.parent.name == "uno"):
            file.unlink()
    (profile := home / "august.toml").write_text("[[benchmark.tasks]]\nname = 'august'\npath = 'august'\n")
    gates = (
        "--require",
        "forgetting<=100",
        "--require",
        "worst_class_forgetting<=100",
        "--require",
        "class.uno>=0",
    )
    result = completed("batch", profile, "--from", run.path, "--name", "later", *gates, cwd=home)
    assert result.code == 0, result.err
    assert "'zero' was dropped" in result.err and "'one' is read as 'uno'" in result.err
    later = RunFolder(home / "logs/later")
    assert later.summary()["before"][:2] == run.summary()["matrix"][-1][:2]
    assert picca_engine.load_model(later.path).classes == ["uno", "two", "four", "seven"]
    assert b"uno" not in carried(later)["method.prompts"].numpy().tobytes()
    assert completed("resume", later.path, "--require", "last>=0", cwd=home).code == 0

    profile.write_text(profile.read_text() + "classes = ['zero', 'seven']")
    assert "zero" in picca_engine.load_model(train(profile, parent=run.path).path).classes


def test_it_needs_no_image_and_then_lists_estimates(home, parent, run):
    try:
        for task in MONTHS:
            (home / task).rename(home / f"{task}-gone")
        gate = "estimated.worst_class_forgetting<0"
        result = completed("classes", parent.name, *EDITS, "--name", "blind", "--require", gate, cwd=home)
        blind = RunFolder(home / "logs/blind")
        renamed = edited(parent, renames=["one=uno"])
    finally:
        for task in MONTHS:
            (home / f"{task}-gone").rename(home / task)
    assert result.code == 3 and "at its best" in result.err
    assert blind.summary()["matrix"][-1] == [None] * 3
    assert blind.summary()["estimated"] == run.summary()["estimated"]
    measured = listed(run)
    for name, line in listed(blind).items():
        assert (
            line["score"] is None
            and line["estimated"]["low"] <= measured[name]["score"] <= line["estimated"]["high"]
        )
    assert "≈" in completed("classes", "blind", cwd=home).out
    assert renamed.summary()["matrix"] == parent.summary()["matrix"]
    with pytest.raises(InputError, match="--force"):
        plan_edits(blind, ["uno"], [], home)


def test_a_run_of_an_earlier_release_is_edited_served_and_continued(home):
    stored = RunFolder(unpack(Path(__file__).parents[1] / "formats/e756f79/finished", home))
    with pytest.raises(InputError, match="low would keep only 'two', which under mtil"):
        plan_edits(stored, ["zero", "one"], [], home)
    shutil.rmtree(home / "data/low/test/zero")
    shutil.rmtree(home / "data/low/train/zero")
    run = edited(stored, ["zero"], ["one=uno", "three=four"])
    model = assert_interfaces_agree(run, sorted(home.glob("data/*/test/*/9.png")))
    assert sorted(model.classes) == ["five", "four", "two", "uno"] and run.summary()["unscored"] == []
    gates = ("--require", "scored.forgetting<=100", "--require", "class.four>=0")
    result = completed("batch", "later.toml", "--from", run.path, "--json", *gates, cwd=home)
    assert result.code == 0 and "unnoticed" not in result.err, result.err
    assert result.lines[0]["before"][:2] == run.summary()["matrix"][-1]


@pytest.mark.parametrize("method", ["lada", "rail"])
def test_other_heads_keep_the_remaining_classes_answers(method, home, parent, photos):
    settings = (*SMALL[:2], "model.pretrained=own", *choosing(method, home / "x"), "train.steps=1")
    first = train(home / "until-july.toml", *settings)
    run, labels = edited(first, ["zero", "three"]), ["one", "two", "four", "five", "six"]
    scores = [picca_engine.load_model(each.path).classify(photos, labels) for each in (first, run)]
    torch.testing.assert_close(*scores)
    assert train(write_months(home, {"autumn": (8, 9)}), parent=run.path).summary()["unscored"] == []


@pytest.mark.parametrize("kept", [(0, 1, 2, 3, 4), (0, 1), (0,)])
def test_the_remaining_classes_are_not_refused_more_after_a_drop(kept):
    torch.manual_seed(0)
    means = torch.randn(6, 48) * torch.tensor([0.5, 0.5, 1, 1, 1, 3])[:, None] + torch.randn(48)
    fit, (features, _) = fitted([drawn(means, [200] * 6)]), drawn(means[list(kept)], [1000] * len(kept))
    before = answered(fit, features).is_refused.numpy().mean()
    _drop_from_gaussian(fit, torch.isin(torch.arange(6), torch.tensor(kept)))
    assert answered(fit, features).is_refused.numpy().mean() <= before + 0.01
    assert answered(fit, drawn(means[5:], [100])[0]).is_refused.all()


@pytest.mark.parametrize(
    ("drops", "renames", "message"),
    [
        (["thre"], [], "--drop thre: the run has no class named 'thre'; did you mean three"),
        ([], ["one=a=b"], "--rename one=a=b: write OLD=NEW.* backslash"),
        ([], ["one= "], "write OLD=NEW"),
        ([], ["one=one"], "its name already"),
        ([], ["one=a\nb"], "control character"),
        (["one"], ["ONE=uno"], "'one' is changed twice"),
        (["zero", "one", "two", "three", "four"], ["five=six"], "leaves only 'six'"),
    ],
)
def test_bad_edits_are_refused(parent, drops, renames, message):
    with pytest.raises(InputError, match=message):
        plan_edits(parent, drops, renames, parent.path.parent)


def test_bad_commands_leave_no_run(home, parent, run):
    waiting = new_run(home / "until-july.toml")
    runs = set(home.glob("logs/*"))
    for words, message in (
        ((waiting.name,), "only a finished run"),
        ((parent.name, "--name", "new"), "add --drop or --rename"),
        ((parent.name, "--drop", "one", "--name", run.name), "exists; choose another --name"),
        ((parent.name, "--drop", "one", "--require", "class.one>=0"), "no class named one"),
    ):
        result = completed("classes", *words, cwd=home)
        assert result.code == 2 and message in result.err
    assert set(home.glob("logs/*")) == runs

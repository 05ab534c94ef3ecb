"""What a run scores is what its users are served, and an export is whole or refused."""

import json
import random
import shutil
from functools import cache

import pytest
from torch.testing import assert_close

import picca_engine
from picca_engine.contract.requirements import figures_of
from picca_engine.errors import InputError
from picca_engine.jobs.predict import main as predict
from picca_engine.stored import read_json
from tests.support.engine import new_run, resume, train
from tests.support.libraries import KINDS, write_model
from tests.support.tiny import write_digit_task, write_tiny_profile

HEAD = ("head.name=ridge", "head.features=256", "head.ridge=0.001")
# `again` has the classes of `low`, and the held-out `other` those of `mid`.
SETS = {"low": (0, 1, 2), "mid": (3, 4, 5), "again": (0, 1, 2), "other": (3, 4, 5), "rest": (8, 9)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def exported(folder):
    """A run and its export, which tests must not change."""
    entries = [
        {"name": name, "path": str(write_digit_task(folder / name, digits, 8 + place, 12))}
        for place, (name, digits) in enumerate(SETS.items())
    ]
    entries[1]["templates"] = entries[3]["templates"] = ["the digit {}", "{}"]
    entries[4]["templates"] = ["{} by hand"]
    benchmark = {"protocol": "mtil", "tasks": entries[:3], "holdout": entries[3:]}
    model = write_model(KINDS[0], folder / "base")
    tables = {
        "model": model,
        "benchmark": benchmark,
        "method": {"name": "lora"},
        "monitor": {"enabled": False},
    }
    profile = write_tiny_profile(folder, (), **tables)

    @cache
    def make(*overrides):
        run = train(profile, *overrides)
        picca_engine.export(run.path, folder / f"export-{run.name}")
        return run, folder / f"export-{run.name}"

    return make


def accuracy(picks, files):
    return 100 * sum(pick == file.parent.name for pick, file in zip(picks, files, strict=True)) / len(files)


@pytest.mark.parametrize("head", [(), HEAD])
def test_summary_predict_load_model_and_load_checkpoint_agree(head, exported, folder, capsys):
    run, export = exported(*head)
    figures = figures_of(run.summary())
    models = picca_engine.load_model(run.path), picca_engine.load_checkpoint(export)
    assert models[0].classes == models[1].classes != []
    for name in SETS:
        files = sorted(folder.glob(f"{name}/test/*/*.png"))
        labels = sorted({file.parent.name for file in files})
        scores = [model.classify(files, labels) for model in models]
        assert_close(*scores, atol=1e-4, rtol=0)
        assert_close(*(model.untrained.classify(files, labels) for model in models), atol=1e-4, rtol=0)
        capsys.readouterr()
        predict(str(run.path), list(map(str, files)), labels, None, 1, None, "cpu", as_json=True)
        served = [[json.loads(line)["after"][0]["label"] for line in capsys.readouterr().out.splitlines()]]
        served += [[labels[pick] for pick in own.argmax(dim=1)] for own in scores]
        scored = figures.get(f"task.{name}", figures.get(f"holdout.{name}"))
        assert [accuracy(picks, files) for picks in served] == pytest.approx([scored] * 3), name
    if head:
        assert figures["holdout"] > figures["holdout_without_head"]
        assert figures["holdout_without_head"] == figures_of(exported()[0].summary())["holdout"]


def test_under_xtail_all_classes_are_served_as_they_were_scored(exported, folder):
    tasks = ", ".join(f"{{name='{name}', path='{folder / name}'}}" for name in ("low", "mid"))
    run, export = exported(*HEAD, "benchmark.protocol=xtail", f"benchmark.tasks=[{tasks}]")
    model, files = picca_engine.load_checkpoint(export), sorted(folder.glob("low/test/*/*.png"))
    picks = [model.classes[pick] for pick in model.classify(files, model.classes).argmax(dim=1)]
    assert accuracy(picks, files) == pytest.approx(run.summary()["matrix"][-1][0])


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_knows_its_base_model_and_no_local_path(kind, run_of, photos, tmp_path):
    run = run_of(kind)
    picca_engine.export(run.path, tmp_path)
    ours, theirs = (
        picca_engine.load_checkpoint(tmp_path).untrained,
        picca_engine.load_model(run.path).untrained,
    )
    assert_close(ours.embed_images(photos), theirs.embed_images(photos))
    assert_close(ours.embed_texts("a seven"), theirs.embed_texts("a seven"))
    home = str(run.path.parent.parent).encode()
    assert not [file.name for file in tmp_path.rglob("*.*") if home in file.read_bytes()]


def test_the_files_that_settings_name_lose_their_folders(exported, folder, tmp_path):
    weights = shutil.copy(folder / "base/open_clip_model.safetensors", tmp_path / "my weights.safetensors")
    (tmp_path / "names.txt").write_text("ant\nbee\ncat\n")
    method = ("method.name=lwf-anchors", f"method.anchors={tmp_path / 'names.txt'}", "train.steps=1")
    _, export = exported(f"model.pretrained={weights}", *method)
    record = read_json(export / "export.json")
    assert (record["base"]["pretrained"], record["settings"]["method"]["anchors"]) == (
        weights.name,
        "names.txt",
    )
    assert str(tmp_path.parent) not in (export / "README.md").read_text() + json.dumps(record)


def answer(export, files):
    model = picca_engine.load_checkpoint(export)
    return model.classify(files, model.classes)


@pytest.mark.parametrize("harm", ["zeroed", "cut", "swapped", "deleted"])
def test_each_damaged_file_of_an_export_is_named_or_harmless(harm, exported, folder, tmp_path):
    (_, export), (_, other) = exported(*HEAD), exported(*HEAD, "train.seed=1")
    files, draws = sorted(folder.glob("low/test/*/*.png")), random.Random(0)
    whole, refused = answer(export, files), set()
    for name in sorted(file.relative_to(export) for file in export.rglob("*") if file.is_file()):
        copy = shutil.copytree(export, tmp_path / "copy", dirs_exist_ok=True)
        content = (copy / name).read_bytes()
        at = draws.randrange(len(content) // 2, len(content) - 10)
        while not any(content[at : at + 10]):
            at -= 10
        harmed = {"zeroed": content[:at] + bytes(10) + content[at + 10 :], "cut": content[:at]}
        (copy / name).write_bytes(harmed.get(harm) or (other / name).read_bytes())
        if harm == "deleted":
            (copy / name).unlink()
        try:
            assert answer(copy, files).equal(whole), name
        except InputError as error:
            assert str(copy / name) in str(error)
            refused.add(name.name)
    assert {"export.json", "head.safetensors", "open_clip_model.safetensors"} <= refused


def test_a_profile_that_names_a_damaged_export_is_refused(exported, folder, tmp_path):
    copy = shutil.copytree(exported()[1], tmp_path / "copy")
    shutil.copy(folder / "base/open_clip_model.safetensors", copy)
    for named in (f"model.name=local-dir:{copy}", f"model.pretrained={copy / 'open_clip_model.safetensors'}"):
        run = new_run(folder / "tiny.toml", named, logs=tmp_path / "logs")
        assert resume(run) == 2
        assert f"{copy / 'open_clip_model.safetensors'}: it is damaged" in run.summary()["message"]


def test_an_export_without_hashes_or_sets_opens_with_its_head(exported, folder, tmp_path):
    """As the first release wrote them."""
    export, files = exported(*HEAD)[1], sorted(folder.glob("low/test/*/*.png"))
    copy, record = shutil.copytree(export, tmp_path / "copy"), read_json(export / "export.json")
    earlier = {key: value for key, value in record.items() if key not in ("sha256", "sets", "verdicts")}
    (copy / "export.json").write_text(json.dumps(earlier))
    old, new = map(picca_engine.load_checkpoint, (copy, export))
    assert old.classes == new.classes
    assert old.classify(files, ["zero", "one"]).equal(new.classify(files, ["zero", "one"]))

"""What an earlier release stored must open, resume, continue and export in this one."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import picca_engine
from picca_engine.contract.run_folder import RunFolder
from picca_engine.methods.picca.issuing import load_certificate
from tests.formats.samples import unpack, write_inputs
from tests.support.engine import adapter_of, new_run, resume, train
from tests.support.tiny import write_digit_task

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(file.parent for file in HERE.glob("*/finished")), ids=lambda path: path.name)
def release(request, tmp_path):
    write_inputs(tmp_path)
    return request.param


@pytest.fixture
def samples(release, tmp_path):
    return [RunFolder(unpack(release / name, tmp_path)) for name in ("finished", "stopped")]


def test_a_finished_run_opens_whole(samples, tmp_path):
    finished, _ = samples
    stored, run = json.loads(finished.summary_file.read_text()), picca_engine.read_run(finished.path)
    del stored["run_dir"], stored["format"]
    assert {key: run.summary[key] for key in stored} == stored
    assert len(list(run.events("step"))) == 6
    certificate = load_certificate(str(finished.checkpoints / "after-task-002" / "certificate.safetensors"))
    assert certificate.tensors()["vv"].shape == (32, 32)
    model, photo = picca_engine.load_model(run), [tmp_path / "data" / "low" / "test" / "one" / "9.png"]
    assert not torch.allclose(model.embed_images(photo), model.untrained.embed_images(photo), atol=1e-3)


def test_a_run_loads_its_model_as_its_release_did_and_so_do_its_children(release, samples, tmp_path):
    child = new_run(tmp_path / "later.toml", parent=samples[0].path)
    assert {run.profile().model.strict for run in (*samples, child)} == {release.name != "1"}


def test_a_stopped_run_ends_where_the_finished_one_did(samples):
    """Up to rounding, as they were made on another machine."""
    finished, stopped = samples
    assert resume(stopped) == 0, stopped.summary()["message"]
    torch.testing.assert_close(adapter_of(stopped), adapter_of(finished), atol=2e-3, rtol=0)


def test_a_finished_run_continues(samples, tmp_path):
    finished, _ = samples
    write_digit_task(tmp_path / "high", (6, 7))
    (tmp_path / "later.toml").write_text("[[benchmark.tasks]]\nname = 'high'\npath = 'high'")
    later = train(tmp_path / "later.toml", parent=finished.path).summary()
    assert (later["tasks"], later["unscored"]) == (["low", "mid", "high"], [])
    assert later["before"][:2] == finished.summary()["matrix"][-1]


def test_a_finished_run_continues_as_one_served_model(samples, tmp_path):
    finished, _ = samples
    write_digit_task(tmp_path / "high", (1, 7))
    (tmp_path / "later.toml").write_text("[[benchmark.tasks]]\nname = 'high'\npath = 'high'")
    later = train(tmp_path / "later.toml", "benchmark.protocol=incremental", parent=finished.path)
    model, photos = picca_engine.load_model(later.path), sorted(tmp_path.glob("data/low/test/*/*.png"))
    answers = [model.classes[best] for best in model.classify(photos).argmax(dim=1)]
    hits = sum(answer == photo.parent.name for answer, photo in zip(answers, photos, strict=True))
    assert later.summary()["matrix"][2][0] == pytest.approx(100 * hits / len(photos))
    assert model.classes.count("one") == 1


def test_a_finished_run_exports_what_its_release_did(release, samples, tmp_path):
    finished, _ = samples
    stored = unpack(release / "export", tmp_path)
    picca_engine.export(finished.path, tmp_path / "again")
    names = [file.relative_to(stored) for file in stored.rglob("*.safetensors")]
    assert len(names) == 5
    for name in names:
        now, then = (safetensors.torch.load_file(folder / name) for folder in (tmp_path / "again", stored))
        torch.testing.assert_close({key: now[key] for key in then}, then)


def test_a_stored_export_opens_as_the_runs_model(release, samples, tmp_path):
    finished, _ = samples
    exported = picca_engine.load_checkpoint(str(unpack(release / "export", tmp_path)))
    photos = sorted((tmp_path / "data" / "low" / "test" / "one").iterdir())
    wanted = picca_engine.load_model(finished.path).embed_images(photos)
    torch.testing.assert_close(exported.embed_images(photos), wanted, atol=1e-4, rtol=0)

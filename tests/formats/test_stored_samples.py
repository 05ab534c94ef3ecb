"""What an earlier release stored must open, resume and continue in this one."""

import json
from pathlib import Path

import pytest
import torch

import picca_engine
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.stored import FORMAT
from picca_engine.methods.certificate_file import load_certificate
from tests.formats.samples import HOME, copy_moving_paths, write_inputs
from tests.support.engine import adapter_of, resume, train
from tests.support.steps import distance
from tests.support.tiny import write_digit_task

HERE = Path(__file__).parent


@pytest.fixture(params=range(1, FORMAT + 1))
def samples(request, tmp_path):
    write_inputs(tmp_path)
    return [
        RunFolder(copy_moving_paths(HERE / str(request.param) / name, tmp_path / name, HOME, tmp_path))
        for name in ("finished", "stopped")
    ]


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


def test_a_stopped_run_ends_where_the_finished_one_did(samples):
    """Up to rounding, as they were made on another machine."""
    finished, stopped = samples
    assert resume(stopped) == 0, stopped.summary()["message"]
    found, wanted = (
        torch.cat([tensor.flatten() for name, tensor in sorted(adapter_of(run).items()) if "kept_up" in name])
        for run in (stopped, finished)
    )
    assert distance(found, wanted) < 0.1


def test_a_finished_run_continues(samples, tmp_path):
    finished, _ = samples
    write_digit_task(tmp_path / "high", (6, 7))
    (tmp_path / "later.toml").write_text("[[benchmark.tasks]]\nname = 'high'\npath = 'high'")
    later = train(tmp_path / "later.toml", parent=finished.path).summary()
    assert (later["tasks"], later["unscored"]) == (["low", "mid", "high"], [])
    assert later["before"][:2] == finished.summary()["matrix"][-1]

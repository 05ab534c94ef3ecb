"""A setting that a release stored is reported as stored, also where it can no longer be honoured."""

import json
from pathlib import Path

import pytest

import picca_engine
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError
from tests.formats.samples import unpack, write_inputs
from tests.support.commands import completed
from tests.support.engine import new_run, resume, train
from tests.support.tiny import write_digit_task

FIRST_RELEASE = Path(__file__).parent / "1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("averaged")).parent


@pytest.fixture(scope="module")
def averaged(folder):
    runs = {name: RunFolder(unpack(FIRST_RELEASE / name, folder)) for name in ("finished", "stopped")}
    for run in runs.values():
        run.profile_file.write_text(run.profile_text().replace("averaging = false", "averaging = true"))
    return runs


def test_resuming_is_refused_by_the_settings_name_and_the_run_still_serves(averaged, folder):
    run = averaged["stopped"]
    result = completed("resume", run.path, "--set", "train.workers=0", cwd=folder)
    assert result.code == 2 and "method.averaging = true" in result.err
    assert run.state().status == "stopped"
    assert picca_engine.read_run(run.path).profile["method"]["averaging"] is True
    assert resume(run) == 2 and "method.averaging = true" in run.summary()["message"]
    assert picca_engine.load_model(run.path).classes == ["one", "two", "zero"]


def test_a_run_and_its_export_report_it(averaged, folder):
    run = picca_engine.read_run(averaged["finished"].path)
    assert run.profile["method"].get("averaging") is True
    picca_engine.export(run, folder / "export")
    assert json.loads((folder / "export/export.json").read_text())["settings"]["method"]["averaging"] is True


def test_a_continuation_says_what_changes(averaged, folder):
    write_digit_task(folder / "high", (6, 7))
    (folder / "later.toml").write_text("train.steps = 1\n[[benchmark.tasks]]\nname = 'high'\npath = 'high'")
    later = train(folder / "later.toml", "monitor.enabled=false", parent=averaged["finished"].path)
    assert any("method.averaging = true" in notice.message for notice in later.state().notices)
    assert "averaging" not in picca_engine.read_run(later.path).profile["method"]


def test_the_stored_profile_starts_no_run_without_it(averaged, tmp_path):
    with pytest.raises(InputError, match=r"method\.averaging = true"):
        new_run(averaged["finished"].profile_file, logs=tmp_path)

"""A profile that names no protocol, in new runs and beside stored ones."""

import pytest

from picca_engine.contract.new_run import create_run, plan_run
from picca_engine.settings.loading import shipped_profiles, stated_keys
from picca_tui.headless.lineup import line_up, ready_folder
from tests.support.recorded import record_run, write_profile

MTIL = ["benchmark.protocol=mtil"]


def test_a_new_run_scores_the_served_model_and_stores_that(tmp_path):
    run = create_run(write_profile(tmp_path), [], tmp_path / "logs")
    assert (run.profile().benchmark.protocol, run.profile().head.name) == ("incremental", "gaussian")
    assert "benchmark.protocol" in stated_keys(run.profile_file)


def test_the_same_command_resumes_a_stored_run_under_its_protocol(tmp_path):
    profile, logs = write_profile(tmp_path), tmp_path / "logs"
    record_run(profile, logs, MTIL, status="stopped", name="exp")
    (entry,) = line_up([plan_run(profile, [], logs, name="exp")], logs, resume=True)
    assert ready_folder(entry, logs).profile().benchmark.protocol == "mtil"


def test_a_continued_run_keeps_its_parents_protocol(tmp_path):
    parent = record_run(write_profile(tmp_path), tmp_path / "logs", MTIL)
    later = write_profile(tmp_path, "[[benchmark.tasks]]\nname = 'd'\n")
    child = create_run(later, [], tmp_path / "logs", parent=parent.path)
    assert child.profile().benchmark.protocol == "mtil"


@pytest.mark.parametrize("name", shipped_profiles())
def test_a_shipped_profile_states_its_protocol(name):
    assert "benchmark.protocol" in stated_keys(name)

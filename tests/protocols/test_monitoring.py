"""Monitoring never ends a run."""

import shutil

import pytest

from picca_engine.evaluation.live import LiveSamples
from tests.support.engine import train
from tests.support.tiny import write_tiny_profile


@pytest.fixture
def profile(tmp_path):
    return write_tiny_profile(tmp_path, ("low",), method={"name": "lora"}, monitor={"every": 2})


def test_a_held_out_set_of_one_class_has_no_score_and_is_no_probe(profile, tmp_path):
    for split in ("train", "test"):
        shutil.rmtree(tmp_path / "data/rest" / split / "nine")
    run = train(profile)
    assert run.summary()["holdout"] == {"rest": {"before": None, "after": None}}
    assert run.summary()["drift"] == train(profile, "benchmark.holdout=[]").summary()["drift"] is not None
    assert "rest has one class" in run.state().notices[-1].message


@pytest.mark.parametrize("part", ["set_probe", "fill_caches", "evaluate", "within", "drift"])
def test_a_fault_of_the_monitor_is_told_once_and_changes_no_score(part, profile, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("out of memory")

    whole = train(profile).summary()
    monkeypatch.setattr(LiveSamples, part, broken)
    run = train(profile)
    assert run.summary()["metrics"] == whole["metrics"]
    assert ["out of memory" in notice.message for notice in run.state().notices] == [True]

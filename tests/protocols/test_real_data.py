"""Short runs of `bridge` on real photographs."""

import shutil
from pathlib import Path

import pytest
import tomli_w

from picca_engine.settings.loading import find_profile
from tests.support.datasets import write_text
from tests.support.engine import train

TASKS = {
    "mtil": {"name": "eurosat", "classes": ["Forest", "River"]},
    "xtail": {"name": "dtd", "classes": ["banded", "bubbly", "bumpy", "cobwebbed"], "parts": 2},
    "retrieval": {"name": "ucm"},
    "concepts": {"name": "sugarcrepe-add-att"},
}


@pytest.mark.parametrize("protocol", TASKS)
def test_training_beats_zero_shot_on_the_task_just_trained(tmp_path, real_data, protocol):
    profile = {
        "model": {"name": "bridge"},
        "method": {"name": "lora"},
        "train": {"steps": 6, "batch_size": 12},
        "monitor": {"enabled": False, "probe_pairs": 8, "samples": 8},
        "benchmark": {"protocol": protocol, "root": str(real_data), "tasks": [TASKS[protocol]]},
    }
    summary = train(write_text(tmp_path / "real.toml", tomli_w.dumps(profile))).summary()
    for task, before in enumerate(summary["zero_shot"]):
        assert summary["matrix"][task][task] > before


def test_the_default_learns_each_task_and_forgets_less_than_lora(tmp_path):
    """On the demo, whose images come with its libraries. The merged model shows it, as no head helps that."""
    shorter = ("benchmark.shots=8", "benchmark.protocol=incremental", "train.steps=20", "train.batch_size=16")
    demo = shutil.copy(find_profile("demo"), tmp_path)
    default, lora = (
        train(Path(demo), *shorter, "monitor.enabled=false", *method).summary()
        for method in ([], ["method.name=lora"])
    )
    assert default["method"] == "picca"
    merged = default["further"]["without_head"]["matrix"]
    for task, before in enumerate(default["zero_shot"]):
        assert min(default["matrix"][task][task], merged[task][task]) > before + 10
    forgetting = (default["metrics"][key] for key in ("forgetting", "forgetting_without_head"))
    assert max(forgetting) < lora["metrics"]["forgetting"] / 2
    held_out = default["holdout_without_head"]["demo-photos"]
    assert held_out["after"] - held_out["before"] > lora["metrics"]["holdout_change"] + 10

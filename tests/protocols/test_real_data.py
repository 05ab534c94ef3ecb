"""Short runs of `bridge` on real photographs."""

import pytest
import tomli_w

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

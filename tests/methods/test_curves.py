"""Each method's losses over a short run. A change to one is a change of results, and must be meant.

To store them anew: python -m tests.methods.test_curves
"""

import json
import tempfile
from pathlib import Path

import pytest

import picca_engine
from tests.support.engine import train
from tests.support.steps import TRAINED_METHODS, quickly
from tests.support.tiny import write_tiny_profile

STORED = Path(__file__).with_name("curves.json")
SETTINGS = ("train.steps=3", "monitor.enabled=false")


def curves(method, folder):
    profile = write_tiny_profile(folder, ("low", "mid"))
    run, found = train(profile, *quickly(profile, method), *SETTINGS), {}
    for step in picca_engine.read_run(run.path).events("step"):
        for term, value in step["losses"].items():
            found.setdefault(f"{method} {term}", []).append(value)
    return found


@pytest.mark.parametrize("method", TRAINED_METHODS)
def test_the_stored_curves_are_reproduced(method, tmp_path):
    stored = {
        name: curve for name, curve in json.loads(STORED.read_text()).items() if name.split()[0] == method
    }
    assert curves(method, tmp_path) == {
        name: pytest.approx(curve, rel=2e-3, abs=1e-5) for name, curve in stored.items()
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        every = [one for method in TRAINED_METHODS for one in curves(method, Path(scratch, method)).items()]
    STORED.write_text("{\n" + ",\n".join(f' "{name}": {curve}' for name, curve in every) + "\n}\n")

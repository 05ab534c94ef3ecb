"""The stream that these tests train on, and what two runs of it must have in common."""

import json
from unittest import mock

from picca_engine.settings.methods import BUILT_IN_METHODS
from picca_engine.training.controls import Controls, StopSignal
from tests.support.engine import resume
from tests.support.tiny import DIGITS, write_tiny_profile

STEPS = 3


def write_stream(folder, tasks=("low", "mid", "high")):
    (folder / "anchors.txt").write_text("\n".join((*DIGITS, "cat", "dog", "ship", "tree", "lamp", "road")))
    return write_tiny_profile(folder, tasks, train={"steps": STEPS}, monitor={"every": 2})


def choosing(method, profile):
    """Overrides that keep a method small, and make its periodic work fall inside a task."""
    known = BUILT_IN_METHODS[method].settings.model_fields
    small = {"anchors": profile.parent / "anchors.txt", "perturbations": 2, "refresh_every": 2}
    small |= {"pairs_per_step": 8, "attack_steps": 2}
    if method == "gift":
        small |= {"replay": profile.parent / "data" / "rest"}
    if method == "zscl":
        small |= {"reference": profile.parent / "data" / "rest", "snapshots": 2}
    head = ["head.features=64"] if method == "rail" else []
    return [f"method.name={method}", *head, *(f"method.{key}={small[key]}" for key in small if key in known)]


def stop_after(steps, run):
    """The run, stopped after that many steps."""
    stop, due = StopSignal(), Controls.due

    def due_with_a_stop(controls):
        if controls.journal.state.step == steps:
            stop.set("the test asked")
        return due(controls)

    with mock.patch.object(Controls, "due", due_with_a_stop):
        assert resume(run, stop) == 130, summary(run)["message"]
    return run


def weights(run):
    """The bytes of the final adapter, the certificate, and all else that a later task would start from."""
    tasks = len(run.state().tasks)
    patterns = (
        f"after-task-{tasks:03d}/*.safetensors",
        f"carried-{tasks:03d}.*",
        f"task-{tasks:03d}-*.safetensors",
    )
    files = [file for pattern in patterns for file in run.checkpoints.glob(pattern)]
    assert len(files) >= len(patterns)
    return {file.name: file.read_bytes() for file in files}


def summary(run):
    return json.loads(run.summary_file.read_bytes()) | {"run_dir": None}


def events(run, kind):
    return [
        event for event in map(json.loads, run.events_file.read_bytes().splitlines()) if event["type"] == kind
    ]


def assert_same_run(run, reference):
    assert summary(run) == summary(reference)
    assert weights(run) == weights(reference)
    curves = [[(step["step"], step["losses"]) for step in events(one, "step")] for one in (run, reference)]
    assert curves[0] == curves[1]
    for kind in ("estimate", "drift"):
        steps = [event["step"] for event in events(run, kind)]
        assert steps == sorted(steps)
    assert not list(run.path.rglob("*.partial"))

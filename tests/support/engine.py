"""The real engine in this process, which spares each run the import of torch."""

from pathlib import Path

import safetensors.torch

from picca_engine.contract.checkpoints import task_folder
from picca_engine.contract.new_run import create_run
from picca_engine.process.engine import run_engine


def new_run(profile, *overrides, parent=None, logs=None, name=None):
    return create_run(profile, overrides, logs or Path(profile).parent / "logs", parent=parent, name=name)


def resume(run, stop=None):
    """Returns the exit code."""
    with run.liveness.held():
        run.withdraw()
        return run_engine(run, stop)


def train(profile, *overrides, parent=None, logs=None):
    """A finished run, by default in `logs` beside the profile."""
    run = new_run(profile, *overrides, parent=parent, logs=logs)
    assert resume(run) == 0, run.summary()["message"]
    return run


def adapter_of(run, after=None):
    folder = task_folder(run.checkpoints, after or len(run.state().tasks))
    return safetensors.torch.load_file(folder / "adapter.safetensors")

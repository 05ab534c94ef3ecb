"""A run's custom method runs only for a user who named it or has run that content."""

import shutil
import sys
from pathlib import Path

import pytest

from picca_engine.contract.method_code import MethodCode, admit_code
from picca_engine.contract.new_run import plan_run
from picca_engine.errors import InputError
from picca_engine.training.controls import StopSignal
from tests.support.commands import completed
from tests.support.datasets import write_text
from tests.support.engine import adapter_of, new_run, resume, train
from tests.support.tiny import write_digit_task, write_tiny_profile

METHOD = """
import os
from pathlib import Path

from picca_engine import Method
from tether_parts import WEIGHT

Path(os.environ["RAN"]).touch()


class Own(Method):
    def losses(self, batch):
        return {"task": batch.task_loss(batch.embed()) + WEIGHT * batch.embed_images().sum()}
"""


@pytest.fixture
def become(tmp_path, monkeypatch):
    """Changes the user. `ran` appears whenever the method's file is imported."""

    def change(user):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / user))
        monkeypatch.setattr(sys, "path", [path for path in sys.path if not path.startswith(str(tmp_path))])
        sys.modules.pop("tether_parts", None)
        (tmp_path / "ran").unlink(missing_ok=True)

    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    change("author")
    return change


@pytest.fixture
def profile(tmp_path, become):
    write_text(tmp_path / "code/own.py", METHOD)
    write_text(tmp_path / "code/tether_parts.py", "WEIGHT = 0.01")
    write_digit_task(tmp_path / "high", (6, 7))
    write_text(tmp_path / "later.toml", "[[benchmark.tasks]]\nname = 'high'\npath = 'high'")
    return write_tiny_profile(
        tmp_path, ("low",), method={"name": "code/own.py:Own"}, monitor={"enabled": False}
    )


def stopped(profile):
    run = new_run(profile, name="theirs")
    assert resume(run, StopSignal("a test")) == 130
    return run


def test_another_user_s_run_is_continued_only_with_trust_code(profile, become, picca, tmp_path):
    run = train(profile)
    become("colleague")
    for command in (("later.toml", "--from", run.path), (run.profile_file,)):
        result = picca("batch", *command)
        assert (result.code, "own.py" in result.err, "--trust-code" in result.err) == (2, True, True)
    assert not (tmp_path / "ran").exists()
    assert completed("batch", "later.toml", "--from", run.path, "--trust-code", cwd=tmp_path).code == 0
    assert plan_run("later.toml", parent=run.path).code.sources.keys() == {"own.py", "tether_parts.py"}
    become("third")
    with pytest.raises(InputError, match="--trust-code"):
        plan_run("later.toml", parent=run.path)


def test_another_user_s_run_is_resumed_only_with_trust_code(profile, become, picca, tmp_path):
    run = stopped(profile)
    become("colleague")
    result = picca("resume", "theirs")
    assert (result.code, "own.py" in result.err, "--trust-code" in result.err) == (2, True, True)
    assert resume(run) == 2
    assert not (tmp_path / "ran").exists()
    assert completed("resume", "theirs", "--trust-code", cwd=tmp_path).code == 0
    assert (tmp_path / "ran").exists()


def test_trust_covers_the_modules_that_the_file_imports(profile, become, tmp_path):
    become("colleague")
    plan_run(profile)
    become("author")
    write_text(tmp_path / "code/tether_parts.py", "WEIGHT = 0.02")
    run = stopped(profile)
    become("colleague")
    with pytest.raises(InputError, match=r"tether_parts\.py"):
        admit_code(run)


@pytest.mark.parametrize("fate", ["deleted", "edited"])
def test_a_run_goes_on_with_its_own_copy(fate, profile, become, tmp_path):
    whole, run = train(profile), stopped(profile)
    become("author")
    if fate == "deleted":
        shutil.rmtree(tmp_path / "code")
    else:
        write_text(tmp_path / "code/own.py", "raise ValueError")
    assert resume(run) == 0, run.summary()["message"]
    assert all(tensor.equal(adapter_of(whole)[name]) for name, tensor in adapter_of(run).items())
    assert any("keeps to its own copy" in one.message for one in run.state().notices) == (fate == "edited")


def test_a_damaged_copy_is_mended_from_the_file_or_refused_by_name(profile, tmp_path):
    run = stopped(profile)
    (run.path / "method/own.py").write_text("")
    admit_code(run)
    assert (run.path / "method/own.py").read_text() == METHOD
    (run.path / "method/own.py").write_text("")
    shutil.rmtree(tmp_path / "code")
    with pytest.raises(InputError, match=r"method/own\.py"):
        admit_code(run, trust=True)


def test_packages_beside_the_file_are_followed_and_nothing_else_is_taken(tmp_path):
    files = {
        "own.py": "import torch\ndef late():\n    from parts.losses import pull",
        "parts/__init__.py": "from . import base",
        "parts/base.py": "from ... import far",
        "parts/losses.py": "from .deep.terms import *",
        "parts/deep/terms.py": "import own",
    }
    for name, text in (files | {"notes.py": "", "parts/unused.py": ""}).items():
        write_text(tmp_path / name, text)
    assert MethodCode.read(Path(tmp_path, "own.py")).sources.keys() == files.keys()

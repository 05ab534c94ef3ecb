import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from picca_engine.errors import InputError
from picca_engine.host.cache_folder import SUFFIX, write_entry
from picca_tui.cli import COMMANDS
from picca_tui.commands.options import parse_seeds
from tests.support.recorded import record_run, write_profile


def imported_by(*arguments, cwd):
    command = [sys.executable, "-X", "importtime", "-m", "picca_tui", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    return ended.returncode, {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}


def test_help_imports_nothing_heavy(tmp_path):
    code, modules = imported_by("--help", cwd=tmp_path)
    assert (code, "typer" in modules) == (0, True)
    assert not modules & {"pydantic", "textual", "torch", "numpy"}


def test_a_bad_profile_is_refused_before_torch_is_imported(tmp_path):
    code, modules = imported_by("batch", write_profile(tmp_path), "--set", "lora.rank=0", cwd=tmp_path)
    assert (code, "pydantic" in modules) == (2, True)
    assert not modules & {"textual", "torch", "numpy"}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_listed_command_loads_and_is_documented(command, picca, pytestconfig):
    result = picca(command, "--help")
    assert (result.code, f"Usage: picca-tui {command}" in result.out) == (0, True)
    assert f"| `{command}" in (pytestconfig.rootpath / "docs" / "commands.md").read_text(encoding="utf-8")


def test_version(picca):
    assert picca("--version").out == f"picca-tui {version('picca-tui')}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a terminal"),
        (["bacth"], "Did you mean 'batch'"),
        (["batch"], "Missing argument"),
        (["batch", "profile.toml", "--[/bold]"], "No such option"),
        (["batch", "profile.toml", "--jobs", "0"], "--jobs"),
        (["batch", "profile.toml", "missing.toml"], "missing.toml: no such profile"),
        (["batch", "profile.toml", "--seeds", "0,x"], "cannot read 'x'"),
        (["batch", "profile.toml", "--require", "forgeting<=5"], "did you mean forgetting?"),
        (["batch", "profile.toml", "--require", "task.c>=5"], "no figure named task.c"),
        (["batch", "profile.toml", "--resume"], "add --name"),
        (["batch", "profile.toml", "profile.toml", "--name", "x"], "would share this folder"),
        (["batch", "profile.toml", "--summary", "no/where.md"], "--summary no/where.md"),
        (["batch", "profile.toml", "--from", "nothing"], "nothing: not a run folder"),
        (["batch", "profile.toml", "--logs", "profile.toml"], "use --logs DIR"),
        (["run", "profile.toml", "--set", "train.stepz=1"], "did you mean train.steps?"),
        (["resume", "nothing"], "holds no runs"),
        (["stop", "nothing"], "holds no runs"),
    ],
)
def test_bad_input_exits_2_and_leaves_no_run(arguments, message, picca, tmp_path):
    write_profile(tmp_path)
    result = picca(*arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize("text", ["0,1,2", "0, 1, 2", "0 1 2", "0-2", "0,1-2,"])
def test_seeds_as_people_type_them(text):
    assert parse_seeds(text) == [0, 1, 2]


@pytest.mark.parametrize("text", ["", "1,,2", "-1", "1.5", "2-1", "1,1", "0-99999999999", "9" * 30])
def test_bad_seeds_are_refused(text):
    with pytest.raises(InputError, match="--seeds"):
        parse_seeds(text)


@pytest.mark.parametrize(
    ("typed", "offered"), [("res", "resume"), ("batch --see", "--seeds"), ("stop ni", "nightly")]
)
def test_the_shell_completes_commands_options_and_runs(typed, offered, tmp_path):
    record_run(write_profile(tmp_path), tmp_path / "logs", name="nightly")
    request = {
        "_PICCA_TUI_COMPLETE": "complete_bash",
        "COMP_WORDS": f"picca-tui {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    answer = subprocess.check_output(
        [sys.executable, "-m", "picca_tui"], env=os.environ | request, cwd=tmp_path
    )
    assert answer.decode().split() == [offered]


def test_cache_clear_deletes_our_files_only(picca, tmp_path, monkeypatch):
    monkeypatch.setenv("PICCA_CACHE", str(tmp_path))
    write_entry(tmp_path / f"a{SUFFIX}", [], [bytes(1872)])
    (tmp_path / "thesis.tex").touch()
    assert picca("cache", "info").out == f"{tmp_path} holds 1 cache file (2.0 kB)\n"
    assert picca("cache", "clear").code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]

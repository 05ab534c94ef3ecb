"""Whichever file is zeroed, cut or swapped, a command gives the undamaged answer or names the file."""

import io
import os
import random
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import picca_engine
from picca_engine.contract import launching
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.summary import summarise
from picca_engine.errors import PiccaError
from picca_engine.jobs.__main__ import main as job_main
from picca_engine.process.engine import run_engine
from picca_engine.stored import sha256
from picca_tui import cli
from picca_tui.dashboard.watched_run import WatchedRun
from picca_tui.headless.engines import EngineProcess
from picca_tui.reports import figures
from tests.formats.samples import SMALL, write_inputs
from tests.resume.streams import STEPS, choosing, stop_after, weights
from tests.support.engine import new_run, resume
from tests.support.recorded import write_profile
from tests.support.tiny import write_digit_task


def zeroed(content, other, draws):
    at = draws.choice([at for at in draws.choices(range(len(content)), k=200) if content[at]])
    span = len(content[at : at + draws.choice((1, 10, 4096))])
    return content[:at] + bytes(span) + content[at + span :]


def cut(content, other, draws):
    """At a line's end if it has lines, where what is left looks whole."""
    kept = content[: draws.randrange(len(content) - 1)]
    return kept[: kept.rfind(b"\n") + 1] if content.isascii() else kept


def swapped(content, other, draws):
    return other


DAMAGES = (zeroed, cut, swapped)


def started_here(command, **options):
    if "picca_engine.jobs" in command:
        ended = job_main(*command[-2:])
        return SimpleNamespace(poll=lambda: ended, wait=lambda: ended, kill=lambda: None)
    run = RunFolder(Path(command[command.index("picca_engine") + 1]))
    with run.log_file.open("a") as log, redirect_stdout(log), redirect_stderr(log):
        try:
            code = run_engine(run)
        except PiccaError as error:
            code = error.report()
    return SimpleNamespace(pid=os.getpid(), poll=lambda: code, returncode=code, stdin=None)


class Refused(Exception):
    pass


class Output(io.StringIO):
    encoding = "utf-8"


def picca(*arguments):
    """The command's output, with its jobs and engines in this process."""
    out, err = Output(), Output()
    here = SimpleNamespace(**vars(subprocess) | {"Popen": started_here})
    with (
        mock.patch.object(sys, "argv", ["picca-tui", *map(str, arguments)]),
        mock.patch.object(launching, "subprocess", here),
        mock.patch.object(EngineProcess, "kill"),
        mock.patch.dict(os.environ, COLUMNS="1000"),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        cli.main()
    if ended.value.code == 2 or '"status": "unreadable"' in out.getvalue():
        raise Refused(err.getvalue())
    assert not ended.value.code, err.getvalue()
    return out.getvalue()


def files_of(folder):
    return {
        str(file.relative_to(folder)): file.read_bytes()
        for file in sorted(folder.rglob("*"))
        if file.is_file() and file.stat().st_size > 1
    }


@pytest.fixture(autouse=True)
def _equal_figures_are_drawn_once(monkeypatch):
    """Most damage leaves a report as it was, and drawing is nearly all of its time."""
    drawn, draw = {}, figures.draw

    def draw_once(figure):
        if repr(figure) not in drawn:
            drawn[repr(figure)] = draw(figure)
        return drawn[repr(figure)]

    monkeypatch.setattr(figures, "draw", draw_once)


def written(*arguments, pattern="*"):
    picca(*arguments, "--to", "out")
    return {str(file): sha256(file.read_bytes()) for file in Path("out").rglob(pattern) if file.is_file()}


def trained(name, *arguments):
    summary = picca(*arguments, "--json")
    return summary, {
        name: sha256(content) for name, content in weights(RunFolder(Path("logs", name))).items()
    }


def dashboard():
    watched = WatchedRun(RunFolder(Path("logs/run")))
    if watched.problem:
        raise Refused(watched.problem)
    return watched.status, watched.now.step, summarise(watched.now, Path())


def read_in_python():
    run = picca_engine.read_run("run")
    return run.summary, run.profile, list(run.events("evaluation"))


PHOTO = "../data/low/test/one/9.png"
OF_ANY_RUN = {
    "runs": lambda: picca("runs", "--json"),
    "attach": dashboard,
    "read_run": read_in_python,
    "compare": lambda: picca("compare", "run", "--json"),
    "predict": lambda: picca("predict", "run", PHOTO, "--json"),
    "export": lambda: written("export", "run"),
}
CONTINUE = ("batch", "../later.toml", "--from", "run", "--name", "next")
COMMANDS = {
    "finished": OF_ANY_RUN
    | {
        "audit": lambda: picca("audit", "run", "--json"),
        "report": lambda: written("report", "run", pattern="*.csv"),
        "resume --require": lambda: picca("resume", "run", "--json", "--require", "forgetting<=100"),
        "batch --from": lambda: trained("next", *CONTINUE),
    },
    "stopped": OF_ANY_RUN | {"resume": lambda: trained("run", "resume", "run")},
    "export": {
        "load_checkpoint": lambda: (
            picca_engine.load_checkpoint("export").classify([PHOTO], ["one", "two"]).tolist()
        ),
        "audit": lambda: picca("audit", "export", "--base", "../model", "--pairs", "../data/low", "--json"),
    },
    "cache": {"batch": lambda: trained("new", "batch", "../single.toml", "--name", "new")},
}
SINGLE = """
model = { name = "local-dir:model", pretrained = "own" }
method.name = "lora"
train = { steps = 1, batch_size = 8, device = "cpu" }
benchmark.tasks = [{ name = "low", path = "data/low" }]
benchmark.holdout = [{ name = "rest", path = "data/rest" }]
"""
PLACES = {"finished": "logs/run", "stopped": "logs/run", "export": "export", "cache": "cache"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The files of each subject, and those of its like from another seed."""
    home = tmp_path_factory.mktemp("damage")
    profile, found = write_inputs(home), {}
    write_digit_task(home / "high", (6, 7))
    (home / "later.toml").write_text("train.steps = 1\n[[benchmark.tasks]]\nname = 'high'\npath = 'high'")
    single = write_profile(home, SINGLE, "single.toml")
    for seed in (0, 1):
        overrides = (*choosing("picca", profile), *SMALL, f"train.seed={seed}", "monitor.enabled=false")
        run = stop_after(STEPS + 1, new_run(profile, *overrides))
        found["stopped", seed] = files_of(run.path)
        assert resume(run) == 0
        found["finished", seed] = files_of(run.path)
        picca_engine.export(run.path, home / f"export-{seed}")
        found["export", seed] = files_of(home / f"export-{seed}")
    with mock.patch.dict(os.environ, PICCA_CACHE=str(home / "cache")):
        assert resume(new_run(single)) == 0
    entries = found["cache", 0] = files_of(home / "cache")
    found["cache", 1] = dict(zip(entries, [*entries.values()][1:] + [*entries.values()][:1], strict=True))
    return home, found


@pytest.mark.parametrize(
    ("subject", "command"), [(subject, command) for subject in COMMANDS for command in COMMANDS[subject]]
)
def test_a_command_gives_the_undamaged_answer_or_names_the_file(subject, command, made, monkeypatch):
    home, found = made
    ours, theirs, desk = found[subject, 0], found[subject, 1], home / "desk"
    place, ask = desk / PLACES[subject], COMMANDS[subject][command]
    desk.mkdir(exist_ok=True)
    monkeypatch.chdir(desk)
    if subject == "cache":
        monkeypatch.setenv("PICCA_CACHE", str(desk / "cache"))

    def lay_out(files):
        for old in desk.iterdir():
            shutil.rmtree(old)
        for name, content in files.items():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (place / name).write_bytes(content)

    def faults(names, damage):
        draws = random.Random(f"{command} {names}")
        lay_out(ours | {name: damage(ours[name], theirs[name], draws) for name in names})
        try:
            return [] if ask() == undamaged else [f"{names}, {damage.__name__}: another answer"]
        except (Refused, PiccaError) as refusal:
            is_named = subject != "cache" and len(names) == 1 and Path(names[0]).name in str(refusal)
            return [] if is_named else [f"{names}, {damage.__name__}: {refusal}"]

    lay_out(ours)
    with mock.patch.object(Path, "open", autospec=True, side_effect=Path.open) as opening:
        undamaged = ask()
    opened = {call.args[0].absolute() for call in opening.call_args_list}
    unopened = [name for name in ours if place / name not in opened]
    assert undamaged and len(unopened) < len(ours)
    wrong = []
    for damage in DAMAGES:
        # To save time, files that it seems not to read are damaged all at once, and in turn if that matters.
        cleared = unopened if unopened and not faults(unopened, damage) else []
        wrong += [fault for name in ours if name not in cleared for fault in faults([name], damage)]
    assert not wrong, "\n".join(wrong)

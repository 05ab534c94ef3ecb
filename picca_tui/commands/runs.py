"""The commands that look after runs: `attach`, `runs` and `stop`."""

import math
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Annotated, Any

import psutil
import typer

from picca_engine.contract.requirements import read_verdicts
from picca_engine.contract.run_folder import RunFolder, find_run, list_runs
from picca_engine.contract.summary import summarise
from picca_engine.errors import InputError, PiccaError
from picca_engine.stored import FORMAT
from picca_tui.commands import options
from picca_tui.commands.options import DEFAULT_LOGS, Logs, complete_run
from picca_tui.output import figure, has_terminal, open_console, print_json, print_table, say
from picca_tui.view_options import AsciiOption, RefreshOption, Theme, ThemeOption, ViewOptions


def attach(
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN]",
            help="A run folder, or its name. Default: the newest.",
            autocompletion=complete_run,
        ),
    ] = None,
    logs: Logs = DEFAULT_LOGS,
    readonly: Annotated[
        bool, typer.Option("--readonly", help="Only watch: no key pauses, stops, resumes or launches.")
    ] = False,
    ascii: AsciiOption = False,
    theme: ThemeOption = Theme.DARK,
    refresh: RefreshOption = 1.0,
) -> None:
    """Open the dashboard of a run, live or ended."""
    folder = find_run(run, logs)
    if not has_terminal():
        raise InputError("attach needs a terminal (with ssh, add -t); without one, use `picca-tui runs`")
    from picca_tui.dashboard.app import watch

    # The home screen then lists the run's neighbours, wherever it lies.
    view = ViewOptions(ascii, theme, refresh)
    raise typer.Exit(watch(folder, logs=folder.path.parent, view=view, readonly=readonly))


FROM_SUMMARY = ("status", "protocol", "method", "model", "seed", "head", "parent", "metrics", "message")


def runs(logs: options.Logs = options.DEFAULT_LOGS, json: options.Json = False) -> None:
    """List the runs, oldest first, with their true status."""
    lines = [_describe(run) for run in list_runs(logs)]
    errors, console = open_console(sys.stderr), open_console(sys.stdout)
    if not lines:
        say(errors, f"{logs} holds no runs; use --logs DIR, or start one with `picca-tui run demo`")
    elif json:
        for line in lines:
            print_json(line)
    else:
        header = ["Run", "Status", "Method", "Done", "Last", "Forgetting"]
        rows = [_row(line) for line in lines]
        if judged := any(line.get("verdicts") for line in lines):
            header.insert(2, "Gates")
            for row, line in zip(rows, lines, strict=True):
                row.insert(2, _gates(line))
        print_table(console, header, rows, words=3 + judged)
        for line in lines:
            for verdict in line.get("verdicts", ()):
                if not verdict["holds"]:
                    say(console, f"{line['name']}: {verdict['message']}", "red")
        if any(line.get("model") == "bridge" for line in lines):
            say(console, "* on `bridge`, a small stand-in that is not CLIP")
    for line in lines:
        if line["status"] == "unreadable":
            say(errors, f"warning: {line['message']}", "yellow")


def _describe(run: RunFolder) -> dict[str, Any]:
    """One damaged run must not hide the others."""
    line = {"format": FORMAT, "name": run.name, "run_dir": str(run.path)}
    try:
        created, state = run.record().get("created"), run.state()
        verdicts = [verdict.model_dump() for verdict in read_verdicts(run)]
    except (InputError, OSError) as error:
        return line | {"status": "unreadable", "message": str(error)}
    summary = summarise(state, run.path)
    progress = {"created": created, "step": state.step, "total_steps": state.total_steps}
    return line | {key: summary[key] for key in FROM_SUMMARY} | progress | {"verdicts": verdicts}


def _gates(line: dict[str, Any]) -> str:
    held = [verdict["holds"] for verdict in line.get("verdicts", ())]
    return "" if not held else "held" if all(held) else "MISSED"


def _row(line: dict[str, Any]) -> list[str]:
    if line["status"] == "unreadable":
        return [line["name"], line["status"]]
    finished = line["status"] == "finished"
    metrics = line["metrics"] if finished else {}
    done = 100 if finished else 100 * line["step"] // max(line["total_steps"], 1)
    method = line["method"].rpartition(":")[2] + (
        "+head" if line["head"] and line["method"] != "rail" else ""
    )
    method += "*" if line["model"] == "bridge" else ""
    scores = [figure(metrics.get(key)) for key in ("last", "forgetting")]
    return [line["name"], line["status"], method, f"{done}%", *scores]


PATIENCE_SECONDS = 20.0
GRACE_SECONDS = 3.0
# The kernel counts a process's start in ticks of 10 ms.
SAME_START_SECONDS = 0.005


def stop(
    run: options.RunName,
    logs: options.Logs = options.DEFAULT_LOGS,
    force: Annotated[
        bool,
        typer.Option("--force", help="Kill an engine on this host that has not stopped after 3 seconds."),
    ] = False,
) -> None:
    """Make a run save and stop, and wait for its end. It works from any host that can write to the run."""
    folder, console = find_run(run, logs), open_console(sys.stdout)
    if not folder.liveness.is_alive():
        say(console, f"{folder.name} is not running; its status is {folder.state().status}")
        return
    folder.request("stop")
    if not _ends_within(folder, GRACE_SECONDS if force else PATIENCE_SECONDS):
        if force:
            _kill(folder)
        else:
            say(
                open_console(sys.stderr),
                f"{folder.name} has not stopped yet. The request stands if you leave with Ctrl-C; "
                "--force kills a hung engine.",
            )
            _ends_within(folder, math.inf)
    say(console, _what_happened(folder))


def _ends_within(run: RunFolder, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while run.liveness.is_alive():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _kill(run: RunFolder) -> None:
    engine = _engine_process(run)
    try:
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            # An engine that another program started shares that program's group, which must live.
            if os.getpgid(engine.pid) == engine.pid:
                os.killpg(engine.pid, signal.SIGKILL)
            else:
                engine.kill()
    except (PermissionError, psutil.AccessDenied):
        raise PiccaError(f"{run.path}: process {engine.pid} is another user's; ask them to stop it") from None
    if not _ends_within(run, PATIENCE_SECONDS):
        raise PiccaError(
            f"{run.path}: process {engine.pid} was killed, but still holds {run.liveness.lock_file}; "
            "a process stuck in a driver or on a network disk ends only when that answers"
        )
    run.liveness.stop_beating()


def _engine_process(run: RunFolder) -> psutil.Process:
    """Only a process proven to be the run's engine: a pid alone may have been reused."""
    record = run.record()
    host = run.liveness.other_host() or record.get("host") or socket.gethostname()
    if host != socket.gethostname():
        raise PiccaError(f"{run.path}: its engine runs on {host}; use --force there. The request stands")
    with suppress(psutil.Error, KeyError, TypeError, ValueError):
        process = psutil.Process(int(record["pid"]))
        if (
            run.liveness.is_locked()
            and abs(process.create_time() - record["pid_started"]) < SAME_START_SECONDS
        ):
            return process
    raise PiccaError(
        f"{run.record_file}: pid {record.get('pid')} is not the process that took this run, so nothing was "
        f"killed; find what holds {run.liveness.lock_file} with lsof or fuser. The request stands"
    )


def _what_happened(run: RunFolder) -> str:
    state = run.state()
    if state.status == "finished":
        return f"{run.name} finished before it could stop"
    saved = f"its last checkpoint is of step {state.saved.step:,}" if state.saved else "it has no checkpoint"
    how = {"crashed": "ended without saving", "running": "was resumed"}.get(state.status, state.status)
    reason = f"\n{state.end.message}" if state.end and state.status == "failed" else ""
    return f"{run.name} {how} at step {state.step:,}; {saved}{reason}\nTo go on: {run.resume_command()}"

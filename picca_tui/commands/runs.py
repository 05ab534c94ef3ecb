"""`picca-tui runs`"""

import sys
from typing import Any

from picca_engine.contract.requirements import read_verdicts
from picca_engine.contract.run_folder import RunFolder, list_runs
from picca_engine.contract.summary import summarise
from picca_engine.errors import InputError
from picca_engine.stored import FORMAT
from picca_tui.commands import options
from picca_tui.output import figure, open_console, print_json, print_table, say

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

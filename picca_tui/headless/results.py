"""What a batch makes of its runs: tables, JSON, the verdicts of --require and an exit code."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import stdev

import typer
from rich.console import Console

from picca_engine.contract.launching import run_job
from picca_engine.contract.metrics import Score, difference, mean_of_all
from picca_engine.contract.new_run import PlannedRun
from picca_engine.contract.requirements import (
    SCORED,
    Requirement,
    Verdict,
    cells_behind,
    figure_names,
    figures_of,
    judge_run,
    parse_requirements,
    single_scores,
    store_verdicts,
)
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.summary import WITHOUT_HEAD, Summary, only_scored
from picca_engine.errors import ExitCode, InputError, PiccaError, printable
from picca_tui.headless.lineup import Outcome, QueuedRun, by_experiment
from picca_tui.output import figure, open_console, print_json, print_table, say

MATRIX_METRICS = {"transfer": "Transfer", "average": "Average", "last": "Last", "forgetting": "Forgetting"}
OTHER_METRICS = {"stepwise_forgetting": "Stepwise", "holdout": "Held out", "holdout_change": "Change"}
NOT_CLIP = "`bridge` is a small stand-in, not CLIP; its scores say nothing of CLIP's."


@dataclass(frozen=True)
class Block:
    title: str
    header: list[str]
    rows: list[list[str]]
    words: int
    """How many columns, from the left, hold words and not figures."""


@dataclass(frozen=True)
class Results:
    """Of runs that differ in their seed alone."""

    title: str
    blocks: list[Block]
    notes: list[str]


def results_of(entries: Sequence[QueuedRun]) -> Results:
    plan = entries[0].plan
    profile = plan.profile
    finished = [entry.summary for entry in entries if entry.summary and entry.status == "finished"]
    title = f"{plan.source}: {profile.method.name} on {profile.model.name}, {profile.benchmark.protocol}"
    if not finished:
        return Results(title, [_metrics_block("", entries, {})], [])
    first = finished[0]
    scores = f"{first['metric']} on the {first['split']} split, in percent"
    others = {key: name for key, name in OTHER_METRICS.items() if first["metrics"].get(key) is not None}
    with_head = f"{scores}, with the {first['head']} head" if first["head"] else scores
    blocks = [_metrics_block(with_head, entries, MATRIX_METRICS | others)]
    titles = MATRIX_METRICS | OTHER_METRICS
    if partial := only_scored(first):
        columns = {f"{SCORED}{key}": titles[key] for key in partial}
        blocks.append(_metrics_block(f"Over only what was scored ({', '.join(columns)})", entries, columns))
    for further in first["further"]:
        columns = {f"{key}_{further}": name for key, name in MATRIX_METRICS.items()}
        if further == WITHOUT_HEAD:
            columns |= {f"{key}_{further}": name for key, name in others.items()}
            blocks.append(_metrics_block(f"{scores}, without the head", entries, columns))
        elif further == "t2i_r1":
            blocks.append(_metrics_block("Text-to-image R@1", entries, columns))
    return Results(title, [*blocks, _sets_block(finished)], list(dict.fromkeys(_notes(entries))))


def print_results(console: Console, results: Results) -> None:
    say(console, "")
    say(console, results.title, "bold")
    for block in results.blocks:
        say(console, f"\n{block.title}".rstrip(" "))
        print_table(console, block.header, block.rows, block.words)
    if results.notes:
        say(console, "\n" + "\n".join(results.notes))


def as_markdown(results: Results) -> str:
    parts = [f"### {markdown_text(results.title)}"]
    for block in results.blocks:
        rule = ["---" if column < block.words else "--:" for column in range(len(block.header))]
        rows = [[markdown_text(cell) for cell in row] for row in (block.header, *block.rows)]
        lines = [f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:])]
        parts += [markdown_text(block.title), "\n".join(lines)]
    return "\n\n".join(part for part in [*parts, as_bullets(results.notes)] if part) + "\n"


def as_bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&$#@!])", r"\\\1", printable(text))


def _metrics_block(title: str, entries: Sequence[QueuedRun], columns: dict[str, str]) -> Block:
    def scores(entry: QueuedRun) -> list[Score]:
        # A mean over an unfinished run's matrix would look like a result.
        metrics = figures_of(entry.summary) if entry.summary and entry.status == "finished" else {}
        return [metrics.get(key) for key in columns]

    signed = ["holdout_change" in key for key in columns]
    rows = [
        [str(entry.plan.profile.train.seed), entry.status]
        + [figure(score, signed=sign) for score, sign in zip(scores(entry), signed, strict=True)]
        for entry in entries
    ]
    finished = [scores(entry) for entry in entries if entry.status == "finished"]
    if len(finished) > 1:
        by_column = list(zip(*finished, strict=True))
        means = [
            figure(mean_of_all(column), signed=sign) for column, sign in zip(by_column, signed, strict=True)
        ]
        spreads = [figure(None if None in column else stdev(column)) for column in by_column]
        rows += [["mean", f"of {len(finished)}", *means], ["s.d.", "", *spreads]]
    return Block(title, ["Seed", "Status", *columns.values()], rows, words=2)


def _sets_block(finished: list[Summary]) -> Block:
    rows = []
    for seeds in zip(*map(single_scores, finished), strict=True):
        kind, name = seeds[0][:2]
        before, after = mean_of_all([seed[2] for seed in seeds]), mean_of_all([seed[3] for seed in seeds])
        change = figure(difference(after, before), signed=True)
        rows.append([name, "held out" if kind == "holdout" else kind, figure(before), figure(after), change])
    title = "Each set" + (f", mean of {len(finished)} seeds" if len(finished) > 1 else "")
    start = "Parent" if finished[0]["parent"] else "Zero-shot"
    end = "With head" if finished[0]["head"] else "Final"
    return Block(title, ["Set", "Kind", start, end, "Change"], rows, words=2)


def _notes(entries: Sequence[QueuedRun]) -> Iterator[str]:
    if entries[0].plan.profile.model.name == "bridge":
        yield NOT_CLIP
    for summary in (entry.summary for entry in entries if entry.summary):
        if summary["parent"]:
            yield f"Continues {summary['parent']}."
        if summary["unscored"]:
            yield f"Left unscored, as their test sets are gone: {', '.join(summary['unscored'])}."
        for caveat in summary["caveats"]:
            yield f"Not comparable with published results: {caveat}"
        if summary["skipped_steps"]:
            yield f"Seed {summary['seed']} skipped {summary['skipped_steps']:,} steps with a non-finite loss."


def requirements_for(plans: Sequence[PlannedRun], texts: Sequence[str]) -> list[Requirement]:
    """Each must hold in every run, so each key must exist in every profile."""
    requirements: list[Requirement] = []
    for plan in {plan.source: plan for plan in plans}.values():
        try:
            requirements = parse_requirements(texts, figure_names(plan.profile))
        except InputError as error:
            raise InputError(*(f"{plan.source}: {problem}" for problem in error.problems)) from None
    return requirements


def keep_verdicts(run: RunFolder, verdicts: Sequence[Verdict]) -> None:
    """A run that the user may only read can still be checked."""
    try:
        if verdicts:
            store_verdicts(run, verdicts)
    except OSError as error:
        told = f"warning: {run.path}: the verdicts cannot be stored with the run: {error.strerror}"
        say(open_console(sys.stderr), told, "yellow")


@dataclass(frozen=True)
class Judge:
    requirements: Sequence[Requirement] = ()
    json: bool = False
    markdown_file: Path | None = None

    def __post_init__(self) -> None:
        # Found out now, and not after hours of training.
        try:
            self._append_markdown("")
        except PiccaError as error:
            raise InputError(*error.problems) from None

    def check_evidence(self, entries: Sequence[QueuedRun]) -> None:
        """Stored scores answer for the data of today only if that is the data that they were measured on."""
        asked = [
            {"run": str(entry.run.path), "benchmark": entry.plan.profile.benchmark.model_dump(), "sets": sets}
            for entry in entries
            if entry.run and (sets := self._sets_behind(entry))
        ]
        if asked and (code := run_job("evidence", runs=asked)):
            raise typer.Exit(code)

    def _sets_behind(self, entry: QueuedRun) -> list[str]:
        if (summary := entry.summary) is None:
            return []
        cells = [cell for one in self.requirements for cell in cells_behind(summary, one.key)]
        return sorted({cell.name for cell in cells if cell.score is not None} - set(summary["unscored"]))

    def on_end(self, entry: QueuedRun) -> None:
        # Now, as the batch may be killed long before its last run ends.
        if entry.run:
            keep_verdicts(entry.run, self._verdicts(entry))
        if self.json and entry.summary:
            print_json(entry.summary)

    def conclude(self, batch: Outcome) -> ExitCode:
        console = open_console(sys.stderr if self.json else sys.stdout)
        results = [results_of(group) for group in by_experiment(batch.entries)]
        for result in results if batch.finished or len(batch.entries) > 1 else ():
            print_results(console, result)
        checks = [
            (verdict.holds, f"{entry.plan.label}: {verdict.message}")
            for entry in batch.entries
            for verdict in self._verdicts(entry)
        ]
        errors = open_console(sys.stderr)
        for holds, line in [(True, "")] * bool(checks) + checks:
            say(errors, line, "green" if holds else "bold red")
        pages = [as_markdown(result) for result in results]
        for title, lines in (("Requirements", [line for _, line in checks]), ("Events", _events(batch))):
            pages += [f"#### {title}\n\n{as_bullets(lines)}\n"] if lines else []
        self._append_markdown("\n" + "\n".join(pages))
        met = all(holds for holds, _ in checks)
        return batch.exit_code or (ExitCode.DONE if met else ExitCode.REQUIREMENT_MISSED)

    def _verdicts(self, entry: QueuedRun) -> list[Verdict]:
        finished = entry.summary if entry.status == "finished" else None
        return judge_run(self.requirements, finished) if finished else []

    def _append_markdown(self, text: str) -> None:
        try:
            if self.markdown_file:
                with self.markdown_file.open("a", encoding="utf-8") as file:
                    file.write(text)
        except OSError as error:
            raise PiccaError(
                f"--summary {self.markdown_file}: cannot be written: {error.strerror}; "
                "name a file in a folder that exists"
            ) from None


def _events(batch: Outcome) -> list[str]:
    """Alerts and the reasons for unhappy ends, which a CI page would otherwise leave to the log."""
    lines = []
    for entry in batch.entries:
        if entry.run and entry.summary:
            lines += [f"{entry.plan.label}: alert: {alert.message}" for alert in entry.run.state().alerts]
            if entry.status != "finished":
                reason = "; ".join(entry.summary["message"].splitlines())
                lines.append(f"{entry.plan.label}: {entry.status}{f': {reason}' if reason else ''}")
    return lines

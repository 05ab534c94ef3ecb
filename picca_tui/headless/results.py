"""The results of a batch as plain tables, for a terminal or for Markdown."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import stdev

from rich.console import Console

from picca_engine.contract.metrics import Score, difference, mean_of_all
from picca_engine.contract.requirements import SCORED, figures_of, single_scores
from picca_engine.contract.summary import WITHOUT_HEAD, Summary, only_scored
from picca_engine.errors import printable
from picca_tui.headless.entry import Entry
from picca_tui.output import figure, print_table, say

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


def results_of(entries: Sequence[Entry]) -> Results:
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


def _metrics_block(title: str, entries: Sequence[Entry], columns: dict[str, str]) -> Block:
    def scores(entry: Entry) -> list[Score]:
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


def _notes(entries: Sequence[Entry]) -> Iterator[str]:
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

"""What a batch makes of its runs: tables, JSON, the verdicts of --require and an exit code."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import stdev

import typer

from picca_engine.contract.class_gates import Gates, gate_names, is_gate
from picca_engine.contract.judging import judge
from picca_engine.contract.launching import run_job
from picca_engine.contract.metrics import Score, difference, mean_of_all
from picca_engine.contract.new_run import PlannedRun
from picca_engine.contract.requirements import (
    CLASS,
    SCORED,
    Requirement,
    Verdict,
    cells_behind,
    figure_names,
    figures_of,
    parse_requirements,
    read_verdicts,
    single_scores,
    store_requirements,
    store_verdicts,
    unjudged,
)
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.summary import PER_CLASS, WITHOUT_HEAD, Summary, only_scored
from picca_engine.errors import ExitCode, InputError, PiccaError
from picca_tui.headless.lineup import Outcome, QueuedRun, by_experiment
from picca_tui.output import open_console, print_json, say, warn
from picca_tui.reports.comparison import metric_column
from picca_tui.reports.document import NOT_CLIP, Document, Section, as_markdown, print_document
from picca_tui.reports.tables import Cell, Column, Table, as_bullets, word_columns

MATRIX_METRICS = ("transfer", "average", "last", "forgetting")
OTHER_METRICS = ("stepwise_forgetting", "holdout", "holdout_change")
FURTHER_TITLES = {"t2i_r1": "Text-to-image R@1", PER_CLASS: "Mean accuracy per class"}


def results_of(entries: Sequence[QueuedRun]) -> Document:
    """Of runs that differ in their seed alone."""
    plan = entries[0].plan
    about = f"{plan.profile.method.name} on {plan.profile.model.name}, {plan.profile.benchmark.protocol}"
    finished = [entry.summary for entry in entries if entry.summary and entry.status == "finished"]
    if not finished:
        return Document(plan.source, about, [Section("Results", [_by_seed("", entries, [])])])
    first = finished[0]
    scores = f"{first['metric']} on the {first['split']} split, in percent"
    metrics = [*MATRIX_METRICS, *(key for key in OTHER_METRICS if first["metrics"].get(key) is not None)]
    tables = [_by_seed(scores + f", with the {first['head']} head" * bool(first["head"]), entries, metrics)]
    if partial := list(only_scored(first)):
        title = f"Over only what was scored ({', '.join(SCORED + key for key in partial)})"
        tables.append(_by_seed(title, entries, partial, SCORED + "{}"))
    for further in first["further"]:
        if further == WITHOUT_HEAD:
            tables.append(_by_seed(f"{scores}, without the head", entries, metrics, "{}_" + further))
        elif further in FURTHER_TITLES:
            tables.append(_by_seed(FURTHER_TITLES[further], entries, MATRIX_METRICS, "{}_" + further))
    sections = [Section("Results", [*tables, _by_set(finished)])]
    return Document(plan.source, about, sections, list(_notes(entries)))


def _by_seed(title: str, entries: Sequence[QueuedRun], metrics: Sequence[str], key: str = "{}") -> Table:
    """`key` makes a figure's name from a metric's."""

    def scores(entry: QueuedRun) -> list[Score]:
        # A mean over an unfinished run's matrix would look like a result.
        figures = figures_of(entry.summary) if entry.summary and entry.status == "finished" else {}
        return [figures.get(key.format(metric)) for metric in metrics]

    rows: list[list[Cell]] = [[str(one.plan.profile.train.seed), one.status, *scores(one)] for one in entries]
    finished = [scores(entry) for entry in entries if entry.status == "finished"]
    if len(finished) > 1:
        by_column = list(zip(*finished, strict=True))
        rows.append(["mean", f"of {len(finished)}", *map(mean_of_all, by_column)])
        # As text, since a spread has no sign even in a column of changes.
        rows.append(["s.d.", "", *(None if None in one else f"{stdev(one):.1f}" for one in by_column)])
    return Table("seeds", title, [*word_columns("Seed", "Status"), *map(metric_column, metrics)], rows)


def _by_set(finished: list[Summary]) -> Table:
    rows: list[list[Cell]] = []
    metrics = finished[0]["metric_of"]
    mixed = len(set(metrics.values())) > 1
    for seeds in zip(*map(single_scores, finished), strict=True):
        kind, name = seeds[0][:2]
        before, after = mean_of_all([seed[2] for seed in seeds]), mean_of_all([seed[3] for seed in seeds])
        words = [name, "held out" if kind == "holdout" else kind, *[metrics.get(name)] * mixed]
        rows.append([*words, before, after, difference(after, before)])
    columns = [
        *word_columns("Set", "Kind", *["Metric"] * mixed),
        Column("before", "Parent" if finished[0]["parent"] else "Zero-shot", 1),
        Column("after", "With head" if finished[0]["head"] else "Final", 1),
        Column("change", "Change", 1, signed=True),
    ]
    return Table("sets", "Each set" + f", mean of {len(finished)} seeds" * (len(finished) > 1), columns, rows)


def _notes(entries: Sequence[QueuedRun]) -> Iterator[str]:
    if entries[0].plan.profile.model.name == "bridge":
        yield NOT_CLIP
    for summary in (entry.summary for entry in entries if entry.summary):
        yield from summary["notes"]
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
            requirements = parse_requirements(texts, [*figure_names(plan.profile), *gate_names(plan.profile)])
        except InputError as error:
            raise InputError(*(f"{plan.source}: {problem}" for problem in error.problems)) from None
    return requirements


def keep_verdicts(
    run: RunFolder, verdicts: Sequence[Verdict], scope: str = "", *, settles: bool = False
) -> None:
    """`scope` ends each key and message. A run that the user may only read can still be checked."""
    scoped = [
        one.model_copy(update={"key": one.key + scope, "message": one.message + scope}) for one in verdicts
    ]
    try:
        if verdicts:
            store_verdicts(run, scoped, settles=settles)
    except OSError as error:
        warn(f"{run.path}: the verdicts cannot be stored with the run: {error.strerror}")


@dataclass(frozen=True)
class Judge:
    requirements: Sequence[Requirement] = ()
    json: bool = False
    markdown_file: Path | None = None
    _verdicts: dict[QueuedRun, list[Verdict]] = field(default_factory=dict, init=False)
    _unfinished: set[QueuedRun] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        # Found out now, and not after hours of training.
        try:
            self._append_markdown("")
        except PiccaError as error:
            raise InputError(*error.problems) from None

    def begin(self, entries: Sequence[QueuedRun]) -> None:
        """Each unfinished run keeps the requirements, so that whatever finishes it judges them."""
        self.check_evidence(entries)
        self._unfinished.update(entry for entry in entries if entry.status != "finished")
        for entry in self._unfinished if self.requirements else ():
            entry.plan = replace(entry.plan, requirements=tuple(map(str, self.requirements)))
            if entry.run and entry.run.is_run():
                try:
                    store_requirements(entry.run, self.requirements)
                except OSError as error:
                    raise InputError(
                        f"{entry.run.path}: cannot be written: {error.strerror}; resume a copy of it"
                    ) from None

    def check_evidence(self, entries: Sequence[QueuedRun]) -> None:
        """Stored scores answer for the data of today only if that is the data that they were measured on.

        A misspelt class is found out here too, and not after hours of training.
        """
        asked = [
            {"run": str(entry.run.path), "benchmark": entry.plan.profile.benchmark.model_dump(), "sets": sets}
            for entry in entries
            if entry.run and (sets := self._sets_behind(entry))
        ]
        keys = [one.key for one in self.requirements if one.key.startswith(CLASS)]
        plans = [
            {
                "source": entry.plan.source,
                "benchmark": entry.plan.profile.benchmark.model_dump_json(),
                "run": entry.run.path if entry.run and entry.run.has_progress() else entry.plan.parent,
            }
            for entry in (entries if keys else ())
        ]
        if (asked or plans) and (code := run_job("evidence", runs=asked, plans=plans, class_keys=keys)):
            raise typer.Exit(code)

    def _sets_behind(self, entry: QueuedRun) -> list[str]:
        if (summary := entry.summary) is None or entry.run is None:
            return []
        gates, names = Gates(entry.run), set[str]()
        for key in (asked.key for asked in unjudged(entry.run, self.requirements)):
            if is_gate(key):
                names.update(gates.sets_behind(key))
            else:
                names.update(cell.name for cell in cells_behind(summary, key) if cell.score is not None)
        return sorted(names - set(summary["unscored"]))

    def on_end(self, entry: QueuedRun) -> None:
        # Now, as the batch may be killed long before its last run ends.
        if entry.run and entry.status == "finished":
            self._verdicts[entry] = self._judged(entry.run, all_stored=entry in self._unfinished)
        if self.json and entry.summary:
            print_json(entry.summary)

    def conclude(self, batch: Outcome) -> ExitCode:
        console = open_console(sys.stderr if self.json else sys.stdout)
        results = [results_of(group) for group in by_experiment(batch.entries)]
        for result in results if batch.finished or len(batch.entries) > 1 else ():
            print_document(console, result)
        checks = [
            (verdict.holds, f"{entry.plan.label}: {verdict.message}")
            for entry in batch.entries
            for verdict in self._verdicts.get(entry, ())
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

    def _judged(self, run: RunFolder, *, all_stored: bool) -> list[Verdict]:
        """Only a new check of a run that had finished already leaves its other verdicts out."""
        # The engine that finished the run has judged what `begin` stored.
        verdicts = judge(run, run.state(), unjudged(run, () if all_stored else self.requirements))
        keys = {verdict.key for verdict in verdicts}
        stored = read_verdicts(run) if all_stored or not self.requirements else []
        keep_verdicts(run, verdicts, settles=True)
        return [*(verdict for verdict in stored if verdict.key not in keys), *verdicts]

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

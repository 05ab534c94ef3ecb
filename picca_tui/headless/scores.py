"""The table that `batch` prints for each profile: a row for each figure, and a column for each seed."""

from collections.abc import Iterator, Sequence

from picca_engine.contract.class_edits import before_edits
from picca_engine.contract.metrics import Score, difference, mean_of_all
from picca_engine.contract.requirements import (
    ESTIMATED_FORGETTING,
    REFUSED,
    SCORED,
    figures_of,
    only_estimated,
    single_scores,
)
from picca_engine.contract.state import WITHOUT_HEAD, RunState
from picca_engine.contract.summary import Summary, only_scored, serving_figures
from picca_engine.errors import counted
from picca_tui.headless.lineup import QueuedRun, by_experiment
from picca_tui.reports.comparison import METRIC_TITLES, estimated_cells
from picca_tui.reports.document import NOT_CLIP, Document, Section, not_comparable
from picca_tui.reports.experiments import mixed_metrics
from picca_tui.reports.tables import ESTIMATE_NOTE, Cell, Column, Table, as_estimated, spread_of

TITLES = {
    **METRIC_TITLES,
    "holdout_change": "Held-out change",
    "scored.holdout": "Held out, of scored",
    "scored.holdout_change": "Held-out change, of scored",
    "refused": "Refused, of known",
    "last_per_class": "Last, per class",
}
MERGED_NOTE = "Merged is the model without its {} head. All other scores are the served model's."


def batch_document(entries: Sequence[QueuedRun]) -> Document:
    tables = [_table(seeds) for seeds in by_experiment(entries)]
    return Document("Results", counted(len(entries), "run"), [Section("", tables)], list(_notes(entries)))


def _table(entries: Sequence[QueuedRun]) -> Table:
    """Returns the table of runs that differ in their seed alone."""
    profile = entries[0].plan.profile
    title = f"{entries[0].plan.source}: {profile.method.name} on {profile.model.name}"
    columns = [Column(""), *(Column(f"Seed {entry.plan.profile.train.seed}", 1) for entry in entries)]
    statuses: list[Cell] = ["Status", *(entry.status for entry in entries)]
    # A mean over an unfinished run's matrix would look like a result.
    results = [entry.summary if entry.status == "finished" else None for entry in entries]
    if not (finished := [summary for summary in results if summary]):
        return Table(title, columns, [statuses], stub=1)
    first = finished[0]
    by_seed = [figures_of(summary) if summary else {} for summary in results]
    starts = [{f"{kind}.{name}": score for kind, name, score, _ in single_scores(run)} for run in finished]
    columns += [Column("Mean", 1), Column("s.d.", 1)] * (len(finished) > 1)
    columns += [Column("Merged", 1)] * bool(first["head"])
    columns += [Column("Parent" if first["parent"] else "Zero-shot", 1), Column("Change", 1, signed=True)]
    rows = [statuses + [""] * (len(columns) - len(statuses))]
    estimated = _estimated_rows(entries) if first["unscored"] else {}
    for key, label in _labels(first).items():
        if key in estimated:
            rows.append([label, *estimated[key]])
            continue
        scores = [figures.get(key) for figures in by_seed if figures]
        mean, sd = (None not in scores and spread_of(scores)) or (None, None)
        row: list[Cell] = [label, *(figures.get(key) for figures in by_seed)]
        row += [mean, sd] * (len(finished) > 1)
        if first["head"]:
            merged_mean = mean_of_all(_merged_figures(summary).get(key) for summary in finished)
            row.append("" if key in serving_figures(first) else merged_mean)
        before = mean_of_all(start.get(key) for start in starts)
        rows.append([*row, *((before, difference(mean, before)) if key in starts[0] else ("", ""))])
    title += f", {first['protocol']}; {first['metric']} on the {first['split']} split, in percent"
    merged = MERGED_NOTE.format(first["head"]) if first["head"] else ""
    notes = [
        "* Held out." * bool(first["holdout"]),
        merged,
        mixed_metrics(first),
        ESTIMATE_NOTE * bool(estimated),
    ]
    return Table(title, columns, rows, " ".join(filter(None, notes)), stub=1)


def _estimated_rows(entries: Sequence[QueuedRun]) -> dict[str, list[Cell]]:
    """Returns the cells of each task that has estimates and no scores, by its key of `--require`."""
    states = [entry.run.state() if entry.run and entry.status == "finished" else None for entry in entries]
    finished: list[RunState] = list(filter(None, states))
    first, last = finished[0], len(finished[0].tasks) - 1
    means = estimated_cells(finished, last)
    columns = [estimated_cells([state], last) if state else {} for state in states]
    merged = estimated_cells([state.without_head() or state for state in finished], last)
    starts = dict(zip(first.tasks, before_edits(first).estimated_matrix()[first.inherited - 1], strict=True))
    return {
        f"task.{task}": [
            *(column.get(task) for column in columns),
            *(mean, "") * (len(finished) > 1),
            *[merged.get(task)] * first.has_head,
            *map(as_estimated, (starts[task], difference(mean.value, starts[task]))),
        ]
        for task, mean in means.items()
    }


def _labels(summary: Summary) -> dict[str, str]:
    """Returns each row's label by its key of `--require`: the metrics that apply, and then the sets."""
    metrics = summary["metrics"]
    keys = {"transfer", "average", "last", "forgetting", *(SCORED + key for key in only_scored(summary))}
    keys |= only_estimated(summary).keys() | serving_figures(summary).keys()
    keys |= {key for key, score in metrics.items() if score is not None and not key.endswith(WITHOUT_HEAD)}
    # Where the classes are of one size, the mean per class only repeats Last.
    if abs(difference(metrics.get("last_per_class"), metrics["last"]) or 0) < 0.05:
        keys.discard("last_per_class")
    labels = {key: title for key, title in TITLES.items() if key in keys}
    for kind, name, _, _ in single_scores(summary):
        if name not in summary["no_accuracy"]:
            labels[f"{kind}.{name}"] = name + "*" * (kind == "holdout")
        if (key := f"{kind}.{name}{REFUSED}") in keys:
            labels[key] = f"{name}*, refused"
    return labels


def _merged_figures(summary: Summary) -> dict[str, Score]:
    """Returns the merged model's figures, under the keys that the served model's have."""
    end = f"_{WITHOUT_HEAD}"
    figures = {
        key.removesuffix(end): score for key, score in figures_of(summary).items() if key.endswith(end)
    }
    figures[ESTIMATED_FORGETTING] = summary["estimated_without_head"]["forgetting"]
    final = summary["further"][WITHOUT_HEAD]["matrix"][-1]
    figures |= {f"task.{name}": score for name, score in zip(summary["tasks"], final, strict=True)}
    held_out = summary["holdout_without_head"]
    return figures | {f"holdout.{name}": scores["after"] for name, scores in held_out.items()}


def _notes(entries: Sequence[QueuedRun]) -> Iterator[str]:
    if any(entry.plan.profile.model.name == "bridge" for entry in entries):
        yield NOT_CLIP
    summaries = [entry.summary for entry in entries if entry.summary]
    for summary in summaries:
        yield from summary["notes"]
        if summary["parent"]:
            yield f"Continues {summary['parent']}."
        if summary["unscored"]:
            yield f"Left unscored, as their test sets are gone: {', '.join(summary['unscored'])}."
        if summary["skipped_steps"]:
            yield f"Seed {summary['seed']} skipped {summary['skipped_steps']:,} steps with a non-finite loss."
    yield from not_comparable(summaries)

"""The tables and notes that set experiments side by side, for `compare`, `report` and studies."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, product, takewhile

from picca_engine.contract.metrics import Score, by_task, difference, mean_of_all
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import Summary, task_metrics
from picca_tui.reports.comparison import (
    METRIC_TITLES,
    Group,
    differing_keys,
    headline_metrics,
    members_of,
    metric_column,
    score_keys,
    spelt,
)
from picca_tui.reports.document import NOT_CLIP, not_comparable
from picca_tui.reports.tables import ESTIMATE_NOTE, Cell, Column, Estimated, Table

BASE_MODEL = "(base model)"
SCORING = ("benchmark.protocol", "benchmark.split", "benchmark.tasks", "evaluation.gallery")
MOST_GROUPS_ACROSS = 4


def results_table(groups: Sequence[Group]) -> Table:
    keys = headline_metrics(groups)
    columns = [Column("Experiment"), Column("n", 0), *map(metric_column, keys)]
    rows = [[group.label, len(group.finished), *map(group.spread, keys)] for group in groups]
    metrics = dict.fromkeys(name for member in members_of(groups) for name in task_metrics(member.state))
    note = "Figures are the mean ± sample standard deviation over n seeds. " * any(
        g.finished[1:] for g in groups
    )
    note += "Change is that of the held-out sets over the run. " * ("holdout_change" in keys)
    note += 'Refused is the share of known images called "none of these".' * ("refused" in keys)
    return Table(
        f"{' / '.join(metrics) or 'Results'} in percent", columns, rows, note.strip(), "results", stub=1
    )


def sets_table(groups: Sequence[Group]) -> Iterator[Table]:
    finals = [group.estimates(len(sets_of(group)[0]) - 1) if group.finished else {} for group in groups]
    scores = {
        key: [final.get(key) or group.spread(key) for group, final in zip(groups, finals, strict=True)]
        for key in chain(*finals, score_keys(groups)[1])
    }
    return _by_group("Final score of each set", scores, groups, digits=1)


def settings_table(groups: Sequence[Group], keys: Sequence[str]) -> Iterator[Table]:
    return _by_group(
        "Settings that differ", {key: [group.setting(key) for group in groups] for key in keys}, groups
    )


def _by_group(
    title: str, cells: Mapping[str, Sequence[Cell]], groups: Sequence[Group], digits: int | None = None
) -> Iterator[Table]:
    """Yields a table with the groups across, unless that would make it wider than it is long."""
    if len(groups) <= max(MOST_GROUPS_ACROSS, len(cells)):
        across = [group.letter or group.label for group in groups]
        rows = [[key, *values] for key, values in cells.items()]
    else:
        across = list(cells)
        rows = [[group.label, *values] for group, *values in zip(groups, *cells.values(), strict=True)]
    if cells:
        yield Table(
            title, [Column(""), *(Column(heading, digits) for heading in across)], rows, _estimate_note(rows)
        )


def _estimate_note(rows: Sequence[Sequence[Cell]]) -> str:
    return ESTIMATE_NOTE * any(isinstance(cell, Estimated) for row in rows for cell in row)


def runs_table(groups: Sequence[Group]) -> Table:
    columns = [*map(Column, ("Experiment", "Run", "Status", "Device", "Seed")), Column("Seconds", 0)]
    rows: list[list[Cell]] = []
    for group in groups:
        for member in group.members:
            state = member.state
            device = state.plan.device if state.plan else None
            rows.append(
                [group.label, member.run.name, state.status, device, spelt(member.seed), state.seconds]
            )
    return Table("Runs", columns, rows)


def mean_matrix(group: Group, tasks: Sequence[str], held_out: Sequence[str]) -> list[list[Score]]:
    """Returns the seeds' mean scores on these sets, for the base model and after each of the tasks."""

    def row_of(state: RunState, after: int) -> list[Score]:
        scores = state.evaluations[after].holdout if after in state.evaluations else {}
        return [*state.row(after)[: len(tasks)], *map(scores.get, held_out)]

    return [_means([row_of(run.state, after) for run in group.finished]) for after in range(-1, len(tasks))]


def sets_of(group: Group) -> tuple[list[str], list[str]]:
    """Returns the tasks and the held-out sets with an accuracy, of a group that has a finished run."""
    summary = group.finished[0].summary
    return summary["tasks"], [name for name in summary["holdout"] if name not in summary["no_accuracy"]]


def _set_columns(tasks: Sequence[str], held_out: Sequence[str], signed: bool = False) -> list[Column]:
    columns = [Column(task, 1, signed, f"task.{task}") for task in tasks]
    return columns + [Column(f"{name}*", 1, signed, f"holdout.{name}") for name in held_out]


def matrix_table(groups: Sequence[Group]) -> Table:
    """Returns the matrices of finished experiments one below the other, with a column for each set."""
    columns: dict[str, Column] = {}
    records = []
    for group in groups:
        tasks, held_out = sets_of(group)
        of_group = {column.key: column for column in _set_columns(tasks, held_out)}
        columns |= of_group
        for row, scores in enumerate(mean_matrix(group, tasks, held_out), -1):
            cells = dict[str, Cell](zip(of_group, scores, strict=True)) | group.estimates(row)
            records.append((group.label, tasks[row] if row >= 0 else BASE_MODEL, cells))
    rows = [[label, after, *map(scores.get, columns)] for label, after, scores in records]
    heading = [Column("Experiment"), Column("After"), *columns.values()]
    note = "* Held out. " * any(key.startswith("holdout.") for key in columns) + _estimate_note(rows)
    return Table(
        "Score after each task, in percent", heading, rows, note.strip(), "matrix", folded=True, stub=2
    )


def matrix_differences(groups: Sequence[Group]) -> Iterator[Table]:
    """Yields each experiment's matrix minus the first one's, over the tasks that both begin with."""
    finished = [group for group in groups if group.finished]
    for number, group in enumerate(finished[1:], 2):
        first = finished[0]
        pairs = zip(sets_of(first)[0], sets_of(group)[0], strict=False)
        if not (tasks := [task for task, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]):
            continue
        held_out = [name for name in sets_of(first)[1] if name in sets_of(group)[1]]
        matrices = (mean_matrix(side, tasks, held_out) for side in (group, first))
        yield Table(
            f"Matrix of {group.label} minus that of {first.label}, in points",
            [Column("After"), *_set_columns(tasks, held_out, signed=True)],
            [
                [after, *map(difference, *rows)]
                for after, *rows in zip([BASE_MODEL, *tasks], *matrices, strict=True)
            ],
            "* Held out." * bool(held_out),
            name=f"difference-{number}",
            experiment=f"{group.label} minus {first.label}",
            folded=len(finished) > 2,
            stub=1,
        )


def by_dataset(groups: Sequence[Group]) -> Iterator[Table]:
    """Yields the papers' table for each stream, as a column means nothing across protocols or orders."""
    streams: dict[tuple[str, str, tuple[str, ...]], list[Group]] = {}
    for group in (group for group in groups if group.finished):
        summary = group.finished[0].summary
        streams.setdefault((summary["protocol"], summary["split"], tuple(summary["tasks"])), []).append(group)
    for number, ((protocol, _, tasks), of_stream) in enumerate(streams.items(), 1):
        columns = [Column("Metric"), Column("Experiment"), *_set_columns(tasks, ()), Column("Mean", 1)]
        rows = list(_zero_shot_rows(of_stream))
        for metric, group in product(("transfer", "average", "last"), of_stream):
            scores = _means([by_task(metric, member.summary["matrix"]) for member in group.finished])
            rows.append([METRIC_TITLES[metric], group.label, *scores, group.spread(metric)])
        first = of_stream[0].finished[0]
        title = f"{first.summary['metric']} by dataset" + f", {protocol}" * (len(streams) > 1)
        name = "by-dataset" + f"-{number}" * (number > 1)
        yield Table(title, columns, rows, mixed_metrics(first.summary), name, stub=2)


def mixed_metrics(summary: Summary) -> str:
    """Says which tasks are scored by another metric than the first task, if any."""
    tasks_of: dict[str, list[str]] = {}
    for task in summary["tasks"]:
        tasks_of.setdefault(summary["metric_of"].get(task), []).append(task)
    return " ".join(
        f"{metric} is the score of {', '.join(tasks_of[metric])}." for metric in list(tasks_of)[1:]
    )


def _zero_shot_rows(groups: Sequence[Group]) -> Iterator[list[Cell]]:
    """Yields each distinct zero-shot row, which experiments on one model and the same images share."""
    starts: dict[tuple[Score, ...], tuple[Group, list[Score]]] = {}
    for group in groups:
        scores = _means([member.summary["zero_shot"] for member in group.finished])
        starts.setdefault(tuple(score and round(score, 1) for score in scores), (group, scores))
    for group, scores in starts.values():
        yield ["Zero-shot", group.label if len(starts) > 1 else "base model", *scores, mean_of_all(scores)]


def _means(seeds: Sequence[Sequence[Score]]) -> list[Score]:
    return [mean_of_all(scores) for scores in zip(*seeds, strict=True)]


def notes_on(groups: Sequence[Group], *, in_full: bool = False) -> list[str]:
    """Returns what a reader must know before any figure."""
    members = members_of(groups)
    notes = [NOT_CLIP] * any(member.settings.get("model.name") == "bridge" for member in members)
    notes += dict.fromkeys(f"{member.kept_features}." for member in members if member.kept_features)
    for member in (member for member in members if member.state.status != "finished"):
        reason = "".join(f" ({line})" for line in member.summary["message"].splitlines()[:1])
        notes.append(f"{member.run.name} has no results: its status is {member.state.status}{reason}.")
    return notes + not_comparable((member.summary for member in members), in_full=in_full)


def doubts_about(groups: Sequence[Group]) -> Iterator[str]:
    """Yields notes on the faults of a comparison that a study rules out by its design."""
    differing = differing_keys([member.settings for member in members_of(groups)])
    if unlike := [key for key in SCORING if key in differing]:
        yield f"The runs differ in {' and '.join(unlike)}, so their scores measure different things."
    for group in groups:
        for seed, count in Counter(member.seed for member in group.finished).items():
            if count > 1:
                yield f"{group.label} holds seed {seed} {count} times, so its spread is too small."

"""Tables that are read from score matrices: the one that papers print, and two matrices' difference."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from picca_engine.contract.metrics import Score, by_task, difference, mean_of_all
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import metric_names, task_metrics
from picca_tui.reports.comparison import METRIC_TITLES, Group
from picca_tui.reports.tables import Cell, Column, Table

BLOCKS = ("transfer", "average", "last")


def held_out_of(group: Group) -> list[str]:
    start = group.finished[0].state.start
    return start.holdout if start else []


def mean_matrix(group: Group, tasks: int, held_out: Sequence[str]) -> list[list[Score]]:
    """Over seeds, of the first `tasks` tasks and then the held-out sets. The untrained row comes first."""

    def row_of(state: RunState, after: int) -> list[Score]:
        scores = state.evaluations[after].holdout if after in state.evaluations else {}
        return [*state.row(after)[:tasks], *map(scores.get, held_out)]

    return [_means([row_of(member.state, after) for member in group.finished]) for after in range(-1, tasks)]


def matrix_table(
    name: str,
    title: str,
    tasks: Sequence[str],
    held_out: Sequence[str],
    values: Sequence[Sequence[Score]],
    *,
    signed: bool = False,
    folded: bool = False,
) -> Table:
    columns = [
        Column("after", "After"),
        *(Column(f"task.{task}", task, 1, signed) for task in tasks),
        *(Column(f"holdout.{one}", f"{one}*", 1, signed) for one in held_out),
    ]
    rows = [[after, *scores] for after, scores in zip(["(untrained)", *tasks], values, strict=True)]
    return Table(name, title, columns, rows, "* Held out." * bool(held_out), folded, stub=1)


def matrix_differences(groups: Sequence[Group]) -> Iterator[Table]:
    """Each experiment minus the first, for as long as both trained the same tasks in the same order."""
    finished = [group for group in groups if group.finished]
    for number, group in enumerate(finished[1:], 2):
        first = finished[0]
        pairs = zip(first.finished[0].state.tasks, group.finished[0].state.tasks, strict=False)
        if not (tasks := [ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]):
            continue
        held_out = [name for name in held_out_of(first) if name in held_out_of(group)]
        rows = zip(*(mean_matrix(one, len(tasks), held_out) for one in (group, first)), strict=True)
        values = [list(map(difference, *both)) for both in rows]
        title = f"Matrix of {group.label} minus that of {first.label}, in points"
        folded = len(finished) > 2
        yield matrix_table(f"difference-{number}", title, tasks, held_out, values, signed=True, folded=folded)


def by_dataset(groups: Sequence[Group]) -> Iterator[Table]:
    """One table for each stream, as a column means nothing across protocols or orders of tasks."""
    streams: dict[tuple[str, str, tuple[str, ...]], list[Group]] = {}
    for group in (group for group in groups if group.finished):
        summary = group.finished[0].summary
        streams.setdefault((summary["protocol"], summary["split"], tuple(summary["tasks"])), []).append(group)
    for number, ((protocol, _, tasks), own) in enumerate(streams.items(), 1):
        columns = [
            Column("metric", "Metric"),
            Column("experiment", "Experiment"),
            *(Column(f"task.{task}", task, 1) for task in tasks),
            Column("mean", "Mean", 1),
        ]
        rows = [*_zero_shot_rows(own), *(row for metric in BLOCKS for row in _block(metric, own))]
        title = f"{own[0].finished[0].summary['metric']} by dataset" + f", {protocol}" * (len(streams) > 1)
        note = mixed_metrics(own[0].finished[0].state)
        yield Table("by-dataset" + f"-{number}" * (number > 1), title, columns, rows, note, stub=2)


def mixed_metrics(state: RunState) -> str:
    """Which tasks are scored by another metric than the first, if any."""
    names, metrics = metric_names(state), task_metrics(state)
    return " ".join(
        f"{metric} is the score of {', '.join(task for task in state.tasks if names[task] == metric)}."
        for metric in metrics[1:]
    )


def _zero_shot_rows(groups: Sequence[Group]) -> Iterator[list[Cell]]:
    """Experiments on one model and the same images share theirs."""
    starts: dict[tuple[str, ...], tuple[Group, list[Score]]] = {}
    for group in groups:
        scores = _means([member.summary["zero_shot"] for member in group.finished])
        starts.setdefault(tuple("" if one is None else f"{one:.1f}" for one in scores), (group, scores))
    for group, scores in starts.values():
        yield ["Zero-shot", group.label if len(starts) > 1 else "untrained", *scores, mean_of_all(scores)]


def _block(metric: str, groups: Sequence[Group]) -> Iterator[list[Cell]]:
    for group in groups:
        scores = _means([by_task(metric, member.summary["matrix"]) for member in group.finished])
        yield [METRIC_TITLES[metric], group.label, *scores, group.spread(metric)]


def _means(seeds: Sequence[Sequence[Score]]) -> list[Score]:
    return [mean_of_all(scores) for scores in zip(*seeds, strict=True)]

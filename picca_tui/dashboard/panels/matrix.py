"""The score matrix as a heat map, and the metrics that are read from it."""

from dataclasses import dataclass
from pathlib import Path

from picca_engine.contract.events import EstimatedScore
from picca_engine.contract.metrics import Score, cells_of, difference
from picca_engine.contract.requirements import only_estimated
from picca_engine.contract.state import WITHOUT_HEAD, RunState, merged_scores
from picca_engine.contract.summary import summarise
from picca_tui.dashboard.panels.accuracy import metric_mark, metric_name, serving_words
from picca_tui.drawing import numbers
from picca_tui.drawing.lines import (
    Drawing,
    Line,
    Room,
    Span,
    fit,
    join,
    key_hint,
    labelled,
    muted,
    shorten,
    waiting,
    width_of,
)
from picca_tui.drawing.numbers import ESTIMATE_KEY, ESTIMATE_MARK
from picca_tui.drawing.palette import HEAT_LEVELS
from picca_tui.standings import last_row, metrics_so_far

MEANINGS = {
    "transfer": "tasks before their training: above the diagonal, each column averaged first",
    "average": "every cell below the zero-shot row",
    "last": "the final row",
    "forgetting": "each earlier task's best from its own row on, minus its final score",
}
OTHER_METRICS = {"holdout": "Held out", "holdout_change": "its change", "stepwise_forgetting": "Stepwise"}
CHANGE = "change from zero-shot"
CHANGE_LEVELS = (0.5, 1, 2, 4, 8, 16, 32)
Cell = tuple[int, int]
"""(row, column)"""


@dataclass(frozen=True)
class MatrixView:
    """What the user has chosen on the matrix page. Row -1 is the base model."""

    row: int = -1
    column: int = 0
    metric: str | None = None
    values: str | None = None
    """What the cells show: None for the scores, CHANGE, or the name of a further matrix."""

    @property
    def further(self) -> str | None:
        return None if self.values == CHANGE else self.values


def choices_of_values(state: RunState) -> list[str | None]:
    further = {name: None for evaluation in state.evaluations.values() for name in evaluation.further}
    return [None, CHANGE, *further]


def cells_behind(metric: str, state: RunState, further: str | None = None) -> set[Cell]:
    """Returns the cells that enter the metric so far."""
    last = last_row(state)
    if metric != "forgetting":
        return set(cells_of(metric, last + 1))
    matrix = [state.row(row, further) for row in range(last + 1)]
    best = {(max(range(task, last), key=lambda row: matrix[row][task] or 0.0), task) for task in range(last)}
    return best | {(last, task) for task in range(last)}


def cell_size(tasks: int, room: Room) -> tuple[int, int]:
    """Returns a cell's width and height, which grow to use the room."""
    width = min(max((room.width - min(room.width // 5, 16)) // max(tasks, 1), 1), 24)
    height = 3 if width >= 9 and 3 * (tasks + 1) + 1 <= room.height else 1
    return width, height


def heat_map(state: RunState, room: Room, view: MatrixView) -> Drawing:
    title = f"{metric_name(state)} matrix"
    count = len(state.tasks)
    if not state.evaluations or not count:
        return waiting(title, "The zero-shot row comes first, then one after each task.", room)
    width, height = cell_size(count, room)
    digits = len(str(count))
    longest = max(width_of([(name, "")]) for name in (*state.tasks, "zero-shot"))
    label = max(min(longest + digits + 2, room.width - width * count), min(room.width // 5, 16))
    columns = _window(view.column, count, (room.width - label) // width)
    # The zero-shot row stays in view, as every other is read against it.
    rows = [-1, *_window(view.row, count, (room.height - 1) // height - 1)]
    behind = cells_behind(view.metric, state, view.further) if view.metric else None
    lines: list[Line] = []
    for row in rows:
        name = "zero-shot"
        if row >= 0:
            name = f"{row + 1:>{digits}} {shorten(state.tasks[row], label - digits - 2)}"
        values, estimates = _values(state, row, view)
        cells = [
            _cell(values[column], (row, column), view, behind, width, room, estimated=column in estimates)
            for column in columns
        ]
        above: Line = [(" " * label, ""), *((" " * width, _unmarked(ink)) for _, ink in cells)]
        middle = fit([(name, "bold" if row == view.row else "muted")], label)
        middle += [span for cell in cells for span in _marked_figure(*cell)]
        below = above[:1] + [
            (_interval(estimates.get(column), width).center(width), ink)
            for column, (_, ink) in zip(columns, above[1:], strict=True)
        ]
        lines += [above, middle, below] if height == 3 else [middle]
    head = fit(muted("after" if label < 13 else "after task"), label) + _heading(state, columns, width, view)
    figures = [[(view.values.replace("_", " "), "warn")] if view.values else [], _readout(state, view)]
    estimated = any(_values(state, row, view)[1] for row in rows)
    notes = [
        muted(ESTIMATE_KEY, estimated),
        key_hint("arrows", "cell"),
        key_hint("enter", "why"),
        key_hint("v", "values"),
    ]
    notes.append(_scale(view, width, room))
    if 1 < len(rows) <= count:
        notes.append(muted(f"rows {rows[1] + 1}-{rows[-1] + 1}"))
    return Drawing(title, lines, figures, notes, head=[head])


def _window(cursor: int, count: int, fits: int) -> range:
    first = max(min(cursor - fits // 2, count - fits), 0)
    return range(first, min(first + fits, count))


def _values(state: RunState, row: int, view: MatrixView) -> tuple[list[Score], dict[int, EstimatedScore]]:
    """Returns a row's values, and the estimates among them by their column."""
    values, frame = state.row(row, view.further), state.evaluations.get(row)
    if frame and view.further:
        frame = merged_scores(frame) if view.further == WITHOUT_HEAD else None
    estimates = state.unmeasured(frame)
    values = [
        estimates[column].score if column in estimates else value for column, value in enumerate(values)
    ]
    if view.values != CHANGE:
        return values, estimates
    starts = state.row(-1)
    changes = {
        column: EstimatedScore(score=now.score - start, low=now.low - start, high=now.high - start)
        for column, now in estimates.items()
        if (start := starts[column]) is not None
    }
    return list(map(difference, values, starts)), changes


def _interval(estimate: EstimatedScore | None, width: int) -> str:
    """Writes an estimate's interval, if there is one and it fits."""
    text = numbers.interval(estimate.low, estimate.high) if estimate else ""
    return text * (len(text) <= width)


def _unmarked(ink: str) -> str:
    return ink.replace("underline", "").replace("reverse", "")


def _marked_figure(text: str, ink: str) -> Line:
    """Splits a cell so that the underline and the cursor cover its figure, and not its whole width."""
    if ink == _unmarked(ink):
        return [(text, ink)]
    before, figure, after = text.partition(text.strip() or text)
    return [(before, _unmarked(ink)), (figure, ink), (after, _unmarked(ink))]


def _tint(value: float, change: bool) -> tuple[str, int]:
    if change:
        return "gain" if value > 0 else "loss", sum(abs(value) >= bound for bound in CHANGE_LEVELS)
    return "heat", int(min(max(value, 0), 99.9) / 100 * HEAT_LEVELS)


def _cell(
    value: Score,
    cell: Cell,
    view: MatrixView,
    behind: set[Cell] | None,
    width: int,
    room: Room,
    *,
    estimated: bool,
) -> Span:
    chosen = " reverse bold" if cell == (view.row, view.column) else ""
    left_out = behind is not None and cell not in behind
    if value is None or (left_out and (width < 3 or not room.colour)):
        return "·".center(width), f"faint{chosen}"
    ramp, level = _tint(value, view.values == CHANGE)
    diagonal = " bold underline" if cell[0] == cell[1] and width >= 3 else ""
    ink = "faint" if left_out else f"{ramp}{level}"
    text = _cell_text(value, level, view.values == CHANGE, width)
    if estimated:
        # The mark never gives way, or a narrow cell would pass for a measured one.
        choices = (ESTIMATE_MARK + figure for figure in (text.strip(), f"{value:z.0f}", ""))
        text = next(choice for choice in choices if len(choice) <= width).center(width)
    return text, f"{ink}{diagonal}{chosen}"


def _cell_text(value: float, level: int, change: bool, width: int) -> str:
    sign = "+" if change and abs(value) >= 0.5 else ""
    for text in (f"{value:{sign}z.1f}", f"{value:{sign}z.0f}")[width < 5 + change :]:
        if width >= 3 and len(text) <= width:
            return text.rjust(min(width, 4 + change)).center(width) if "." in text else text.rjust(width)
    if change:
        return (" " if level < 2 else "+" if value > 0 else "-") * width
    # One digit, the tens, says more than a shade can.
    return str(int(min(max(value, 0), 99.9))).rjust(2, "0")[:width].ljust(width)


def _heading(state: RunState, columns: range, width: int, view: MatrixView) -> Line:
    if width < 3:
        text = ""
        for index, task in enumerate(columns):
            if (task + 1) % 5 == 0 or task == 0:
                text = text.ljust(index * width) + str(task + 1)
        return [(text, "muted")]
    line: Line = []
    for task in columns:
        name = shorten(state.tasks[task], width - 1) if width >= 9 else str(task + 1)
        line += fit([(name, "bold" if task == view.column else "muted")], width, "^" if width >= 5 else ">")
    return line


def _readout(state: RunState, view: MatrixView) -> Line:
    """Writes the chosen cell in full, however small it is drawn."""
    row, column = min(view.row, len(state.tasks) - 1), min(view.column, len(state.tasks) - 1)
    when = f"after {shorten(state.tasks[row], 16)}" if row >= 0 else "zero-shot"
    values, estimates = _values(state, row, view)
    value = numbers.score(values[column], ESTIMATE_MARK * (column in estimates))
    name = state.tasks[column]
    mark = _interval(estimates.get(column), 16) or metric_mark(state, name)
    return [(shorten(name, 16), ""), (f" {when} ", "muted"), (value, "bold"), (mark and f" {mark}", "muted")]


def _scale(view: MatrixView, width: int, room: Room) -> Line:
    if view.values == CHANGE:
        return [(" lost ", "loss5"), (" gained ", "gain5")] if room.colour else []
    tens = [(" digits are tens", "muted")] if width == 1 else []
    ramp = [(" ", f"heat{level}") for level in range(HEAT_LEVELS)]
    return [("0 ", "muted"), *ramp, (" 100", "muted"), *tens] if room.colour else tens


def matrix_metrics(state: RunState, room: Room, view: MatrixView) -> Drawing:
    done, count = last_row(state) + 1, len(state.tasks)
    figures = [
        [(f"{name.capitalize()} {numbers.score(value)}", "key reverse" if name == view.metric else "bold")]
        for name, value in metrics_so_far(state, view.further).items()
    ]
    if count and done == count:
        summary = summarise(state, Path())
        for lost in () if view.further else only_estimated(summary).values():
            figures.append(labelled("estimated", numbers.score(lost, ESTIMATE_MARK), "bold"))
        figures += [
            labelled(label, numbers.score(value))
            for name, label in OTHER_METRICS.items()
            if (value := summary["metrics"].get(name)) is not None
        ]
    meaning = muted(MEANINGS.get(view.metric or "", "Row i holds every task's score after training task i."))
    serving = [] if view.further else serving_words(state.serving(done - 1))
    caveats = "; ".join(state.plan.caveats) if state.plan else ""
    return Drawing(
        "Metrics" if done == count else f"Metrics of the first {done} of {count} tasks",
        [join(figures, room.width, ("   ", "")), meaning],
        figures=serving,
        notes=[key_hint("b", "show the cells behind a metric"), muted(caveats)],
    )

"""The compare screen's panels."""

from picca_tui.drawing.chart import MARKS, Axes, Curve, chart, needs_marks
from picca_tui.drawing.lines import Drawing, Line, Room, Span, key_hint, muted, shorten, waiting, wrap
from picca_tui.drawing.palette import curve_ink
from picca_tui.drawing.table import Column, table, text_column
from picca_tui.reports.compare import as_document
from picca_tui.reports.comparison import Comparison, Group, headline_metrics, metric_column, score_keys
from picca_tui.reports.document import as_markdown
from picca_tui.reports.tables import cell_text
from picca_tui.standings import Quantity, over_seeds

METRIC_RANKS = {"last": 0, "forgetting": 1, "average": 2, "transfer": 3, "holdout": 4}


def _letter(index: int, comparison: Comparison, before: str = "") -> Span:
    return f"{before} {comparison.groups[index].letter}", f"{curve_ink(index)} bold"


def _swatch(index: int, comparison: Comparison, room: Room) -> Span:
    marks = needs_marks(room, len(comparison.groups))
    return _letter(index, comparison, MARKS[index % len(MARKS)] if marks else "━")


def _count(group: Group) -> Line:
    done, count = len(group.finished), len(group.members)
    return [(str(done), "")] if done == count else [(f"{done} of {count}", "warn")]


def results(comparison: Comparison, room: Room) -> Drawing:
    groups = comparison.groups
    sign = "+-" if room.ascii else "±"

    def scores(key: str, title: str, rank: int) -> Column:
        texts = [cell_text(group.spread(key), metric_column(key)).replace("±", sign) for group in groups]
        return text_column(title, texts, rank=rank)

    names = [
        [_swatch(index, comparison, room), (" ", ""), (group.label, "")] for index, group in enumerate(groups)
    ]
    columns = [
        Column("", names),
        Column("n", [_count(group) for group in groups]),
        *(
            scores(key, metric_column(key).title, METRIC_RANKS.get(key, 5))
            for key in headline_metrics(groups)
        ),
        *(scores(key, shorten(key.partition(".")[2], 14), 6) for key in score_keys(groups)[1][:20]),
    ]
    head, *lines = table(columns, room.width, least=16)
    figures = [muted(f"mean {sign} s.d. of n finished seeds", any(group.finished[1:] for group in groups))]
    notes = [key_hint("y", "copy as Markdown")]
    return Drawing("Results", lines, figures, notes, head=[head], source=as_markdown(as_document(comparison)))


def settings(comparison: Comparison, room: Room) -> Drawing:
    """Draws a line for each value of each key, with the letters of those that have it."""
    lines: list[Line] = []
    for key in comparison.settings:
        holders: dict[str, list[int]] = {}
        for index, group in enumerate(comparison.groups):
            holders.setdefault(group.setting(key), []).append(index)
        lines += wrap(key, room.width, "bold")
        for value, indices in holders.items():
            letters = [_letter(index, comparison) for index in indices[:6]]
            letters += [(f" +{len(indices) - 6}", "muted")] if indices[6:] else []
            margin = sum(len(text) for text, _ in letters) + 2
            for row, piece in enumerate(wrap(value, room.width - margin)):
                lines.append([*([(" " * margin, "")] if row else [*letters, ("  ", "")]), *piece])
    lines = lines or [[("None, seeds aside.", "muted")]]
    for note in as_document(comparison).notes:
        lines += [[], *wrap(note, room.width, "muted")]
    return Drawing("Settings that differ", lines)


def overlay(comparison: Comparison, quantity: Quantity, room: Room) -> Drawing:
    curves = []
    for index, group in enumerate(comparison.groups):
        mean, spread = over_seeds([quantity.points(member.state) for member in group.members])
        curves.append(Curve(group.letter, curve_ink(index), mean, spread=spread))
    lines = chart(curves, room, Axes(floor=quantity.floor, least_span=1, unit=quantity.unit))
    if not lines:
        return waiting(quantity.title, "Not measured in these runs.", room)
    ranges = [[("band: the seeds' range", "muted")]] if any(curve.spread for curve in curves) else []
    legend = [[_swatch(index, comparison, room)] for index, curve in enumerate(curves) if curve.points]
    estimated = quantity.is_score and any(member.state.estimates for member in comparison.members)
    figures = [[("~ on samples" if estimated else "by step", "muted")]]
    return Drawing(quantity.title, lines, figures=figures, notes=[*legend, *ranges])

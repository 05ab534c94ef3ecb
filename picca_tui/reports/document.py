"""What a report says: sections of tables and figures. Every string is plain text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from rich.console import Console

from picca_engine.contract.metrics import Score
from picca_engine.contract.summary import Summary
from picca_engine.host.markdown import markdown_text
from picca_tui.output import say
from picca_tui.reports.tables import Interval, Table, markdown_grid, markdown_page, print_table

NOT_CLIP = "bridge is a small stand-in, not CLIP; its scores say nothing of CLIP's."
Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Trace:
    label: str
    points: Points
    band: Sequence[tuple[float, float, float]] = ()
    """(x, low, high)"""
    line: bool = True
    markers: bool = False
    reference: bool = False
    """Whether the other traces are set against this one, which is then grey."""
    names: Sequence[str] = ()
    """The words beside the points."""


@dataclass(frozen=True)
class Plot:
    title: str
    x: str
    y: str
    traces: Sequence[Trace]
    stages: Sequence[tuple[str, float, float]] = ()
    """(task, first step, last step)"""
    floor: float | None = None
    whole_x: bool = False


@dataclass(frozen=True)
class Dots:
    """A row for each label, with an estimate and its interval, and the seeds behind it."""

    title: str
    x: str
    rows: Sequence[tuple[str, Interval | None, Sequence[float]]]
    line_at: float | None = None


@dataclass(frozen=True)
class Heatmap:
    title: str
    x: str
    y: str
    columns: Sequence[str]
    rows: Sequence[str]
    values: Sequence[Sequence[float | None]]
    limits: tuple[float, float] | None = None
    outlined: Sequence[tuple[int, int]] = ()
    """(row, column)"""
    estimated: Sequence[tuple[int, int]] = ()
    """The cells whose values are estimates."""


Panel = Plot | Dots | Heatmap


@dataclass(frozen=True)
class Figure:
    name: str
    """The stem of the figure's files, never made from a user's text."""
    caption: str
    panels: Sequence[Panel]
    across: int = 2


@dataclass(frozen=True)
class Gallery:
    """Pictures, which only the page shows."""

    title: str
    pictures: Sequence[tuple[str, Sequence[str], str]]
    """(a JPEG in base64, the lines of its caption, its path)"""


@dataclass(frozen=True)
class Section:
    title: str
    items: Sequence[Table | Figure | Gallery]
    text: Sequence[str] = ()


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    sections: Sequence[Section]
    notes: Sequence[str] = ()

    @property
    def tables(self) -> list[Table]:
        return [item for section in self.sections for item in section.items if isinstance(item, Table)]


def print_document(console: Console, document: Document) -> None:
    title, tables, notes = _in_brief(document)
    say(console, f"\n{title}", "bold")
    for table in tables:
        say(console, f"\n{table.title}")
        print_table(console, table)
    if notes:
        say(console, "\n" + "\n".join(notes))


def as_markdown(document: Document) -> str:
    title, tables, notes = _in_brief(document)
    parts = [part for table in tables for part in (markdown_text(table.title), markdown_grid(table))]
    return markdown_page(title, parts, notes)


def _in_brief(document: Document) -> tuple[str, list[Table], list[str]]:
    """Returns a document's title, the tables that are not folded away, and each note once."""
    tables = [table for table in document.tables if not table.folded]
    notes = [
        *(line for section in document.sections for line in section.text),
        *(table.note for table in tables if table.note),
        *document.notes,
    ]
    return ": ".join(filter(None, [document.title, document.subtitle])), tables, list(dict.fromkeys(notes))


def ranked(values: Sequence[Score]) -> Points:
    return [(rank, value) for rank, value in enumerate(values, 1) if value is not None]


def mean_trace(label: str, seeds: Sequence[Points], *, markers: bool = False) -> Trace:
    """Returns the mean and the range of curves that share their x values."""
    columns = [(points[0][0], [y for _, y in points]) for points in zip(*seeds, strict=False)]
    band = [(x, min(ys), max(ys)) for x, ys in columns] if len(seeds) > 1 else []
    return Trace(label, [(x, fmean(ys)) for x, ys in columns], band, markers=markers)


def not_comparable(summaries: Iterable[Summary], *, in_full: bool = False) -> list[str]:
    """Returns one note on how the runs' data differs from the published benchmark's, if it does."""
    caveats = list(dict.fromkeys(caveat for summary in summaries for caveat in summary["caveats"]))
    if len(caveats) > 2 and not in_full:
        caveats[1:] = [f"and {len(caveats) - 1} more reasons, under `caveats` in summary.json"]
    return [f"Not comparable with published results: {'; '.join(caveats)}."] if caveats else []

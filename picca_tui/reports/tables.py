"""The one table, and its formats: for a terminal, Markdown, LaTeX, CSV and JSON. Text stays text in each."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

import rich.box
import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from picca_engine.contract.metrics import Score
from picca_engine.errors import printable
from picca_engine.host.markdown import markdown_text
from picca_tui.drawing.numbers import ESTIMATE_MARK
from picca_tui.output import as_written, say

FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
# The last rows hold what pdfLaTeX would print as another sign, or refuse.
LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        # After the \\ that ends a row, these would be read as its arguments.
        **{sign: f"{{{sign}}}" for sign in "[]*"},
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "°": r"$^\circ$",
        "×": r"$\times$",
        "ρ": r"$\rho$",
        "≈": r"$\approx$",
    }
)


class Spread(NamedTuple):
    mean: float
    sd: float | None
    """The sample standard deviation; None for one run."""


class Interval(NamedTuple):
    """An estimate, with its 95% confidence interval where there are data enough for one."""

    value: float
    low: float | None = None
    high: float | None = None


class Estimated(NamedTuple):
    """A figure that was estimated with no image, with its interval unless it is a mean or a part."""

    value: float
    low: float | None = None
    high: float | None = None


ESTIMATE_NOTE = (
    f"{ESTIMATE_MARK} marks what is estimated and not measured, as its images are gone. "
    "Its interval is meant to hold nine times in ten."
)
Cell = str | float | Spread | Interval | Estimated | None


def as_estimated(value: Score) -> Estimated | None:
    return None if value is None else Estimated(value)


@dataclass
class Column:
    title: str
    digits: int | None = None
    """The decimals of a column of figures; None for a column of words."""
    signed: bool = False
    key: str = ""
    """The column's name in CSV and JSON; by default, its title in lower case."""

    def __post_init__(self) -> None:
        self.key = self.key or self.title.lower()


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    name: str = ""
    """The stem of the table's files, never made from a user's text. An unnamed table gets no files."""
    experiment: str = ""
    """The experiment that only the title names. CSV has no title, so it gets this as a column."""
    folded: bool = False
    """Whether the page shows the table only when asked, and a terminal not at all."""
    stub: int = 0
    """If set, a narrow terminal shows the table in parts, which each repeat this many first columns."""


def spread_of(scores: Iterable[Score]) -> Spread | None:
    known = [score for score in scores if score is not None]
    return Spread(fmean(known), stdev(known) if len(known) > 1 else None) if known else None


def cell_text(cell: Cell, column: Column) -> str:
    def number(value: float) -> str:
        return f"{value:{'+' if column.signed else ''}z,.{column.digits or 0}f}"

    match cell:
        case None:
            return "-"
        case str():
            return printable(cell)
        case Spread(mean, float(sd)):
            # Without spaces, seven metrics fit 80 columns.
            return f"{number(mean)}±{sd:,.{column.digits or 0}f}"
        case Estimated():
            return ESTIMATE_MARK + cell_text(Interval(*cell), column)
        case Interval(value, float(low), float(high)):
            return f"{number(value)} [{number(low)}, {number(high)}]"
    return number(cell[0] if isinstance(cell, tuple) else cell)


def text_rows(table: Table) -> list[list[str]]:
    return [[cell_text(*pair) for pair in zip(row, table.columns, strict=True)] for row in table.rows]


def print_table(console: Console, table: Table) -> None:
    for number, indices in enumerate(_parts(table, console.width)):
        if number:
            say(console, "")
        rows = [[row[index] for index in indices] for row in table.rows]
        _print_grid(console, Table("", [table.columns[index] for index in indices], rows))


def _parts(table: Table, width: int) -> list[list[int]]:
    """Splits a table's columns into parts that fit, as rich would break figures across lines."""
    grid = [[printable(column.title) for column in table.columns], *text_rows(table)]
    widths = [max(map(cell_len, cells)) + 2 for cells in zip(*grid, strict=True)]
    stub = list(range(table.stub))
    parts = [stub.copy()]
    for index in range(table.stub, len(widths)):
        if stub and parts[-1] != stub and sum(widths[column] for column in (*parts[-1], index)) - 2 > width:
            parts.append(stub.copy())
        parts[-1].append(index)
    return parts


def _print_grid(console: Console, table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    intervals = {
        index
        for row in table.rows
        for index, cell in enumerate(row)
        if isinstance(cell, Interval | Estimated) and cell.low is not None
    }
    for index, column in enumerate(table.columns):
        grid.add_column(
            Text(as_written(column.title, console)),
            justify="left" if column.digits is None else "right",
            overflow="fold",
            # Several unbroken intervals might not fit, and would then be cropped.
            no_wrap=intervals == {index} and console.width >= 80,
        )
    for row in text_rows(table):
        grid.add_row(*(Text(as_written(cell, console)) for cell in row))
    console.print(grid)


def markdown_grid(table: Table) -> str:
    header = [markdown_text(column.title) for column in table.columns]
    rule = ["---" if column.digits is None else "--:" for column in table.columns]
    rows = [map(markdown_text, row) for row in text_rows(table)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def markdown_page(heading: str, parts: Iterable[str], notes: Iterable[str], level: int = 3) -> str:
    bullets = "\n".join(f"- {markdown_text(note)}" for note in notes if note)
    return "\n\n".join(filter(None, [f"{'#' * level} {markdown_text(heading)}", *parts, bullets])) + "\n"


def to_markdown(table: Table, notes: list[str]) -> str:
    return markdown_page(table.title, [markdown_grid(table)], [table.note, *notes])


def to_latex(table: Table, notes: list[str]) -> str:
    def line(cells: list[str]) -> str:
        return f"    {' & '.join(cells)} \\\\"

    def set_in_type(text: str, column: Column) -> str:
        return latex_text(text) if column.digits is None else re.sub(r"-(?=\d)", "$-$", latex_text(text))

    caption = " ".join(filter(None, [f"{table.title}.", table.note, *notes]))
    rows = [list(map(set_in_type, row, table.columns)) for row in text_rows(table)]
    alignment = "".join("l" if column.digits is None else "r" for column in table.columns)
    body = list(map(line, rows))
    if table.stub > 1:
        # The first column then names blocks of rows, which papers set apart.
        for index in range(1, len(rows)):
            same = rows[index][0] == rows[index - 1][0]
            body[index] = line(["", *rows[index][1:]]) if same else f"    \\midrule\n{body[index]}"
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}.",
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{latex_text(caption)}}}",
            rf"  \label{{tab:{table.name}}}",
            rf"  \begin{{tabular}}{{{alignment}}}",
            r"    \toprule",
            line([latex_text(column.title) for column in table.columns]),
            r"    \midrule",
            *body,
            r"    \bottomrule",
            r"  \end{tabular}",
            r"\end{table}",
            "",
        ]
    )


def latex_text(text: str) -> str:
    # Two of these in a row would become a dash or a quotation mark.
    return re.sub(r"([-',])(?=\1)", r"\1{}", printable(text).translate(LATEX))


def to_records(table: Table) -> list[dict[str, Any]]:
    """Returns the rows at full precision. A spread adds KEY.sd, and an interval KEY.low and KEY.high.

    An estimate leaves KEY null, and goes to KEY.estimated with its own .low and .high.
    """
    records: list[dict[str, Any]] = [{} for _ in table.rows]
    for index, column in enumerate(table.columns):
        cells = [row[index] for row in table.rows]
        parts = next((cell._fields[1:] for cell in cells if isinstance(cell, Spread | Interval)), ())
        has_estimates = any(isinstance(cell, Estimated) for cell in cells)
        for record, cell in zip(records, cells, strict=True):
            measured, estimate = (None, cell) if isinstance(cell, Estimated) else (cell, (None,) * 3)
            record[column.key] = measured[0] if isinstance(measured, tuple) else measured
            record |= {f"{column.key}.{part}": getattr(measured, part, None) for part in parts}
            if has_estimates:
                keys = (f"{column.key}.estimated{end}" for end in ("", ".low", ".high"))
                record |= zip(keys, estimate, strict=True)
    return records


def to_csv(table: Table) -> str:
    experiment = {"experiment": table.experiment} if table.experiment else {}
    records = [experiment | record for record in to_records(table)]
    header = list(records[0]) if records else [column.key for column in table.columns]
    return csv_text([header, *(record.values() for record in records)])


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text

"""The one table, and its formats: for a terminal, Markdown, LaTeX, CSV and JSON. Text stays text in each."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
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


Cell = str | float | Spread | Interval | None


@dataclass(frozen=True)
class Column:
    key: str
    """Its name in CSV and JSON."""
    title: str
    digits: int | None = None
    """None for a column of words."""
    signed: bool = False


@dataclass(frozen=True)
class Table:
    name: str
    """The stem of its files. Never made from a user's text."""
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    folded: bool = False
    """The page shows it only when asked."""
    stub: int = 0
    """If set, a narrow terminal shows the table in parts, which each repeat this many first columns."""


def spread_of(scores: Sequence[Score]) -> Spread | None:
    known = [score for score in scores if score is not None]
    return Spread(fmean(known), stdev(known) if len(known) > 1 else None) if known else None


def word_columns(*titles: str) -> list[Column]:
    return [Column(title.lower(), title) for title in titles]


def shown(cell: Cell, column: Column) -> str:
    def number(value: float) -> str:
        return f"{value:{'+' if column.signed else ''}z,.{column.digits or 0}f}"

    match cell:
        case None:
            return "-"
        case str():
            return printable(cell)
        case Spread(mean, sd):
            return number(mean) + ("" if sd is None else f" ± {sd:,.{column.digits or 0}f}")
        case Interval(value, low, high):
            return number(value) + (
                "" if low is None or high is None else f" [{number(low)}, {number(high)}]"
            )
    return number(cell)


def shown_rows(table: Table) -> list[list[str]]:
    return [[shown(*pair) for pair in zip(row, table.columns, strict=True)] for row in table.rows]


def print_table(console: Console, table: Table) -> None:
    for number, part in enumerate(_parts(table, console.width) if table.stub else [table]):
        if number:
            say(console, "")
        _print_grid(console, part)


def _parts(table: Table, width: int) -> Iterator[Table]:
    """Or rich would break figures across lines."""
    grid = [[printable(column.title) for column in table.columns], *shown_rows(table)]
    widths = [max(map(cell_len, cells)) + 2 for cells in zip(*grid, strict=True)]
    stub = list(range(table.stub))
    parts = [stub.copy()]
    for place in range(table.stub, len(widths)):
        if parts[-1] != stub and sum(widths[one] for one in (*parts[-1], place)) - 2 > width:
            parts.append(stub.copy())
        parts[-1].append(place)
    for part in parts:
        rows = [[row[place] for place in part] for row in table.rows]
        yield replace(table, columns=[table.columns[place] for place in part], rows=rows)


def _print_grid(console: Console, table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    intervals = {place for row in table.rows for place, cell in enumerate(row) if isinstance(cell, Interval)}
    for place, column in enumerate(table.columns):
        grid.add_column(
            Text(as_written(column.title, console)),
            justify="left" if column.digits is None else "right",
            overflow="fold",
            # Several unbroken intervals might not fit, and would then be cropped.
            no_wrap=intervals == {place} and console.width >= 80,
        )
    for row in shown_rows(table):
        grid.add_row(*(Text(as_written(cell, console)) for cell in row))
    with suppress(OSError):  # The terminal has hung up.
        console.print(grid)


def markdown_grid(table: Table) -> str:
    header = [markdown_text(column.title) for column in table.columns]
    rule = ["---" if column.digits is None else "--:" for column in table.columns]
    rows = [map(markdown_text, row) for row in shown_rows(table)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def markdown_page(title: str, parts: Iterable[str], notes: Sequence[str]) -> str:
    return "\n\n".join(filter(None, [f"### {markdown_text(title)}", *parts, as_bullets(notes)])) + "\n"


def to_markdown(table: Table, notes: list[str]) -> str:
    return markdown_page(table.title, [markdown_grid(table)], [*filter(None, [table.note]), *notes])


def as_bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)


def to_latex(table: Table, notes: list[str]) -> str:
    def line(cells: list[str]) -> str:
        return f"    {' & '.join(cells)} \\\\"

    def set_in_type(text: str, column: Column) -> str:
        return latex_text(text) if column.digits is None else re.sub(r"-(?=\d)", "$-$", latex_text(text))

    caption = " ".join(filter(None, [f"{table.title}.", table.note, *notes]))
    rows = [
        [set_in_type(*pair) for pair in zip(row, table.columns, strict=True)] for row in shown_rows(table)
    ]
    body = list(map(line, rows))
    if table.stub > 1:
        # The first column then names blocks of rows, which papers set apart.
        for place in range(1, len(rows)):
            same = rows[place][0] == rows[place - 1][0]
            body[place] = line(["", *rows[place][1:]]) if same else f"    \\midrule\n{body[place]}"
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}.",
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{latex_text(caption)}}}",
            rf"  \label{{tab:{table.name}}}",
            rf"  \begin{{tabular}}{{{''.join('l' if one.digits is None else 'r' for one in table.columns)}}}",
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
    """At full precision. A spread adds the key KEY.sd, and an interval KEY.low and KEY.high."""
    records: list[dict[str, Any]] = [{} for _ in table.rows]
    for place, column in enumerate(table.columns):
        cells = [row[place] for row in table.rows]
        parts = next((cell._fields[1:] for cell in cells if isinstance(cell, Spread | Interval)), ())
        for record, cell in zip(records, cells, strict=True):
            record[column.key] = cell[0] if isinstance(cell, tuple) else cell
            record |= {f"{column.key}.{part}": getattr(cell, part, None) for part in parts}
    return records


def to_csv(table: Table) -> str:
    records = to_records(table)
    header = list(records[0]) if records else [column.key for column in table.columns]
    return csv_text([header, *(record.values() for record in records)])


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text

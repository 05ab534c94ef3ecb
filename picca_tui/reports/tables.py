"""One table as text for a terminal or Markdown, as LaTeX, and as records for CSV and JSON."""

import csv
import io
import re
from itertools import takewhile
from typing import Any

from rich.console import Console

from picca_engine.errors import printable
from picca_tui.headless.results import Block, Results, as_markdown, print_results
from picca_tui.reports.compare import inert
from picca_tui.reports.comparison import Spread
from picca_tui.reports.document import Cell, Column, Document, Interval, Table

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
AS_ASCII = str.maketrans({"±": "+-", "°": "deg", "×": "x", "ρ": "rho"})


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


def as_block(table: Table) -> Block:
    words = len(list(takewhile(lambda column: column.digits is None, table.columns)))
    return Block(table.title, [column.title for column in table.columns], shown_rows(table), words)


def as_results(document: Document) -> Results:
    tables = [table for table in document.tables if not table.folded]
    notes = [
        *(line for section in document.sections for line in section.text),
        *(table.note for table in tables if table.note),
        *document.notes,
    ]
    title = f"{document.title}: {document.subtitle}"
    return Results(title, [as_block(table) for table in tables], list(dict.fromkeys(notes)))


def print_document(console: Console, document: Document) -> None:
    results = as_results(document)
    if not console.encoding.startswith("utf"):

        def plain(texts: list[str]) -> list[str]:
            return [text.translate(AS_ASCII) for text in texts]

        blocks = [
            Block(plain([block.title])[0], plain(block.header), list(map(plain, block.rows)), block.words)
            for block in results.blocks
        ]
        results = Results(results.title, blocks, plain(results.notes))
    print_results(console, results)


def to_markdown(table: Table, notes: list[str]) -> str:
    block = as_block(table)
    untitled = Block("", block.header, block.rows, block.words)
    return as_markdown(Results(table.title, [untitled], [*filter(None, [table.note]), *notes]))


def to_latex(table: Table, notes: list[str]) -> str:
    def line(cells: list[str]) -> str:
        return f"    {' & '.join(cells)} \\\\"

    def set_in_type(text: str, column: Column) -> str:
        return latex_text(text) if column.digits is None else re.sub(r"-(?=\d)", "$-$", latex_text(text))

    caption = " ".join(filter(None, [f"{table.title}.", table.note, *notes]))
    rows = [
        [set_in_type(*pair) for pair in zip(row, table.columns, strict=True)] for row in shown_rows(table)
    ]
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
            *map(line, rows),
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
    text = io.StringIO()
    rows = [header, *(record.values() for record in records)]
    csv.writer(text, lineterminator="\n").writerows([inert(cell) for cell in row] for row in rows)
    return text.getvalue()

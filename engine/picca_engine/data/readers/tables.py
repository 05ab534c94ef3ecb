"""The header and the rows of a CSV, TSV, JSON Lines or plain list file, or of a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from picca_engine import limits
from picca_engine.data.dataset import ReadOptions, are_numbers
from picca_engine.data.images import IMAGE_SUFFIXES
from picca_engine.data.readers.columns import match_columns, names_an_image, split_in_cell
from picca_engine.errors import InputError, some_of
from picca_engine.host.text import read_text

JSON_LINES = (".jsonl", ".ndjson")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
DELIMITERS = ",\t;|"
TITLE_ROWS = 20
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_PATH_AND_REST = re.compile(rf"([^\t]+?(?:{_SUFFIX}))(?: +(.*))?", re.IGNORECASE)
_ROW_WITHIN = re.compile(rf"\n.*(?:{_SUFFIX})(?:[{DELIMITERS}]|$)", re.IGNORECASE | re.MULTILINE)
_LOOSE_QUOTE = re.compile(r'(?:^|\t)"(?!(?:[^"\t]|"")*+" *(?:\t|$))', re.MULTILINE)

Rows = Iterable[tuple[int, Sequence[Any]]]


class Table(NamedTuple):
    header: list[str]
    lines: list[int]
    """Each row's line number in the file."""
    columns: list[list[Any]]


def read_table(file: Path, request: ReadOptions) -> Table:
    if not file.name.lower().endswith(SPREADSHEETS):
        return _parse(file, read_text(file), request)
    sheets = sheets_of(file)
    listing = [name for name in sheets if split_in_cell(name) or len(_ROW_WITHIN.findall(sheets[name])) > 1]
    names = listing or list(sheets)[:1]
    tables = [_parse(file, text, request) for text in [sheets[name] for name in names] or [""]]
    if any(table.header != tables[0].header for table in tables):
        raise InputError(f"{file}: its sheets {some_of(names)} have different columns; give them the same")
    lines = [line for table in tables for line in table.lines]
    columns = [list(chain(*cells)) for cells in zip(*(table.columns for table in tables), strict=True)]
    if len(names) > 1:
        # The sheets' names may be splits, or classes.
        columns.append([name for name, table in zip(names, tables, strict=True) for _ in table.lines])
        return Table([*tables[0].header, "sheet"], lines, columns)
    return Table(tables[0].header, lines, columns)


def sheets_of(file: Path) -> dict[str, str]:
    """Returns each sheet that has cells as CSV, so that titles and headers are told as in any table."""
    try:
        with CalamineWorkbook.from_path(file) as book:
            merges = file.suffix.lower() != ".ods"
            sheets = [book.get_sheet_by_name(name, load_merged_cells=merges) for name in book.sheet_names]
    except CalamineError as error:
        raise InputError(
            f'{file}: not a spreadsheet that can be read ({error}); save it as "CSV UTF-8"'
        ) from None
    return {sheet.name: _as_csv(sheet, merges) for sheet in sheets if sheet.height}


def _as_csv(sheet: CalamineSheet, merges: bool) -> str:
    # A spreadsheet keeps the id 7 as 7.0.
    rows = [
        [int(c) if isinstance(c, float) and c.is_integer() else c for c in row]
        for row in sheet.to_python(False)
    ]
    # A cell that is merged down its column holds for each of those rows.
    for (top, column), (bottom, _) in sheet.merged_cell_ranges if merges else ():
        for row in rows[top : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()


def _parse(file: Path, text: str, request: ReadOptions) -> Table:
    if not text.strip():
        raise InputError(f"{file}: it is empty; write a header such as image,label and a row for each image")
    if file.name.lower().endswith(JSON_LINES):
        return object_table(file, _json_lines(file, text))
    delimiter, skipped, header = _header(text[:100_000], request)
    if _PATH_AND_REST.fullmatch(header[0]) and (len(header) == 1 or not names_an_image(header[0])):
        table = _table(file, ["image", _text_role(request)], _spaced_rows(file, text, skipped), request)
        return table if any(table.columns[1]) else Table(["image"], table.lines, table.columns[:1])
    if names_an_image(header[0]):
        header, skipped = _header_for(header, request), skipped - 1
    return _table(file, header, _csv_rows(file, text, delimiter, skipped, header, request), request)


def json_table(file: Path, content: Any) -> Table | None:
    """Returns JSON's records as a table: a list of objects, or an object with an entry for each image."""
    if isinstance(content, dict) and content:
        values = list(content.values())
        if all(isinstance(value, str | int) for value in values):
            return Table(["image", "label"], list(range(1, len(values) + 1)), [list(content), values])
        if all(isinstance(value, dict) for value in values):
            content = [{"id": name} | record for name, record in content.items()]
    if isinstance(content, list) and content and isinstance(content[0], dict):
        return object_table(file, enumerate(content, 1))
    return None


def object_table(file: Path, objects: Iterable[tuple[int, Any]]) -> Table:
    numbered = list(objects)
    for number, record in numbered:
        if not isinstance(record, dict):
            raise InputError(
                f'{file}: row {number:,} is not an object such as {{"image": ..., "label": ...}}'
            )
    records = [_flat(record) for _, record in numbered]
    header = list(dict.fromkeys(name for record in records for name in record))
    columns = [[record.get(name) for record in records] for name in header]
    return Table(header, [number for number, _ in numbered], columns)


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    """Flattens a task of Label Studio's full export, which has its label deep in "annotations"."""
    match record:
        case {"data": dict(data), "annotations": list(annotations)}:
            return data | {"choice": list(dict.fromkeys(_choices(annotations)))}
    return record


def _choices(node: Any) -> Iterator[str]:
    match node:
        case list():
            yield from (choice for child in node for choice in _choices(child))
        case {"value": {"choices": list(choices)}}:
            yield from map(str, choices)
        case {"result": result}:
            yield from _choices(result)


def _table(file: Path, header: list[str], rows: Rows, request: ReadOptions) -> Table:
    table = Table(header, [], [[] for _ in header])
    for line, cells in rows:
        if len(table.lines) % 20_000 == 0:
            request.progress(f"Reading {file.name}", len(table.lines), 0)
        table.lines.append(line)
        for column, cell in zip(table.columns, cells, strict=True):
            column.append(cell)
    return table


def _header(start: str, request: ReadOptions) -> tuple[str, int, list[str]]:
    """Finds the row that names most roles, or else the first with an image.

    Returns (delimiter, number of rows above it, cells).
    """
    rows = [
        (delimiter, number, _trimmed([cell.strip() for cell in cells]))
        for delimiter in DELIMITERS
        for number, cells in enumerate(
            islice(csv.reader(io.StringIO(start), delimiter=delimiter), TITLE_ROWS)
        )
    ]
    rows = [row for row in rows if row[2]] or [(",", 0, [""])]
    with_image = [row for row in rows if any(map(_PATH_AND_REST.fullmatch, row[2]))]
    first = min(with_image, key=lambda row: (row[1], -len(row[2])), default=None)
    roles = [(len(match_columns(row[2], request)), row) for row in rows if row not in with_image]
    # Below an image, one known name may be a class; a title may speak of ".jpg files", though.
    named = [(count, row) for count, row in roles if first is None or count > (row[1] >= first[1])]
    if named or first is None:
        return max(named, key=lambda scored: (scored[0], -scored[1][1], len(scored[1][2])))[1]
    # No name is known, so the header is the row above the first image's, if it is as wide.
    nearest = [
        row for row in rows if row[0] == first[0] and row[1] < first[1] and len(row[2]) >= len(first[2])
    ]
    return nearest[-1] if nearest and any(map(names_an_image, first[2])) else first


def _text_role(request: ReadOptions) -> str:
    return "caption" if request.kind == "captions" else "label"


def _header_for(first: list[str], request: ReadOptions) -> list[str]:
    """Makes up a header for a list of images and their texts. Other columns must be splits or numbers."""
    texts = [
        at for at, cell in enumerate(first) if at and not split_in_cell(cell) and not are_numbers([cell])
    ]
    if request.kind == "captions" and texts[:1] == [1] and not split_in_cell(first[-1]):
        return ["image", "caption"]
    # Of several texts, none is guessed at.
    candidates = texts if texts else [1] if len(first) == 2 or split_in_cell(first[2]) else []
    names = {0: "image"} | ({candidates[0]: _text_role(request)} if len(candidates) == 1 else {})
    return [
        names.get(at) or ("split" if split_in_cell(cell) else f"column {at + 1}")
        for at, cell in enumerate(first)
    ]


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _spaced_rows(file: Path, text: str, skipped: int) -> Rows:
    for number, line in enumerate(text.split("\n"), 1):
        if match := _PATH_AND_REST.fullmatch(line.strip()):
            yield number, match.groups("")
        elif number > skipped and line.strip() and not line.startswith("#"):
            raise InputError(
                f"{file}: row {number:,} is {line[:80]!r}; write an image, a space and its label"
            )


def _csv_rows(
    file: Path, text: str, delimiter: str, skipped: int, header: list[str], request: ReadOptions
) -> Rows:
    # In Flickr30K's bar-separated file, and in a TSV whose quotes do not enclose its cells, a quote is text.
    unquoted = delimiter == "|" or (delimiter == "\t" and _LOOSE_QUOTE.search(text))
    quoting: Any = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True, quoting=quoting
    )
    width = len(header)
    line = 0
    caption_last = match_columns(header, request).get("caption") == width - 1
    try:
        for number, cells in enumerate(reader):
            if reader.line_num > line + 1 and any(map(_ROW_WITHIN.search, cells)):
                raise csv.Error("it takes in the rows after it")
            line = reader.line_num
            if number <= skipped or not _trimmed(cells) or cells == header:
                continue
            if len(cells) > width and not caption_last:
                raise InputError(
                    f"{file}: row {line:,} has {len(cells)} cells under {width} columns; "
                    f"put quotes round text that has a {delimiter!r} in it"
                )
            if len(cells) > width:
                cells[width - 1 :] = [f"{delimiter} ".join(cells[width - 1 :])]
            yield line, cells + [""] * (width - len(cells))
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{file}: row {line + 1:,} has a cell past the limit of {limits.TEXT_LENGTH:,} characters; "
                "shorten it, or close its quote"
            ) from None
        raise InputError(
            f'{file}: row {line + 1:,} has a stray quote ({error}); quote the cell, and double the " in it'
        ) from None


def _json_lines(file: Path, text: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(io.StringIO(text), 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            fault = getattr(error, "msg", "too deep or too long")
            raise InputError(
                f"{file}: row {number:,} is not JSON ({fault}); write one object a line"
            ) from None

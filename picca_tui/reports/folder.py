"""Writes a report's folder: the page, its figures and its tables."""

import base64
import os
from importlib.metadata import version
from pathlib import Path

import jinja2

from picca_engine.errors import InputError, printable
from picca_engine.stored import FORMAT, read_json, write_atomically, write_json
from picca_tui.output import warn
from picca_tui.reports.document import NOT_CLIP, Document, Figure
from picca_tui.reports.tables import text_rows, to_csv, to_latex, to_markdown

PAGE = "report.html"
MANIFEST = "report.json"
LACKS_GLYPHS = (
    "the font of the PDF and PNG figures lacks some characters of your names, and shows boxes "
    "for them; the page and the tables have them all"
)


def check_room(folder: Path) -> None:
    """Raises if the report could not be written to the folder, before the work for it is done."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):  # noqa: PTH112
        raise InputError(f"--to {folder}: {nearest} is no folder that can be written; name another")
    _refuse_to_overwrite(folder, [PAGE])


def write_report(document: Document, folder: Path) -> Path:
    """Writes a report and returns its page. It replaces an earlier report, and touches no other file."""
    files = _render(document)
    _refuse_to_overwrite(folder, list(files))
    earlier = _earlier_files(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Listed before they are written, so that an interrupted report can be written again.
        write_json(folder / MANIFEST, {"files": sorted({*earlier, *files})}, durable=False)
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_atomically(folder / name, content, durable=False)
        for file in [*folder.glob("figures/*"), *folder.glob("tables/*")]:
            if f"{file.parent.name}/{file.name}" in earlier - files.keys():
                file.unlink()
        write_json(folder / MANIFEST, {"files": sorted(files)}, durable=False)
    except OSError as error:
        raise InputError(f"--to {folder}: cannot be written: {error.strerror}; name another folder") from None
    return folder / PAGE


def _render(document: Document) -> dict[str, bytes]:
    # matplotlib takes a second to import, which an audit without a report need not pay.
    from picca_tui.reports.figures import draw

    figures = [item for section in document.sections for item in section.items if isinstance(item, Figure)]
    drawn = {figure.name: draw(figure) for figure in figures}
    if any(drawing.lacks_glyphs for drawing in drawn.values()):
        warn(LACKS_GLYPHS)
    files = {f"figures/{name}.{kind}": drawn[name].files[kind] for name in drawn for kind in ("pdf", "png")}
    # A table is pasted into a paper without the page around it.
    notes = [note for note in document.notes if note == NOT_CLIP]
    for table in (table for table in document.tables if table.name):
        files[f"tables/{table.name}.md"] = to_markdown(table, notes).encode()
        files[f"tables/{table.name}.tex"] = to_latex(table, notes).encode()
        files[f"tables/{table.name}.csv"] = to_csv(table).encode()
    images = {name: base64.b64encode(drawing.files["svg"]).decode() for name, drawing in drawn.items()}
    return files | {PAGE: _page(document, images).encode()}


def _page(document: Document, images: dict[str, str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html").render(
        document=document, images=images, text_rows=text_rows, version=version("picca-tui"), format=FORMAT
    )


def _earlier_files(folder: Path) -> set[str]:
    if not os.path.lexists(folder / MANIFEST):
        return set()
    try:
        return set(map(str, read_json(folder / MANIFEST)["files"]))
    except (InputError, KeyError, TypeError):
        raise InputError(
            f"--to {folder}: its {MANIFEST} is not that of a report which this picca-tui can replace; "
            "name another folder"
        ) from None


def _refuse_to_overwrite(folder: Path, names: list[str]) -> None:
    earlier = _earlier_files(folder)
    for name in names:
        if name not in earlier and os.path.lexists(folder / name):
            raise InputError(f"--to {folder}: it holds a {name} that no report wrote; name another folder")

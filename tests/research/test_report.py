import base64
import csv
import io
import re
from html.parser import HTMLParser

import pytest
from PIL import Image
from typer.testing import CliRunner

from picca_tui.cli import app
from tests.resume.streams import write_stream
from tests.support.engine import train
from tests.support.forked import forking

MARKUP, FORMULA = r"<b>50%</b> & $x_{1}$ \input", "=SUM(A1)"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), set(), []
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.add(data.strip())


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    names = (f"benchmark.tasks.0.name='{MARKUP}'", f"benchmark.tasks.1.name='{FORMULA}'")
    run = train(write_stream(folder, ("low", "mid")), "method.name=lora", *names)
    with forking():
        result = CliRunner().invoke(app, ["report", str(run.path), "--to", str(folder / "out")])
    assert result.exit_code == 0, result.output
    return run, folder / "out"


def test_the_page_needs_no_network_and_shows_names_as_text(reported):
    page = Page(reported[1] / "report.html")
    assert {MARKUP, FORMULA} <= page.texts
    assert not page.tags & {"b", "script"}
    assert any(address.startswith("data:image") for address in page.addresses)
    assert all(address.startswith(("data:", "#")) for address in page.addresses)


def test_names_stay_text_in_csv_and_latex(reported):
    tables = reported[1] / "tables"
    cells = {cell for file in tables.glob("*.csv") for row in csv.reader(file.open()) for cell in row}
    assert {MARKUP, f"'{FORMULA}"} <= cells
    assert not any(cell.startswith("=") for cell in cells)
    latex = "".join(file.read_text() for file in tables.glob("*.tex"))
    assert r"50\%" in latex
    assert r"\& \$x\_\{1\}\$ \textbackslash{}input" in latex
    assert not re.search(r"\\input|<b>", latex)


def test_every_figure_is_a_pdf_and_a_png_and_the_results_are_the_summary_s(reported):
    run, out = reported
    pdfs, pngs = ({file.stem for file in (out / "figures").glob(f"*.{kind}")} for kind in ("pdf", "png"))
    assert pdfs == pngs
    assert len(pdfs) >= 4
    (row,) = csv.DictReader((out / "tables" / "results.csv").open())
    assert float(row["last"]) == pytest.approx(run.summary()["metrics"]["last"])


def test_no_published_figure_stands_beside_another_model_s(reported):
    assert "quoted" not in (reported[1] / "report.html").read_text().lower()


def test_a_report_holds_no_test_image_unless_asked(reported):
    page = (reported[1] / "report.html").read_text()
    assert "by path" in page and "data:image/jpeg" not in page


def test_thumbnails_go_into_the_report_and_nothing_of_an_image_into_the_run(reported, picca, tmp_path):
    run, _ = reported
    refused = picca("report", run.path, "--to", "out", "--thumbnails", "--stored")
    assert refused.code == 2 and "leave one out" in refused.err
    result = picca("report", run.path, "--to", "out", "--thumbnails")
    assert result.code == 0, result.err
    page = (tmp_path / "out" / "report.html").read_text()
    shown = re.findall(r'title="([^"]+)" src="data:image/jpeg;base64,([^"]+)"', page)
    assert shown and "Now mistaken for" in page
    for path, jpeg in shown:
        assert Image.open(io.BytesIO(base64.b64decode(jpeg))).size == Image.open(path).size
    stored = [file.read_bytes() for file in run.path.rglob("*") if file.is_file()]
    assert not any(re.search(rb"/\d+\.png", content) for content in stored)

"""Figures over seeds, and their differences seed by seed, as Markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.trials import Figures
from picca_tui.reports.tables import spread_of

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "results.md"
Runs = Sequence[Figures]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1) -> str:
    """The columns after the first `words` hold numbers."""
    rule = ["---"] * words + ["--:"] * (len(header) - words)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def spread(runs: Runs, key: str, digits: int = 1) -> str:
    """Formats the mean, and the sample standard deviation if there are several runs."""
    if not (figure := spread_of([run[key] for run in runs if key in run])):
        return ""
    return f"{figure.mean:z.{digits}f}" + ("" if figure.sd is None else f"±{figure.sd:.{digits}f}")


def changes(runs: Runs, rivals: Runs, key: str) -> list[float]:
    return [run[key] - rival[key] for run, rival in zip(runs, rivals, strict=True)]


def publish(tables: Mapping[str, str]) -> None:
    """Writes each table between `<!-- NAME -->` and `<!-- end -->`, if the results page has those."""
    text = PAGE.read_text(encoding="utf-8")
    for name, table in tables.items():
        text = re.sub(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", table, text, count=1, flags=re.DOTALL)
    PAGE.write_text(text, encoding="utf-8")

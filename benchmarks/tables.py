"""Figures over seeds, and their differences seed by seed, as Markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.trials import Figures
from picca_tui.reports.tables import spread_of
from picca_tui.studies.statistics import mean_interval

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "results.md")
Runs = Sequence[Figures]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1) -> str:
    """The columns after the first `words` hold numbers."""
    rule = ["---"] * words + ["--:"] * (len(header) - words)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def spread(runs: Runs, key: str, digits: int = 1) -> str:
    """The mean, and the sample standard deviation if there are several."""
    if not (found := spread_of([one[key] for one in runs if key in one])):
        return ""
    return f"{found.mean:z.{digits}f}" + ("" if found.sd is None else f" ± {found.sd:.{digits}f}")


def changes(ours: Runs, theirs: Runs, key: str) -> list[float]:
    return [one[key] - other[key] for one, other in zip(ours, theirs, strict=True)]


def difference(ours: Runs, theirs: Runs, key: str, digits: int = 1) -> str:
    """With its 95% interval, and bold where that does not hold 0. One seed has no interval."""
    if len(ours) == 1:
        return f"{changes(ours, theirs, key)[0]:+z.{digits}f}"
    value, low, high = mean_interval(changes(ours, theirs, key))
    mean, start, end = (f"{figure:+z.{digits}f}" for figure in (value, low, high))
    return f"{mean if low * high <= 0 else f'**{mean}**'} [{start}, {end}]"


def publish(tables: Mapping[str, str]) -> None:
    """Each goes between `<!-- NAME -->` and `<!-- end -->`, wherever the manual has those."""
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for name, table in tables.items():
            text = re.sub(
                rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", table, text, count=1, flags=re.DOTALL
            )
        page.write_text(text, encoding="utf-8")

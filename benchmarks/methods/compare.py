"""Trains what figures.jsonl lacks, and rewrites the stand-in's tables in docs/results.md.

PICCA_DATA=DIR python benchmarks/methods/compare.py
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, stdev

from plan import (
    FOLDS,
    HEADLESS,
    ON_EVERY_FOLD,
    PROTOCOLS,
    SEARCHES,
    STREAMS,
    WITH_HEAD,
    WITHOUT,
    WITHOUT_UNDER_XTAIL,
    cross_validated,
    searched,
    tested,
    tuned,
)
from trials import HERE, Figures, Trials

PAGE = HERE.parent.parent / "docs" / "results.md"
SCORES = {
    "transfer": "Transfer",
    "average": "Average",
    "last": "Last",
    "forgetting": "Forgetting",
    "holdout": "Held out",
}
Rows = list[list[str]]


def spread(values: Iterable[float], sign: str = "") -> str:
    values = list(values)
    return f"{fmean(values):{sign}z.1f}" + (f" ± {stdev(values):.1f}" if values[1:] else "")


def scores(runs: Sequence[Figures]) -> list[str]:
    return [spread(run[key] for run in runs) for key in SCORES]


def state_size(runs: Sequence[Figures]) -> str:
    return f"{fmean(run['carried_bytes'] for run in runs) / 1e6:.1f}"


def step_time(runs: Sequence[Figures]) -> str:
    steps = [run["step_ms"] for run in runs if run["step_ms"]]
    return f"{fmean(steps):.0f} ± {stdev(steps):.0f}" if steps else ""


def methods(trials: Trials) -> Rows:
    rows = [["Stream", "Method", *SCORES.values(), "Step, ms", "State, MB"]]
    for stream in STREAMS:
        for method in HEADLESS:
            runs = list(map(trials.figures, tested(stream, tuned(trials, method))))
            rows.append([stream, f"`{method}`", *scores(runs), step_time(runs), state_size(runs)])
    return rows


def heads(trials: Trials, model: tuple[str, ...] = ()) -> Rows:
    rows = [["Stream", "Method", *SCORES.values(), "Last, no head", "State, MB"]]
    for protocol, choice in PROTOCOLS.items():
        for stream in STREAMS:
            for method, overrides in WITH_HEAD.items():
                runs = list(map(trials.figures, tested(stream, (*model, *overrides, *choice))))
                more = spread(run["last_without_head"] for run in runs), state_size(runs)
                rows.append([f"{stream}, `{protocol}`", f"`{method}`", *scores(runs), *more])
    return rows


def parts(trials: Trials) -> Rows:
    rows = [["Stream", "Without", "Folds", *list(SCORES.values())[1:]]]
    for protocol, removed in (("mtil", WITHOUT), ("xtail", WITHOUT_UNDER_XTAIL)):
        for stream in STREAMS:
            for part, overrides in removed.items():
                folds = len(FOLDS) if part in ON_EVERY_FOLD else 1
                found = changes(trials, stream, PROTOCOLS[protocol], overrides, folds)
                rows.append([f"{stream}, `{protocol}`", part, str(folds), *found])
    return rows


def changes(
    trials: Trials, stream: str, common: tuple[str, ...], overrides: tuple[str, ...], folds: int
) -> list[str]:
    """Against the whole method on the same folds. With no overrides, its own scores."""
    whole, changed = (
        list(map(trials.figures, cross_validated(stream, own, folds)))
        for own in (common, (*common, *overrides))
    )
    if not overrides:
        return scores(whole)[1:]
    pairs = list(zip(changed, whole, strict=True))
    return [spread((run[key] - base[key] for run, base in pairs), "+") for key in list(SCORES)[1:]]


def searches(trials: Trials) -> Rows:
    rows = [["Method", "Tried", "Mean of Average and Last"]]
    for method in SEARCHES:
        found = searched(trials, method)
        shown = [
            f"**{score:.1f}**" if score == max(found.values()) else f"{score:.1f}" for score in found.values()
        ]
        rows.append([f"`{method}`", ", ".join(found), ", ".join(shown)])
    return rows


def markdown(rows: Rows) -> str:
    rule = ["---", "---", *["--:"] * (len(rows[0]) - 2)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (rows[0], rule, *rows[1:]))


def rewrite(tables: Mapping[str, Callable[[Trials], Rows]]) -> None:
    trials = Trials(HERE / "figures.jsonl")
    for name, table in tables.items():
        text = markdown(table(trials))
        place = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        page = re.sub(place, text, PAGE.read_text(encoding="utf-8"), count=1, flags=re.DOTALL)
        PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    rewrite({table.__name__: table for table in (searches, methods, heads, parts)})

"""Methods' figures over seeds, and their differences seed by seed, as Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev

from benchmarks.trials import METRICS, Figures
from picca_tui.studies.statistics import mean_interval, verdict

# (a method, the one that it is held against)
PAIRS = [
    *(("picca-paper", rival) for rival in ("lora", "c-clip", "rail", "gift")),
    *((method, "lora") for method in ("gift", "apr")),
    *(("picca", rival) for rival in ("lora", "c-clip", "mod-x", "gift", "apr", "picca-paper")),
]


def print_comparison(title: str, runs: Mapping[str, Sequence[Figures]]) -> None:
    keys = [key for key in METRICS if all(key in one for own in runs.values() for one in own)]
    rows = [[method, *(_spread([one[key] for one in own]) for key in keys)] for method, own in runs.items()]
    _print_table([title, *keys], rows)
    _print_table(
        ["difference, with its 95% interval", *keys],
        (
            [f"{ours} less {theirs}", *(_difference(runs[ours], runs[theirs], key) for key in keys)]
            for ours, theirs in PAIRS
            if {ours, theirs} <= runs.keys()
        ),
    )


def _spread(values: Sequence[float]) -> str:
    return f"{fmean(values):z.1f}" + (f" ± {stdev(values):.1f}" if values[1:] else "")


def _difference(ours: Sequence[Figures], theirs: Sequence[Figures], key: str) -> str:
    changes = [one[key] - other[key] for one, other in zip(ours, theirs, strict=True)]
    value, low, high = mean_interval(changes)
    return f"{value:+z.1f} [{low:+z.1f}, {high:+z.1f}] {verdict(changes, -1 if key == 'forgetting' else 1)}"


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), sep="\n")

"""Tests the PI-CCA paper's claims.

    python -m benchmarks.findings.claims XTAIL PAIRS

PAIRS holds COCO, Flickr8k, UCM and SugarCrepe.
It trains what figures.jsonl lacks, and rewrites the manual's table.
"""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.findings.runs import Findings
from benchmarks.tables import changes, markdown, publish
from benchmarks.trials import sharing_frozen_work
from picca_tui.reports.tables import Interval
from picca_tui.studies.statistics import mean_interval

# The paper's figures, from a summary of it.
ABLATION = {"spectral term": -2.5, "subspace term": -2.2, "prompt term": -1.5}
ABLATION |= {"certificate refresh": -1.2, "smoothing": -2.7}
LEADS = (
    ("C-CLIP's Average on MTIL", 1.6, "clip", "c-clip", "average", ()),
    ("RAIL's Average on X-TAIL", 0.7, "clip", "rail", "average", ("benchmark.protocol=xtail",)),
    ("GIFT's image-to-text R@1 on VLCL", 1.3, "captions", "gift", "last", ()),
    ("GIFT's final accuracy on ConStruct-VL", 1.3, "concepts", "gift", "last", ()),
)


def judged(interval: Interval, sign: float, size: float | None = None) -> str:
    """A claim does not hold where the interval leaves out its sign, or holds 0 and leaves out its size."""
    low, high = sorted(end * (1 if sign > 0 else -1) for end in interval[1:])
    if low > 0:
        return "Holds"
    return "Does not hold" if high < abs(size or 0) else "Within noise"


def _row(
    claim: str, interval: Interval, sign: float, size: float | None = None, digits: int = 1
) -> list[str]:
    value, low, high = (f"{one:+z.{digits}f}" for one in interval)
    return [claim, f"{value} [{low}, {high}]", judged(interval, sign, size)]


def _interval(record: Mapping[str, Any], key: str) -> Interval:
    return Interval(record[key], record[f"{key}.low"], record[f"{key}.high"])


def claims(findings: Findings) -> Iterator[list[str]]:
    ablation = {row["variant"]: _interval(row, "change") for row in findings.study("ablation")["ablation"]}
    for part, size in ABLATION.items():
        claim = f"Without the {part}, Average falls by {-size}"
        yield _row(claim, ablation[f"no {part}"], size, size)
    for row in findings.study("prompts")["prompt-term"]:
        if row["measure"] == "decline from 0 to 0.6":
            claim = f"The prompt term lessens the decline under perturbed, {row['templates']} templates"
            yield _row(claim, _interval(row, "difference"), -1)
    for row in findings.study("drift")["correlations"]:
        if row["drift"].startswith(("Mean", "Spectral")):
            claim = f"{row['drift'].removesuffix(' (°)')} correlates with {row['lost'].lower()} (Pearson)"
            yield _row(claim, _interval(row, "pearson"), 1, digits=2)
    last = next(row for row in findings.study("orders")["order-spread"] if row["metric"] == "Last")
    yield [
        "The order of tasks matters little",
        f"Last's s.d. is {last['orders_sd']:.1f} over orders, {last['seeds_sd']:.1f} over seeds",
        "Holds" if last["orders_sd"] <= last["seeds_sd"] else "Does not hold",
    ]
    for what, size, stream, rival, key, more in LEADS:
        picca, rivals = (findings.runs(stream, method, *more) for method in ("picca-paper", rival))
        interval = mean_interval(changes(picca, rivals, key))
        yield _row(f"It is {size} above {what}", interval, size, size)


def table(findings: Findings) -> str:
    return markdown(
        ["The paper finds (quoted from a summary)", "Measured", "Verdict"], claims(findings), words=3
    )


def main(xtail: str, root: str) -> None:
    with sharing_frozen_work():
        made = table(Findings(Path(xtail).absolute(), Path(root).absolute()))
    print(made)
    publish({"claims": made})


if __name__ == "__main__":
    main(*sys.argv[1:])

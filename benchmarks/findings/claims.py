"""Tests the PI-CCA paper's claims, and compares the methods on captions and on concepts.

    python -m benchmarks.findings.claims XTAIL PAIRS

PAIRS holds COCO, Flickr8k, UCM and SugarCrepe.
It trains what figures.jsonl lacks, and rewrites the manual's tables.
"""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.findings.runs import Findings
from benchmarks.tables import changes, difference, markdown, publish, spread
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
METHODS = ("zero-shot", "lora", "c-clip", "mod-x", "gift", "apr", "picca-paper", "picca")


def judged(interval: Interval, sign: float, size: float | None = None) -> str:
    """A claim does not hold where the interval leaves out its sign, or holds 0 and leaves out its size."""
    low, high = sorted(end * (1 if sign > 0 else -1) for end in interval[1:])
    if low > 0:
        return "Holds"
    return "Does not hold" if high < abs(size or 0) else "Within noise"


def _row(claim: str, interval: Interval, sign: float, command: str, size: float | None = None) -> list[str]:
    digits = 2 if command == "`study drift`" else 1
    value, low, high = (f"{one:+z.{digits}f}" for one in interval)
    return [claim, f"{value} [{low}, {high}]", judged(interval, sign, size), command]


def _interval(record: Mapping[str, Any], key: str) -> Interval:
    return Interval(record[key], record[f"{key}.low"], record[f"{key}.high"])


def claims(findings: Findings) -> Iterator[list[str]]:
    ablation = {row["variant"]: _interval(row, "change") for row in findings.study("ablation")["ablation"]}
    for part, size in ABLATION.items():
        claim = f"Without the {part}, Average falls by {-size}"
        yield _row(claim, ablation[f"no {part}"], size, "`study ablation`", size)
    for row in findings.study("prompts")["prompt-term"]:
        if row["measure"] == "decline from 0 to 0.6":
            claim = f"The prompt term lessens the decline under perturbed, {row['templates']} templates"
            yield _row(claim, _interval(row, "difference"), -1, "`study prompts`")
    for row in findings.study("drift")["correlations"]:
        if row["drift"].startswith(("Mean", "Spectral")):
            claim = f"{row['drift'].removesuffix(' (°)')} correlates with {row['lost'].lower()} (Pearson)"
            yield _row(claim, _interval(row, "pearson"), 1, "`study drift`")
    last = next(row for row in findings.study("orders")["order-spread"] if row["metric"] == "Last")
    yield [
        "The order of tasks matters little",
        f"Last's s.d. is {last['orders_sd']:.1f} over orders, {last['seeds_sd']:.1f} over seeds",
        "Holds" if last["orders_sd"] <= last["seeds_sd"] else "Does not hold",
        "`study orders --orders 3`",
    ]
    for what, size, stream, rival, key, more in LEADS:
        picca, rivals = (findings.runs(stream, method, *more) for method in ("picca-paper", rival))
        interval = mean_interval(changes(picca, rivals, key))
        yield _row(f"It is {size} above {what}", interval, size, f"`batch {stream}.toml`", size)


def against_lora(findings: Findings) -> str:
    lora, keys = findings.runs("clip", "lora"), ("average", "last", "forgetting", "holdout_change")

    def row(method: str) -> list[str]:
        runs = findings.runs("clip", method)
        less = difference(runs, lora, "forgetting") if method not in ("zero-shot", "lora") else ""
        return [f"`{method}`", *(spread(runs, key) for key in keys), less]

    header = ["Method", "Average", "Last", "Forgetting", "Held out, change", "Forgetting less `lora`'s"]
    return markdown(header, (row(method) for method in METHODS if method != "mod-x"))


def pairs(findings: Findings) -> str:
    def cells(stream: str, method: str) -> list[str]:
        runs, picca = findings.runs(stream, method), findings.runs(stream, "picca")
        lead = difference(picca, runs, "last") if method not in ("zero-shot", "picca") else ""
        return [spread(runs, "last"), spread(runs, "forgetting"), lead]

    header = [
        title
        for name in ("Captions", "SugarCrepe")
        for title in (f"{name}: Last", "Forgetting", "`picca`'s lead")
    ]
    rows = ([f"`{method}`", *cells("captions", method), *cells("concepts", method)] for method in METHODS)
    return markdown(["Method", *header], rows)


def tables(findings: Findings) -> dict[str, str]:
    header = ["The paper finds (quoted from a summary)", "Measured", "Verdict", "Command"]
    made = {"pairs": pairs(findings), "against-lora": against_lora(findings)}
    return made | {"claims": markdown(header, claims(findings), words=4)}


def main(xtail: str, root: str) -> None:
    with sharing_frozen_work():
        made = tables(Findings(Path(xtail).absolute(), Path(root).absolute()))
    print(*made.values(), sep="\n")
    publish(made)


if __name__ == "__main__":
    main(*sys.argv[1:])

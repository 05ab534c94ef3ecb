"""`study orders`: the spread over task orders, beside that over seeds."""

import math
import random
from statistics import fmean, variance

from picca_engine.errors import InputError
from picca_tui.reports.comparison import headline_metrics, metric_column
from picca_tui.reports.document import Dots, Figure, Section
from picca_tui.reports.tables import Cell, Column, Interval, Table, spread_of
from picca_tui.studies.study import Study, StudyOptions, Variant

DRAWN = ("last", "forgetting", "holdout")


def variants(request: StudyOptions) -> list[Variant]:
    """Returns the profile's order, then random ones. Asking for more keeps the earlier ones."""
    benchmark = request.profile.benchmark
    count = len(benchmark.tasks)
    if count < 2:
        raise InputError(
            "study orders: benchmark.tasks has one entry, and the parts of an entry stay together; "
            "give each task an entry of its own, with `classes` if they share a dataset"
        )
    rng = random.Random(benchmark.seed)
    orders = {tuple(range(count)): None}
    while len(orders) < min(request.orders, math.factorial(count)):
        # Only `random()` is promised to give the same numbers in every release of Python.
        orders[tuple(sorted(range(count), key=lambda _: rng.random()))] = None
    return [Variant(f"order {number}", order=order) for number, order in enumerate(orders, 1)]


def analyse(study: Study) -> Section:
    groups = [group for group in study.groups if group.finished]
    keys = dict.fromkeys([study.record.metric, *headline_metrics(groups)])
    rows: list[list[Cell]] = []
    panels = []
    for key in keys:
        seeds = {group.label: list(study.by_seed(group, key).values()) for group in groups}
        means = [fmean(scores) for scores in seeds.values() if scores]
        if not (whole := spread_of(means)):
            continue
        several = [scores for scores in seeds.values() if len(scores) > 1]
        degrees = [len(scores) - 1 for scores in several]
        among_seeds = math.sqrt(fmean(map(variance, several), degrees)) if several else None
        title = metric_column(key).title
        rows.append([title, whole.mean, min(means), max(means), whole.sd, among_seeds])
        if key in (study.record.metric, *DRAWN):
            dots = [
                (label, Interval(fmean(scores)) if scores else None, scores)
                for label, scores in seeds.items()
            ]
            panels.append(Dots(title, "Percent", dots, line_at=whole.mean))
    columns = [Column("Metric"), Column("Mean", 1), Column("Lowest", 1), Column("Highest", 1)]
    columns += [Column("s.d. of orders", 1, key="orders_sd"), Column("s.d. of seeds", 1, key="seeds_sd")]
    note = (
        "Of the orders' means over seeds; the last column is the pooled spread of the seeds within an order. "
        "Transfer and Average weigh a task by its index, so they vary with the order even without forgetting."
    )
    orders = [[group.label, ", ".join(group.finished[0].state.tasks)] for group in groups]
    caption = "Each order's mean (dot) and seeds (ticks). The line is the mean of the orders."
    spread = Table("Spread over task orders", columns, rows, note, "order-spread")
    listing = Table("The orders", [Column("Variant"), Column("Tasks")], orders, name="orders")
    return Section("Orders", [spread, listing, *([Figure("orders", caption, panels)] if panels else [])])

"""`study orders`: the spread over task orders, beside that over seeds."""

import math
import random
from statistics import fmean, variance

from picca_engine.errors import InputError
from picca_tui.reports.comparison import metric_column
from picca_tui.reports.document import Dots, Figure, Section
from picca_tui.reports.of_runs import headline_metrics
from picca_tui.reports.tables import Cell, Column, Interval, Table, spread_of
from picca_tui.studies.study import Study, StudyOptions, Variant

DRAWN = ("last", "forgetting", "holdout")


def variants(request: StudyOptions) -> list[Variant]:
    """The profile's order, then random ones. Asking for more keeps those before."""
    benchmark = request.profile.benchmark
    count = len(benchmark.tasks)
    if count < 2:
        raise InputError(
            "study orders: benchmark.tasks has one entry, and the parts of an entry stay together; "
            "give each task an entry of its own, with `classes` if they share a dataset"
        )
    rng, orders = random.Random(benchmark.seed), {tuple(range(count)): None}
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
        means = [fmean(own) for own in seeds.values() if own]
        if not (whole := spread_of(means)):
            continue
        several = [own for own in seeds.values() if len(own) > 1]
        degrees = [len(own) - 1 for own in several]
        among_seeds = math.sqrt(fmean(map(variance, several), degrees)) if several else None
        title = metric_column(key).title
        rows.append([title, whole.mean, min(means), max(means), whole.sd, among_seeds])
        if key in (study.record.metric, *DRAWN):
            dots = [(label, Interval(fmean(own)) if own else None, own) for label, own in seeds.items()]
            panels.append(Dots(title, "Percent", dots, line_at=whole.mean))
    titles = {
        "mean": "Mean",
        "lowest": "Lowest",
        "highest": "Highest",
        "orders_sd": "s.d. of orders",
        "seeds_sd": "s.d. of seeds",
    }
    columns = [Column("metric", "Metric"), *(Column(key, title, 1) for key, title in titles.items())]
    note = (
        "Of the orders' means over seeds; the last column is the pooled spread of the seeds within an order. "
        "Transfer and Average weigh a task by its place, so they vary with the order even without forgetting."
    )
    orders = [[group.label, ", ".join(group.finished[0].state.tasks)] for group in groups]
    caption = "Each order's mean (dot) and seeds (ticks). The line is the mean of the orders."
    return Section(
        "Orders",
        [
            Table("order-spread", "Spread over task orders", columns, rows, note),
            Table("orders", "The orders", [Column("variant", "Variant"), Column("tasks", "Tasks")], orders),
            *([Figure("orders", caption, panels)] if panels else []),
        ],
    )

"""`study capacity`: k and h against the score, the certificate's size and the step time."""

from itertools import compress
from statistics import median
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from picca_engine.errors import InputError
from picca_engine.stored import unreadable, verify_task_file
from picca_tui.reports.comparison import Group, Member, metric_column
from picca_tui.reports.document import Figure, Heatmap, Plot, Section, Trace
from picca_tui.reports.tables import Cell, Column, Spread, Table, spread_of
from picca_tui.studies.statistics import pareto_front
from picca_tui.studies.study import Study, StudyOptions, Variant, certificate_of, combinations

KEYS = ("method.k", "method.h")
COSTS = {"size": "Certificate (MB)", "time": "Step (ms)"}


class Size(NamedTuple):
    k: int
    h: int
    bytes: int


class Point(NamedTuple):
    group: Group
    size: Size
    seeds: list[float]
    score: Spread
    step_ms: Spread

    def cost(self, name: str) -> float:
        return self.size.bytes / 1e6 if name == "size" else self.step_ms.mean


def variants(request: StudyOptions) -> list[Variant]:
    settings = certificate_of(request.profile, "capacity")
    if settings.certificate:
        raise InputError("study capacity: method.certificate is set, which fixes k and h; remove that key")
    for key in request.varied.keys() - set(KEYS):
        raise InputError(f"--vary {key}: capacity varies method.k and method.h only; use `study grid`")
    k, h = settings.k, settings.h
    around = {"method.k": [k // 4, k // 2, k, 2 * k], "method.h": [h // 2, h, 2 * h]}
    defaults = {key: [str(size) for size in sizes if size > 1] for key, sizes in around.items()}
    return combinations(defaults | dict(request.varied))


def analyse(study: Study) -> Section:
    metric = metric_column(study.record.metric)
    points = [
        Point(group, _size(group.finished[0]), seeds, score, step_ms)
        for group in study.groups
        if (score := spread_of(seeds := list(study.by_seed(group).values())))
        and (step_ms := spread_of([_step_ms(member) for member in group.finished]))
    ]
    fronts = {}
    for cost in COSTS:
        is_on = pareto_front([(point.cost(cost), study.sign * point.score.mean) for point in points])
        fronts[cost] = list(compress(points, is_on))
    columns = [Column("Variant"), Column("k used", 0, key="k"), Column("h used", 0, key="h"), Column("n", 0)]
    columns += [metric, Column("Bytes", 0, key="certificate_bytes"), Column("Step (ms)", 1, key="step_ms")]
    columns.append(Column("Pareto front", key="front"))
    rows: list[list[Cell]] = [
        [
            *(point.group.label, point.size.k, point.size.h, len(point.group.finished)),
            *(point.score, point.size.bytes, point.step_ms),
            ", ".join(cost for cost in COSTS if point in fronts[cost]),
        ]
        for point in points
    ]
    note = (
        "k and h are capped to fit the model. Bytes is the size of certificate.safetensors, and Step a run's "
        "median by the clock, so other work on the machine counts. On a front, no other variant's mean is as "
        "good at a lower cost; mind the spread over seeds."
    )
    plots = [_front(cost, metric.title, points, fronts[cost]) for cost in COSTS]
    caption = "Each variant's mean, with a line from its lowest to its highest seed, and the Pareto fronts."
    figures = [Figure("capacity", caption, plots), _by_k_and_h(points, metric.title)] if points else []
    return Section("Capacity", [Table("Certificate capacity", columns, rows, note, "capacity"), *figures])


def _front(cost: str, metric: str, points: list[Point], front: list[Point]) -> Plot:
    means = [(point.cost(cost), point.score.mean) for point in points]
    ranges = [(point.cost(cost), min(point.seeds), max(point.seeds)) for point in points]
    every = Trace("every variant", means, ranges, line=False, markers=True, reference=True)
    front = sorted(front, key=lambda point: point.cost(cost))
    means = [(point.cost(cost), point.score.mean) for point in front]
    names = [f"{point.size.k}, {point.size.h}" for point in front]
    best = Trace("Pareto front (k, h)", means, markers=True, names=names)
    return Plot(f"{metric} against {cost}", COSTS[cost], metric, [every, best])


def _by_k_and_h(points: list[Point], metric: str) -> Figure:
    means = {tuple(map(point.group.setting, KEYS)): point.score.mean for point in points}
    ks, hs = (sorted(set(sizes), key=int) for sizes in zip(*means, strict=True))
    heatmap = Heatmap(metric, "h", "k", hs, ks, [[means.get((k, h)) for h in hs] for k in ks])
    return Figure("capacity-grid", f"{metric} for each k and h as asked, as the mean over seeds.", [heatmap])


def _size(member: Member) -> Size:
    file = member.run.checkpoints / f"after-task-{len(member.state.tasks):03d}" / "certificate.safetensors"
    verify_task_file(file)
    try:
        with safe_open(file, "np") as opened:
            h, k = opened.get_slice("image_basis").get_shape()
    except (OSError, SafetensorError) as error:
        raise unreadable(file, error) from None
    return Size(k, h, file.stat().st_size)


def _step_ms(member: Member) -> float | None:
    times = [bucket.mean for bucket in member.state.step_ms.buckets]
    return median(times) if times else None

"""A report on runs: results, matrices, curves, geometry, settings and versions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

from picca_engine.contract.diff import Diff, final_side, stored_diff
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import drift_figures
from picca_engine.errors import counted
from picca_tui.reports import experiments
from picca_tui.reports.comparison import Group, differing_keys, members_of, spelt
from picca_tui.reports.diff import diff_section
from picca_tui.reports.document import Document, Figure, Heatmap, Plot, Section, Trace, mean_trace, ranked
from picca_tui.reports.published import published_tables
from picca_tui.reports.tables import Column, Table, spread_of
from picca_tui.standings import (
    MOST_POINTS,
    QUANTITIES,
    Point,
    by_step,
    estimated_curves,
    over_seeds,
    score_frames,
)

MOST_DRAWN = 14
MOST_UNFOLDED_RUNS = 12
BANDS = "Lines are means over seeds, and bands span the lowest and the highest seed."
DRIFT_COLUMNS = (
    Column("Image angle (°)", 1, key="image_angle"),
    Column("Text angle (°)", 1, key="text_angle"),
    Column("Spectral drift", 3, key="spectral"),
)


def runs_document(groups: list[Group], diff: Diff | None = None) -> Document:
    """Returns the report on runs. `diff` is that of a lone run; without it, stored figures are shown."""
    if len({group.label for group in groups}) < len(groups):
        groups = [group.with_letter() for group in groups]
    else:
        groups = [replace(group, letter="") for group in groups]
    labels = [group.label for group in groups]
    title = ", ".join(labels) if len(labels) <= 3 else counted(len(labels), "experiment")
    subtitle = f"{describe(groups)}; {counted(len(members_of(groups)), 'run')}"
    changes = []
    for group in [group for group in groups if group.finished][:MOST_DRAWN]:
        # Seeds do not break the same images, so the first stands for its experiment.
        changed = diff or stored_diff(final_side(group.finished[0].run, group.finished[0].state))
        changed.notes += [] if diff else ["Single images are shown only in the report of one run."]
        changes.append(diff_section(changed, group.label))
    results, *others = run_sections(groups)
    notes = [*run_notes(groups, in_full=True), *experiments.doubts_about(groups)]
    return Document(title, subtitle, [results, *changes, *others], notes)


def run_sections(groups: Sequence[Group]) -> list[Section]:
    finished = [group for group in groups if group.finished]
    drawn = finished[:MOST_DRAWN]
    cut = [f"Only the first {MOST_DRAWN} of {len(finished)} experiments are drawn."] * (drawn != finished)
    tables = [experiments.results_table(groups), *experiments.by_dataset(groups)]
    begun = [group for group in groups if group.members]
    sections = [
        Section("Results", [*tables, *experiments.sets_table(finished), *published_tables(groups)]),
        Section("Matrix", list(_matrices(drawn)), cut),
        Section("Curves", [*_curves(drawn), *_estimates(drawn)], cut),
        Section("Spectra and drift", list(_geometry(drawn)), cut),
        Section("Settings, runs and versions", list(_provenance(begun)) if begun else []),
    ]
    return [section for section in sections if section.items]


def run_notes(groups: Sequence[Group], *, in_full: bool) -> list[str]:
    codes = {member.run.record().get("code") for group in groups for member in group.finished}
    unlike = ["These runs were not all made by the same code."] * (len(codes) > 1)
    return experiments.notes_on(groups, in_full=in_full) + unlike


def describe(groups: Sequence[Group]) -> str:
    members = members_of(groups)
    model, protocol, split = (
        " / ".join(dict.fromkeys(str(member.settings.get(key)) for member in members))
        for key in ("model.name", "benchmark.protocol", "benchmark.split")
    )
    return f"{model}, {protocol}, {split} split" if members else "no runs yet"


def _matrices(groups: Sequence[Group]) -> Iterator[Table | Figure]:
    heatmaps = []
    for group in groups:
        tasks, held_out = experiments.sets_of(group)
        values = experiments.mean_matrix(group, tasks, held_out)
        sets = [*tasks, *(f"{name}*" for name in held_out)]
        rows = [experiments.BASE_MODEL, *tasks]
        diagonal = [(task + 1, task) for task in range(len(tasks))]
        estimated = []
        for row in range(len(tasks)):
            for key, estimate in group.estimates(row).items():
                column = tasks.index(key.removeprefix("task."))
                values[row + 1][column] = estimate.value
                estimated.append((row + 1, column))
        title = group.label + " (hatched: estimated)" * bool(estimated)
        heatmaps.append(
            Heatmap(title, "Scored on", "After", sets, rows, values, (0, 100), diagonal, estimated)
        )
    if heatmaps:
        widest = max(len(heatmap.columns) for heatmap in heatmaps)
        caption = (
            "Each set's score in percent after each task, as the mean over seeds. A box marks the task just "
            "trained: below it lies forgetting, above it transfer. A star marks a held-out set."
        )
        if any(heatmap.estimated for heatmap in heatmaps):
            caption += " A hatched cell is estimated and not measured, as the task's images are gone."
        across = 1 if widest > 7 else 2 if widest > 4 or len(heatmaps) in (2, 4) else 3
        yield Figure("matrix", caption, heatmaps, across)
        yield experiments.matrix_table(groups)
        yield from experiments.matrix_differences(groups)


def _curves(groups: Sequence[Group]) -> Iterator[Figure]:
    # Each title says what is estimated, since the figure's files travel without its caption.
    sampled = [group.label for group in groups if any(member.state.estimates for member in group.finished)]
    estimated = ", estimated on samples" * bool(sampled)
    estimated += f" for {', '.join(sampled)}" * (0 < len(sampled) < len(groups))
    plots = [
        _over_steps(quantity.title + estimated, "Percent", quantity.points, groups)
        if quantity.is_score
        else _over_steps(quantity.title, "Loss", quantity.points, groups)
        for quantity in QUANTITIES
        if not quantity.unit
    ]
    if plots := [plot for plot in plots if plot.traces]:
        caption = "An estimate is a score on a fixed sample of a set, so it may differ from the matrix. "
        yield Figure("curves", caption * bool(sampled) + BANDS, plots)


def _estimates(groups: Sequence[Group]) -> Iterator[Figure]:
    plots = []
    for group in groups:
        state = group.finished[0].state
        curves = estimated_curves(state, score_frames(state, MOST_POINTS))
        if traces := [Trace(state.tasks[task], *curve) for task, curve in curves.items()]:
            title = f"{group.label}: estimated with no image"
            plots.append(Plot(title, "Step", "Percent", traces, _stages([group]), whole_x=True))
    if plots:
        caption = (
            "The tasks whose images are gone, in each experiment's first seed. No other curve includes them. "
            "A band is meant to hold the true score nine times in ten."
        )
        yield Figure("estimates", caption, plots)


def _geometry(groups: Sequence[Group]) -> Iterator[Table | Figure]:
    groups = [group for group in groups if all(member.summary["drift"] for member in group.finished)]
    if not groups:
        return

    def final(name: str) -> list[Trace]:
        return [
            mean_trace(group.label, [ranked(getattr(run.state.drifts[-1], name)) for run in group.finished])
            for group in groups
        ]

    def course(key: str, state: RunState) -> list[Point]:
        return by_step(state.drifts, lambda drift: drift_figures(drift)[key])

    # Experiments on one model and one probe share their start.
    starts = dict.fromkeys(tuple(trace.points) for trace in final("start_spectrum"))
    base = [Trace("base model", points, reference=True) for points in starts]
    spectra = [
        ("Canonical spectrum", "Correlation ρ", [*final("spectrum"), *base]),
        ("Image angles", "Degrees", final("image_angles")),
        ("Text angles", "Degrees", final("text_angles")),
    ]
    plots = [Plot(title, "Direction", y, traces, floor=0, whole_x=True) for title, y, traces in spectra]
    caption = (
        "The CCA of a fixed probe of real pairs after the last task, and the principal angles between its "
        f"canonical subspaces and those of the base model. {BANDS}"
    )
    yield Figure("spectra", caption, plots, across=3)
    units = ("Mean principal angle", "Mean principal angle", "Distance between spectra")
    plots = [
        _over_steps(column.title, unit, partial(course, column.key), groups)
        for column, unit in zip(DRIFT_COLUMNS, units, strict=True)
    ]
    yield Figure("drift", f"The probe's distance from the base model. {BANDS}", plots, across=3)
    keys = [column.key for column in DRIFT_COLUMNS]
    rows = [
        [group.label, *(spread_of(member.summary["drift"][key] for member in group.finished) for key in keys)]
        for group in groups
    ]
    yield Table("Drift after the last task", [Column("Experiment"), *DRIFT_COLUMNS], rows)


def _over_steps(
    title: str, y: str, curve: Callable[[RunState], list[Point]], groups: Sequence[Group]
) -> Plot:
    traces = [
        Trace(group.label, *over_seeds([curve(run.state) for run in group.finished])) for group in groups
    ]
    return Plot(title, "Step", y, [trace for trace in traces if trace.points], _stages(groups), whole_x=True)


def _stages(groups: Sequence[Group]) -> list[tuple[str, float, float]]:
    """Returns the steps in which each task is trained, if they are the same in every run that trains."""
    states = [member.state for group in groups for member in group.finished if member.state.total_steps]
    plans = {(tuple(state.tasks), tuple(state.plan.steps)) for state in states if state.plan}
    if len(plans) != 1:
        return []
    tasks, steps = plans.pop()
    spans = pairwise(accumulate(steps, initial=0))
    return [(task, first, last) for task, (first, last) in zip(tasks, spans, strict=False) if last > first]


def _provenance(groups: Sequence[Group]) -> Iterator[Table]:
    members = members_of(groups)
    differing = [key for key in differing_keys([run.settings for run in members]) if key != "train.seed"]
    yield from experiments.settings_table(groups, differing)
    shared = {key: value for member in members for key, value in member.settings.items()}
    rows = [[key, spelt(value)] for key, value in shared.items() if key not in (*differing, "train.seed")]
    title = "All other settings" if differing else "All settings"
    note = "A method's own keys apply to the runs of that method."
    yield Table(title, [Column("Key"), Column("Value")], rows, note, folded=True)
    yield replace(experiments.runs_table(groups), folded=len(members) > MOST_UNFOLDED_RUNS)
    versions: dict[str, set[str]] = {}
    for record in (member.run.record() for member in members):
        hashes = {"engine code": record.get("code"), "base weights, SHA-256": record.get("weights_sha256")}
        for name, version in (record.get("versions", {}) | hashes).items():
            if version:
                versions.setdefault(name, set()).add(version)
    rows = [[name, ", ".join(sorted(versions[name]))] for name in versions]
    yield Table("Versions", [Column("Name"), Column("Version")], rows)

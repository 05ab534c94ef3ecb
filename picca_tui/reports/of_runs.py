"""A report on runs: results, matrices, curves, geometry, settings and versions."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from picca_engine.contract.diff import Diff, final_side, stored_diff
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import drift_figures, task_metrics
from picca_tui.drawing.numbers import counted
from picca_tui.reports.comparison import (
    METRIC_TITLES,
    Group,
    differing_keys,
    metric_column,
    spelt,
    unlike_scoring,
    what_is_kept,
)
from picca_tui.reports.diff import diff_section
from picca_tui.reports.document import (
    NOT_CLIP,
    Document,
    Figure,
    Heatmap,
    Plot,
    Section,
    Trace,
    mean_trace,
    ranked,
)
from picca_tui.reports.matrices import by_dataset, held_out_of, matrix_differences, matrix_table, mean_matrix
from picca_tui.reports.published import published_tables
from picca_tui.reports.tables import Cell, Column, Table, spread_of, word_columns
from picca_tui.standings import QUANTITIES, over_seeds

MOST_DRAWN = 14
SPREAD = "Percent, as mean ± sample standard deviation over n seeds."
BANDS = "Lines are means over seeds, and bands span the lowest and the highest seed."
Points = list[tuple[float, float]]


def runs_document(groups: list[Group], diff: Diff | None = None) -> Document:
    """`diff` is that of a lone run, with its images. Without it, what the runs stored is shown."""
    if len({group.label for group in groups}) < len(groups):
        groups = [Group(group.letter, f"{group.letter}: {group.label}", group.members) for group in groups]
    labels = [group.label for group in groups]
    title = ", ".join(labels) if len(labels) <= 3 else counted(len(labels), "experiment")
    subtitle = f"{describe(groups)}; {counted(sum(len(group.members) for group in groups), 'run')}"
    # Seeds do not break the same images, so the first stands for its experiment.
    firsts = [group.finished[0] for group in groups if group.finished][:MOST_DRAWN]
    diffs = [diff] if diff else [stored_diff(final_side(one.run, one.state)) for one in firsts]
    for stored in () if diff else diffs:
        stored.notes.append("Single images are shown only in the report of one run.")
    changes = [diff_section(one, number) for number, one in enumerate(diffs, 1)]
    results, *others = run_sections(groups)
    return Document(title, subtitle, [results, *changes, *others], [*run_notes(groups), *_doubts(groups)])


def _doubts(groups: list[Group]) -> Iterator[str]:
    """What a study rules out by its design."""
    yield from unlike_scoring(differing_keys([one.settings for group in groups for one in group.finished]))
    for group in groups:
        if len({member.seed for member in group.finished}) < len(group.finished):
            yield f"{group.label} holds a seed more than once, so its spread is too small."


def run_sections(groups: Sequence[Group]) -> list[Section]:
    finished = [group for group in groups if group.finished]
    drawn = finished[:MOST_DRAWN]
    cut = [f"Only the first {MOST_DRAWN} of {len(finished)} experiments are drawn."] * (drawn != finished)
    tables = [results_table(groups), *by_dataset(groups), *_sets_table(finished), *published_tables(groups)]
    sections = [
        Section("Results", tables),
        Section("Matrix", list(_matrices(drawn)), cut),
        Section("Curves", list(_curves(drawn)), cut),
        Section("Spectra and drift", list(_geometry(drawn)), cut),
        *_provenance(groups),
    ]
    return [section for section in sections if section.items]


def run_notes(groups: Sequence[Group]) -> list[str]:
    """What a reader must know before any figure."""
    members = [member for group in groups for member in group.members]
    notes = [NOT_CLIP] * any(one.settings.get("model.name") == "bridge" for one in members)
    notes += what_is_kept(members)
    for member in members:
        if member.state.status != "finished":
            reason = "; ".join(member.summary["message"].splitlines()[:1])
            notes.append(f"{member.run.name} is left out: {member.state.status}{reason and f' ({reason})'}.")
    if len({member.run.record().get("code") for group in groups for member in group.finished}) > 1:
        notes.append("These runs were not all made by the same code.")
    if caveats := dict.fromkeys(caveat for member in members for caveat in member.summary["caveats"]):
        notes.append(f"Not comparable with published results: {'; '.join(caveats)}.")
    return notes


def describe(groups: Sequence[Group]) -> str:
    members = [member for group in groups for member in group.members]
    words = [
        " / ".join(dict.fromkeys(str(member.settings.get(key)) for member in members))
        for key in ("model.name", "benchmark.protocol", "benchmark.split")
    ]
    return f"{words[0]}, {words[1]}, {words[2]} split" if members else "no runs yet"


def headline_metrics(groups: Sequence[Group]) -> list[str]:
    return [key for key in METRIC_TITLES if any(group.spread(key) for group in groups)]


def results_table(groups: Sequence[Group]) -> Table:
    keys = headline_metrics(groups)
    columns = [Column("experiment", "Experiment"), Column("n", "n", 0), *map(metric_column, keys)]
    rows = [[group.label, len(group.finished), *map(group.spread, keys)] for group in groups]
    metrics = dict.fromkeys(
        name for group in groups for one in group.finished for name in task_metrics(one.state)
    )
    note = SPREAD + " Change is that of the held-out sets over the run." * ("holdout_change" in keys)
    return Table("results", " / ".join(metrics) or "Results", columns, rows, note)


def _sets_table(groups: Sequence[Group]) -> Iterator[Table]:
    keys = dict.fromkeys(key for group in groups for key in group.finished[0].scores if "." in key)
    titles = [key.partition(".")[2] + " (held out)" * key.startswith("holdout.") for key in keys]
    columns = [Column("experiment", "Experiment"), *map(Column, keys, titles, [1] * len(keys))]
    if keys:
        rows = [[group.label, *map(group.spread, keys)] for group in groups]
        yield Table("sets", "Final score of each set", columns, rows)


def _matrices(groups: Sequence[Group]) -> Iterator[Table | Figure]:
    heatmaps, tables = [], []
    for number, group in enumerate(groups, 1):
        tasks, held_out = group.finished[0].state.tasks, held_out_of(group)
        values = mean_matrix(group, len(tasks), held_out)
        rows, sets = ["(untrained)", *tasks], [*tasks, *(f"{name}*" for name in held_out)]
        diagonal = [(task + 1, task) for task in range(len(tasks))]
        heatmaps.append(Heatmap(group.label, "Scored on", "After", sets, rows, values, (0, 100), diagonal))
        title = f"Matrix of {group.label}"
        tables.append(matrix_table(f"matrix-{number}", title, tasks, held_out, values, folded=True))
    if heatmaps:
        widest = max(len(heatmap.columns) for heatmap in heatmaps)
        caption = (
            "Each set's score in percent after each task, as the mean over seeds. A box marks the task just "
            "trained: below it lies forgetting, above it transfer. A star marks a held-out set."
        )
        across = 1 if widest > 7 else 2 if widest > 4 or len(heatmaps) in (2, 4) else 3
        yield Figure("matrix", caption, heatmaps, across)
    yield from tables
    yield from matrix_differences(groups)


def _curves(groups: Sequence[Group]) -> Iterator[Figure]:
    plots = [
        _over_steps(
            quantity.title, "Loss" if "loss" in quantity.title else "Percent", quantity.points, groups
        )
        for quantity in QUANTITIES
        if not quantity.unit
    ]
    if plots := [plot for plot in plots if plot.traces]:
        caption = (
            f"Estimates on a fixed sample of each scored set, so they may differ from the matrix. {BANDS}"
        )
        yield Figure("curves", caption, plots)


def _geometry(groups: Sequence[Group]) -> Iterator[Table | Figure]:
    groups = [group for group in groups if all(member.summary["drift"] for member in group.finished)]
    if not groups:
        return

    def final(name: str, which: Sequence[Group] = groups) -> list[Trace]:
        return [
            mean_trace(group.label, [ranked(getattr(one.state.drifts[-1], name)) for one in group.finished])
            for group in which
        ]

    # Experiments on one model and one probe share their start.
    starts = {tuple(one.points): one for one in reversed(final("start_spectrum"))}.values()
    untrained = [Trace("untrained", start.points, reference=True) for start in starts]
    spectra = [
        ("Canonical spectrum", "Correlation ρ", [*final("spectrum"), *untrained]),
        ("Image angles", "Degrees", final("image_angles")),
        ("Text angles", "Degrees", final("text_angles")),
    ]
    yield Figure(
        "spectra",
        "The CCA of a fixed probe of real pairs after the last task, and the principal angles between its "
        f"canonical subspaces and those of the untrained model. {BANDS}",
        [Plot(title, "Direction", y, traces, floor=0, whole_x=True) for title, y, traces in spectra],
        across=3,
    )
    keys = {"image_angle": "Image angle", "text_angle": "Text angle", "spectral": "Spectral drift"}
    units = ("Mean principal angle (°)", "Mean principal angle (°)", "Distance between spectra")
    plots = [
        _over_steps(title, unit, _drift_curve(key), groups)
        for (key, title), unit in zip(keys.items(), units, strict=True)
    ]
    yield Figure("drift", f"The probe's distance from the untrained model. {BANDS}", plots, across=3)
    columns = [Column("image_angle", "Image angle (°)", 1), Column("text_angle", "Text angle (°)", 1)]
    rows = [
        [group.label, *(spread_of([one.summary["drift"][key] for one in group.finished]) for key in keys)]
        for group in groups
    ]
    columns = [Column("experiment", "Experiment"), *columns, Column("spectral", "Spectral drift", 3)]
    yield Table("drift", "Drift after the last task", columns, rows)


def _drift_curve(key: str) -> Callable[[RunState], Points]:
    return lambda state: [
        (drift.step, value) for drift in state.drifts if (value := drift_figures(drift)[key]) is not None
    ]


def _over_steps(title: str, y: str, points: Callable[[RunState], Points], groups: Sequence[Group]) -> Plot:
    traces = [
        Trace(group.label, *over_seeds([points(one.state) for one in group.finished])) for group in groups
    ]
    drawn = [one for one in traces if one.points]
    return Plot(title, "Step", y, drawn, _stages(groups), whole_x=True)


def _stages(groups: Sequence[Group]) -> list[tuple[str, float, float]]:
    """Where each task is trained, if that is the same in every run that trains."""
    states = [member.state for group in groups for member in group.finished]
    plans = {(tuple(one.tasks), tuple(one.plan.steps)) for one in states if one.plan and one.total_steps}
    if len(plans) != 1:
        return []
    tasks, steps = plans.pop()
    spans = pairwise(accumulate(steps, initial=0))
    return [(task, first, last) for task, (first, last) in zip(tasks, spans, strict=False) if last > first]


def _provenance(groups: Sequence[Group]) -> list[Section]:
    groups = [group for group in groups if group.members]
    if not groups:
        return []
    return [
        Section("Settings", list(_settings(groups))),
        Section("Runs and versions", list(_records(groups))),
    ]


def _settings(groups: Sequence[Group]) -> Iterator[Table]:
    everyone = [member.settings for group in groups for member in group.members]
    differing = [key for key in differing_keys(everyone) if key != "train.seed"]
    if differing:
        columns = [Column("experiment", "Experiment"), *map(Column, differing, differing)]
        rows: list[list[Cell]] = [[group.label, *map(group.setting, differing)] for group in groups]
        yield Table("differences", "Settings that differ", columns, rows)
    shared = {key: value for settings in everyone for key, value in settings.items()}
    rows = [[key, spelt(value)] for key, value in shared.items() if key not in (*differing, "train.seed")]
    columns = word_columns("Key", "Value")
    note = "A method's own keys apply to the runs of that method."
    yield Table("settings", "All other settings" if differing else "All settings", columns, rows, note, True)


def _records(groups: Sequence[Group]) -> Iterator[Table]:
    runs: list[list[Cell]] = []
    versions: dict[str, dict[str, None]] = {}
    for group in groups:
        for member in group.members:
            record, state = member.run.record(), member.state
            device = state.plan.device if state.plan else None
            runs.append([group.label, member.run.name, state.status, device, str(member.seed), state.seconds])
            known = {"engine code": record.get("code"), "base weights, SHA-256": record.get("weights_sha256")}
            for name, version in (record.get("versions", {}) | known).items():
                versions.setdefault(name, {}).update({version: None} if version else {})
    columns = word_columns("Experiment", "Run", "Status", "Device", "Seed")
    yield Table("runs", "Runs", [*columns, Column("seconds", "Seconds", 0)], runs, folded=len(runs) > 12)
    rows = [[name, ", ".join(found)] for name, found in versions.items() if found]
    yield Table("versions", "Versions", word_columns("Name", "Version"), rows)

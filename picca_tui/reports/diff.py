"""What a run changed, on a terminal, as JSON and as a section of a report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rich.console import Console

from picca_engine.contract.breakdown import MOST_MISTAKES, SetFigures
from picca_engine.contract.diff import (
    ClassChange,
    Diff,
    Flip,
    SetChange,
    by_fall,
    class_changes,
    class_changes_by_set,
    score_within,
)
from picca_engine.contract.paired import Change
from picca_engine.errors import counted
from picca_engine.host.text import class_key
from picca_engine.protocols import METRICS
from picca_engine.stored import FORMAT
from picca_tui.output import say
from picca_tui.reports.document import NOT_CLIP, Document, Gallery, Section, print_document
from picca_tui.reports.tables import ESTIMATE_NOTE, Cell, Column, Estimated, Interval, Table, as_estimated

MOST_UNFOLDED = 30
FLIP_TITLES = {"broken": "Images that broke", "fixed": "Images that were fixed"}
SCORES = (Column("Before", 1), Column("After", 1), Column("Change", 1, signed=True))


def print_diff(console: Console, diff: Diff, top: int) -> None:
    def cut(count: int) -> str:
        return f": {top:,} of {count:,} (--top N)" if count > top else ""

    tables = [
        replace(table, rows=table.rows[:top], title=table.title + cut(len(table.rows)))
        for table in _class_tables(diff, mistakes=1 if console.width < 120 else 2)
    ]
    section = Section("", [_sets_table(diff), *tables, *_index_table(diff)])
    notes = [*[NOT_CLIP] * (diff.model == "bridge"), *_gaps(diff)]
    print_document(console, Document(f"{diff.after} against {diff.before}", "", [section], notes))
    # These are lines, since a table would break a path that is to be copied.
    for key, flips in _flips(diff.sets).items():
        say(console, f"\n{FLIP_TITLES[key]}{cut(len(flips)) or f': {len(flips):,}'}", "bold")
        for flip in flips[:top]:
            say(console, f"{flip.path}  {flip.before} -> {flip.after}".replace("\n", " "))


def diff_section(diff: Diff, experiment: str) -> Section:
    tables = [replace(table, folded=len(table.rows) > MOST_UNFOLDED) for table in _class_tables(diff)]
    items: list[Table | Gallery] = [_sets_table(diff), *tables, *_index_table(diff)]
    columns = list(map(Column, ("Path", "Class", "Before", "After")))
    for key, flips in _flips(diff.sets).items():
        pictures = [
            (
                flip.thumbnail,
                [flip.label, f"now {flip.after}" if flip.broke else f"was {flip.before}"],
                flip.path,
            )
            for flip in flips
            if flip.thumbnail
        ]
        if pictures:
            items.append(Gallery(f"{FLIP_TITLES[key]}: {len(pictures):,} of {len(flips):,}", pictures))
        if rows := [[flip.path, flip.label, flip.before, flip.after] for flip in flips]:
            items.append(Table(f"{FLIP_TITLES[key]}, by path", columns, rows, folded=True))
    return Section(
        f"What {experiment} changed", items, [f"{diff.after} against {diff.before}.", *_gaps(diff)]
    )


def _gaps(diff: Diff) -> list[str]:
    """Returns notes on what cannot be shown, and why."""
    notes = list(diff.notes)
    scored = [entry for entry in diff.sets if entry.after is not None]
    if unscored := [entry.name for entry in diff.sets if entry.after is None and entry.has_accuracy]:
        notes.append(f"Not scored in {diff.after}: {', '.join(unscored)}.")
    if unlike := [entry.name for entry in scored if entry.before is None]:
        notes.append(f"No score of {diff.before} is stored for the same images of: {', '.join(unlike)}.")
    for task in (task for task in diff.tasks if task.now and task.unscored_classes):
        notes.append(f"{task.name} has no test images left of: {', '.join(task.unscored_classes)}.")
    for task in (task for task in diff.tasks if task.estimated and task.estimated_classes):
        if unknown := len(task.unscored_classes) - len(task.estimated_classes):
            notes.append(f"{unknown:,} of the classes of {task.name} had too few images for an estimate.")
    if bare := [entry.name for entry in scored if entry.metric == METRICS["classes"] and entry.now is None]:
        notes.append(f"No figures by class are stored for: {', '.join(bare)}.")
    return notes + [ESTIMATE_NOTE] * any(task.estimated or task.estimated_classes for task in diff.tasks)


def _sets_table(diff: Diff) -> Table:
    metrics = {entry.metric for entry in diff.sets if entry.metric}
    mixed = len(metrics) > 1
    split = any(entry.now and (entry.now.answered_by or entry.points_taken) for entry in diff.sets)
    split |= any(entry.estimated and entry.estimated.points_taken for entry in diff.sets)
    columns = [Column("Set"), *[Column("Metric")] * mixed, *SCORES]
    if split:
        columns += [Column("Within", 1, signed=True), Column("Taken", 1, signed=True)]
        columns += [Column("Own only", 1), Column("Images go to")]
    rows = [
        [entry.name + "*" * entry.held_out, *[entry.metric] * mixed, *_set_cells(entry)][: len(columns)]
        for entry in diff.sets
        if entry.has_accuracy
    ]
    note = "* Held out. " * any(entry.held_out for entry in diff.sets) + split * (
        "A change is the sum of Within, from confusion among the task's own classes, and Taken, from images "
        "that other tasks' classes take. Own only is the score after, if no other task's classes compete."
    )
    metric = metrics.pop() if len(metrics) == 1 else "Score"
    return Table(f"{metric} of each set, in percent", columns, rows, note.strip(), stub=1)


def _set_cells(entry: SetChange) -> list[Cell]:
    if (change := entry.estimated) is None:
        parts = entry.points_within, entry.points_taken, score_within(entry.now), _goes_to(entry.now)
        return [entry.before, entry.after, entry.points, *parts]
    figures = change.points, change.points_within, change.points_taken, change.after_within
    after = Estimated(change.after, change.low, change.high)
    return [as_estimated(change.before), after, *map(as_estimated, figures), ""]


def _goes_to(figures: SetFigures | None) -> str:
    shares = (
        [f"{task} {n / figures.images:.0%}" for task, n in figures.answered_by.items()] if figures else []
    )
    return ", ".join(shares[:2])


def _class_tables(diff: Diff, mistakes: int = MOST_MISTAKES) -> Iterator[Table]:
    estimated = sorted((change for task in diff.tasks for change in task.estimated_classes), key=by_fall)
    listed = {"Classes": class_changes_by_set(diff.tasks), "Estimated classes": estimated}
    listed |= {f"Classes of {entry.name}": class_changes([entry]) for entry in diff.sets if entry.held_out}
    for title, changes in listed.items():
        repeats = len(changes) > len({class_key(change.name) for change in changes})
        repeats |= changes is estimated
        columns = [Column("Class"), *[Column("Task")] * repeats, Column("Images", 0), *SCORES]
        columns.append(Column("Now mistaken for"))
        rows: list[list[Cell]] = [
            [
                change.name,
                *change.sets * repeats,
                change.images,
                *_class_cells(change),
                mistaken_for(change, mistakes),
            ]
            for change in changes
        ]
        if rows:
            note = "Brackets hold the paired 95% interval. If it spans 0, chance can explain it."
            paired = any(change.change for change in changes)
            yield Table(f"{title}, the largest fall first", columns, rows, note * paired)


def _class_cells(change: ClassChange) -> list[Cell]:
    if change.bounds:
        return [
            as_estimated(change.before),
            Estimated(change.after, *change.bounds),
            as_estimated(change.points),
        ]
    points = None if change.points is None else Interval(change.points, *_interval(change.change) or ())
    return [change.before, change.after, points]


def mistaken_for(change: ClassChange, most: int) -> str:
    """Lists the classes that a class is most mistaken for, with the task of one from another task."""
    return ", ".join(
        f"{name}{f' ({task})' * (task not in change.sets)}" + f" ×{images:,}" * bool(images)
        for task, name, images in change.mistakes[:most]
    )


def _index_table(diff: Diff) -> Iterator[Table]:
    columns = [Column("Set"), *(Column(key.replace("_", " ").capitalize(), 1) for key in diff.index)]
    indexed = [(entry.name + "*" * entry.held_out, entry.index) for entry in diff.sets if entry.index]
    rows = [[name, *(getattr(recall, key) for key in diff.index)] for name, recall in indexed]
    if len(rows) > 1 and diff.indexed:
        over = f" of {counted(len(diff.indexed), 'earlier set')}" * (len(diff.indexed) < len(rows))
        rows.append([f"(mean{over})", *diff.index.values()])
    if rows:
        note = "New on old: a vector index that is kept. New on new: one that is built again."
        yield Table("Index: recall of text queries on image embeddings", columns, rows, note)


def _flips(sets: Sequence[SetChange]) -> dict[str, list[Flip]]:
    """Returns the broken and the fixed images, or nothing if no set's images were labelled again."""
    if all(entry.flips is None for entry in sets):
        return {}
    flips = [flip for entry in sets for flip in entry.flips or ()]
    return {key: [flip for flip in flips if flip.broke == (key == "broken")] for key in FLIP_TITLES}


def diff_as_json(diff: Diff) -> dict[str, Any]:
    index = {entry.name: entry.index.model_dump() for entry in diff.sets if entry.index}
    held_out = [entry for entry in diff.sets if entry.held_out]
    return {
        "format": FORMAT,
        "model": diff.model,
        "before": diff.before,
        "after": diff.after,
        "tasks": {
            task.name: _set_as_json(task) | {"classes": _classes([task])} | _estimates(task)
            for task in diff.tasks
        },
        **_classes_and_images(diff.tasks),
        "worst_class_change": diff.worst_class_change,
        "index": diff.index | {"sets": index} if index else None,
        "holdout": {entry.name: _set_as_json(entry) | _classes_and_images([entry]) for entry in held_out},
        "notes": _gaps(diff),
    }


def _scores(entry: SetChange | ClassChange) -> dict[str, Any]:
    scores = {"before": entry.before, "after": entry.after, "change": entry.points}
    return scores | {"interval": _interval(entry.change)}


def _set_as_json(entry: SetChange) -> dict[str, Any]:
    return {
        "metric": entry.metric,
        "images": entry.now and entry.now.images,
        **_scores(entry),
        "within": entry.points_within,
        "taken": entry.points_taken,
        "before_within": score_within(entry.was),
        "after_within": score_within(entry.now),
        "answered_by": entry.now and entry.now.answered_by,
    }


def _estimates(task: SetChange) -> dict[str, Any]:
    estimated = None
    if entry := task.estimated:
        parts = {"change": entry.points, "within": entry.points_within, "taken": entry.points_taken}
        estimated = entry.model_dump() | parts
    classes = {
        change.name: {
            "images": change.images,
            "before": change.before,
            "after": change.after,
            **dict(zip(("low", "high"), change.bounds or (), strict=True)),
            "change": change.points,
            "mistaken_for": [{"task": owner, "class": name} for owner, name, _ in change.mistakes],
        }
        for change in task.estimated_classes
    }
    return {"estimated": estimated, "estimated_classes": classes}


def _classes(sets: Sequence[SetChange]) -> dict[str, Any]:
    classes = {}
    for change in class_changes(sets):
        mistakes = [{"task": task, "class": name, "images": images} for task, name, images in change.mistakes]
        classes[change.name] = {"images": change.images, **_scores(change), "mistaken_for": mistakes}
    return classes


def _classes_and_images(sets: Sequence[SetChange]) -> dict[str, Any]:
    paths = {key: [flip.path for flip in flips] for key, flips in _flips(sets).items()}
    answers = {
        flip.path: {"class": flip.label, "before": flip.before, "after": flip.after}
        for entry in sets
        for flip in entry.flips or ()
    }
    return {"classes": _classes(sets), **(paths or dict.fromkeys(FLIP_TITLES)), "answers": answers}


def _interval(change: Change | None) -> list[float] | None:
    return list(change.interval()) if change else None

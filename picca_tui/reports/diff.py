"""What a run changed, on a terminal, as JSON and as a section of a report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rich.console import Console

from picca_engine.contract.breakdown import MOST_MISTAKES
from picca_engine.contract.diff import (
    ClassChange,
    Diff,
    Flip,
    SetChange,
    class_changes,
    class_changes_by_set,
    score_within,
)
from picca_engine.contract.events import IndexRecall
from picca_engine.contract.paired import Change
from picca_engine.protocols import METRICS
from picca_engine.stored import FORMAT
from picca_tui.drawing.numbers import counted
from picca_tui.output import say
from picca_tui.reports.document import NOT_CLIP, Document, Gallery, Section, print_document
from picca_tui.reports.tables import Cell, Column, Interval, Table, word_columns

MOST_UNFOLDED = 30
SCORES = (Column("before", "Before", 1), Column("after", "After", 1), Column("change", "Change", 1, True))


def print_diff(console: Console, diff: Diff, top: int) -> None:
    tables = [
        replace(
            table, rows=table.rows[:top], title=f"{table.title}: {top:,} of {len(table.rows):,} (--top N)"
        )
        if len(table.rows) > top
        else table
        for table in _class_tables(diff, "", mistakes=1 if console.width < 120 else 2)
    ]
    section = Section("", [_sets_table(diff, ""), *tables, *_index_table(diff, "")])
    notes = [*[NOT_CLIP] * (diff.model == "bridge"), *_gaps(diff)]
    print_document(console, Document(f"{diff.after} against {diff.before}", "", [section], notes))
    # As lines, since a table would break a path that is to be copied.
    for title, flips in _broken_and_fixed(diff.sets) or ():
        cut = f": {top:,} of {len(flips):,} (--top N)" if flips[top:] else f": {len(flips):,}"
        say(console, f"\n{title}{cut}", "bold")
        for flip in flips[:top]:
            say(console, f"{flip.path}  {flip.before} -> {flip.after}".replace("\n", " "))


def diff_section(diff: Diff, number: int) -> Section:
    end = f"-{number}" * (number > 1)
    tables = [replace(one, folded=len(one.rows) > MOST_UNFOLDED) for one in _class_tables(diff, end)]
    items: list[Table | Gallery] = [_sets_table(diff, end), *tables, *_index_table(diff, end)]
    found = _broken_and_fixed(diff.sets)
    for (title, flips), name in zip(found or (), ("broken", "fixed"), strict=False):
        pictures = [
            (
                flip.thumbnail,
                [flip.label, f"was {flip.before}" if not flip.broke else f"now {flip.after}"],
                flip.path,
            )
            for flip in flips
            if flip.thumbnail
        ]
        items += [Gallery(f"{title}: {len(pictures):,} of {len(flips):,}", pictures)] if pictures else []
        rows = [[flip.path, flip.label, flip.before, flip.after] for flip in flips]
        columns = word_columns("Path", "Class", "Before", "After")
        items += [Table(name + end, f"{title}, by path", columns, rows, folded=True)] if rows else []
    return Section(f"{diff.after} against {diff.before}", items, _gaps(diff))


def _gaps(diff: Diff) -> list[str]:
    """What cannot be shown, and why."""
    notes = list(diff.notes)
    if unscored := [one.name for one in diff.sets if one.after is None]:
        notes.append(f"Not scored in {diff.after}: {', '.join(unscored)}.")
    if unlike := [one.name for one in diff.sets if one.after is not None and one.before is None]:
        notes.append(f"No score of {diff.before} is stored for the same images of: {', '.join(unlike)}.")
    for task in (task for task in diff.tasks if task.now and task.unscored_classes):
        notes.append(f"{task.name} has no test images left of: {', '.join(task.unscored_classes)}.")
    labelled = (one for one in diff.sets if one.metric == METRICS["classes"] and one.after is not None)
    if bare := [one.name for one in labelled if one.now is None]:
        notes.append(f"The release that scored them stored no figures by class for: {', '.join(bare)}.")
    return notes


def _sets_table(diff: Diff, end: str) -> Table:
    mixed = len({one.metric for one in diff.sets if one.metric}) > 1
    split = any(one.now and (one.now.answered_by or one.points_taken) for one in diff.sets)
    columns = [*word_columns("Set", *["Metric"] * mixed), *SCORES]
    if split:
        columns += [Column("within", "Within", 1, True), Column("taken", "Taken", 1, True)]
        columns += [Column("after_within", "Own only", 1), Column("answered_by", "Images go to")]
    rows = [
        [
            one.name + "*" * one.held_out,
            *[one.metric] * mixed,
            *(one.before, one.after, one.points),
            *(one.points_within, one.points_taken, score_within(one.now), _goes_to(one)) * split,
        ]
        for one in diff.sets
    ]
    note = "* Held out. " * any(one.held_out for one in diff.sets) + split * (
        "A change is the sum of Within, from confusion among the task's own classes, and Taken, from images "
        "that other tasks' classes take. Own only is the score after, if no other task's classes compete."
    )
    metric = next((one.metric for one in diff.sets if one.metric and not mixed), "Score")
    return Table(f"changes{end}", f"{metric} of each set, in percent", columns, rows, note.strip(), stub=1)


def _goes_to(one: SetChange) -> str:
    if one.now is None:
        return ""
    takers = list(one.now.answered_by.items())[:2]
    return ", ".join(f"{task} {images / one.now.images:.0%}" for task, images in takers)


def _class_tables(diff: Diff, end: str, mistakes: int = MOST_MISTAKES) -> Iterator[Table]:
    figures = [Column("images", "Images", 0), *SCORES, Column("mistaken_for", "Now mistaken for")]
    lists = [("classes", "Classes", diff.tasks)]
    for number, one in enumerate((one for one in diff.sets if one.held_out), 1):
        lists.append((f"held-out-{number}-classes", f"Classes of {one.name}", [one]))
    for name, title, sets in lists:
        changes = class_changes_by_set(sets)
        repeats = len(changes) > len(class_changes(sets))
        columns = [*word_columns("Class", *["Task"] * repeats), *figures]
        rows: list[list[Cell]] = [
            [
                *(one.name, *one.sets * repeats),
                *(one.images, one.before, one.after, _with_interval(one), mistaken_for(one, mistakes)),
            ]
            for one in changes
        ]
        if rows:
            note = "Brackets hold the paired 95% interval. If it spans 0, chance can explain it."
            paired = any(change.change for change in changes)
            yield Table(name + end, f"{title}, the largest fall first", columns, rows, note * paired)


def _with_interval(one: ClassChange) -> Interval | None:
    return (
        None if one.points is None else Interval(one.points, *(one.change.interval() if one.change else ()))
    )


def mistaken_for(one: ClassChange, most: int) -> str:
    """Another task's class comes with that task's name."""
    return ", ".join(
        f"{name}{f' ({task})' * (task not in one.sets)} ×{images:,}"
        for task, name, images in one.mistakes[:most]
    )


def _index_table(diff: Diff, end: str) -> Iterator[Table]:
    keys = list(IndexRecall.model_fields)
    columns = [Column("set", "Set"), *(Column(key, key.replace("_", " ").capitalize(), 1) for key in keys)]
    rows = [
        [one.name + "*" * one.held_out, *(getattr(one.index, key) for key in keys)]
        for one in diff.sets
        if one.index
    ]
    if len(rows) > 1 and diff.indexed:
        over = (
            "mean"
            if len(diff.indexed) == len(rows)
            else f"mean of {counted(len(diff.indexed), 'earlier set')}"
        )
        rows.append([f"({over})", *diff.index.values()])
    if rows:
        note = "New on old: a vector index that is kept. New on new: one that is built again."
        yield Table(f"index{end}", "Index: recall of text queries on image embeddings", columns, rows, note)


def _flips(sets: Sequence[SetChange], *, broke: bool) -> list[Flip] | None:
    if all(one.flips is None for one in sets):
        return None
    return [flip for one in sets for flip in one.flips or () if flip.broke == broke]


def _broken_and_fixed(sets: Sequence[SetChange]) -> list[tuple[str, list[Flip]]] | None:
    broken, fixed = _flips(sets, broke=True), _flips(sets, broke=False)
    if broken is None or fixed is None:
        return None
    return [("Images that broke", broken), ("Images that were fixed", fixed)]


def diff_as_json(diff: Diff) -> dict[str, Any]:
    tasks = _classes_and_images(diff.tasks)
    index = {one.name: one.index.model_dump() for one in diff.sets if one.index}
    return {
        "format": FORMAT,
        "model": diff.model,
        "before": diff.before,
        "after": diff.after,
        "tasks": {one.name: _set_as_json(one) | {"classes": _classes([one])} for one in diff.tasks},
        **tasks,
        "worst_class_change": diff.worst_class_change,
        "index": diff.index | {"sets": index} if index else None,
        "holdout": {
            one.name: _set_as_json(one) | _classes_and_images([one]) for one in diff.sets if one.held_out
        },
        "notes": _gaps(diff),
    }


def _set_as_json(one: SetChange) -> dict[str, Any]:
    return {
        "metric": one.metric,
        "images": one.now and one.now.images,
        "before": one.before,
        "after": one.after,
        "change": one.points,
        "interval": _interval(one.change),
        "within": one.points_within,
        "taken": one.points_taken,
        "before_within": score_within(one.was),
        "after_within": score_within(one.now),
        "answered_by": one.now and one.now.answered_by,
    }


def _classes(sets: Sequence[SetChange]) -> dict[str, Any]:
    return {
        one.name: {
            "images": one.images,
            "before": one.before,
            "after": one.after,
            "change": one.points,
            "interval": _interval(one.change),
            "mistaken_for": [
                dict(zip(("task", "class", "images"), each, strict=True)) for each in one.mistakes
            ],
        }
        for one in class_changes(sets)
    }


def _classes_and_images(sets: Sequence[SetChange]) -> dict[str, Any]:
    found = {"broken": _flips(sets, broke=True), "fixed": _flips(sets, broke=False)}
    answers = {
        flip.path: {"class": flip.label, "before": flip.before, "after": flip.after}
        for one in sets
        for flip in one.flips or ()
    }
    paths = {key: None if flips is None else [one.path for one in flips] for key, flips in found.items()}
    return {"classes": _classes(sets), **paths, "answers": answers}


def _interval(change: Change | None) -> list[float] | None:
    return list(change.interval()) if change else None

"""`picca-tui diff`: two models label a run's test images again. Without those, stored figures stand."""

import base64
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from picca_engine.api.task_ends import find_task_end
from picca_engine.contract.diff import Diff, Flip, Side, stored_diff
from picca_engine.contract.metrics import difference
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.stream import rivals
from picca_engine.data.task_records import read_task_records
from picca_engine.data.tasks import ImageSource, Stream, Task
from picca_engine.errors import InputError, Progress, suggest
from picca_engine.jobs.evidence import sets_as_scored
from picca_engine.jobs.progress import showing_progress
from picca_engine.protocols import METRICS
from picca_engine.settings.changes import adjusted, changes
from picca_engine.settings.loading import load_profile
from picca_engine.settings.profile import Profile
from picca_engine.stored import DamageError

if TYPE_CHECKING:
    from picca_engine.evaluation.answers import Answers

MOST_THUMBNAILS, THUMBNAIL_SIDE = 48, 160
LEAST_GAP = 0.05
STORED_ALONE = "Only stored figures are shown, and no single image"


def main(
    run: str,
    device: str,
    other: str | None = None,
    since: str | None = None,
    after: str | None = None,
    overrides: Sequence[str] = (),
    stored: bool = False,
    thumbnails: bool = False,
) -> dict[str, Any]:
    new = _side(RunFolder(Path(run)), after, "--after")
    old = _earlier(new, other, since)
    profile, diff = _moved(new.run, overrides), stored_diff(new, old)
    if stored:
        diff.notes.append(f"{STORED_ALONE}, as --stored asks.")
        return diff.model_dump()
    with showing_progress() as progress:
        sets = _sets_on_disk(new, profile, diff, progress)
        if sets:
            _label_again(diff, old, new, sets, profile, device, progress)
    if thumbnails:
        images = {image.name: image for task in sets.values() for image in task.test.images}
        for broke in (True, False):
            _add_thumbnails([f for one in diff.sets for f in one.flips or () if f.broke == broke], images)
    return diff.model_dump()


def _side(run: RunFolder, task: str | None, option: str) -> Side:
    """Needs no weights, so that stored figures outlive those too."""
    state = run.state()
    ended = [row for row in state.evaluations if row >= (state.start.inherited if state.start else 0)]
    if not ended:
        raise InputError(
            f"{run.path}: its status is {state.status}, and it has not scored a task of its own yet"
        )
    if task is None:
        return Side(run, state, max(ended))
    names = state.tasks[: max(ended) + 1]
    if task not in (*names, *map(str, range(len(names) + 1))):
        raise InputError(f"{option} {task}: {run.name} has finished no such task; {suggest(task, names)}")
    return Side(run, state, names.index(task) if task in names else int(task) - 1)


def _earlier(new: Side, other: str | None, since: str | None) -> Side:
    if other is None and since is None:
        return new.start if new.start.row < new.row else new._replace(row=-1)
    old = _side(RunFolder(Path(other)) if other else new.run, since, "--since")
    # The run has scored its parent itself, and has paired their answers.
    record = new.run.record()
    is_parent = (str(old.run.path), old.run.id) == (record.get("parent"), record.get("parent_id"))
    return new.start if is_parent and old.row == new.start.row else old


def _moved(run: RunFolder, overrides: Sequence[str]) -> Profile:
    profile = run.profile()
    made = list(changes(load_profile(run.profile_file, overrides), profile)) if overrides else []
    for change in (change for change in made if not change.keeps_the_experiment):
        raise InputError(
            f"--set {change.key}: the run was not scored that way. Here --set takes benchmark.root, "
            "a set's path and images, and evaluation.batch_size"
        )
    return adjusted(profile, made) if made else profile


def _sets_on_disk(new: Side, profile: Profile, diff: Diff, progress: Progress) -> dict[str, Task]:
    unscored = new.state.plan.unscored if new.state.plan else []
    names = [one.name for one in diff.sets if one.name not in unscored]
    sets, reasons = sets_as_scored(new.run, profile.benchmark, names, progress)
    diff.notes += [f"{STORED_ALONE}, as {reason}." for reason in reasons]
    diff.notes += ["If the images have only moved, say where with --set."] * bool(reasons)
    if profile.gallery == "pooled" and any(one.name in names and one.name not in sets for one in diff.tasks):
        # In a smaller gallery the others would score more than they did.
        return {
            name: one for name, one in sets.items() if name not in new.state.tasks or one.kind != "captions"
        }
    return sets


def _label_again(
    diff: Diff, old: Side, new: Side, sets: dict[str, Task], profile: Profile, device: str, progress: Progress
) -> None:
    progress("loading torch", 0, 0)
    from picca_engine.api.model import model_at
    from picca_engine.api.restore import in_full_precision
    from picca_engine.evaluation.scores import index_recall
    from picca_engine.jobs.audit.models import view_sets

    placement, records = in_full_precision(device), read_task_records(new.run.path)
    tasks, held_out = (
        [
            sets.get(one.name) or records[one.name].without_images()
            for one in diff.sets
            if one.held_out == held
        ]
        for held in (False, True)
    )
    stream, views = Stream(tasks, held_out, rivals(profile.benchmark)), []
    try:
        # One model at a time is in memory, but a missing one is found before any work is done.
        for end in [find_task_end(side.run, side.row + 1) for side in (old, new)]:
            model = model_at(end, placement, progress)
            views.append(
                view_sets(model if end.tasks else model.untrained, stream, list(sets), profile, progress)
            )
    except DamageError:
        raise
    except InputError as error:
        diff.notes.append(f"{STORED_ALONE}, as a model cannot be opened: {error.problems[0]}.")
        return
    unlike = []
    for one in (one for one in diff.sets if one.name in sets):
        was, now = (view[one.name] for view in views)
        gaps = (difference(was.score, one.before), difference(now.score, one.after))
        unlike += [one.name] * any(abs(gap or 0) >= LEAST_GAP for gap in gaps)
        one.before, one.after, one.metric = was.score, now.score, METRICS[sets[one.name].kind]
        if was.answers and now.answers:
            one.was, one.now = was.answers.figures(), now.answers.figures(was.answers.hits)
            one.flips = list(_flips(sets[one.name].test.images, was.answers, now.answers))
        if was.images.shape == now.images.shape:
            one.index = index_recall(was.embedded, now.embedded)
    if unlike:
        diff.notes.append(
            f"The stored scores of {', '.join(unlike)} differ from these, which are measured in fp32 on "
            "this run's labels. Requirements are judged on the stored ones."
        )
    if any(views[0][name].images.shape != views[1][name].images.shape for name in sets):
        diff.notes.append(
            "The two models' embeddings differ in size, so neither can query the other's index."
        )


def _flips(images: Sequence[ImageSource], was: "Answers", now: "Answers") -> Iterator[Flip]:
    hits = now.hits
    for row in (was.hits != hits).nonzero()[0].tolist():
        yield Flip(
            path=images[row].name,
            label=now.labels[now.truth[row]].name,
            before=_answer(was, row),
            after=_answer(now, row),
            broke=not hits[row],
        )


def _answer(answers: "Answers", row: int) -> str:
    """Another task's class comes with that task's name, as it may be called like the right one."""
    label = answers.labels[answers.served[row]]
    return label.name if answers.served[row] in answers.own else f"{label.name} ({label.task})"


def _add_thumbnails(flips: Sequence[Flip], images: dict[str, ImageSource]) -> None:
    """Each class gets one before any gets a second."""
    seen: Counter[str] = Counter()
    turns = []
    for flip in flips:
        seen[flip.label] += 1
        turns.append((seen[flip.label], flip))
    turns.sort(key=lambda turn: (turn[0], -seen[turn[1].label]))
    for _, flip in turns[:MOST_THUMBNAILS]:
        # It was read a moment ago, and one that has gone since keeps its path.
        with suppress(OSError):
            image, content = images[flip.path].open(), io.BytesIO()
            image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            # A comment in the source would be copied, and a report is passed around.
            image.info.clear()
            image.save(content, "JPEG", quality=85)
            flip.thumbnail = base64.b64encode(content.getvalue()).decode()

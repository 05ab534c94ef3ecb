"""`picca-tui diff`: two models label a run's test images again. Without those, stored figures stand."""

import base64
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from picca_engine.api.task_ends import find_task_end
from picca_engine.contract.class_edits import only_edits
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
    if stored or old.is_unedited:
        diff.notes.append(f"{STORED_ALONE}, as {'--stored asks' if stored else 'only the classes changed'}.")
        return diff.model_dump()
    with showing_progress() as progress:
        sets = _sets_on_disk(new, profile, diff, progress)
        if sets:
            _label_again(diff, old, new, sets, profile, device, progress)
    if thumbnails:
        images = {image.name: image for task in sets.values() for image in task.test.images}
        flips = [flip for change in diff.sets for flip in change.flips or ()]
        for broke in (True, False):
            _add_thumbnails([flip for flip in flips if flip.broke == broke], images)
    return diff.model_dump()


def _side(run: RunFolder, task: str | None, option: str) -> Side:
    """Picks a run's model by its events alone, so that stored figures outlive the weights too."""
    state = run.state()
    ended = [row for row in state.evaluations if row >= state.inherited - only_edits(state)]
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
        return new.start if new.start.row < new.row + only_edits(new.state) else new._replace(row=-1)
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
    names = [
        change.name
        for change in diff.sets
        if change.name not in unscored and (change.has_accuracy or change.held_out)
    ]
    sets, reasons = sets_as_scored(new.run, profile.benchmark, names, progress)
    diff.notes += [f"{STORED_ALONE}, as {reason}." for reason in reasons]
    diff.notes += ["If the images have only moved, say where with --set."] * bool(reasons)
    if profile.gallery == "pooled" and any(
        task.name in names and task.name not in sets for task in diff.tasks
    ):
        # In a smaller gallery the others would score more than they did.
        return {
            name: task
            for name, task in sets.items()
            if name not in new.state.tasks or task.kind != "captions"
        }
    return sets


def _label_again(
    diff: Diff, old: Side, new: Side, sets: dict[str, Task], profile: Profile, device: str, progress: Progress
) -> None:
    progress("loading torch", 0, 0)
    from picca_engine.api.restore import in_full_precision, served_at
    from picca_engine.batches.images import ImageReader
    from picca_engine.evaluation.evaluate import FeatureCache, compare, evaluate
    from picca_engine.evaluation.sets import TestSets

    placement, records = in_full_precision(device), read_task_records(new.run.path)
    tasks = {
        change.name: sets.get(change.name) or records[change.name].without_images() for change in diff.sets
    }
    holdout = [tasks.pop(change.name) for change in diff.sets if change.held_out]
    test_sets = TestSets.of(Stream(list(tasks.values()), holdout, rivals(profile.benchmark)), profile)
    try:
        old_end, new_end = (find_task_end(side.run, side.row + 1) for side in (old, new))
        later = served_at(new_end, placement, progress)
        is_same_line = old.run.path == new.run.path and old.row <= new.row
        earlier = served_at(old_end, placement, progress, later.encoder if is_same_line else None)
    except DamageError:
        raise
    except InputError as error:
        diff.notes.append(f"{STORED_ALONE}, as a model cannot be opened: {error.problems[0]}.")
        return
    hidden_states = earlier.reads_hidden_states or later.reads_hidden_states
    cache = FeatureCache(ImageReader(later.encoder, profile, progress), hidden_states=hidden_states)
    before, after = (evaluate(model, test_sets, cache).require_finite() for model in (earlier, later))
    pairs, unlike = compare(before, after), []
    for change in (change for change in diff.sets if change.name in sets):
        name, pair = change.name, pairs[change.name]
        gaps = (difference(before.score(name), change.before), difference(after.score(name), change.after))
        unlike += [name] * any(abs(gap or 0) >= LEAST_GAP for gap in gaps)
        change.before, change.after = before.score(name), after.score(name)
        if change.estimated:
            change.estimated, change.estimated_classes = None, []
        change.metric = METRICS[sets[name].kind]
        change.index = pair.index_recall()
        if pair.answers_before and pair.answers_after:
            change.was, change.now = pair.answers_before.figures(), pair.figures()
            change.flips = list(_flips(sets[name].test.images, pair.answers_before, pair.answers_after))
    if unlike:
        diff.notes.append(
            f"The stored scores of {', '.join(unlike)} differ from these, which are measured in fp32 on "
            "this run's labels. Requirements are judged on the stored ones."
        )
    if earlier.encoder.dim != later.encoder.dim:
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
    """Names an image's answer, with its task if that is another, whose class may have the same name."""
    label = answers.labels[answers.served[row]]
    return label.name if answers.served[row] in answers.class_labels else f"{label.name} ({label.task})"


def _add_thumbnails(flips: Sequence[Flip], images: dict[str, ImageSource]) -> None:
    """Adds thumbnails, so that each class gets one before any gets a second."""
    counts: Counter[str] = Counter()
    turns = []
    for flip in flips:
        counts[flip.label] += 1
        turns.append((counts[flip.label], flip))
    turns.sort(key=lambda turn: (turn[0], -counts[turn[1].label]))
    for _, flip in turns[:MOST_THUMBNAILS]:
        # It was read a moment ago, and one that has gone since keeps its path.
        with suppress(OSError):
            image, content = images[flip.path].open(), io.BytesIO()
            image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            # A comment in the source would be copied, and a report is passed around.
            image.info.clear()
            image.save(content, "JPEG", quality=85)
            flip.thumbnail = base64.b64encode(content.getvalue()).decode()

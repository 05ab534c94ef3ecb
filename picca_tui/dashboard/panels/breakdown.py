"""Why a set's score moved: confusion within it, or images taken by other tasks; and class by class."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from picca_engine.contract.breakdown import Breakdown, SetFigures
from picca_engine.contract.diff import ClassChange, SetChange, by_fall, class_changes, estimated_class_changes
from picca_engine.contract.events import Estimate, EstimatedScore
from picca_engine.contract.metrics import Score, difference
from picca_engine.contract.state import RunState, merged_scores
from picca_engine.contract.summary import metric_names
from picca_engine.errors import InputError, counted
from picca_engine.protocols import METRICS, PROTOCOLS
from picca_tui import standings
from picca_tui.dashboard.watched_run import WatchedRun
from picca_tui.drawing import numbers
from picca_tui.drawing.lines import Drawing, Line, Room, apart, key_hint, muted, shorten, waiting, wrap
from picca_tui.drawing.numbers import ESTIMATE_KEY, ESTIMATE_MARK, SAMPLE_MARK
from picca_tui.drawing.table import Column, table, text_column
from picca_tui.reports.diff import mistaken_for
from picca_tui.standings import Frame, at, row_of, set_names, set_score, start_row

MOST_CLASSES = 500
# In points. Less is not worth a reason.
LEAST_LOSS = 0.05
CAUSES = {
    "confusion": "confusion within the task",
    "others": "images taken by other tasks' classes",
    "both": "both confusion and other tasks' classes",
}


@dataclass(frozen=True)
class Course:
    """One set between two moments, both on the live sample, on the whole test set or estimated."""

    state: RunState
    index: int
    """The set's index among the tasks and then the held-out sets."""
    then: Frame | None
    now: Frame | None

    @property
    def name(self) -> str:
        return set_names(self.state)[self.index]

    @property
    def is_live(self) -> bool:
        return isinstance(self.now, Estimate)

    @cached_property
    def estimate(self) -> EstimatedScore | None:
        """The present score's estimate, if it could not be measured."""
        return self.state.unmeasured(self.now).get(self.index)

    @property
    def mark(self) -> str:
        return ESTIMATE_MARK if self.estimate else SAMPLE_MARK * self.is_live

    def loss_of_points(self, lost: Score) -> Line:
        return numbers.loss_of_points(lost, ESTIMATE_MARK if self.estimate else "")

    @property
    def has_rivals(self) -> bool:
        """Whether other tasks' classes compete for its images."""
        rules = PROTOCOLS.get(self.state.start.protocol) if self.state.start else None
        return bool(rules and rules.joint_labels) and self.index < len(self.state.tasks) and self.has_classes

    @property
    def has_classes(self) -> bool:
        return metric_names(self.state).get(self.name, METRICS["classes"]) == METRICS["classes"]

    def score(self, frame: Frame | None) -> Score:
        if frame and self.estimate and self.name in frame.estimated:
            return frame.estimated[self.name].score
        return set_score(self.state, self.index, frame) if frame else None

    def merged_score(self, frame: Frame | None) -> Score:
        """Returns the merged model's score, or None in a run without a head."""
        return self.score(merged_scores(frame)) if frame and self.state.has_head else None

    def within(self, frame: Frame | None) -> Score:
        if frame and self.has_rivals and self.estimate and self.name in frame.estimated:
            return frame.estimated[self.name].within
        return at(frame.within, self.index) if frame and self.has_rivals else self.score(frame)

    @property
    def lost(self) -> Score:
        return difference(self.score(self.then), self.score(self.now))

    @property
    def lost_within(self) -> Score:
        return difference(self.within(self.then), self.within(self.now))

    @property
    def taken(self) -> Score:
        return difference(self.lost, self.lost_within)

    @property
    def cause(self) -> Literal["confusion", "others", "both"] | None:
        """Why the set lost points; None if it has lost none that can be split."""
        within, taken = self.lost_within, self.taken
        if within is None or taken is None or within + taken < LEAST_LOSS or not self.has_classes:
            return None
        if 2 * min(within, taken) >= max(within, taken):
            return "both"
        return "others" if taken > within else "confusion"

    def when(self, frame: Frame) -> str:
        task = row_of(frame)
        if task < 0:
            return "base model"
        name = shorten(self.state.tasks[min(task, len(self.state.tasks) - 1)], 20)
        return f"in {name}, step {frame.step:,}" if frame is self.now and self.is_live else f"after {name}"


def course_of(state: RunState, index: int, row: int | None = None) -> Course:
    """Returns a set's course from its best as a learned task, or the run's start, to a row or to now."""
    estimate = standings.fresh_estimate(state) if row is None else None
    now = estimate or state.evaluations.get(standings.last_row(state) if row is None else row)
    course = Course(state, index, None, now)
    if now is None:
        return course
    frames: Iterable[Frame] = (
        state.estimates if estimate and not course.estimate else state.evaluations.values()
    )
    ends = {row_of(frame): frame for frame in frames if row_of(frame) < row_of(now)}
    earlier = {task: frame for task, frame in ends.items() if course.score(frame) is not None}
    learned = [earlier[task] for task in sorted(earlier, reverse=True) if task >= index]
    start = earlier.get(start_row(state)) or earlier.get(-1)
    return Course(state, index, max(learned, key=lambda frame: course.score(frame) or 0, default=start), now)


def most_forgotten(state: RunState) -> int:
    """Returns the index of the set that has lost most, in the served or the merged model."""
    by_model = zip(*map(standings.set_standings, state.by_model().values()), strict=True)
    losses = [max(standing.lost or 0.0 for standing in of_set) for of_set in by_model]
    return max(range(len(losses)), key=losses.__getitem__, default=0)


def kind_of_forgetting(state: RunState, index: int, room: Room) -> Line:
    """Returns the overview's line on how much a set has lost, and why."""
    course = course_of(state, index)
    merged = state.without_head()
    lost, within, taken = course.lost, course.lost_within, course.taken
    lost_merged = course_of(merged, index).lost if merged else None
    unharmed = " is estimated to have lost nothing" if course.estimate else " has lost nothing"
    words = muted(" has no earlier score to compare with" if lost is None else unharmed)
    if lost_merged is not None and lost_merged >= max(lost or 0, 0) + LEAST_LOSS:
        words = [(" ", ""), *course.loss_of_points(lost_merged), (" in the merged model, and ", "")]
        words += [*course.loss_of_points(lost or 0.0), (" as served", "")]
    elif lost is not None and lost >= LEAST_LOSS:
        words = [(" ", ""), *course.loss_of_points(lost)]
        if course.cause:
            share = "all " if min(taken or 0, within or 0) < LEAST_LOSS else "mostly "
            words.append((f", {share * (course.cause != 'both')}from {CAUSES[course.cause]}", ""))
    name = shorten(course.name, max(room.width - 68, 12))
    return apart([(f" {name}", "bold"), *words], [(" ", ""), *key_hint("enter", "why ")], room.width)


def _stored(watched: WatchedRun, frame: Frame | None) -> Breakdown | None:
    if frame is None:
        return None
    live = isinstance(frame, Estimate)
    stored = watched.breakdown(row_of(frame), live=live)
    # Each estimate's file replaces that of the one before, which a replay may be showing.
    return None if stored is None or (live and watched.moment and stored.step != frame.step) else stored


def _figures(stored: Breakdown | None, course: Course) -> SetFigures | None:
    return stored.sets.get(course.name) if stored else None


def why(watched: WatchedRun, index: int, row: int | None, room: Room) -> Drawing:
    if index >= len(set_names(watched.shown)):
        return waiting("Breakdown", "Waiting for the engine.", room)
    course = course_of(watched.shown, index, row)
    title = shorten(course.name, 30)
    keys = [key_hint("left right", "other sets"), key_hint("esc", "back")]
    if course.now is None or course.score(course.now) is None:
        reason = "It has not been scored at this point."
        if course.name in course.state.no_accuracy:
            reason = "It has one class or no labels, so no accuracy."
        return Drawing(title, waiting(title, reason, room).lines, notes=keys)
    try:
        figures = _figures(_stored(watched, course.now), course)
    except InputError:
        figures = None
    about = [metric_names(course.state).get(course.name), figures and counted(figures.images, "image")]
    words = _in_words(course, figures)
    if estimate := course.estimate:
        words += (
            f" Its images are gone; its score is likely between {estimate.low:.1f} and {estimate.high:.1f}."
        )
    lines = [*wrap(words, room.width), [], *_split(course, course.now, room)]
    notes = [*keys, muted(ESTIMATE_KEY if estimate else "~ on a sample of the test set", course.mark)]
    return Drawing(title, lines, [muted(fact) for fact in about if fact], notes)


def _in_words(course: Course, figures: SetFigures | None) -> str:
    before, after, was_within, within = (
        numbers.score(value(frame), course.mark)
        for value in (course.score, course.within)
        for frame in (course.then, course.now)
    )
    name = shorten(course.name, 30)
    if (lost := course.lost) is None or abs(lost) < LEAST_LOSS:
        words = f"{name} scores {after}"
    else:
        words = f"{name} {'fell' if lost > 0 else 'rose'} from {before} to {after}"
    reason = _newly_taken(course, figures)
    lost_within = course.lost_within or 0.0
    if course.cause == "others":
        if abs(lost_within) < LEAST_LOSS:
            return f"{words} because {reason}. Within its own classes it still scores {within}."
        moved = "fell" if lost_within > 0 else "rose"
        return (
            f"{words}{', mostly' * (lost_within > 0)} because {reason}. "
            f"Within its own classes it {moved} from {was_within} to {within}."
        )
    if course.cause == "both":
        return (
            f"{words} for two reasons: {reason}, "
            f"and within its own classes it fell from {was_within} to {within}."
        )
    if course.cause == "confusion":
        words += f"{', mostly' * ((course.taken or 0) >= LEAST_LOSS)} from confusion among its own classes"
    if figures and figures.answered_by:
        words += f". {_where_images_went(figures)}"
        # Without this, the table's small share for other tasks would seem to contradict that.
        if wrong_anyway := sum(figures.answered_by.values()) - figures.taken:
            words += f", but {f'{wrong_anyway:,}' if figures.taken else 'all'} of those would be wrong anyway"
    if course.has_rivals and course.within(course.now) is not None and within != after:
        words += f". Within its own classes it scores {within}"
    return f"{words}."


def _newly_taken(course: Course, figures: SetFigures | None) -> str:
    """Says who took the images behind a fall: not those that were lost before, or are wrong anyway."""
    if figures is None or not figures.answered_by:
        return "other tasks' labels took its images"
    first, *others = (shorten(task, 20) for task in figures.answered_by)
    takers = f"other tasks' labels, above all {first}'s," if others else f"{first}'s labels"
    newly = round((course.taken or 0) * figures.images / 100)
    if newly == figures.taken:
        return f"{takers} took {newly:,} of its {figures.images:,} images"
    return f"{takers} took {newly:,} more of its {figures.images:,} images ({figures.taken:,} in all)"


def _where_images_went(figures: SetFigures) -> str:
    gone = sum(figures.answered_by.values())
    first, *others = figures.answered_by
    share = "Every image" if gone == figures.images else f"{gone:,} of its {figures.images:,} images"
    whose = f"{shorten(first, 20)}'s"
    return f"{share} went to " + (f"other tasks' labels, most to {whose}" if others else f"{whose} labels")


def _split(course: Course, now: Frame, room: Room) -> list[Line]:
    """Returns a table of the score and of the two parts that it is the difference of."""

    def taken(frame: Frame | None) -> Score:
        return difference(course.within(frame), course.score(frame))

    rows = [("score", course.score, course.lost)]
    if course.has_rivals and course.within(now) is not None:
        rows += [("within its own classes", course.within, course.lost_within)]
        rows += [("taken by other tasks", taken, course.taken)]
    if (before := course.merged_score(course.then)) is not None:
        rows += [("merged model", course.merged_score, difference(before, course.merged_score(now)))]
    labels, values, losses = zip(*rows, strict=True)
    columns = [text_column("", labels)]
    for frame in filter(None, (course.then, now)):
        scores = [numbers.score(value(frame), course.mark) for value in values]
        columns.append(text_column(course.when(frame), scores))
    return table([*columns, Column("lost", list(map(course.loss_of_points, losses)))], room.width)


def by_class(watched: WatchedRun, index: int, row: int | None, wanted: str, room: Room) -> Drawing:
    title = "Classes"
    if index >= len(set_names(watched.shown)):
        return Drawing(title)
    course = course_of(watched.shown, index, row)
    try:
        stored = [_stored(watched, frame) for frame in (course.then, course.now)]
    except InputError as error:
        return waiting(title, str(error), room)
    was, now = (_figures(breakdown, course) for breakdown in stored)
    measured = class_changes([SetChange(name=course.name, was=was, now=now.unpaired() if now else None)])
    classes = sorted([*measured, *estimated_class_changes(course.name, *stored)], key=by_fall)
    if not classes:
        return waiting(title, _why_no_classes(watched, course), room)
    shown = [change for change in classes if wanted.casefold() in change.name.casefold()]
    columns = _class_columns(shown[:MOST_CLASSES], room)
    head, *lines = table(columns, room.width, least=min(room.width // 4, 30))
    if len(shown) > MOST_CLASSES:
        lines.append(muted(f"and {len(shown) - MOST_CLASSES:,} more; / finds them"))
    count = f"{len(classes):,}"
    count = f"{len(shown):,} of {count} match {wanted}" if wanted else f"{count}, the largest fall first"
    notes = [key_hint("/", "filter"), muted(ESTIMATE_KEY, classes[len(measured) :])]
    notes.append(muted(f"{_diff_command(course)} lists the images", measured))
    estimated = stored[1].estimated.get(course.name, []) if stored[1] and course.estimate else []
    if unknown := sum(each.score is None for each in estimated):
        lines.append(muted(f"and {unknown:,} more with too few images for an estimate"))
    return Drawing(title, lines, [muted(count)], notes, head=[head])


def _diff_command(course: Course) -> str:
    """Returns the command that shows this course. From the run's start, `diff` could hide the fall."""
    state = course.state
    since = row_of(course.then) if course.then else -1
    return "picca-tui diff" + (
        "" if since <= start_row(state) else f" --since {shlex.quote(state.tasks[since])}"
    )


def _why_no_classes(watched: WatchedRun, course: Course) -> str:
    if not course.has_classes:
        return "It has no classes."
    if course.score(course.now) is None:
        return ""
    if course.is_live and watched.moment:
        return "Classes are kept for the newest estimate and for each task's end; { and } go there."
    return "No figures by class are stored here; picca-tui diff measures them."


def _class_columns(classes: list[ClassChange], room: Room) -> list[Column]:
    def mark(change: ClassChange) -> str:
        return ESTIMATE_MARK if change.bounds else ""

    names = min(max((len(change.name) for change in classes), default=0), max(room.width // 4, 12))
    intervals = [numbers.interval(*change.bounds) if change.bounds else "" for change in classes]
    space = max(room.width - max(names, 5) - 34 - 14 * any(intervals), 16)
    losses = [numbers.loss_of_points(difference(0, change.points), mark(change)) for change in classes]
    return [
        text_column("class", (change.name for change in classes)),
        text_column("images", (f"{change.images:,}" for change in classes), "muted"),
        text_column("before", (numbers.score(change.before, mark(change)) for change in classes)),
        text_column("  now", (numbers.score(change.after, mark(change)) for change in classes), "bold"),
        *[text_column("interval", intervals, "muted", rank=1)] * any(intervals),
        Column("   lost", losses),
        text_column("mistaken for", (_mistakes(change, space) for change in classes), align="<"),
    ]


def _mistakes(change: ClassChange, width: int) -> str:
    """Lists as many of a class's mistakes as fit whole."""
    texts = [mistaken_for(change, most) for most in (3, 2, 1)]
    return shorten(next((text for text in texts if len(text) <= width), texts[-1]), width)

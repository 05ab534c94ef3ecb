"""Why a set's score moved: confusion within it, or images taken by other tasks; and class by class."""

import shlex
from dataclasses import dataclass
from typing import Literal

from picca_engine.contract.breakdown import SetFigures
from picca_engine.contract.diff import ClassChange, SetChange, class_changes
from picca_engine.contract.events import Estimate
from picca_engine.contract.metrics import Score, difference
from picca_engine.contract.state import RunState, merged_scores
from picca_engine.contract.summary import metric_names
from picca_engine.errors import InputError, counted
from picca_engine.protocols import METRICS, PROTOCOLS
from picca_tui.dashboard.watched_run import WatchedRun
from picca_tui.drawing import numbers
from picca_tui.drawing.lines import (
    Column,
    Drawing,
    Line,
    Room,
    apart,
    key_hint,
    shorten,
    table,
    waiting,
    wrap,
)
from picca_tui.reports.diff import mistaken_for
from picca_tui.standings import Frame, at, fresh_estimate, last_row, row_of, set_names, set_standings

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
    """One set between two moments, both on the live sample or both on the whole test set."""

    state: RunState
    place: int
    """Among the tasks, then the held-out sets."""
    then: Frame | None
    now: Frame | None

    @property
    def name(self) -> str:
        return set_names(self.state)[self.place]

    @property
    def estimated(self) -> bool:
        return isinstance(self.now, Estimate)

    @property
    def has_rivals(self) -> bool:
        """Whether other tasks' classes compete for its images."""
        rules = PROTOCOLS.get(self.state.start.protocol) if self.state.start else None
        return bool(rules and rules.joint_labels) and self.place < len(self.state.tasks) and self.has_classes

    @property
    def has_classes(self) -> bool:
        return metric_names(self.state).get(self.name, METRICS["classes"]) == METRICS["classes"]

    def score(self, frame: Frame | None) -> Score:
        if frame is None:
            return None
        return (
            at(frame.scores, self.place)
            if self.place < len(self.state.tasks)
            else frame.holdout.get(self.name)
        )

    def merged_score(self, frame: Frame | None) -> Score:
        """None in a run without a head."""
        return self.score(merged_scores(frame)) if frame and self.state.has_head else None

    def within(self, frame: Frame | None) -> Score:
        return at(frame.within, self.place) if frame and self.has_rivals else self.score(frame)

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
        """None unless it has lost points that can be split."""
        within, taken = self.lost_within, self.taken
        if within is None or taken is None or within + taken < LEAST_LOSS or not self.has_classes:
            return None
        if 2 * min(within, taken) >= max(within, taken):
            return "both"
        return "others" if taken > within else "confusion"

    def when(self, frame: Frame) -> str:
        task = row_of(frame)
        if task < 0:
            return "untrained"
        name = shorten(self.state.tasks[min(task, len(self.state.tasks) - 1)], 20)
        return f"in {name}, step {frame.step:,}" if frame is self.now and self.estimated else f"after {name}"


def course_of(state: RunState, place: int, row: int | None = None) -> Course:
    """Up to a row of the matrix, or the present. From a learned task's best, or else the run's start."""
    estimate = fresh_estimate(state) if row is None else None
    now = estimate or state.evaluations.get(last_row(state) if row is None else row)
    course = Course(state, place, None, now)
    if now is None:
        return course
    ends: dict[int, Frame] = {
        row_of(one): one for one in (state.estimates if estimate else state.evaluations.values())
    }
    earlier = {
        task: one for task, one in ends.items() if task < row_of(now) and course.score(one) is not None
    }
    learned = [earlier[task] for task in sorted(earlier, reverse=True) if task >= place]
    start = earlier.get((state.start.inherited if state.start else 0) - 1) or earlier.get(-1)
    return Course(state, place, max(learned, key=lambda one: course.score(one) or 0, default=start), now)


def most_forgotten(state: RunState) -> int:
    """The task or held-out set that has lost most, in the served or the merged model."""
    by_model = zip(*map(set_standings, state.by_model().values()), strict=True)
    losses = [max(standing.lost or 0.0 for standing in standings) for standings in by_model]
    return max(range(len(losses)), key=losses.__getitem__, default=0)


def kind_of_forgetting(state: RunState, place: int, room: Room) -> Line:
    """The overview's line."""
    course, merged = course_of(state, place), state.without_head()
    lost, within, taken = course.lost, course.lost_within, course.taken
    lost_merged = course_of(merged, place).lost if merged else None
    words: Line = [
        (" has no earlier score to compare with" if lost is None else " has lost nothing", "muted")
    ]
    if lost_merged is not None and lost_merged >= max(lost or 0, 0) + LEAST_LOSS:
        words = [(" ", ""), *numbers.loss_of_points(lost_merged), (" in the merged model, and ", "")]
        words += [*numbers.loss_of_points(lost or 0.0), (" as served", "")]
    elif lost is not None and lost >= LEAST_LOSS:
        words = [(" ", ""), *numbers.loss_of_points(lost)]
        if course.cause:
            share = "all " if min(taken or 0, within or 0) < LEAST_LOSS else "mostly "
            words.append((f", {share * (course.cause != 'both')}from {CAUSES[course.cause]}", ""))
    name = shorten(course.name, max(room.width - 68, 12))
    return apart([(f" {name}", "bold"), *words], [(" ", ""), *key_hint("enter", "why ")], room.width)


def _figures(watched: WatchedRun, course: Course, frame: Frame | None) -> SetFigures | None:
    if frame is None:
        return None
    live = isinstance(frame, Estimate)
    found = watched.breakdown(row_of(frame), live=live)
    # Each estimate's file replaces that of the one before, which a replay may be showing.
    return (
        None
        if found is None or (live and watched.moment and found.step != frame.step)
        else found.sets.get(course.name)
    )


def why(watched: WatchedRun, room: Room, place: int, row: int | None) -> Drawing:
    if place >= len(set_names(watched.shown)):
        return waiting("Breakdown", "Waiting for the engine.", room)
    course = course_of(watched.shown, place, row)
    title, keys = shorten(course.name, 30), [key_hint("left right", "other sets"), key_hint("esc", "back")]
    if course.now is None or course.score(course.now) is None:
        return Drawing(title, waiting(title, "It has not been scored at this point.", room).lines, notes=keys)
    try:
        figures = _figures(watched, course, course.now)
    except InputError:
        figures = None
    about = [
        metric_names(course.state).get(course.name, ""),
        counted(figures.images, "image") if figures else "",
    ]
    lines = [*wrap(_in_words(course, figures), room.width), [], *_split(course, course.now, room)]
    notes = [*keys, [("~ on a sample of the test set", "muted")] if course.estimated else []]
    return Drawing(title, lines, figures=[[(part, "muted")] for part in about if part], notes=notes)


def _in_words(course: Course, figures: SetFigures | None) -> str:
    before, after, was_within, within = (
        numbers.score(value(frame), course.estimated)
        for value in (course.score, course.within)
        for frame in (course.then, course.now)
    )
    name, lost, gone = shorten(course.name, 30), course.lost, _where_images_went(figures)
    if lost is None or abs(lost) < LEAST_LOSS:
        words = f"{name} scores {after}"
    else:
        words = f"{name} {'fell' if lost > 0 else 'rose'} from {before} to {after}"
    reason, lost_within = _newly_taken(course, figures), course.lost_within or 0.0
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
    if figures and gone:
        words += f". {gone[0].upper()}{gone[1:]}"
        # Or the table's small share for other tasks would seem to contradict it.
        if wrong_anyway := sum(figures.answered_by.values()) - figures.taken:
            words += f", but {f'{wrong_anyway:,}' if figures.taken else 'all'} of those would be wrong anyway"
    if course.has_rivals and course.within(course.now) is not None and within != after:
        words += f". Within its own classes it scores {within}"
    return f"{words}."


def _newly_taken(course: Course, figures: SetFigures | None) -> str:
    """Only the images behind the fall: not those that were lost before, or are wrong anyway."""
    if figures is None or not figures.answered_by:
        return "other tasks' labels took its images"
    first, *others = (shorten(task, 20) for task in figures.answered_by)
    takers = f"other tasks' labels, above all {first}'s," if others else f"{first}'s labels"
    newly = round((course.taken or 0) * figures.images / 100)
    if newly == figures.taken:
        return f"{takers} took {newly:,} of its {figures.images:,} images"
    return f"{takers} took {newly:,} more of its {figures.images:,} images ({figures.taken:,} in all)"


def _where_images_went(figures: SetFigures | None) -> str:
    if figures is None or not figures.answered_by:
        return ""
    gone, (first, *others) = sum(figures.answered_by.values()), figures.answered_by
    share = "every image" if gone == figures.images else f"{gone:,} of its {figures.images:,} images"
    whose = f"{shorten(first, 20)}'s"
    return f"{share} went to " + (f"other tasks' labels, most to {whose}" if others else f"{whose} labels")


def _split(course: Course, now: Frame, room: Room) -> list[Line]:
    """The score, and the two parts that it is the difference of."""

    def taken(frame: Frame | None) -> Score:
        return difference(course.within(frame), course.score(frame))

    rows = [("score", course.score, course.lost)]
    if course.has_rivals and course.within(now) is not None:
        rows += [("within its own classes", course.within, course.lost_within)]
        rows += [("taken by other tasks", taken, course.taken)]
    if (before := course.merged_score(course.then)) is not None:
        rows += [("merged model", course.merged_score, difference(before, course.merged_score(now)))]
    columns = [
        Column(
            course.when(frame),
            [[(numbers.score(value(frame), course.estimated), "")] for _, value, _ in rows],
        )
        for frame in (course.then, now)
        if frame
    ]
    names = Column("", [[(label, "")] for label, _, _ in rows])
    return table(
        [names, *columns, Column("lost", [numbers.loss_of_points(lost) for *_, lost in rows])], room.width
    )


def by_class(watched: WatchedRun, room: Room, place: int, row: int | None, wanted: str) -> Drawing:
    title = "Classes"
    if place >= len(set_names(watched.shown)):
        return Drawing(title)
    course = course_of(watched.shown, place, row)
    try:
        was, now = (_figures(watched, course, frame) for frame in (course.then, course.now))
    except InputError as error:
        return waiting(title, str(error), room)
    if now is None:
        return waiting(title, _why_no_classes(watched, course), room)
    found = class_changes([SetChange(name=course.name, was=was, now=now.unpaired())])
    shown = [one for one in found if wanted.casefold() in one.name.casefold()]
    head, *lines = table(
        _class_columns(shown[:MOST_CLASSES], room), room.width, least=min(room.width // 4, 30)
    )
    more = [[(f"and {len(shown) - MOST_CLASSES:,} more; / finds them", "muted")]] * (
        len(shown) > MOST_CLASSES
    )
    count = (
        f"{len(shown):,} of {len(found):,} match {wanted}"
        if wanted
        else f"{len(found):,}, the largest fall first"
    )
    notes = [key_hint("/", "filter"), [(f"{_diff_command(course)} lists the images", "muted")]]
    return Drawing(title, [*lines, *more], figures=[[(count, "muted")]], head=[head], notes=notes)


def _diff_command(course: Course) -> str:
    """`diff` begins at the run's start unless it is told otherwise, and would then hide a task's fall."""
    state = course.state
    since = row_of(course.then) if course.then else -1
    is_start = since < (state.start.inherited if state.start else 0)
    return "picca-tui diff" + ("" if is_start else f" --since {shlex.quote(state.tasks[since])}")


def _why_no_classes(watched: WatchedRun, course: Course) -> str:
    if not course.has_classes:
        return "It has no classes."
    if course.score(course.now) is None:
        return ""
    if course.estimated and watched.moment:
        return "Classes are kept for the newest estimate and for each task's end; { and } go there."
    return "No figures by class are stored here; picca-tui diff measures them."


def _class_columns(classes: list[ClassChange], room: Room) -> list[Column]:
    names = min(max((len(one.name) for one in classes), default=0), max(room.width // 4, 12))
    space = max(room.width - max(names, 5) - 34, 16)
    return [
        Column("class", [[(one.name, "")] for one in classes]),
        Column("images", [[(f"{one.images:,}", "muted")] for one in classes]),
        Column("before", [[(numbers.score(one.before), "")] for one in classes]),
        Column("  now", [[(numbers.score(one.after), "bold")] for one in classes]),
        Column("   lost", [numbers.loss_of_points(difference(one.before, one.after)) for one in classes]),
        Column("mistaken for", [[(_mistakes(one, space), "")] for one in classes], "<"),
    ]


def _mistakes(one: ClassChange, width: int) -> str:
    """As many as fit whole."""
    texts = [mistaken_for(one, most) for most in (3, 2, 1)]
    return shorten(next((text for text in texts if len(text) <= width), texts[-1]), width)

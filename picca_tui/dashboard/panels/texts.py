"""The panels made of words: the log, the run's milestones, its profile, and why it died."""

import time
from collections.abc import Iterator, Sequence

from picca_engine.contract.metrics import mean_of_known
from picca_engine.contract.state import RunState
from picca_engine.errors import printable
from picca_tui.dashboard.watched_run import WatchedRun
from picca_tui.drawing.lines import Drawing, Line, Room, beside, key_hint, labelled, waiting, wrap
from picca_tui.drawing.numbers import quantity, score
from picca_tui.standings import at

TEXT_HINTS = [key_hint("/", "filter"), key_hint("y", "copy")]
LONGEST_LINE = 2000
Milestone = tuple[float, str, str]
"""(time, words, ink)"""


def clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(min(max(moment, 0), 2**32)))


def matches(text: str, wanted: str) -> bool:
    return all(word in text.casefold() for word in wanted.casefold().split())


def filter_figures(wanted: str, kept: int, count: int) -> list[Line]:
    return [[(f"{kept} of {count} hold ", "muted"), (wanted, "warn")]] if wanted else []


def _log_ink(line: str) -> str:
    lowered = line.lower()
    return "bad" if "error" in lowered or "traceback" in lowered else "warn" if "warning" in lowered else ""


def wrapped_log(lines: Sequence[str], width: int) -> list[Line]:
    return [piece for line in lines for piece in wrap(line[:LONGEST_LINE], width, _log_ink(line))]


def engine_log(watched: WatchedRun, room: Room, wanted: str) -> Drawing:
    log = watched.log()
    kept = [line for line in log if matches(line, wanted)] if wanted else log
    lines = wrapped_log(kept, room.width)
    figures = [
        *filter_figures(wanted, len(kept), len(log)),
        [("as it is now", "warn")] * bool(watched.moment),
    ]
    source = printable("\n".join(kept), keep_lines=True)
    return Drawing("engine.log", lines, figures, TEXT_HINTS, follow=max(len(lines) - 1, 0), source=source)


def _milestones(state: RunState) -> Iterator[Milestone]:
    if state.start:
        yield state.start.time, "an engine took the run", "muted"
    for row, evaluation in state.evaluations.items():
        if row < 0:
            yield evaluation.time, f"zero-shot: mean {score(mean_of_known(evaluation.scores))}", ""
        elif row < len(state.tasks):
            learned = score(at(evaluation.scores, row))
            mean = score(mean_of_known(evaluation.scores[: row + 1]))
            yield evaluation.time, f"task {row + 1}, {state.tasks[row]}: {learned}; trained tasks {mean}", ""
    for notice in state.notices:
        warning = notice.level == "warning"
        yield notice.time, f"{'warning: ' * warning}{notice.message}", "warn" if warning else ""
    for alert in state.alerts:
        yield alert.time, f"alert at step {alert.step}: {alert.message}", "bad"
    if plan := state.plan:
        for caveat in plan.caveats:
            yield plan.time, f"not comparable with published scores: {caveat}", "muted"
    if state.saved:
        yield state.saved.time, f"saved at step {state.saved.step}", "muted"
    if state.end:
        yield state.end.time, ": ".join(filter(None, (state.end.status, state.end.message))), "bold"


def _timed_lines(entries: Sequence[Milestone], width: int) -> list[Line]:
    return [
        [(f"{clock(when) if number == 0 else '':9}", "muted"), *piece]
        for when, text, ink in sorted(entries, key=lambda entry: entry[0])
        for number, piece in enumerate(wrap(text, width - 9, ink))
    ]


def milestones(watched: WatchedRun, room: Room, wanted: str) -> Drawing:
    entries = list(_milestones(watched.shown))
    if not watched.moment:
        entries += [(gate.time, gate.message, "good" if gate.holds else "bad") for gate in watched.verdicts]
    kept = [entry for entry in entries if matches(entry[1], wanted)]
    lines = _timed_lines(kept, room.width)
    unread = watched.reader.unreadable_lines
    notes = [[(f"{unread} damaged or unknown, left out", "warn")] if unread else []]
    figures = filter_figures(wanted, len(kept), len(entries))
    return Drawing("Events", lines, figures, notes, follow=max(len(lines) - 1, 0))


def toml_text(title: str, text: str, room: Room, wanted: str = "") -> Drawing:
    """Draws TOML in as many columns as fit. A filter keeps the heading of each table that it matches in."""
    heading = ""
    rows = []
    count = 0
    for row in printable(text, keep_lines=True).split("\n"):
        heading = row if row.startswith("[") else heading
        count += bool(row) and row != heading
        if not wanted:
            rows.append(row)
        elif row and row != heading and matches(f"{heading} {row}", wanted):
            rows += [row] if not heading or heading in rows else [heading, row]
    columns = max(min(room.width // 48, -(-len(rows) // max(room.height, 1))), 1)
    width = (room.width + 2) // columns - 2
    lines = [_toml_line(piece[0][0], row) for row in rows for piece in wrap(row, width)]
    tall = max(-(-len(lines) // columns), room.height, 1)
    return Drawing(
        title,
        beside([lines[first : first + tall] for first in range(0, len(lines), tall)], width),
        figures=filter_figures(wanted, sum(not row.startswith("[") for row in rows), count),
        source="\n".join(rows) + "\n",
    )


def _toml_line(piece: str, row: str) -> Line:
    if row.startswith(("[", "#")):
        return [(piece, "key" if row[0] == "[" else "muted")]
    key, equals, value = piece.partition(" = ")
    return [(key + equals, "muted"), (value, "")] if equals else [(piece, "")]


def resolved_profile(watched: WatchedRun, room: Room, wanted: str) -> Drawing:
    try:
        text = watched.run.profile_file.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        return waiting("Profile", f"{watched.run.profile_file}: cannot be read: {error.strerror}", room)
    drawing = toml_text("Resolved profile", text, room, wanted)
    drawing.notes = [*TEXT_HINTS, labelled("in", str(watched.run.path))]
    return drawing


def cause_of_end(watched: WatchedRun) -> str:
    if watched.problem:
        return watched.problem
    if watched.status == "crashed":
        return "The engine is gone and left no final event: it was killed, or its machine went down."
    return (watched.end.message if watched.end else "") or f"The run {watched.status}."


def _last_sign_of_life(state: RunState) -> list[Milestone]:
    """Says what the engine last did, with its memory, a lack of which most often has one killed."""
    doing = state.phase.name if state.phase else "paused" if state.paused else f"step {state.step}"
    memory = state.systems[-1].host_memory_gb if state.systems else None
    held = "" if memory is None else f", with {quantity(memory, ' GB')} of host memory"
    return [(state.last_time, f"last heard: {doing}{held}", "")] if state.start and not state.end else []


def post_mortem(watched: WatchedRun, room: Room) -> Drawing:
    command = watched.run.resume_command()
    head = [
        *wrap(cause_of_end(watched), room.width, "bold")[: max(room.height // 2, 1)],
        *([] if watched.problem else wrap(command, room.width, "accent")),
        *_timed_lines([] if watched.problem else _last_sign_of_life(watched.now), room.width),
        [("The end of engine.log:", "muted")],
    ]
    lines = wrapped_log(watched.log()[-200:], room.width)
    saved = watched.now.saved
    return Drawing(
        "Unreadable" if watched.problem else watched.status.capitalize(),
        lines,
        figures=[
            labelled("at step", str(watched.now.step)),
            labelled("saved at", str(saved.step)) if saved else [],
        ],
        notes=[key_hint("y", "copy the message" if watched.problem else "copy the command that resumes it")],
        head=head,
        follow=max(len(lines) - 1, 0),
        source=watched.problem or command,
        border="bad",
    )

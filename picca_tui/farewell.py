"""The plain lines that stay on the terminal after the app has closed."""

import shlex
import sys

from picca_engine.contract.summary import summarise
from picca_engine.contract.zero_shot import name_gaps, zero_shot_of
from picca_engine.errors import ExitCode, InputError
from picca_tui.drawing.lines import join, text_of
from picca_tui.output import open_console, say
from picca_tui.panels.status import headline
from picca_tui.panels.texts import cause_of_end
from picca_tui.watched_run import WatchedRun

LOG_LINES = 10


def was_refused(watched: WatchedRun) -> bool:
    """The engine found bad input, and there is no training to look at."""
    return watched.exit_code == ExitCode.BAD_INPUT and not watched.now.step


def say_farewell(watched: WatchedRun) -> None:
    if was_refused(watched):
        InputError(*cause_of_end(watched).splitlines()).report()
    else:
        died = watched.status in ("failed", "crashed")
        say(open_console(sys.stderr if died else sys.stdout), "\n".join(_lines(watched)))


def _lines(watched: WatchedRun) -> list[str]:
    run, state = watched.run, watched.now
    place = shlex.quote(str(run.path))
    if watched.status == "running":
        doing = "is stopping" if watched.is_asked_to("stop") else "is paused" if state.paused else "goes on"
        return [
            f"{run.name} {doing}.",
            f"Watch it: picca-tui attach {place}",
            f"Stop it:  picca-tui stop {place}",
        ]
    if watched.status == "finished":
        stand_in = ["The model is bridge, a small stand-in: it is not CLIP."]
        return [
            f"{run.name} finished.",
            text_of(join(headline(summarise(state, run.path)["metrics"]))),
            *(stand_in if state.start and state.start.model == "bridge" else []),
            *filter(None, [name_gaps(zero_shot_of(run, state))]),
            f"Results: {run.summary_file}",
        ]
    log = ["The end of engine.log:", *(f"  {line}" for line in run.log_tail(LOG_LINES))]
    return [
        f"{run.name} {watched.status} at step {state.step}.",
        *([cause_of_end(watched)] if watched.end is None or watched.end.message else []),
        *(log if watched.status == "crashed" else []),
        f"Resume it: {run.resume_command()}",
    ]

"""A rank other than 0. It trains and scores its share, and leaves the run folder to the leader."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from picca_engine.contract import events
from picca_engine.contract.checkpoints import Checkpoints
from picca_engine.contract.run_folder import RunFolder, find_run
from picca_engine.contract.state import RunState
from picca_engine.errors import ExitCode, InputError, PiccaError
from picca_engine.process.ending import final_event, leave, on_stop_signals
from picca_engine.process.ranks.team import LAST_WORDS_SECONDS, Team
from picca_engine.training.controls import Controls, Stopped, StopSignal
from picca_engine.training.journal import Journal
from picca_engine.training.preparation import prepare


class SilentJournal(Journal):
    def __init__(self, run: RunFolder) -> None:
        self.run, self.state = run, RunState()

    def write(self, event: events.Event) -> None:
        pass

    def notice(self, message: str, *, warning: bool = True) -> None:
        pass

    def write_summary(self) -> None:
        pass


def follow(path: Path, team: Team) -> ExitCode:
    """Returns only after a fault of its own. Otherwise the process ends when the leader's does."""
    from picca_engine.process.set_up import set_up_trainer

    # The leader joins when it has made the folder and checked the input.
    team.join()
    watcher = threading.Thread(target=_leave_with_the_leader, args=[team], daemon=True)
    watcher.start()
    run = RunFolder(path)
    try:
        run = find_run(path, Path("logs"))
        # The leader needs this rank until it has saved.
        on_stop_signals(lambda _: _ask_for_a_stop(run))
        profile, controls = run.profile(), Controls(SilentJournal(run), StopSignal())
        checkpoints = Checkpoints(run.checkpoints)
        prepared = prepare(run, profile, checkpoints.open_newest(print), controls.progress)
        set_up_trainer(profile, prepared, checkpoints, controls, team).run()
    except Stopped:
        pass
    except Exception as error:
        if not isinstance(error, PiccaError):
            # A collective that broke because the leader has ended is no fault.
            time.sleep(LAST_WORDS_SECONDS)
        end = final_event(error, run)
        team.tell_the_leader(end.message)
        return ExitCode(end.exit_code)
    watcher.join()
    return ExitCode.DONE


def _leave_with_the_leader(team: Team) -> None:
    team.wait_for_the_leaders_end()
    leave(ExitCode.DONE)


def _ask_for_a_stop(run: RunFolder) -> None:
    with suppress(InputError):
        run.request("stop")

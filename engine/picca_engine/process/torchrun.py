"""`torchrun ... -m picca_engine RUN_FOLDER`: one rank of a run that several processes share."""

import argparse
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from picca_engine.contract import events
from picca_engine.contract.checkpoints import Checkpoints
from picca_engine.contract.method_code import admit_code, code_of
from picca_engine.contract.new_run import PlannedRun, plan_run
from picca_engine.contract.run_folder import RunFolder, find_run
from picca_engine.contract.state import RunState
from picca_engine.errors import ExitCode, InputError, PiccaError
from picca_engine.process.ending import final_event, keep_from_children, leave, on_stop_signals
from picca_engine.process.engine import lasting_imports, run_engine
from picca_engine.process.team import LAST_WORDS_SECONDS, Team
from picca_engine.settings.changes import adjusted, asked_changes
from picca_engine.training.controls import Controls, Stopped, StopSignal
from picca_engine.training.journal import Journal
from picca_engine.training.preparation import prepare

POLL_SECONDS = 0.5


def is_rank() -> bool:
    """Whether torchrun started this process. A cluster may set its variables for a whole job."""
    return {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys() and "--lock-fd" not in sys.argv


def main() -> int:
    parser = argparse.ArgumentParser(prog="torchrun ... -m picca_engine", description=__doc__)
    parser.add_argument("run", type=Path, help="A run folder, on a file system that every node shares.")
    parser.add_argument("--profile", help="Make the run from this profile, unless the folder holds one.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="Override a setting.")
    parser.add_argument("--from", dest="parent", metavar="RUN", help="Train on top of this finished run.")
    parser.add_argument("--force", action="store_true", help="Take a --from run that missed a requirement.")
    parser.add_argument("--trust-code", action="store_true", help="Run a method's code that is new to you.")
    parser.add_argument("--supervised", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    team = Team.from_environment()
    if arguments.profile is None and (arguments.set or arguments.parent):
        parser.error("--set and --from need --profile")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_leave_with_torchrun, args=[os.getppid()], daemon=True).start()
    try:
        return _follow(arguments, team) if team.rank else _lead(arguments, team)
    except PiccaError as error:
        return error.report()


def _follow(arguments: argparse.Namespace, team: Team) -> int:
    """Runs a follower, after trusting the method's code, as its node may have a home folder of its own."""
    # The leader reports what is wrong with the input.
    with suppress(InputError):
        if arguments.profile is not None:
            _plan(RunFolder(arguments.run), arguments)
    with suppress(InputError):
        if arguments.trust_code:
            team.join()
            if code := code_of(find_run(arguments.run, Path("logs"))):
                code.trust()
    return follow(arguments.run, team)


def _lead(arguments: argparse.Namespace, team: Team) -> int:
    stop = StopSignal()
    on_stop_signals(stop.set)
    if arguments.supervised:
        threading.Thread(target=_obey_the_supervisor, args=[stop], daemon=True).start()
        run_engine(RunFolder(arguments.run), stop, team)
        # The supervisor reads the outcome from the events, and torchrun would call a stop a crash.
        return ExitCode.DONE
    if arguments.profile is not None:
        _create_unless_there(RunFolder(arguments.run), arguments)
    run = find_run(arguments.run, Path("logs"))
    _await_silence(run)
    keep_from_children(run.liveness.claim())
    run.withdraw()
    if run.state().status != "finished":
        admit_code(run, trust=arguments.trust_code)
    code = run_engine(run, stop, team)
    if code == ExitCode.DONE and team.size > 1:
        # If the run was finished already, the followers are still waiting to meet the leader.
        team.join()
    return code


def _plan(run: RunFolder, arguments: argparse.Namespace) -> PlannedRun:
    return plan_run(
        arguments.profile,
        arguments.set,
        run.path.parent,
        name=run.name,
        parent=arguments.parent,
        force=arguments.force,
        trust_code=arguments.trust_code,
    )


def _create_unless_there(run: RunFolder, arguments: argparse.Namespace) -> None:
    """Makes the run unless it exists, so that one command starts a job and resumes it when requeued."""
    plan = _plan(run, arguments)
    if not run.path.exists():
        plan.create(run.path.parent)
        return
    if not run.is_run() and not run.is_half_made():
        raise InputError(f"{run.path} exists and is not a run; name another folder")
    _await_silence(run)
    with run.liveness.held():
        if not run.has_progress():
            run.clear()
            plan.initialise(run)
        elif changes := asked_changes(plan.profile, plan.stated, run.profile()):
            if refused := [change.key for change in changes if not change.keeps_the_experiment]:
                raise InputError(
                    f"{run.path}: it was started with another {refused[0]}; name another folder, "
                    "or leave out --profile and --set to resume it as it is"
                )
            run.write_profile(adjusted(run.profile(), changes))


def _await_silence(run: RunFolder) -> None:
    """Waits out a dead engine's last heartbeat, so that a job that is requeued at once is not refused."""
    while run.liveness.is_fading():
        time.sleep(POLL_SECONDS)


def _obey_the_supervisor(stop: StopSignal) -> None:
    """Passes on the supervisor's stops, and exits with it, as it holds the run's lock."""
    with suppress(OSError):
        while reason := os.read(0, 1024):
            stop.set(reason.decode(errors="replace"))
    leave(ExitCode.FAILED)


def _leave_with_torchrun(parent: int) -> None:
    # Each rank has a session of its own, so a signal to torchrun's group does not reach it.
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    leave(ExitCode.FAILED)


class SilentJournal(Journal):
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.state = RunState()

    def write(self, event: events.Event) -> None:
        pass

    def notice(self, message: str, *, warning: bool = True) -> None:
        pass

    def write_summary(self) -> None:
        pass


def follow(path: Path, team: Team) -> ExitCode:
    """Trains as a follower. It returns only after a fault of its own, and else ends with the leader."""
    with lasting_imports():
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
        profile = run.profile()
        controls = Controls(SilentJournal(run), StopSignal())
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

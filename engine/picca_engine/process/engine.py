"""One engine's life on a run, from first event to last. torch is imported only once the data is read."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from picca_engine.contract import events
from picca_engine.contract.checkpoints import Checkpoints
from picca_engine.contract.judging import judge
from picca_engine.contract.method_code import admit_code
from picca_engine.contract.requirements import misses, standing_verdicts, store_verdicts, unjudged
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.state import RunState
from picca_engine.errors import ExitCode, InputError, PiccaError, printable
from picca_engine.process.ending import final_event
from picca_engine.process.monitor import Alerts, Monitor
from picca_engine.process.provenance import record_code, record_process, record_threads
from picca_engine.process.supervisor import supervise
from picca_engine.process.team import Team
from picca_engine.settings.profile import Profile
from picca_engine.stored import DamageError
from picca_engine.training.controls import Controls, Stopped, StopSignal
from picca_engine.training.journal import Journal
from picca_engine.training.preparation import parent_of, prepare


def run_engine(run: RunFolder, stop: StopSignal | None = None, team: Team | None = None) -> ExitCode:
    """Starts or resumes a run, whose lock the caller holds. However it ends, the events say how.

    With a `team`, this process is the leading rank of several.
    """
    stop = stop or StopSignal()
    try:
        is_finished = _sound_state(run).status == "finished"
    except InputError:
        run.liveness.stop_beating()
        raise
    if is_finished:
        run.liveness.stop_beating()
        return ExitCode.DONE
    code = supervise(run, stop) if team is None and _needs_ranks(run) else _run_here(run, stop, team)
    return ExitCode.REQUIREMENT_MISSED if code == ExitCode.DONE and misses(standing_verdicts(run)) else code


def _run_here(run: RunFolder, stop: StopSignal, team: Team | None) -> ExitCode:
    journal = Journal(run)
    first_step = journal.state.step
    try:
        with team.naming_losses() if team else nullcontext():
            _work(run, Controls(journal, stop), team)
        _judge_requirements(run, journal)
        end = events.End(status="finished", exit_code=ExitCode.DONE)
    except BaseException as error:
        end = final_event(error, run, has_trained=journal.state.step > first_step)
    try:
        journal.close(end)
    except OSError as error:
        raise PiccaError(
            f"{run.path}: its end cannot be written: {error.strerror}; make room and resume"
        ) from None
    finally:
        with suppress(OSError):
            run.liveness.stop_beating()
    return ExitCode(end.exit_code)


def _judge_requirements(run: RunFolder, journal: Journal) -> None:
    """Stores the verdicts before the final event, so that whoever sees a finished run finds them."""
    try:
        if requirements := unjudged(run):
            verdicts = judge(run, journal.state, requirements)
            store_verdicts(run, verdicts, settles=True)
            for verdict in misses(verdicts):
                print(printable(verdict.message), file=sys.stderr)
    except (InputError, OSError) as error:
        journal.notice(f"its requirements stay unjudged: {error}")


def _sound_state(run: RunFolder) -> RunState:
    """Returns the run's state, or raises if it has lost scores, as going on would write a poorer summary."""
    state = run.reader().catch_up()
    if -1 not in state.evaluations and Checkpoints(run.checkpoints).records():
        raise DamageError.of(run.events_file, "it has lost the scores from before the last checkpoint")
    return state


def _needs_ranks(run: RunFolder) -> bool:
    try:
        return run.profile().train.devices > 1
    except InputError:
        # It is raised again where it becomes the run's final event.
        return False


def _work(run: RunFolder, controls: Controls, team: Team | None) -> None:
    journal = controls.journal
    profile = run.profile()
    run.refuse_unless_resumable()
    record_process(run)
    admit_code(run)
    journal.write(_start_event(run, profile, journal.state.start))
    journal.reserve_room()
    journal.write_summary()
    alerts = Alerts(profile.alerts, controls)
    journal.listeners.append(alerts.on_event)
    if profile.logging.tensorboard:
        from picca_engine.process.tensorboard import TensorBoardMirror

        journal.listeners.append(TensorBoardMirror(run).on_event)
    monitor = Monitor(controls, alerts)
    with monitor.beating():
        checkpoints = Checkpoints(run.checkpoints, profile.checkpoint.keep)
        newest = checkpoints.open_newest(journal.notice)
        if journal.has_lost_events:
            journal.notice(f"{run.events_file} had lost its end; the scores and curves are the snapshot's")
        if warning := record_code(run, profile, resumes=newest is not None):
            journal.notice(warning)
        prepared, problems = None, []
        try:
            prepared = prepare(run, profile, newest, controls.progress)
        except InputError as error:
            problems = error.problems
        controls.progress("loading torch", 0, 0)
        with lasting_imports():
            import peft  # noqa: F401 (every run needs it, and here it loads sooner)

            from picca_engine.process.set_up import model_problems, set_up_trainer

        problems += model_problems(profile, needs_start=newest is None and not run.record().get("parent"))
        if problems or prepared is None:
            raise InputError(*problems)
        for warning in prepared.warnings:
            journal.notice(warning)
        trainer = set_up_trainer(profile, prepared, checkpoints, controls, team)
        if trainer.placement.on_cpu and (warning := record_threads(run, resumes=prepared.resumes)):
            journal.notice(warning)
        if trainer.placement.on_cuda:
            monitor.gpu = trainer.placement.device.index
        trainer.run()
        # The last task's scores come after its last step, where nothing else would heed their alert.
        if alerts.stop_reason:
            raise Stopped(alerts.stop_reason)


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keeps the garbage collector off the million objects that a first import of torch makes for good."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _start_event(run: RunFolder, profile: Profile, earlier: events.Start | None) -> events.Start:
    if earlier is not None:
        inherited = earlier.inherited
    else:
        parent = parent_of(run)
        inherited = len(parent.profile().benchmark.task_names()) if parent else 0
    return events.Start(
        protocol=profile.benchmark.protocol,
        method=profile.method.name,
        model=profile.model.name,
        seed=profile.train.seed,
        tasks=profile.benchmark.task_names(),
        holdout=profile.benchmark.holdout_names(),
        parent=(path := run.record().get("parent")) and printable(path),
        inherited=inherited,
    )

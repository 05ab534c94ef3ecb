"""One engine's life on a run, from its first event to its last. torch is imported only once the data is read."""

from contextlib import suppress

from picca_engine.contract import events
from picca_engine.contract.errors import ExitCode, InputError, PiccaError
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.settings import Profile
from picca_engine.training.alerts import Alerts
from picca_engine.training.checkpoints import Checkpoints
from picca_engine.training.controls import Controls, StopSignal
from picca_engine.training.faults import final_event
from picca_engine.training.journal import Journal
from picca_engine.training.preparation import parent_of, prepare
from picca_engine.training.provenance import record_code, record_process
from picca_engine.training.pulse import Pulse


def run_engine(run: RunFolder, stop: StopSignal | None = None) -> ExitCode:
    """Start or resume a run, whose lock the caller holds. However it ends, the events say how."""
    if run.reader().catch_up().status == "finished":
        run.liveness.stop_beating()
        return ExitCode.DONE
    journal = Journal(run)
    try:
        _work(run, Controls(journal, stop or StopSignal()))
        end = events.End(status="finished", exit_code=ExitCode.DONE)
    except BaseException as error:
        end = final_event(error, run)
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


def _work(run: RunFolder, controls: Controls) -> None:
    journal, profile = controls.journal, run.profile()
    record_process(run)
    journal.write(_start_event(run, profile, journal.state.start))
    journal.reserve_room()
    journal.write_summary()
    alerts = Alerts(profile.alerts, controls)
    journal.listeners.append(alerts.on_event)
    if profile.logging.tensorboard:
        from picca_engine.training.tensorboard_mirror import TensorBoardMirror

        journal.listeners.append(TensorBoardMirror(run).on_event)
    pulse = Pulse(controls, alerts)
    with pulse.beating():
        checkpoints = Checkpoints(run.checkpoints, profile.checkpoint.keep)
        newest, prepared, problems = checkpoints.open_newest(journal.notice), None, []
        if warning := record_code(run, profile, resumes=newest is not None):
            journal.notice(warning)
        try:
            prepared = prepare(run, profile, newest, controls.progress)
        except InputError as error:
            problems = error.problems
        controls.progress("loading torch", 0, 0)
        from picca_engine.training.assembly import assemble, model_problems

        problems += model_problems(profile, needs_start=newest is None and not run.record().get("parent"))
        if problems or prepared is None:
            raise InputError(*problems)
        for warning in prepared.warnings:
            journal.notice(warning)
        trainer = assemble(profile, prepared, checkpoints, controls)
        if trainer.placement.on_cuda:
            pulse.gpu = trainer.placement.device.index
        trainer.run()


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
        parent=run.record().get("parent"),
        inherited=inherited,
    )

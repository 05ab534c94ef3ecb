"""Puts together the model, the method and the evaluations of a run, and announces its plan."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from picca_engine.batches.images import ImageReader
from picca_engine.batches.inspection import inspect_images
from picca_engine.contract import events
from picca_engine.contract.checkpoints import Checkpoints, write_task_files
from picca_engine.contract.method_code import MethodCode, code_of, method_file
from picca_engine.data.copies import HASHES_FILE, dump_hashes
from picca_engine.data.judging import judge_texts
from picca_engine.data.task_records import TaskRecord, write_task_records
from picca_engine.data.tasks import Split
from picca_engine.devices.choosing import choose_placement
from picca_engine.errors import ExitCode, InputError, printable
from picca_engine.evaluation.sets import TestSets
from picca_engine.methods.base import Context
from picca_engine.methods.registry import build_method, check_method, resolve_method
from picca_engine.models.encoder import Backbone
from picca_engine.models.factory import build_model, check_model
from picca_engine.process.ending import abandon
from picca_engine.process.provenance import require_same_weights
from picca_engine.process.team import Team
from picca_engine.protocols import METRICS
from picca_engine.settings.methods import is_custom, source_notes
from picca_engine.settings.profile import Profile
from picca_engine.training.controls import Controls
from picca_engine.training.evaluations import Evaluations
from picca_engine.training.journal import Journal
from picca_engine.training.learner import Learner
from picca_engine.training.preparation import Prepared
from picca_engine.training.trainer import Trainer


def model_problems(profile: Profile, *, needs_start: bool) -> list[str]:
    """Checks what needs no loaded model. What a method started from is checked only if `needs_start`."""
    checks: list[Callable[[], object]] = [lambda: check_model(profile.model, False)]
    # A custom method is checked in `set_up_trainer`, which knows whether its code may run.
    if needs_start and not is_custom(profile.method.name):
        checks.append(lambda: check_method(profile))
    problems = []
    for check in checks:
        try:
            check()
        except InputError as error:
            problems += error.problems
    return problems


def set_up_trainer(
    profile: Profile,
    prepared: Prepared,
    checkpoints: Checkpoints,
    controls: Controls,
    team: Team | None = None,
) -> Trainer:
    journal, run = controls.journal, controls.journal.run
    if (code := code_of(run)) is not None:
        (check_method if prepared.checkpoint is None else resolve_method)(profile, code)
        if (now := MethodCode.read(method_file(profile))) and now.sources != code.sources:
            journal.notice(
                f"{now.file} has changed, and the run keeps to its own copy; "
                f"to take up the change, resume with --set method.name={profile.method.name}"
            )
    placement = choose_placement(profile.train, team.world if team else None)
    leads = placement.world.leads
    if team and team.size > 1 and leads:
        controls.progress("waiting for the other ranks", 0, 0)
        team.join()
        team.watch_followers(partial(_give_up, journal))
        controls.pauses_anywhere = False
    model = build_model(profile, placement, controls.progress)
    model.warn = journal.notice
    if prepared.resumes:
        notes = journal.state.plan.notes if journal.state.plan else []
    else:
        notes = [*_notes(prepared, model.backbone), *map(printable, source_notes(profile.method))]
        for note in notes:
            journal.notice(note)
    if profile.train.cuda_graphs:
        model.record_graphs()
    if prepared.checkpoint is not None:
        require_same_weights(prepared.parent or run, model.weights_hash)
    reader = ImageReader(model, profile, controls.progress)
    learner = Learner(build_method(Context(profile, model, reader), code))
    if not learner.method.trains:
        prepared = replace(
            prepared, task_records=[replace(entry, steps=0) for entry in prepared.task_records]
        )
    if leads and not prepared.resumes:
        # A custom method's defaults are known only now, and a resumed run must keep them.
        if learner.method.settings != profile.method:
            run.write_profile(profile.model_copy(update={"method": learner.method.settings}))
        write_task_files(run.image_hashes, {HASHES_FILE: dump_hashes(prepared.hashes)})
        write_task_records(run.path, prepared.task_records)
    if leads:
        run.update_record(weights_sha256=model.weights_hash, device=placement.describe())
    sets = TestSets.of(prepared.stream, profile)
    plan = _plan(profile, prepared, placement.describe(), notes)
    no_choice = [task.name for task in prepared.stream.holdout if sets.has_no_choice(task)]
    plan.no_accuracy += no_choice
    journal.write(plan)
    for name in no_choice:
        journal.notice(
            f"held-out {name} has one class or no labels, so it shows only the share that is refused",
            warning=False,
        )
    evaluations = Evaluations(sets, learner, journal, prepared.task_records)
    return Trainer(prepared, learner, evaluations, checkpoints, controls)


def _notes(prepared: Prepared, backbone: Backbone) -> list[str]:
    """Returns the notes of `check` on the new sets. Raises InputError where the model could not learn one."""
    new = [
        task for task, known in zip(prepared.sets, prepared.task_records, strict=True) if not known.inherited
    ]
    of_data = [f"{task.name}: {note}" for task in new for note in task.notes]
    of_model = [*backbone.notes, *inspect_images(new, backbone.resizer), *judge_texts(new, backbone.tokenize)]
    return [printable(note) for note in (*of_data, *of_model)]


def _give_up(journal: Journal, cause: str) -> None:
    abandon(journal, events.End(status="failed", exit_code=ExitCode.FAILED, message=cause))


def _plan(profile: Profile, prepared: Prepared, device: str, notes: list[str]) -> events.Plan:
    benchmark, kinds = profile.benchmark, {task.kind for task in prepared.stream.tasks}
    emptied = [record.name for record in prepared.task_records if record.is_emptied]
    return events.Plan(
        steps=[entry.steps for entry in prepared.task_records[: len(prepared.stream.tasks)]],
        metric=" or ".join(name for kind, name in METRICS.items() if kind in kinds),
        metrics={task.name: METRICS[task.kind] for task in prepared.sets},
        device=device,
        gallery=profile.gallery,
        split=benchmark.split,
        head=profile.head_name,
        unscored=[task.name for task in prepared.sets if not task.test and task.name not in emptied],
        no_accuracy=emptied,
        caveats=prepared.caveats,
        notes=notes,
        skipped_images={task.name: len(task.skipped) for task in prepared.sets if task.skipped},
        scored_images={task.name: len(task.test) for task in prepared.sets if task.test},
        scored_sha256={
            task.name: digest
            for task in prepared.sets
            if (digest := TaskRecord.of(replace(task, train=Split())).test_sha256)
        },
    )

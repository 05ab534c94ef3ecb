"""Run folders with chosen results, for tests of what reads them."""

from picca_engine.contract import events
from picca_engine.contract.new_run import create_run
from picca_engine.stored import seal

TWO_TASKS = """
[model]
name = "bridge"
[[benchmark.tasks]]
name = "a"
[[benchmark.tasks]]
name = "b"
[[benchmark.holdout]]
name = "c"
"""
ROWS = ([31.0, 22.5], [80.5, 21.0], [77.0, 69.5])


def write_profile(folder, text=TWO_TASKS, name="profile.toml"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def append_events(run, *happened):
    run_id = run.id
    with run.events_file.open("ab") as file:
        file.writelines(seal(event.model_dump_json().encode(), run_id) + b"\n" for event in happened)


def record_run(profile, logs, overrides=(), *, rows=ROWS, status="finished", without_head=None, **options):
    """`rows` begin with the zero-shot one. A status of None leaves the run without a final event."""
    run = create_run(profile, overrides, logs, **options)
    settings = run.profile()
    tasks, holdout = settings.benchmark.task_names(), settings.benchmark.holdout_names()
    start = events.Start(
        protocol=settings.benchmark.protocol,
        method=settings.method.name,
        model=settings.model.name,
        seed=settings.train.seed,
        tasks=tasks,
        holdout=holdout,
    )
    head = "ridge" if without_head else None
    append_events(run, start, events.Plan(steps=[1] * len(tasks), metric="Accuracy", device="cpu", head=head))
    for step, scores in enumerate(rows):
        further = {"without_head": without_head[step]} if without_head else {}
        if settings.benchmark.rules.kind == "classes":
            further["per_class"] = scores
        held = dict.fromkeys(holdout, 45.5 - 0.75 * step)
        if step:
            append_events(run, events.Step(step=step, task=step - 1, task_step=1, losses={"task": 1.0}))
        scored = events.Evaluation(step=step, row=step - 1, scores=scores, holdout=held, further=further)
        append_events(run, scored, events.Saved(step=step))
    if status:
        append_events(run, events.End(status=status, exit_code=0 if status == "finished" else 130))
    return run

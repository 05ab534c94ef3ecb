"""Event streams of any length with the shape of real ones, for the screens' tests and benchmark.

The figures are invented. They use plain arithmetic and one seeded generator, so they never vary.
"""

import random
from operator import add

import tomli_w

from picca_engine.contract import events
from picca_engine.contract.event_reader import Snapshot
from picca_engine.contract.new_run import create_run
from picca_engine.stored import seal
from tests.support.recorded import append_events, write_profile

BEGAN = 1_750_000_000.0
THREE = ("aircraft", "eurosat", "flowers")


def write_snapshot(run):
    reader = run.reader()
    state = reader.catch_up()
    content = Snapshot(offset=reader.offset, state=state).model_dump_json().encode()
    run.snapshot_file.write_bytes(seal(content, run.id))


def _movement(wear):
    start = [0.9 - rank / 40 for rank in range(32)]
    return events.Movement(
        spectrum=[value * (1 - wear / 25) for value in start],
        start_spectrum=start,
        image_angles=[wear * rank / 5 for rank in range(32)],
        text_angles=[wear * rank / 12 for rank in range(32)],
    )


class Simulation:
    def __init__(self, tasks=THREE, *, steps=40, every=10, method="picca", seed=0, gpu=True):
        self.tasks, self.steps, self.every = list(tasks), steps, every
        self.method, self.seed, self.gpu = method, seed, gpu
        self.noise = random.Random(seed).random
        self.harm = 1.0 if method == "picca" else 4.0
        self.head = "gaussian" if method == "picca" else None

    def new_run(self, logs, name, overrides=()):
        profile = {
            "method": {"name": self.method},
            "benchmark": {"tasks": [{"name": name} for name in self.tasks], "holdout": [{"name": "kept"}]},
            "train": {"steps": self.steps, "seed": self.seed},
        }
        source = write_profile(logs.parent / "sources", tomli_w.dumps(profile))
        run = create_run(source, overrides, logs, name=name)
        run.update_record(created=BEGAN)
        return run

    def record(self, logs, name, overrides=(), *, until=None):
        """A finished run, or one that breaks off after step `until`."""
        run = self.new_run(logs, name, overrides)
        append_events(run, *self.events(until))
        return run

    def events(self, until=None):
        total = self.steps * len(self.tasks)
        about = {"protocol": "mtil", "method": self.method, "model": "ViT-B-16", "seed": self.seed}
        yield events.Start(time=BEGAN, tasks=self.tasks, holdout=["kept"], **about)
        device = "cuda:0" if self.gpu else "cpu"
        steps = [self.steps] * len(self.tasks)
        yield events.Plan(time=BEGAN, steps=steps, metric="Accuracy", device=device, head=self.head)
        yield from self._measured(0, -1)
        for step in range(1, (total if until is None else until) + 1):
            yield from self.events_of_step(step)
        if until is None:
            yield events.End(time=BEGAN + total, status="finished", exit_code=0)

    def events_of_step(self, step):
        task, task_step = (step - 1) // self.steps, (step - 1) % self.steps + 1
        losses = {"task": 2 / (1 + 6 * task_step / self.steps) + self.noise() / 5}
        if self.method == "picca":
            losses |= {"spec": self.noise() / 50, "sub": self.noise() / 9, "pi": self.noise() / 30}
        timing = {
            "ms": 26 + 5 * self.noise(),
            "data_ms": 2 * self.noise(),
            "images": 64,
            "learning_rate": 1e-3,
        }
        yield events.Step(
            time=BEGAN + step, step=step, task=task, task_step=task_step, losses=losses, **timing
        )
        if task_step % self.every == 0 or task_step == self.steps:
            yield from self._measured(step, task)

    def _measured(self, step, task):
        at, reached = {"time": BEGAN + step, "step": step}, step / self.steps
        wear = self.harm * 3 * reached / max(len(self.tasks), 3)
        scores = [self._score(number, reached) for number in range(len(self.tasks))]
        holdout = {"kept": 68 - wear}
        merged = [score - wear * (number <= task) for number, score in enumerate(scores)] if self.head else []
        errors = [self.noise() for _ in scores]
        yield events.Estimate(
            task=task,
            scores=list(map(add, scores, errors)),
            without_head=list(map(add, merged, errors)),
            holdout=holdout,
            **at,
        )
        certificate = _movement(wear / 10) if self.method == "picca" and step else None
        yield events.Drift(task=task, certificate=certificate, **dict(_movement(wear)), **at)
        card = {
            "gpu_percent": 90 + 9 * self.noise(),
            "gpu_memory_gb": 9.1,
            "gpu_memory_total_gb": 24,
            "gpu_watts": 280,
        }
        yield events.System(host_memory_gb=3.2, **(card if self.gpu else {}), **at)
        if step % self.steps == 0:
            further = {"without_head": merged} if self.head else {}
            yield events.Evaluation(row=task, scores=scores, holdout=holdout, further=further, **at)
            yield events.Saved(**at)

    def _score(self, task, reached):
        learnt = min(max(reached - task, 0), 1)
        forgotten = self.harm * 6 * max(reached - task - 1, 0) / max(len(self.tasks), 3)
        return 24 + task * 17 % 35 + (30 + self.seed) * learnt * (2 - learnt) - forgotten

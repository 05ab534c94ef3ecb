"""Trains a stream once for each set of overrides, and remembers the figures in a file."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from picca_engine.contract.method_code import code_version
from picca_engine.contract.new_run import plan_run
from picca_engine.process.engine import run_engine
from picca_engine.settings.loading import load_profile
from picca_engine.training.step import TaskTraining

HERE = Path(__file__).parent
# Neither changes a score.
FAST = ("cache.training=true", "monitor.enabled=false")
Figures = dict[str, Any]


class Trial(NamedTuple):
    stream: str
    seed: int
    overrides: tuple[str, ...]

    @property
    def profile(self) -> Path:
        return HERE / f"stream-{self.stream.lower()}.toml"

    def key(self) -> str:
        """With the method's defaults, so that a changed default is trained again."""
        settings = load_profile(self.profile, self.overrides).method.model_dump(mode="json")
        return json.dumps([*self, settings], sort_keys=True)


class Trials:
    def __init__(self, file: Path) -> None:
        self.file = file

    def figures(self, trial: Trial) -> Figures:
        """Trains it unless the file has it. Several processes may share the file."""
        key = trial.key()
        for line in self.file.read_text().splitlines() if self.file.exists() else []:
            if json.dumps((found := json.loads(line))["trial"], sort_keys=True) == key:
                return found["figures"]
        figures = _train(trial)
        with self.file.open("a") as file:
            file.write(json.dumps({"trial": json.loads(key), "figures": figures}) + "\n")
        shown = "  ".join(f"{name} {figures[name]:.1f}" for name in ("last", "forgetting", "holdout"))
        print(f"{trial.stream} seed {trial.seed} {' '.join(trial.overrides)}: {shown}", flush=True)
        return figures


def _train(trial: Trial) -> Figures:
    planned = plan_run(trial.profile, [*FAST, *trial.overrides], seed=trial.seed)
    with tempfile.TemporaryDirectory() as logs, _timing_steps() as seconds:
        run = planned.create(Path(logs))
        with run.liveness.held():
            if run_engine(run):
                raise SystemExit(f"{trial}: {run.summary()['message']}")
        summary, state = run.summary(), run.state()
    return {
        **{name: round(value, 3) for name, value in summary["metrics"].items() if value is not None},
        "step_ms": round(1000 * statistics.mean(seconds), 1) if seconds else None,
        "carried_bytes": state.saved.carried_bytes,
        "matrix": summary["matrix"],
        "code": code_version(planned.profile),
    }


@contextmanager
def _timing_steps() -> Iterator[list[float]]:
    """Processor time, which other work on the machine disturbs less than it does the events' wall time."""
    seconds, steps = [], TaskTraining.steps

    def timed(*arguments: Any) -> Iterator[None]:
        began = time.process_time()
        for _ in steps(*arguments):
            seconds.append(time.process_time() - began)
            yield
            began = time.process_time()

    with patch.object(TaskTraining, "steps", timed):
        yield seconds

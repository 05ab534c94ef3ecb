"""That the benchmark and the compiler's fallback work. How fast anything is belongs in the benchmark."""

import statistics

import pytest
import torch

from tests.support.commands import completed
from tests.support.steps import Stepper
from tests.support.tiny import write_tiny_clip


def test_bench_gives_ratios_of_the_times_that_it_measured(tmp_path):
    model = write_tiny_clip(tmp_path / "model")
    chosen = [f"--set=model.{key}={value}" for key, value in model.items()]
    result = completed("bench", *chosen, "--set", "train.device=cpu", "--rounds", "1", "--json", cwd=tmp_path)
    assert result.code == 0, result.err
    (found,) = result.lines
    times = {name: statistics.median(rounds) for name, rounds in found["step_rounds_ms"].items()}
    assert found["step_ratio"] == pytest.approx(times["picca"] / times["plain"], rel=0.01)
    assert found["step_ratio_augmented"] == pytest.approx(times["picca_augmented"] / times["plain"], rel=0.01)
    assert min(found["geometry_speedup"], found["evaluation_speedup"], *found["peak_memory_gb"].values()) > 0
    assert (found["batch_size"], found["classes"]) == (8, 12)


def test_without_a_working_compiler_training_warns_once_and_goes_on_eagerly(tiny, monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("no C++ compiler")

    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda tower, mode: compile_with(tower, backend=broken))
    eager, fallen = (Stepper(tiny, "lora.blocks=1", method="lora").in_second_task() for _ in range(2))
    warnings = []
    fallen.model.compile(warnings.append)
    torch.testing.assert_close(fallen.losses(3), eager.losses(3), atol=0, rtol=0)
    (warning,) = warnings
    assert "no C++ compiler" in warning


def test_compiled_towers_see_what_a_finished_task_has_added_to_the_weights(tiny, monkeypatch):
    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda tower, mode: compile_with(tower, backend="eager"))
    eager, compiled = (Stepper(tiny, "lora.blocks=1", "method.lambda3=0") for _ in range(2))
    warnings = []
    compiled.model.compile(warnings.append)
    for stepper in (eager, compiled):
        stepper.learner.start(stepper.feed(0))
        feed = stepper.shake(1).begin(0)
        stepper.step()
        stepper.learner.end_task(feed)
        stepper.begin(1)
    torch.testing.assert_close(compiled.losses(2), eager.losses(2), atol=1e-4, rtol=1e-3)
    assert warnings == []

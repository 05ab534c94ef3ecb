"""That the benchmark and the compiler's fallback work. How fast anything is belongs in the benchmark."""

from functools import partial

import torch

from benchmarks.counts import count_step
from picca_engine.errors import ignore_progress
from picca_engine.jobs.bench import report
from picca_engine.jobs.bench.clock import alternate, ratio
from tests.support.commands import completed
from tests.support.steps import Stepper
from tests.support.tiny import write_tiny_clip


def test_bench_gives_its_figures(tmp_path):
    chosen = [f"--set=model.{key}={value}" for key, value in write_tiny_clip(tmp_path / "model").items()]
    options = ("--set", "train.device=cpu", "--rounds", "1", "--json")
    result = completed("bench", *chosen, *options, cwd=tmp_path)
    assert result.code == 0, result.err
    (figures,) = result.lines
    ratios = ("step_ratio", "step_ratio_augmented", "geometry_speedup", "evaluation_speedup")
    assert min(*(figures[key] for key in ratios), *figures["peak_memory_gb"].values()) > 0
    assert (figures["batch_size"], figures["classes"]) == (8, 12)
    assert f"{figures['step_ratio']:.2f}× the baseline's time" in report(figures)


def test_the_xtail_step_meets_its_counts(tmp_path):
    counts = count_step(tmp_path, ignore_progress)
    assert 200 < counts["operations_per_step"] <= 900
    # The certificate's terms are some 200 operations, which a graph replays as one.
    assert counts["operations_per_step"] < counts["operations_per_step_without_graphs"] <= 1100
    assert 0 < counts["padding_share"] <= 0.15
    assert 1 < counts["text_shapes"] <= 8


def test_contenders_take_turns_and_a_ratio_pairs_their_rounds():
    order, script = [], {"ours": [3.0, 40.0, 2.0], "plain": [6.0, 10.0, 8.0]}

    def play(name):
        order.append(name)
        return script[name][order.count(name) - 1]

    times = alternate({name: partial(play, name) for name in script}, 3, "timing", ignore_progress)
    assert order == ["ours", "plain", "plain", "ours", "ours", "plain"]
    # The rounds give 0.5, 4 and 0.25, where the medians' ratio would be 0.375.
    assert ratio(times["ours"], times["plain"]) == 0.5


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

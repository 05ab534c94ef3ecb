"""That the benchmark works. How fast anything is belongs in the benchmark."""

from functools import partial

from benchmarks import xtail_sized
from benchmarks.counts import count_step
from picca_engine.data.stream import load_stream
from picca_engine.errors import ignore_progress
from picca_engine.jobs.bench import report
from picca_engine.jobs.bench.clock import alternate, ratio
from picca_engine.settings.loading import load_profile
from tests.support.commands import completed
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


def test_the_xtail_sized_stream_is_accepted_whole_with_images_enough_for_a_head(tmp_path, monkeypatch):
    monkeypatch.setattr(xtail_sized, "SIZES", [(3, 10), (2, 7)])
    tasks = load_stream(load_profile(xtail_sized.write_stream(tmp_path, 1.0)).benchmark).tasks
    assert [(len(task.train), len(task.test)) for task in tasks] == [(48, 10), (32, 7)]
    assert len({file.read_bytes() for file in tmp_path.glob("*/train/*/*")}) == 80
    assert completed("check", "xtail.toml", "--set=model.name=ViT-S-32-alt", cwd=tmp_path).code == 0

from unittest.mock import ANY

import pytest

from picca_engine.contract import events, zero_shot
from picca_engine.contract.event_reader import EventReader
from picca_engine.contract.state import RunState
from picca_engine.contract.zero_shot import PUBLISHED, beside_published, zero_shot_notices
from picca_engine.settings.loading import load_profile
from picca_tui.reports.comparison import Group, Member, stored_settings
from picca_tui.reports.published import published_tables
from tests.support.datasets import write_class_folders
from tests.support.engine import train
from tests.support.tiny import write_tiny_clip


def scored(profile, **changes):
    """A run whose zero-shot row is the published one, but for `changes`."""
    benchmark, state = profile.benchmark, RunState()
    tasks = benchmark.task_names()
    row = [PUBLISHED[benchmark.protocol][name] + changes.get(name, 0) for name in tasks]
    state.apply(events.Start(protocol=benchmark.protocol, method="lora", model="", seed=0, tasks=tasks))
    state.apply(events.Plan(steps=[1] * len(tasks), metric="Accuracy", device="cpu"))
    state.apply(events.Evaluation(step=0, row=-1, scores=row))
    return state


@pytest.mark.parametrize(("protocol", "mean"), [("mtil", 65.3), ("xtail", 57.8)])
def test_the_quoted_rows_give_the_published_means(protocol, mean):
    assert list(PUBLISHED[protocol]) == load_profile(protocol).benchmark.task_names()
    assert round(sum(PUBLISHED[protocol].values()) / len(PUBLISHED[protocol]), 1) == mean


def test_noise_follows_the_number_of_scored_images():
    profile = load_profile("xtail")
    state = scored(profile, food=-4)
    ((row, warns),) = zero_shot_notices(profile, state, {"food": 400})
    assert "food 79.5 (83.5)" in row and row.endswith("all within noise") and not warns
    _, (gap, warns) = zero_shot_notices(profile, state, {"food": 30_300})
    assert warns and "row: food -4.0 (noise 1.6); check those images" in gap


def test_gaps_everywhere_point_to_the_weights():
    profile = load_profile("mtil")
    state = scored(profile, **dict.fromkeys(PUBLISHED["mtil"], -10))
    assert "check the weights" in list(zero_shot_notices(profile, state, {}))[-1][0]


def test_another_order_may_move_the_sets_that_share_names():
    def off(name):
        profile = load_profile(name)
        rows = beside_published(profile, scored(profile, caltech101=-5, pets=-5), {})
        return {row.task for row in rows if row.is_off}

    assert (off("xtail"), off("xtail-order2")) == ({"caltech101", "pets"}, {"pets"})


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("xtail", "model.name=ViT-B-32-quickgelu"),
        ("xtail", "model.pretrained=laion400m_e32"),
        ("xtail", "benchmark.prompts=plain"),
        ("xtail", 'benchmark.tasks.2.templates=["{} texture"]'),
        ("xtail", 'benchmark.tasks=[{name="dtd"}, {name="pets"}]'),
        ("mtil", "benchmark.split_source=coop"),
    ],
)
def test_nothing_is_compared_across_models_prompts_or_label_spaces(name, override):
    profile = load_profile(name, [override])
    assert beside_published(profile, scored(profile), {}) == []


def test_a_run_tells_of_the_gap_before_it_trains_and_so_does_its_report(tmp_path, monkeypatch):
    write_class_folders(tmp_path / "pets", ("pug", "beagle"), each=50)
    model = write_tiny_clip(tmp_path / "model")["name"]
    # Random weights under the name of OpenAI's: the very mistake that the comparison is for.
    monkeypatch.setattr(zero_shot, "is_published_model", lambda settings: True)
    settings = [f"model.name={model}", "model.pretrained=none", "method.name=lora", "train.steps=1"]
    settings += [f"benchmark.root={tmp_path}", "benchmark.missing=skip", "train.device=cpu"]
    run = train("xtail", *settings, logs=tmp_path / "logs")
    written = list(EventReader(run.events_file).new_events())
    (gap,) = [e for e in written if "off the published row: pets -" in getattr(e, "message", "")]
    assert "(noise 23.0)" in gap.message
    assert written.index(gap) < [event.type for event in written].index("step")
    (table,) = published_tables([Group("A", "lora", [Member(run, stored_settings(run), run.state())])])
    assert table.rows == [["pets", 20, ANY, 87.74, ANY, pytest.approx(23.0, abs=0.05), "beyond noise"]]

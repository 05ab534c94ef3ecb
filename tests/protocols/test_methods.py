"""Every method under the protocols other than the default, which its own tests use."""

import json
import math

import pytest

from picca_engine.batches import texts
from picca_engine.errors import InputError
from picca_engine.settings.methods import BUILT_IN_METHODS, own_head
from tests.support.datasets import caption_tasks
from tests.support.engine import adapter_of, new_run, train
from tests.support.steps import PAPERS_PROMPT_TERM
from tests.support.tiny import write_tiny_profile

PAIRS = [
    (method, protocol)
    for protocol in ("mtil", "xtail", "retrieval", "concepts")
    for method in BUILT_IN_METHODS
    if not own_head(method) or protocol in ("mtil", "xtail")
]
UNTRAINED = ("zero-shot", "rail")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    (folder / "anchors.txt").write_text("\n".join(f"thing {number}" for number in range(40)))
    return folder


@pytest.fixture(scope="module")
def profiles(folder):
    pairs = {"tasks": caption_tasks(folder)}
    return {
        protocol: write_tiny_profile(
            folder / protocol,
            ("low", "mid"),
            benchmark={"protocol": protocol, "holdout": [], **own},
            train={"steps": 2},
            monitor={"enabled": False},
        )
        for protocol, own in (("mtil", {}), ("xtail", {}), ("retrieval", pairs), ("concepts", pairs))
    }


def overrides_for(method, folder):
    own = {"method.name": method}
    if "anchors" in BUILT_IN_METHODS[method].settings.model_fields:
        own["method.anchors"] = folder / "anchors.txt"
    if method == "zscl":
        own["method.reference"] = folder / "red.csv"
    if method == "gift":
        own["method.replay"] = folder / "red.csv"
    if method == "rail":
        own["head.features"] = 64
    return [f"{key}={value}" for key, value in own.items()]


def losses_of(run):
    events = map(json.loads, run.events_file.read_text().splitlines())
    return [event["losses"] for event in events if event["type"] == "step"]


@pytest.mark.parametrize(("method", "protocol"), PAIRS)
def test_it_trains_and_fills_the_matrix(folder, profiles, method, protocol):
    run = train(profiles[protocol], *overrides_for(method, folder))
    summary, losses = run.summary(), losses_of(run)
    assert summary["skipped_steps"] == 0
    assert [[0 <= score <= 100 for score in row] for row in summary["matrix"]] == [[True, True]] * 2
    if method in UNTRAINED:
        assert not losses
        return
    assert len(losses) == 4 and all(math.isfinite(value) for step in losses for value in step.values())
    # By the last step the model has moved, so each of the method's own terms has something to say.
    assert all(losses[-1].values()), losses[-1]
    first, second = adapter_of(run, 1), adapter_of(run, 2)
    moved = any(name not in first or not first[name].equal(second[name]) for name in second)
    # All that lada learns is in its head.
    assert moved == (method != "lada")


@pytest.mark.parametrize(
    ("method", "overrides", "perturbs"),
    [("picca", [], False), ("picca", PAPERS_PROMPT_TERM, True), ("picca-paper", [], True)],
)
def test_only_the_paper_s_prompt_term_perturbs_captions(
    folder, profiles, monkeypatch, method, overrides, perturbs
):
    changed, perturb = {}, texts.perturb_caption
    monkeypatch.setattr(
        texts, "perturb_caption", lambda caption, *rest: changed.setdefault(caption, perturb(caption, *rest))
    )
    run = train(profiles["retrieval"], *overrides_for(method, folder), "train.steps=1", *overrides)
    if perturbs:
        assert changed["red 0 thing"] and any(caption not in new for caption, new in changed.items())
    else:
        assert not changed
    assert all(step["pi"] > 0 for step in losses_of(run))


@pytest.mark.parametrize("method", ["rail", "lada"])
@pytest.mark.parametrize("protocol", ["retrieval", "concepts"])
def test_a_method_with_a_head_is_refused_where_there_are_no_classes(profiles, protocol, method):
    with pytest.raises(InputError, match="needs class labels"):
        new_run(profiles[protocol], f"method.name={method}")

"""For each rival, something that only a faithful implementation does."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch.nn import functional

from picca_engine.errors import InputError
from picca_engine.evaluation.heads import HeadInputs, RidgeFit
from picca_engine.methods.base import distillation
from picca_engine.methods.mod_x import screened_divergence
from picca_engine.methods.registry import check_method
from picca_engine.settings.loading import load_profile
from picca_engine.settings.profile import HeadSettings
from tests.support.engine import train

STILL = 1e-4


@pytest.fixture
def reference(tiny):
    return f"method.reference={tiny.parent / 'data' / 'rest'}"


def test_distillation_follows_its_formula():
    teacher, student = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))

    def one_way(p, q):
        return 4 * -((p / 2).softmax(dim=1) * (q / 2).log_softmax(dim=1)).sum(dim=1).mean()

    expected = one_way(teacher, student) + one_way(teacher.T, student.T)
    torch.testing.assert_close(distillation(teacher, student, 2.0), expected)


@pytest.mark.parametrize(("method", "reaches_text"), [("lwf", False), ("lwf-anchors", True)])
def test_lwf_is_at_rest_at_the_previous_task_s_model_and_pulls_back_its_own_towers(
    workbench, method, reaches_text
):
    bench = workbench(method)
    bench.learn(0)
    batch = bench.begin(1)
    assert sum(bench.gradient_norms(bench.method.losses(batch)["distil"]).values()) < STILL

    bench.take_steps()
    pull = bench.gradient_norms(bench.method.losses(batch)["distil"])
    assert pull["image"] > 100 * STILL
    assert pull["text"] > 100 * STILL if reaches_text else pull["text"] == 0


def test_wise_ft_ends_a_task_between_the_tuned_and_the_previous_adapters(workbench):
    bench = workbench("wise-ft")
    bench.learn(0)
    previous = bench.adapters.snapshot()
    bench.begin(1)
    tuned = bench.take_steps()[-1]
    bench.learner.end_task(bench.feed)
    torch.testing.assert_close(
        bench.adapters.snapshot(), {name: 0.8 * tuned[name] + 0.2 * previous[name] for name in tuned}
    )


def test_zscl_ends_a_task_at_the_mean_of_its_start_and_its_snapshots(workbench, reference):
    bench = workbench("zscl", reference, "method.snapshots=2")
    bench.learn(0)
    start = bench.adapters.snapshot()
    bench.begin(1)
    _, halfway, _, end = bench.take_steps()
    bench.learner.end_task(bench.feed)
    torch.testing.assert_close(
        bench.adapters.snapshot(), {name: (start[name] + halfway[name] + end[name]) / 3 for name in start}
    )


def test_zscl_distils_the_untouched_model_and_pulls_to_the_task_s_start(workbench, reference):
    bench = workbench("zscl", reference)
    first = bench.method.losses(bench.begin(0))
    assert bench.gradient_norms(first["distil"])["image"] < STILL
    bench.take_steps()
    bench.learner.end_task(bench.feed)

    batch, start = bench.begin(1), bench.updates()
    losses = bench.method.losses(batch)
    assert bench.gradient_norms(losses["distil"])["image"] > 10 * STILL
    assert losses["pull"] == 0
    bench.take_steps()
    moved = sum((now - start[name]).square().sum() for name, now in bench.updates().items())
    torch.testing.assert_close(bench.method.losses(batch)["pull"], moved)


def test_zscl_asks_for_its_reference_set_before_training(tiny, tmp_path):
    with pytest.raises(InputError, match=r"(?s)zscl needs.*val2017.*method\.reference"):
        check_method(load_profile(tiny, ["method.name=zscl", f"benchmark.root={tmp_path}"]))


def test_mod_x_learns_only_from_rows_that_the_teacher_gets_right_and_equal_labels_match():
    teacher = torch.tensor([[0.9, 0.1, 0.2], [0.8, 0.3, 0.1], [0.7, 0.1, 0.2]])
    student = torch.zeros(3, 3, requires_grad=True)
    labels = torch.tensor([0, 0, 1])
    loss = screened_divergence(teacher, student, labels[:, None] == labels)
    loss.backward()
    right = teacher[:2].softmax(dim=1)
    torch.testing.assert_close(loss, (right * (right * 3).log()).sum())
    assert (student.grad.abs().sum(dim=1) > 0).tolist() == [True, True, False]


def test_c_clip_keeps_half_of_each_task_s_update_and_starts_afresh(workbench):
    bench, kept = workbench("c-clip"), 0
    name, layer = next(iter(bench.adapters.layers.items()))
    untouched = layer.base_layer.weight.clone()
    for index in range(2):
        bench.begin(index)
        assert not bench.updates(bench.adapters.snapshot())[name].any()
        kept = kept + bench.updates(bench.take_steps()[-1])[name] / 2
        bench.learner.end_task(bench.feed)
        torch.testing.assert_close(layer.base_layer.weight, untouched + kept)
    assert kept.abs().max() > 1e-3


def test_c_clip_trains_its_projector_and_both_towers_through_consolidation(workbench):
    bench = workbench("c-clip")
    batch = bench.begin(0)
    before = {name: value.clone() for name, value in bench.method.parameters().items()}
    assert min(bench.gradient_norms(bench.method.losses(batch)["ckc"]).values()) > STILL
    bench.take_steps()
    assert not any(torch.equal(value, before[name]) for name, value in bench.method.parameters().items())


def test_rail_s_running_solution_is_ridge_regression_on_all_the_data():
    """Each task has enough images for its sums to keep every direction."""
    draws, labels = torch.Generator().manual_seed(0), torch.arange(900) // 100
    images = functional.normalize(
        torch.randn(9, 32, generator=draws)[labels] + torch.randn(900, 32, generator=draws)
    )
    fit = RidgeFit(HeadSettings(name="ridge", features=64), 32, 0, torch.device("cpu"))
    for task in images.split(300):
        fit.learn(task, labels[:300], 3)
    targets = functional.one_hot(labels).numpy()
    whole = Ridge(alpha=0.1, fit_intercept=False).fit(fit.expand(images).double().numpy(), targets)
    np.testing.assert_allclose(fit.carried["weights"], whole.coef_.T, atol=1e-3)


def test_rail_leaves_a_small_class_to_the_model_and_overrules_a_class_without_images():
    labels = torch.tensor([0] * 9 + [1] * 2)
    images = functional.normalize(2 + torch.randn(11, 32, generator=torch.Generator().manual_seed(0)))
    fit = RidgeFit(HeadSettings(name="ridge", features=64), 32, 0, torch.device("cpu"))
    fit.learn(images, labels, 3)
    picked = HeadInputs(10 * torch.eye(3), images[:3])
    scores = fit.fitted([("task", name) for name in "abc"]).blend(picked, [[0], [1], [2]]).scores
    assert scores.argmax(dim=1).tolist() == [0, 1, 0]


@pytest.mark.parametrize("protocol", ["mtil", "xtail"])
def test_rail_leaves_later_tasks_to_the_zero_shot_model(tiny, protocol):
    summary = train(tiny, "method.name=rail", "head.features=64", f"benchmark.protocol={protocol}").summary()
    assert summary["matrix"][0][1:] == summary["zero_shot"][1:]
    assert summary["metrics"]["last"] > summary["metrics"]["last_without_head"]


def test_a_head_s_statistics_do_not_depend_on_the_adapters(workbench):
    benches = [workbench(method, "head.name=ridge", "head.features=64") for method in ("lora", "zero-shot")]
    benches[0].learn(0)
    benches[1].begin(0)
    benches[1].learner.end_task(benches[1].feed)
    torch.testing.assert_close(*(bench.learner.head.carried for bench in benches))

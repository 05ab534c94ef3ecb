"""What the default method promises: a state of fixed size, terms at rest on the base model, switches."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from picca_engine.data.perturb import UNSEEN_TEMPLATES
from picca_engine.errors import InputError
from picca_engine.methods.anchors import anchor_names
from picca_engine.methods.picca.memory import read_prompts
from picca_engine.methods.picca.terms import (
    Move,
    feature_distillation,
    score_change,
    text_score_change,
    wording_change,
)
from picca_engine.models.adapters import with_rank
from tests.support.steps import PAPERS_PROMPT_TERM, Stepper
from tests.support.tiny import DIGITS

ALL_TERMS = {"task", "spec", "sub", "pi", "score", "guard", "tether", "names", "boundary"}


@pytest.fixture
def bench(workbench, anchors):
    return lambda *overrides: workbench("picca", anchors, "method.anchors_per_step=9", *overrides)


@pytest.mark.parametrize("protocol", ["mtil", "xtail"])
def test_the_state_is_as_large_after_20_tasks_as_after_2(bench, protocol):
    ours = bench("train.steps=2", "lora.blocks=1", f"benchmark.protocol={protocol}", "head.name=none")
    ours.tasks = [ours.tasks[index % 3] for index in range(20)]
    shapes = []
    for index in range(20):
        ours.learn(index)
        state = ours.learner.carried() | ours.learner.state()
        shapes.append({name: tensor.shape for name, tensor in state.items() if name != "method.prompts"})
    assert shapes[1] == shapes[19]
    assert read_prompts(ours.method.carried["prompts"]) == [f"a photo of a {name}." for name in taught(ours)]


def taught(ours):
    names = list(dict.fromkeys(name for task in ours.tasks for name in task.classes))
    assert sorted(names) == sorted(DIGITS[:8])
    return names


@pytest.mark.parametrize("prompt_term", [[], PAPERS_PROMPT_TERM])
def test_all_but_the_prompt_term_are_at_rest_on_the_untouched_model(bench, prompt_term):
    ours = bench("method.tether_image=1", *prompt_term)
    losses = ours.method.losses(ours.begin(0))
    assert losses.keys() == ALL_TERMS - {"names", "boundary"}
    for name in ("spec", "sub", "score", "guard", "tether"):
        assert losses[name].item() == pytest.approx(0, abs=2e-3), name
    assert losses["pi"] > 0


@pytest.mark.parametrize(
    ("keys", "gone"),
    [
        ([], set()),
        (["lambda1"], {"spec"}),
        (["lambda2"], {"sub"}),
        (["lambda3"], {"pi"}),
        (["score_image", "score_text"], {"score"}),
        (["guard"], {"guard"}),
        (["tether_text"], {"tether"}),
        (["tether_names"], {"names"}),
        (["boundary"], {"boundary"}),
    ],
)
def test_each_term_has_its_switch(tiny, keys, gone):
    losses, _ = Stepper(tiny, *(f"method.{key}=0" for key in keys)).in_second_task().step()
    assert losses.keys() == ALL_TERMS - gone
    assert all(loss > 0 for loss in losses.values())


def test_the_images_tether_can_be_turned_on(tiny):
    losses, _ = Stepper(tiny, "method.tether_image=1", "method.tether_text=0").in_second_task().step()
    assert losses["tether"] > 0


def test_the_prompt_term_moves_the_other_wordings_and_is_blind_to_a_shift_that_their_names_share():
    draws = torch.Generator().manual_seed(0)
    plain, gaps, images = (torch.randn(*shape, 6, generator=draws) for shape in ((1, 5), (2, 5), (50,)))
    covariance, prompts = images.T.cov(correction=0), torch.cat([plain, plain + gaps]).requires_grad_()
    loss = wording_change(prompts, covariance)
    scores = (gaps - gaps.mean(dim=1, keepdim=True)) @ images.T
    torch.testing.assert_close(loss, scores.var(dim=2, correction=0).mean() / covariance.diagonal().mean())
    (gradient,) = torch.autograd.grad(loss, prompts)
    assert not gradient[0].any() and gradient[1:].all()
    assert wording_change(torch.cat([plain, plain + gaps[:, :1]]), covariance) == pytest.approx(0, abs=1e-9)


def test_the_prompt_term_gives_all_names_the_same_wordings(bench):
    ours = bench()
    ours.begin(0)
    names = list(ours.tasks[0].classes)
    wordings = np.reshape(ours.method.rewordings.bank.texts, (-1, len(names)))
    order = [prompt.split()[-1].rstrip(".") for prompt in wordings[0]]
    assert sorted(order) == sorted(names)
    templates = [row[0].replace(order[0], "{}") for row in wordings]
    assert wordings.tolist() == [[template.format(name) for name in order] for template in templates]
    assert len(set(templates)) > 4 and set(templates).isdisjoint(UNSEEN_TEMPLATES)


def test_with_everything_off_it_is_lora(bench, workbench):
    weights = ("lambda1", "lambda2", "lambda3", "score_image", "score_text", "guard")
    weights += ("tether_text", "tether_names")
    ours = bench(*(f"method.{key}=0" for key in (*weights, "boundary", "kept_adapters")), "method.aim=false")
    plain = workbench("lora", f"train.learning_rate={ours.profile.train.learning_rate}")
    for index in range(2):
        ours.learn(index)
        plain.learn(index)
    torch.testing.assert_close(ours.updates(), plain.updates(), atol=1e-4, rtol=1e-3)


def test_the_next_task_begins_afresh_from_what_the_last_one_taught(bench):
    ours = bench()
    ours.begin(0)
    last = ours.take_steps()[-1]
    ours.learner.end_task(ours.feed)
    torch.testing.assert_close(ours.updates(), ours.updates(last))
    assert not any(update.any() for update in ours.updates(ours.adapters.snapshot()).values())


def test_the_score_term_is_the_variance_of_the_changes_in_scores_and_frees_what_no_text_reads():
    draws = torch.Generator().manual_seed(0)
    texts = torch.randn(50, 6, generator=draws) * torch.tensor([3.0, 1, 1, 1, 1, 0])
    images, moves = torch.randn(2, 4, 6, generator=draws)
    covariance = texts.T.cov(correction=0)
    expected = (moves @ texts.T).var(dim=1, correction=0).mean() / covariance.diagonal().mean()
    torch.testing.assert_close(score_change(moves, covariance), expected)
    unread = torch.eye(6)[5:]
    assert (
        score_change(unread, covariance),
        feature_distillation(Move(images, images + unread)),
    ) == pytest.approx((0, 1))

    expected = 6 * (images @ moves.T).var(dim=1, correction=0).mean()
    torch.testing.assert_close(text_score_change(Move(texts[:4], texts[:4] + moves), images), expected)


def test_the_name_tether_frees_a_class_that_is_taught_again(bench):
    ours = bench()
    ours.tasks = [ours.tasks[0], ours.tasks[1], ours.tasks[0]]
    for index in range(2):
        ours.learn(index)
    batch = ours.begin(2)
    assert list(ours.method.names.texts) == [f"a photo of a {name}." for name in ours.tasks[1].classes]
    assert ours.method.losses(batch)["names"].item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("sketch", ["gaussian", "hadamard"])
def test_a_certificate_comes_from_anchors_from_pairs_or_from_a_file(bench, tiny, tmp_path, sketch):
    def issued(*overrides):
        ours = bench(f"method.sketch={sketch}", "method.h=16", "method.k=4", *overrides)
        ours.learn(0)
        return ours

    measured = issued(f"method.reference={tiny.parent / 'data' / 'rest'}")
    (tmp_path / "certificate.safetensors").write_bytes(
        measured.learner.task_files()["certificate.safetensors"]
    )
    saved = issued(f"method.certificate={tmp_path / 'certificate.safetensors'}")
    of_pairs, of_file, of_anchors = (
        one.method.certificate().tensors() for one in (measured, saved, issued())
    )
    torch.testing.assert_close(of_file, of_pairs, atol=0, rtol=0)
    assert torch.equal(of_anchors["vt"], of_anchors["tt"])
    assert not torch.allclose(of_pairs["vt"], of_pairs["tt"])


def test_a_file_that_is_no_certificate_is_refused(bench, tiny):
    with pytest.raises(InputError, match=r"tiny\.toml"):
        bench(f"method.certificate={tiny}").begin(0)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 100))
def test_the_store_holds_the_nearest_update_of_its_rank(given_rank, rank, seed):
    draws = torch.Generator().manual_seed(seed)
    up, down = (
        torch.randn(*shape, generator=draws).double() for shape in ((7, given_rank), (given_rank, 12))
    )
    left, right = with_rank(up, down, rank)
    assert (left.shape, right.shape) == ((7, rank), (rank, 12))
    beyond = torch.linalg.svdvals(up @ down)[rank:]
    assert (left @ right - up @ down).norm().item() == pytest.approx(beyond.norm().item(), abs=1e-9)


def test_an_anchor_that_would_hang_the_tokenizer_is_refused_by_line(tmp_path):
    (tmp_path / "anchors.txt").write_text("cat\n" + "ab" * 50_000)
    with pytest.raises(InputError, match=r"anchors\.txt: line 2 has"):
        anchor_names(str(tmp_path / "anchors.txt"))


def test_the_brake_keeps_a_far_too_high_rate_from_moving_the_model_as_far(workbench, anchors):
    def moved(*overrides):
        bench = workbench("picca", anchors, "train.steps=8", *overrides)
        bench.begin(0)
        bench.take_steps()
        return sum(update.square().sum().item() for update in bench.updates().values()) ** 0.5

    assert moved("train.learning_rate=0.05") < moved("train.learning_rate=0.05", "method.brake=0") / 2
    gentle = moved("train.learning_rate=1e-5")
    assert gentle == pytest.approx(moved("train.learning_rate=1e-5", "method.brake=0"), rel=1e-4)

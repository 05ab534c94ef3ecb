"""The default head, against scikit-learn's discriminant and on images that it has not met."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from picca_engine.evaluation.heads import BaseTexts, GaussianFit, HeadInputs, gate, gaussian
from picca_engine.geometry.sums import MOST_IMAGES
from picca_engine.settings.loading import load_profile
from picca_engine.settings.profile import HeadSettings
from picca_engine.training.dropping import _drop_from_gaussian

D = 24
CENTRES = torch.randn(8, D, generator=torch.Generator().manual_seed(0))


def drawn(classes, each, seed=1):
    labels = torch.arange(len(classes)).repeat_interleave(torch.tensor(each).expand(len(classes)))
    noise = torch.randn(len(labels), D, generator=torch.Generator().manual_seed(seed))
    return CENTRES[classes][labels] + noise * torch.linspace(0.1, 0.6, D), labels


def fitted(*tasks, **settings):
    fit = GaussianFit(HeadSettings(**settings), D, torch.device("cpu"))
    for seen, labels, *classes in tasks:
        fit.learn(seen, labels, *(classes or [int(labels.max()) + 1]))
    return fit


def scores(fit, seen, columns, logits=0.0, untouched=0.0, by_task=False):
    full = [torch.tensor(one).expand(len(seen), len(columns)) for one in (logits, untouched)]
    return (
        fit.fitted([("task", "class")] * fit.learned)
        .blend(HeadInputs(full[0], seen, full[1], by_task), columns)
        .scores
    )


def test_among_learned_labels_it_is_a_shrunk_discriminant_added_to_the_model_s_logits():
    # Enough images for the covariance to keep every direction.
    (seen, labels), (asked, _) = drawn([0, 1, 2], 40), drawn([0, 1, 2, 3], 2, seed=2)
    share, logits = gaussian.SHRINKAGE / (1 + gaussian.SHRINKAGE), [0.0, 2.0, -1.0]
    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=share).fit(seen.double(), labels)
    # Theirs divides by the images and not the degrees of freedom, and keeps the covariance's trace.
    factor = 0.002 * 512 / D * (117 / 120) / (1 + gaussian.SHRINKAGE)
    expected = torch.tensor(factor * theirs.decision_function(asked.double()) + logits).softmax(dim=1)
    found = scores(fitted((seen, labels), weight=0.002), asked, [[0], [1], [2]], logits)
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=1e-3)


def test_a_class_that_comes_again_is_pooled_and_still_known_after_it_has_moved():
    asked, truth = drawn([0, 1], 30, seed=5)
    halves, whole = [drawn([0, 1], 20, seed) for seed in (1, 2)], [[0, 2], [1, 3]]
    fit = fitted(*halves, weight=0.0005)
    together = scores(fit, asked, whole)
    assert torch.equal(together.argmax(dim=1), truth)
    assert not torch.allclose(together, scores(fit, asked, [[0], [1]]), atol=1e-4)

    # Class 0 comes again where class 4 lay, and class 1 lies midway between the two.
    seen, labels = drawn([0, 1], 20)
    seen[labels == 1] += (CENTRES[0] + 3 * CENTRES[4]) / 4 - CENTRES[1]
    moved = fitted((seen, labels), drawn([4], 20))
    assert not scores(moved, drawn([0, 4], 10, seed=3)[0], [[0, 2], [1]]).argmax(dim=1).any()


def test_the_gate_wins_back_usual_images_and_leaves_others_to_the_untouched_model():
    task, columns, untouched = drawn([0, 1, 2], 16), [[0], [1], [2], []], [0.0, 0.0, 0.0, 2.0]
    (usual, truth), (strange, _) = drawn([0, 1, 2], 20, seed=2), drawn([5, 6, 7], 20)
    # The trained model, which would draw every image in, has no say in this.
    trained = [50.0, 50.0, 50.0, 0.0]
    found = scores(fitted(task), usual, columns, trained, untouched).argmax(dim=1)
    assert (found == truth).float().mean() > 0.8
    assert (scores(fitted(task), strange, columns, trained, untouched).argmax(dim=1) == 3).all()
    assert (scores(fitted(task), strange, columns, trained, [0.1, 0.1, 0.1, 0.0]).argmax(dim=1) < 3).all()
    assert (scores(fitted(task, gate=False), usual, columns, trained, untouched).argmax(dim=1) == 3).all()


def test_nothing_is_kept_of_a_class_s_only_image_and_the_model_ranks_that_class():
    seen, labels = drawn([0, 1, 2], [9, 1, 9])
    other = seen.clone()
    other[labels == 1] += 1
    fit = fitted((seen, labels, 4))
    torch.testing.assert_close(fit.carried, fitted((other, labels, 4)).carried, atol=0, rtol=0)
    columns, unlikely = [[0], [1], [2], [3]], [0.0, 0.0, 0.0, -1.0]
    assert scores(fit, seen[:1], columns, [0.0, 1.0, 0.0, 9.0], unlikely).argmax() == 1
    assert scores(fit, seen[:1], columns, [1.0, 0.0, 0.0, 9.0], unlikely).argmax() == 0


@pytest.mark.parametrize("each", [[1, 1], [2], [2, 2], [3, 1]])
@pytest.mark.parametrize("alike", [False, True])
def test_tiny_tasks_and_equal_images_give_finite_scores(each, alike):
    seen, labels = drawn(list(range(len(each))), each)
    fit = fitted((CENTRES[labels] if alike else seen, labels))
    assert all(tensor.isfinite().all() for tensor in fit.carried.values())
    assert scores(fit, seen, [[0], []]).isfinite().all()


def test_a_large_task_is_sampled_by_class():
    labels = np.repeat([0, 1, 2], [50_000, 5, 20_000])
    rows = fitted().chosen(labels, np.random.default_rng(0))
    assert np.bincount(labels[rows]).tolist() == [MOST_IMAGES // 3, 5, MOST_IMAGES // 3]


@pytest.mark.parametrize(
    ("overrides", "head"),
    [
        ([], "gaussian"),
        (["head.name=none"], None),
        (["method.name=lora"], None),
        (["benchmark.protocol=retrieval"], None),
    ],
)
def test_picca_has_it_wherever_there_are_labels(overrides, head):
    assert load_profile("xtail", overrides).head_name == head


@pytest.mark.parametrize(
    ("name", "head", "rate"), [("xtail", "gaussian", 0.002), ("sugarcrepe", "none", 0.001)]
)
def test_picca_brings_its_head_and_its_rate_only_to_labels(name, head, rate):
    profile = load_profile(name)
    assert (profile.head.name, profile.train.learning_rate) == (head, rate)


def two_tasks():
    """Each task's classes differ along the very direction in which the other's images vary most."""
    generator = torch.Generator().manual_seed(0)

    def task(index, each):
        labels = torch.arange(2).repeat(each)
        spreads = torch.full((D,), 0.1).index_fill(0, torch.tensor(1 - index), 3.0)
        features = torch.randn(len(labels), D, generator=generator) * spreads
        features[:, index] += 0.6 * labels
        features[:, 1 - index] += 3.0 * labels
        features[:, 2] += 30 * index
        return features, labels

    return task


def test_a_task_s_own_covariance_tells_its_classes_apart_whatever_is_learned_later():
    task, columns = two_tasks(), [[0], [1], [2], [3]]
    first, second, (asked, truth) = task(0, 200), task(1, 200), task(0, 200)
    fit = fitted(first, second, weight=0.01)
    after = scores(fit, asked, columns)
    torch.testing.assert_close(
        after[:, :2], scores(fitted(first, weight=0.01), asked, columns[:2]), atol=1e-3, rtol=0
    )
    assert (after.argmax(dim=1) == truth).float().mean() > 0.9
    # Classes with no covariance of their own keep to the shared one, also beside later ones that have.
    del fit.carried["own_weights"], fit.carried["own_offsets"]
    shared = scores(fit, asked, columns).argmax(dim=1)
    assert (shared == truth).float().mean() < 0.85
    fit.learn(*drawn([0, 1], 8), 2)
    assert (scores(fit, asked, columns).argmax(dim=1) == shared).float().mean() > 0.95


def test_a_drop_leaves_the_other_classes_their_odds_and_no_trace_of_its_mean():
    seen, labels = drawn([0, 1, 2], 20)
    moved, asked = seen + (labels == 2)[:, None], drawn([0, 1], 5, seed=2)[0]
    fits = [fitted((features, labels), weight=0.001) for features in (seen, moved)]
    before = scores(fits[0], asked, [[0], [1]])
    for fit in fits:
        _drop_from_gaussian(fit, torch.tensor([True, True, False]))
    torch.testing.assert_close(scores(fits[0], asked, [[0], [1]]), before, atol=1e-4, rtol=0)
    for name in ("own_weights", "own_offsets"):
        torch.testing.assert_close(*(fit.carried[name] for fit in fits), atol=1e-3, rtol=0)


def test_the_gate_hands_a_strange_image_to_an_unlearned_label_only_where_labels_are_tasks_classes():
    fit = fitted()
    anchors = torch.randn(99, D, generator=torch.Generator().manual_seed(3))
    fit.learn(*drawn([0, 1, 2], 16), 3, BaseTexts(torch.zeros(3, D), anchors))
    columns, usual, strange = [[0], [1], [2], []], drawn([0, 1, 2], 20, seed=2)[0], drawn([5, 6, 7], 20)[0]

    def unlearned(images, base_logits, by_task=True):
        return (scores(fit, images, columns, 0.0, base_logits, by_task).argmax(dim=1) == 3).float().mean()

    assert unlearned(strange, [1.0, 1.0, 1.0, 0.0]) > 0.9
    assert unlearned(strange, [0.1, 0.1, 0.1, 0.0], by_task=False) == 0
    assert unlearned(usual, [1.0, 1.0, 1.0, 0.0]) == 0
    assert unlearned(strange, [2.1, 2.1, 2.1, 0.0]) == 0
    # A usual image stays with its task if the base model knows that, though not the class.
    first = usual[:20]
    assert unlearned(first, [-20.0, 0.0, -20.0, 1.0]) < 0.2
    assert unlearned(first, [-20.0, -20.0, -20.0, 1.0]) == 1


def with_anchors(deviation, classes=3):
    """Returns a fit whose anchors' logits have this deviation for each unit of an embedding's length."""
    fit, anchors = fitted(), torch.cat([torch.eye(D), -torch.eye(D)]) * deviation * D**0.5
    fit.learn(*drawn([0, 1, 2], 16), classes, BaseTexts(torch.zeros(classes, D), anchors))
    return fit


def test_a_task_whose_classes_vary_little_in_the_model_s_logits_gets_a_larger_bonus():
    asked, columns = drawn([0, 1, 2], 20, seed=2)[0], [[0], [1], [2], []]
    tight, loose = (
        scores(with_anchors(deviation), asked, columns, 0.0, [-gate.BONUS] * 3 + [0.0]).argmax(dim=1) < 3
        for deviation in (0.3, 0.8)
    )
    assert tight.float().mean() > 2 * loose.float().mean() > 0


def test_an_unlearned_label_that_really_matches_keeps_its_images_however_usual_they_look():
    fit, asked, columns = with_anchors(0.3), drawn([0, 1, 2], 20, seed=2)[0], [[0], [1], [2], []]
    # The unlearned label leads by two logits both times, but only once does it stand out from the anchors.
    by_chance, matching = (
        scores(fit, asked, columns, 0.0, [level] * 3 + [level + 2]).argmax(dim=1) == 3
        for level in (0.0, 20.0)
    )
    assert by_chance.float().mean() < 0.1
    assert matching.all()


def test_a_class_that_its_task_lists_with_no_image_needs_a_clear_lead_and_can_win():
    fit, asked = with_anchors(0.3, classes=4), drawn([0, 1, 2], 20, seed=2)[0]
    slight, clear = (
        scores(fit, asked, [[0], [1], [2], [3]], 0.0, [20.0] * 3 + [20.0 + lead]).argmax(dim=1) == 3
        for lead in (2, 40)
    )
    assert slight.float().mean() < 0.1
    assert clear.all()


def test_a_class_listed_with_no_image_is_as_rare_as_one_more_image_unless_the_image_is_strange():
    fit, usual, strange = with_anchors(0.3, classes=5), drawn([0], 20, seed=2)[0], 9 * drawn([5], 20)[0]

    def log_odds(images):
        """Of one of two listed classes against a name that no task lists, at equal base logits."""
        answer = scores(fit, images, [[0], [1], [2], [3], [4], []])
        return (answer[:, 3] / answer[:, 5]).log()

    assert log_odds(usual).median().exp() == pytest.approx(1 / (16 * 2), rel=1e-3)
    assert log_odds(strange).abs().max() == 0

"""The scoring rules, on embeddings that the tests choose."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torchmetrics.functional.classification import multiclass_accuracy
from torchmetrics.functional.retrieval import retrieval_r_precision

from picca_engine.contract.breakdown import ClassFigures, Mistake
from picca_engine.contract.summary import PER_CLASS
from picca_engine.data.tasks import Split, Task
from picca_engine.evaluation import answers, retrieval
from picca_engine.evaluation.answers import MAIN, answer, classifier_of
from picca_engine.evaluation.retrieval import index_recall, score_pairs
from picca_engine.evaluation.served import ServedModel
from picca_engine.evaluation.sets import EmbeddedSet, TestSet
from tests.protocols.reference import recalls

X, Y, Z = torch.eye(3)
NUMBERS = count()


@pytest.fixture(autouse=True)
def _seeded_and_in_several_chunks(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(retrieval, "QUERIES_AT_ONCE", 16)
    monkeypatch.setattr(answers, "IMAGES_AT_ONCE", 16)


def answered(scored, among, *, merged=False):
    model = ServedModel(SimpleNamespace(logit_scale=100.0))
    return answer(classifier_of(model, among, joined=merged), scored)


def score_retrieval(sets, pooled):
    scores = score_pairs(sets, pooled=pooled)
    return [scores.get(embedded.set.name, {}) for embedded in sets]


def mtil(sets):
    return [answered(one, [one]).scores() for one in sets]


def xtail(sets):
    return [{} if one.images is None else answered(one, sets).scores() for one in sets]


def classified(names, texts, labels, images):
    """The task is named after its first class."""
    split = Split([None] * len(labels), labels=labels)
    task = Task(names[0], "classes", Split(), split, classes=names, templates=["a {}"])
    return EmbeddedSet(TestSet(task, split), images, texts)


def captioned(captions, vectors, images, kind="captions"):
    split = Split([None] * len(captions), captions=captions)
    found = TestSet(Task(f"task {next(NUMBERS)}", kind, Split(), split), split)
    return EmbeddedSet(found, images, torch.stack([vectors[text] for text in found.texts]))


def noisy(vectors):
    return normalize(vectors + 0.35 * torch.randn_like(vectors))


def random_classes(name, count):
    texts, labels = normalize(torch.randn(count, 8)), torch.randint(count, (50,))
    return classified([f"{name}{n}" for n in range(count)], texts, labels.tolist(), noisy(texts[labels]))


def random_captions(name, count):
    """With one to five captions an image."""
    images = normalize(torch.randn(count, 8))
    captions = [tuple(f"{name}{row}.{n}" for n in range(row % 5 + 1)) for row in range(count)]
    vectors = {text: noisy(images[[row]])[0] for row, own in enumerate(captions) for text in own}
    return captioned(captions, vectors, images)


def accuracy(task, texts, offset=0):
    labels = torch.tensor(task.set.split.labels) + offset
    return 100 * multiclass_accuracy(task.images @ texts.T, labels, len(texts), average="micro").item()


def test_mtil_and_xtail_agree_with_torchmetrics():
    first, second = tasks = random_classes("a", 7), random_classes("b", 12)
    known, unknown = ([row[MAIN] for row in rule(tasks)] for rule in (mtil, xtail))
    every = torch.cat([first.texts, second.texts])
    assert known == pytest.approx([accuracy(first, first.texts), accuracy(second, second.texts)])
    assert unknown == pytest.approx([accuracy(first, every), accuracy(second, every, offset=7)])
    assert all(0 < harder < easier < 100 for harder, easier in zip(unknown, known, strict=True))


@pytest.mark.parametrize("rounding", [0, 1e-6, -1e-6])
def test_under_xtail_the_earlier_of_two_equal_names_wins(rounding):
    objects = classified(["pizza", "lamp"], torch.stack([X, Y]), [0, 1], torch.stack([X, Y]))
    food = classified(["soup", "pizza"], torch.stack([Z, X * (1 + rounding)]), [0, 1], torch.stack([Z, X]))
    assert [row[MAIN] for row in xtail([objects, food])] == [100, 50]
    assert [row[MAIN] for row in xtail([food, objects])] == [100, 50]
    assert [row[MAIN] for row in mtil([objects, food])] == [100, 100]


def test_the_mean_per_class_weighs_scored_classes_alike():
    task = classified(["good", "dent", "scratch"], torch.stack([X, Y, Z]), [0] * 9 + [2], X.expand(10, 3))
    assert mtil([task]) == [{MAIN: 90, PER_CLASS: 50}]


def test_under_xtail_the_classes_of_an_unscored_task_still_compete():
    now = classified(["cat", "dog"], torch.stack([X, Y]), [0, 1], normalize(torch.stack([X + 2 * Z, Y])))
    later = classified(["lynx"], Z[None], [], None)
    assert xtail([now, later]) == [{MAIN: 50, PER_CLASS: 50}, {}]


def test_merged_names_are_one_class_with_the_latest_tasks_vector():
    jan = classified(["lamp", "Pizza_slice"], torch.stack([Y, -X]), [0, 1], torch.stack([Y, X]))
    feb = classified(["soup", "pizza slice"], torch.stack([Z, X]), [0, 1], torch.stack([Z, X]))
    found = [answered(one, [jan, feb], merged=True) for one in (jan, feb)]
    assert [label.name for label in found[0].labels] == ["lamp", "pizza slice", "soup"]
    assert [one.scores()[MAIN] for one in found] == [100, 100]


def test_errors_split_into_confusion_and_images_that_another_task_takes():
    cat, dog, taken_cat, taken_dog = X, Y, X + 2 * Z, Y + 2 * Z
    images = normalize(torch.stack([cat, dog, dog, taken_cat, taken_dog, dog]))
    pets = classified(["cat", "dog", "unseen"], torch.stack([X, Y, -X]), [0, 0, 0, 0, 0, 1], images)
    found = answered(pets, [pets, classified(["lynx"], Z[None], [], None)])
    figures = found.figures(hits_before=np.array([0, 1, 1, 1, 0, 1], dtype=bool))
    assert (figures.hits, figures.confused, figures.taken, figures.answered_by) == (2, 3, 1, {"lynx": 2})
    assert figures.classes == [
        ClassFigures("cat", 5, 1, [Mistake("cat", "dog", 2), Mistake("lynx", "lynx", 2)], broken=3, fixed=1),
        ClassFigures("dog", 1, 1, [], broken=0, fixed=0),
    ]
    assert [one.hits_before for one in figures.classes] == [3, 1]
    assert [one.hits_before for one in found.figures().classes] == [None, None]


def test_the_index_agrees_with_torchmetrics():
    old = random_classes("a", 20)
    new = old._replace(images=noisy(old.images), texts=noisy(old.texts))
    labels = torch.tensor(old.set.split.labels)

    def expected(texts, images):
        each = [retrieval_r_precision(2 + images @ texts[own], labels == own) for own in labels.unique()]
        return 100 * torch.stack(each).mean().item()

    assert list(index_recall(old, new).model_dump().values()) == pytest.approx(
        [expected(old.texts, old.images), expected(new.texts, old.images), expected(new.texts, new.images)]
    )
    captions = random_captions("a", 40)
    (recalls_,) = score_retrieval([captions], pooled=False)
    assert index_recall(captions, captions).new_on_old == pytest.approx(recalls_["t2i_r1"])


@pytest.mark.parametrize("pooled", [False, True])
def test_recalls_agree_with_torchmetrics(pooled):
    tasks = [random_captions("a", 40), random_captions("b", 25)]
    for task, found in zip(tasks, score_retrieval(tasks, pooled=pooled), strict=True):
        gallery = [task, *(other for other in tasks if pooled and other is not task)]
        expected = recalls(
            torch.cat([own.images for own in gallery]),
            torch.cat([own.texts for own in gallery]),
            [captions for own in gallery for captions in own.set.split.captions],
            queries=len(task.images),
        )
        assert {"i2t_r1": found.pop(MAIN), **found} == pytest.approx(expected)
        assert 0 < expected["t2i_r1"] < expected["t2i_r5"] < expected["t2i_r10"]


def test_an_identical_caption_is_a_hit_within_a_task_and_across_a_pooled_gallery():
    vectors, near = {"a field": X, "a port": Z}, normalize(X + 0.5 * Y, dim=0)
    together = captioned([("a field",), ("a field",), ("a port",)], vectors, torch.stack([X, near, Z]))
    apart = [captioned([("a field",)], vectors, image[None]) for image in (X, near)]
    for found in (*score_retrieval([together], pooled=False), *score_retrieval(apart, pooled=True)):
        assert (found[MAIN], found["t2i_r1"]) == (100, 100)


@pytest.mark.parametrize("vector", [X, X * torch.nan])
def test_a_collapsed_model_retrieves_nothing(vector):
    task = captioned([("a",), ("b",)], {"a": vector, "b": vector}, torch.stack([vector, vector]))
    (found,) = score_retrieval([task], pooled=False)
    assert (found[MAIN], found["t2i_r1"]) == (0, 0)


def test_a_true_caption_has_to_score_strictly_higher():
    pairs = [("x", "y"), ("y", "x"), ("y", "z"), ("x", "x")]
    task = captioned(pairs, {"x": X, "y": Y, "z": Z}, X.expand(4, 3), kind="concepts")
    assert score_retrieval([task], pooled=False) == [{MAIN: 25}]

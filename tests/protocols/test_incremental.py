"""One growing label space, month after month, and what each evaluation stores of its classes."""

import shutil
import time
import timeit
from collections import Counter
from dataclasses import replace

import pytest
import torch
from PIL import Image

from benchmarks.growth import breakdown_maker
from picca_engine.api.model import load_model
from picca_engine.contract.breakdown import breakdown_file, read_breakdown
from picca_engine.contract.run_folder import RunFolder
from picca_engine.data.task_records import read_task_records
from picca_engine.errors import InputError
from picca_engine.evaluation.heads import HEADS
from picca_engine.host.text import class_key
from picca_engine.methods.picca.method import Picca
from picca_engine.methods.registry import built_in_method
from picca_engine.settings.methods import BUILT_IN_METHODS
from tests.resume.streams import choosing, stop_after, write_stream
from tests.support.engine import adapter_of, new_run, resume, train
from tests.support.tiny import DIGITS, write_digit_task, write_tiny_profile

HEAD = ("head.name=ridge", "head.features=64", "head.ridge=0.001")
QUICK = ("train.steps=2", "monitor.enabled=false")
MONTHS = {"jan": (0, 1, 2), "feb": (2, 3), "mar": None, "apr": (0, 4)}


def write_months(folder):
    """February spells its repeated class otherwise, April has its own templates, and March holds captions."""
    write_stream(folder, ())
    for name, digits in MONTHS.items():
        place = write_digit_task(folder / name, digits or (5, 6))
        if name == "feb":
            for split in ("train", "test"):
                (place / split / "two").rename(place / split / "Two")
        if digits is None:
            rows = [
                f"{image},a {image.parent.name} {image.stem},{image.parts[-3]}" for image in images_of(place)
            ]
            (place / "captions.csv").write_text("\n".join(["image,caption,split", *rows]))
    return folder


def images_of(folder):
    return sorted(folder.rglob("*.png"))


def profile_of(folder, *names, protocol="incremental"):
    tasks = [{"name": name, "path": str(folder / name)} for name in names]
    for task in tasks:
        task |= {"templates": ["the digit {}.", "a {}."]} if task["name"] == "apr" else {}
    benchmark = {"protocol": protocol, "tasks": tasks}
    return write_tiny_profile(folder, (), benchmark=benchmark, train={"steps": 3}, monitor={"every": 2})


def served_hits(model, folder):
    """For each test image, whether a user who gives every class as a label gets the right one."""
    images, labels = images_of(folder / "test"), model.classes
    answers = model.classify(images, labels).argmax(dim=1).tolist()
    return [
        class_key(labels[one]) == class_key(image.parent.name)
        for image, one in zip(images, answers, strict=True)
    ]


def served_scores(model, folder, *names):
    hits = [served_hits(model, folder / name) for name in names]
    return pytest.approx([100 * sum(own) / len(own) for own in hits])


@pytest.fixture(scope="module")
def months(tmp_path_factory):
    return write_months(tmp_path_factory.mktemp("months"))


@pytest.fixture(scope="module")
def year(months):
    return train(profile_of(months, *MONTHS), "method.name=lora", *HEAD)


@pytest.fixture(scope="module")
def two_months(months):
    return train(profile_of(months, "jan", "feb"), "method.name=lora", *HEAD)


@pytest.fixture(scope="module")
def continued(months, two_months):
    return train(profile_of(months, *MONTHS), parent=two_months.path)


@pytest.mark.parametrize("row", [1, 3])
def test_a_row_is_the_score_of_the_model_that_is_served_then(months, year, row):
    model, matrix = load_model(year.path, after=row + 1), year.summary()["matrix"]
    scores = {
        name: score for name, score in zip(MONTHS, matrix[row][: row + 1], strict=False) if MONTHS[name]
    }
    assert list(scores.values()) == served_scores(model, months, *scores)
    assert len(model.classes) == {1: 4, 3: 5}[row]


def test_a_month_of_captions_is_scored_by_retrieval(year):
    state = year.state()
    assert state.plan.metrics["mar"] == "Image-to-text R@1" != state.plan.metrics["feb"]
    assert None not in state.row(3) and [one is None for one in state.evaluations[3].within] == [0, 0, 1, 0]
    assert list(read_breakdown(year, 3).sets) == ["jan", "feb", "apr", "rest"]
    assert list(state.evaluations[3].index) == [*MONTHS, "rest"] and not state.evaluations[2].index


def test_no_cell_depends_on_later_months(year, two_months, continued):
    whole, cut = year.summary(), continued.summary()
    assert two_months.summary()["matrix"] == [row[:2] for row in whole["matrix"][:2]]
    assert (cut["zero_shot"], cut["matrix"][1:]) == (whole["zero_shot"], whole["matrix"][1:])
    assert not cut["caveats"]


def test_a_repeated_class_is_never_its_own_negative(months, monkeypatch):
    seen, begin_task = {}, Picca.begin_task

    def recording(method, feed):
        begin_task(method, feed)
        assert set(method.names.texts) == {label.prompts[0] for label in feed.earlier}
        seen[feed.task.name] = (set(method.names.texts), len(next(feed.batches()).texts) + feed.negatives)

    monkeypatch.setattr(Picca, "begin_task", recording)
    profile = profile_of(months, "apr", "jan", "feb")
    train(profile, *choosing("picca", profile), *QUICK)
    assert seen["jan"] == ({"the digit four."}, 4)
    assert seen["feb"] == ({"the digit four.", "a photo of a zero.", "a photo of a one."}, 5)


def test_class_figures_are_paired_with_the_parents_served_answers(months, two_months, continued):
    before, after = (served_hits(load_model(run.path), months / "jan") for run in (two_months, continued))
    names = [image.parent.name for image in images_of(months / "jan" / "test")]
    outcomes = Counter(zip(names, before, after, strict=True))
    figures = read_breakdown(continued, 3).sets["jan"]
    assert {class_key(one.name): (one.hits, one.broken, one.fixed) for one in figures.classes} == {
        name: (outcomes[name, 1, 1] + outcomes[name, 0, 1], outcomes[name, 1, 0], outcomes[name, 0, 1])
        for name in names
    }
    assert before != after
    assert read_breakdown(continued, 0).sets["jan"] == read_breakdown(two_months, 0).sets["jan"].unpaired()


def stored(run):
    figures = {(row, live): read_breakdown(run, row, live=live) for row in (2, 3) for live in (False, True)}
    return figures, run.state().evaluations[3].index


@pytest.mark.parametrize("has_parent", [False, True])
def test_pairs_and_the_index_survive_a_resume_without_the_parent(
    months, year, two_months, continued, has_parent, tmp_path
):
    parent = shutil.copytree(two_months.path, tmp_path / "parent") if has_parent else None
    run = stop_after(1, new_run(profile_of(months, *MONTHS), "method.name=lora", *HEAD, parent=parent))
    shutil.rmtree(tmp_path / "parent", ignore_errors=True)
    assert resume(run) == 0
    assert stored(run) == stored(continued if has_parent else year)


def test_estimates_leave_one_file_for_each_task_and_name_no_image(year):
    files = sorted((year.path / "breakdowns").iterdir())
    assert [file.stem for file in files] == [f"{kind}-00{n}" for kind in ("after", "live") for n in range(5)]
    assert len(year.state().estimates) > 5
    assert not any(b".png" in file.read_bytes() for file in files)
    assert b'"Two"' not in year.events_file.read_bytes() + year.snapshot_file.read_bytes()


def test_a_missing_breakdown_is_none_and_a_damaged_one_is_refused(year, tmp_path):
    run = RunFolder(shutil.copytree(year.path, tmp_path / "copy"))
    breakdown_file(run, 0).rename(breakdown_file(run, 1))
    breakdown_file(run, 2).write_bytes(breakdown_file(run, 2).read_bytes().replace(b'"hits":', b'"hits":1'))
    assert read_breakdown(run, 0) is None
    for row in (1, 2):
        with pytest.raises(InputError, match=f"after-00{row + 1}.json"):
            read_breakdown(run, row)


@pytest.mark.parametrize("protocol", ["mtil", "xtail"])
def test_a_run_of_a_published_protocol_goes_on_under_it(months, protocol):
    profile = profile_of(months, "jan", "feb", protocol=protocol)
    # The two protocols give a catalogue's name different templates.
    profile.write_text(profile.read_text().replace('name = "jan"', 'name = "dtd"'))
    parent = train(profile, *choosing("picca", profile), *HEAD, *QUICK)
    child = train(profile_of(months, "apr"), *QUICK, parent=parent.path)
    summary, model = child.summary(), load_model(child.path)
    assert summary["matrix"][2] == served_scores(model, months, "jan", "feb", "apr")
    assert summary["matrix"][0] == [None] * 3 and None not in summary["matrix"][1]
    with pytest.raises(InputError, match=r"benchmark\.protocol"):
        new_run(profile_of(months, "mar", protocol=protocol), parent=child.path)


def test_every_month_gets_the_first_months_range_of_deep_images(tmp_path):
    write_stream(tmp_path, ())
    for name, gain in (("jan", 10), ("feb", 200)):
        for file in images_of(write_digit_task(tmp_path / name, (0, 1), train=4, test=2)):
            Image.open(file).convert("I").point(lambda value, gain=gain: value * gain).convert("I;16").save(
                file
            )
    run = train(profile_of(tmp_path, "jan", "feb"), "method.name=zero-shot")
    records = read_task_records(run.path)
    assert records["feb"].pixel_rule == records["jan"].pixel_rule and records["jan"].pixel_rule.range
    assert any("range of the earlier tasks" in note for note in run.summary()["notes"])


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_every_method_goes_through_the_months_and_can_rest_its_image_tower(months, method):
    first = profile_of(months, "jan", "mar")
    parent = train(first, *choosing(method, first), *QUICK, "evaluation.every=2")
    run = train(profile_of(months, "feb"), "lora.towers=text", *QUICK, parent=parent.path)
    before, model = load_model(parent.path), load_model(run.path)
    assert run.summary()["matrix"][2][::2] == served_scores(model, months, "jan", "feb")
    images = images_of(months / "jan")[:4]
    assert torch.equal(model.embed_images(images), before.embed_images(images))
    index = run.state().evaluations[2].index["jan"]
    assert index.new_on_old == index.new_on_new
    if built_in_method(method).changes_model:
        assert not torch.equal(model.embed_images(images), model.untrained.embed_images(images))
        assert not torch.equal(model.embed_texts(DIGITS), before.embed_texts(DIGITS))
        assert adapter_of(run).keys() == adapter_of(parent).keys()


@pytest.mark.parametrize("head", HEADS)
def test_a_head_can_begin_with_a_month_of_captions(months, head):
    own = ["method.name=lada"] if head == "lada" else ["method.name=lora", f"head.name={head}"]
    parent = train(profile_of(months, "mar"), *own, "head.features=64", *QUICK)
    model, images = load_model(parent.path), images_of(months / "jan")[:2]
    assert torch.equal(
        *(
            one.classify(images, DIGITS)
            for one in (model, replace(model, served=replace(model.served, head=None)))
        )
    )
    run = train(profile_of(months, "jan"), *QUICK, parent=parent.path)
    assert run.summary()["matrix"][1][1:] == served_scores(load_model(run.path), months, "jan")


@pytest.mark.parametrize(
    ("method", "earlier"), [("picca", ["text"]), ("zscl", ["text"]), ("keeplora", ["both", "text"])]
)
def test_an_image_tower_that_has_rested_or_was_never_trained_can_join(months, method, earlier):
    parent = None
    for name, towers in zip(("jan", "apr"), earlier, strict=False):
        profile = profile_of(months, name)
        parent = train(
            profile,
            *choosing(method, profile),
            *QUICK,
            f"lora.towers={towers}",
            parent=parent and parent.path,
        )
    run = stop_after(1, new_run(profile_of(months, "feb"), "lora.towers=both", parent=parent.path))
    assert resume(run) == 0
    images = images_of(months / "jan")[:4]
    assert not torch.equal(*(load_model(one.path).embed_images(images) for one in (parent, run)))


def test_a_breakdown_grows_in_line_with_its_classes():
    """A whole confusion matrix would grow a hundredfold."""
    few, many = breakdown_maker(1_000), breakdown_maker(10_000)
    assert len(many()) <= 10 * len(few())
    seconds = [min(timeit.repeat(one, timer=time.process_time, number=1, repeat=3)) for one in (few, many)]
    assert seconds[1] < 30 * seconds[0]

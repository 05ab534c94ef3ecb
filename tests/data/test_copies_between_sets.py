"""No image of one set is trained on and scored in another, within a run or over its ancestors."""

import shutil
from dataclasses import replace

import pytest
import tomli_w

from picca_engine.contract.breakdown import read_breakdown
from picca_engine.data.task_records import read_task_records, write_task_records
from picca_engine.errors import InputError, ignore_progress
from picca_engine.jobs import check
from picca_engine.jobs.evidence import sets_as_scored
from picca_engine.training.preparation import prepare
from tests.resume.streams import stop_after
from tests.support.datasets import identities, write_images
from tests.support.engine import new_run, resume, train
from tests.support.tiny import write_tiny_clip


def write_set(folder, name, splits=("train", "test")):
    """Eight images in each split, which no other set has."""
    names = [
        f"{split}/{kind}/{name}-{n}.png" for split in splits for kind in ("cat", "dog") for n in range(4)
    ]
    write_images(folder / name, names)


def copy(folder, source, target):
    """The first cat of one set's split into another's."""
    image = folder / source / "cat" / f"{source.partition('/')[0]}-0.png"
    shutil.copy(image, folder / target / "cat" / f"from-{source.replace('/', '-')}.png")


def profile_of(folder, *tasks, holdout=()):
    def entries(names):
        # Without a path it is the catalogue's set, and so a published split.
        return [{"name": name} if name == "pets" else {"name": name, "path": name} for name in names]

    benchmark = {"protocol": "incremental", "root": ".", "tasks": entries(tasks), "holdout": entries(holdout)}
    table = {
        "model": write_tiny_clip(folder / "model"),
        "method": {"name": "lora"},
        "train": {"steps": 2, "device": "cpu"},
        "monitor": {"enabled": False},
        "benchmark": benchmark,
    }
    (folder / "profile.toml").write_text(tomli_w.dumps(table))
    return folder / "profile.toml"


def prepared(profile, parent=None):
    run = new_run(profile, parent=parent and parent.path)
    return prepare(run, run.profile(), None, ignore_progress)


def sizes(ready):
    return {task.name: (len(task.train), len(task.test)) for task in ready.sets}


@pytest.fixture
def folder(tmp_path):
    for name in ("jan", "feb", "mar"):
        write_set(tmp_path, name)
    for name in ("golden", "fresh"):
        write_set(tmp_path, name, ["test"])
    return tmp_path


@pytest.fixture
def jan(folder):
    return train(profile_of(folder, "jan", holdout=["golden"]))


def test_within_a_run_what_comes_first_stays_and_check_says_so(folder, capsys):
    copy(folder, "jan/test", "feb/train")
    copy(folder, "jan/train", "feb/test")
    copy(folder, "golden/test", "jan/train")
    profile = profile_of(folder, "jan", "feb", holdout=["golden"])
    ready = prepared(profile)
    assert sizes(ready) == {"jan": (8, 8), "feb": (8, 8), "golden": (0, 8)}
    assert not any(identities(a.train) & identities(b.test) for a in ready.sets for b in ready.sets)
    assert check.main(str(profile), [], False) == 0
    assert "are scored in jan, so they are left out of training" in capsys.readouterr().out


def test_stored_hashes_keep_later_months_clear_of_deleted_ones(folder, jan):
    copy(folder, "jan/test", "feb/train")
    copy(folder, "golden/test", "feb/train")
    copy(folder, "jan/train", "feb/test")
    copy(folder, "jan/train", "fresh/test")
    copy(folder, "jan/test", "mar/train")
    shutil.rmtree(folder / "jan/train")
    feb = stop_after(1, new_run(profile_of(folder, "feb"), parent=jan.path))
    assert resume(feb) == 0, feb.summary()["message"]
    assert read_breakdown(feb, 1).sets["feb"].images == 8
    summary = feb.summary()
    assert any(note.startswith("feb: 2 of its 10 training images") for note in summary["notes"])
    assert summary["comparable"] and summary["metrics"]["forgetting"] is not None
    assert len(sets_as_scored(feb, feb.profile().benchmark, ["feb"])[0]["feb"].test) == 8

    shutil.rmtree(folder / "jan")
    shutil.rmtree(jan.path)
    mar = prepared(profile_of(folder, "mar", holdout=["fresh"]), feb)
    assert sizes(mar) == {"jan": (0, 0), "feb": (0, 8), "mar": (8, 8), "golden": (0, 8), "fresh": (0, 8)}


def test_a_run_without_hashes_goes_on_with_those_of_the_images_that_remain(folder, jan):
    records = read_task_records(jan.path).values()
    write_task_records(jan.path, [replace(record, hashed=False) for record in records])
    shutil.rmtree(jan.image_hashes)
    copy(folder, "jan/train", "feb/test")
    copy(folder, "jan/test", "feb/train")
    ready = prepared(profile_of(folder, "feb"), jan)
    assert sizes(ready)["feb"] == (8, 8) and not ready.warnings
    shutil.rmtree(folder / "jan/train")
    ready = prepared(profile_of(folder, "feb"), jan)
    assert sizes(ready)["feb"] == (8, 9) and "stored no hashes" in ready.warnings[0]


def test_a_published_split_keeps_its_images(folder, jan):
    write_set(folder, "pets")
    copy(folder, "jan/test", "pets/train")
    copy(folder, "jan/train", "pets/test")
    copy(folder, "pets/test", "feb/train")
    copy(folder, "pets/train", "feb/test")
    run = train(profile_of(folder, "feb", "pets"), parent=jan.path)
    assert run.state().plan.scored_images == {"jan": 7, "feb": 8, "pets": 9, "golden": 8}
    caveats = "\n".join(run.summary()["caveats"])
    assert "jan: its scored images are not those" in caveats and "are trained on in jan" in caveats
    assert any(note.startswith("feb: 1 of its 9 training images") for note in run.summary()["notes"])


def test_a_held_out_set_is_trained_on_only_under_its_own_name(folder):
    jan = train(profile_of(folder, "jan", holdout=["feb"]))
    assert sizes(prepared(profile_of(folder, "feb"), jan))["feb"] == (8, 8)
    shutil.rmtree(folder / "mar/train")
    shutil.copytree(folder / "feb/test", folder / "mar/train")
    with pytest.raises(InputError, match=r"mar: 8 of its 8 training images.* scored in feb.* leaves none"):
        prepared(profile_of(folder, "mar"), jan)

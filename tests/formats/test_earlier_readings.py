"""Stored runs whose data today's readers would read in another way.

Each case rearranges the task "low" so that its release would still have read the images that it recorded.
"""

import json
import shutil
from pathlib import Path

import pytest

import picca_engine
from picca_engine.contract.run_folder import RunFolder
from picca_engine.jobs import diff
from tests.formats.samples import unpack, write_inputs
from tests.support.datasets import load, write_images, write_text
from tests.support.engine import resume, train

HERE = Path(__file__).parent
CLASSES = ("one", "two", "zero")
QUICK = ("train.steps=1", "monitor.enabled=false")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs")).parent


@pytest.fixture
def folder(inputs, tmp_path):
    return shutil.copytree(inputs, tmp_path / "project")


def stored_runs(release, folder, classes=CLASSES):
    runs = [RunFolder(unpack(HERE / release / name, folder)) for name in ("finished", "stopped")]
    for file in (run.path / "tasks.json" for run in runs if classes != CLASSES):
        content = json.loads(file.read_text())
        content["tasks"][0]["classes"] = classes
        file.write_text(json.dumps(content))
    return runs


def renamed(low, names=("n01440764", "n02012849", "n03126707")):
    for split in ("train", "test"):
        for old, new in zip(CLASSES, names, strict=True):
            (low / split / old).rename(low / split / new)
    return names


def listed(low, labels):
    rows = [
        f"{file.relative_to(low)},{labels[CLASSES.index(file.parent.name)]},{file.parts[-3]}\n"
        for file in sorted(low.rglob("*.png"))
    ]
    write_text(low / "labels.csv", "image,label,split\n" + "".join(rows))
    return labels


def numbered_beside_a_list_of_names(low):
    write_text(low / "classes.txt", "\n".join(CLASSES))
    return listed(low, ("0", "1", "2"))


def listed_among_more_images(low):
    listed(low, CLASSES)
    write_images(low, [f"train/one/more {number}.png" for number in range(9)])
    return CLASSES


def tagged_otherwise_in_cvat(low):
    images = (
        f'<image name="{file.relative_to(low)}"><tag label="{"ab"[int(file.stem) % 2]}"/></image>'
        for file in low.rglob("*.png")
    )
    write_text(low / "annotations.xml", f"<annotations>{''.join(images)}</annotations>")
    assert load(low).classes == ["a", "b"]
    return CLASSES


SOUND = [
    ("1", renamed),
    ("1", numbered_beside_a_list_of_names),
    ("1", listed_among_more_images),
    ("e756f79", tagged_otherwise_in_cvat),
]


@pytest.mark.parametrize(("release", "rearrange"), SOUND)
def test_a_run_goes_on_with_its_data_as_it_read_it(folder, release, rearrange):
    finished, stopped = stored_runs(release, folder, classes := rearrange(folder / "data/low"))
    assert resume(stopped) == 0, stopped.summary()["message"]
    child = train(folder / "later.toml", *QUICK, parent=finished.path)
    assert (child.summary()["unscored"], child.state().plan.scored_images["low"]) == ([], 18)
    assert not any(caveat.startswith("low") for caveat in child.summary()["caveats"])
    assert set(classes) < set(picca_engine.load_model(child.path).classes)
    picca_engine.export(finished.path, folder / "again")
    assert diff.main(str(finished.path), "cpu")["sets"][0]["flips"] is not None


def test_a_misread_run_is_not_resumed_but_serves_exports_and_continues(folder):
    classes = renamed(folder / "data/low", ("one", "two", "unlabeled"))
    finished, stopped = stored_runs("1", folder, classes)
    assert resume(stopped) == 2 and "misread it" in stopped.summary()["message"]
    picca_engine.export(finished.path, folder / "again")
    for model in (picca_engine.load_model(finished.path), picca_engine.load_checkpoint(folder / "again")):
        assert model.classify([folder / "data/low/test/one/9.png"], classes).shape == (1, 3)
    assert train(folder / "later.toml", *QUICK, parent=finished.path).summary()["unscored"] == ["low"]

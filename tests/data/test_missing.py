import json
import os
import shutil
import subprocess
import sys

import pytest

from picca_engine.api import runs
from picca_engine.contract.new_run import plan_run
from picca_engine.data.prompts import label_space
from picca_engine.data.stream import load_stream, rivals
from picca_engine.errors import InputError
from picca_engine.evaluation import answers
from picca_engine.settings.catalogue import CATALOGUE
from picca_engine.settings.changes import asked_changes
from picca_engine.settings.loading import load_profile
from picca_tui.studies.kinds import drift
from picca_tui.studies.study import StudyOptions
from tests.support.datasets import benchmark_of, load, write_class_folders, write_text
from tests.support.engine import new_run, resume, train
from tests.support.tiny import write_tiny_clip

ON_DISK = {
    "dtd": ("banded", "polka-dotted"),
    "eurosat": ("Forest", "SeaLake"),
    "pets": ("pug", "Shiba_Inu"),
    "cars": ("2012 Ram C V Cargo Van Minivan", "2012 FIAT 500 Abarth"),
}


def put(root, *names):
    for name in names:
        write_class_folders(root / name, ON_DISK[name], each=5)
    return root


@pytest.fixture
def profile(tmp_path):
    """Three of X-TAIL's sets, of which the middle one is not on disk."""
    put(tmp_path / "root", "dtd", "pets")
    model = write_tiny_clip(tmp_path / "model")
    return write_text(
        tmp_path / "three.toml",
        f"""
        model = {{ name = "{model["name"]}", pretrained = "none" }}
        method.name = "lora"
        train = {{ steps = 1, batch_size = 4, device = "cpu" }}
        [benchmark]
        protocol = "xtail"
        root = "root"
        tasks = [{{ name = "dtd" }}, {{ name = "eurosat" }}, {{ name = "pets" }}]
        """,
    )


SKIP = "benchmark.missing=skip"


def test_skipped_sets_leave_the_matrix_and_their_names_compete(profile, monkeypatch):
    candidates, answer = set(), answers.answer

    def counting(classifier, *rest):
        candidates.add(len(classifier.vectors))
        return answer(classifier, *rest)

    monkeypatch.setattr(answers, "answer", counting)
    summary = train(profile, SKIP).summary()
    assert candidates == {47 + 10 + 37}
    assert summary["tasks"] == ["dtd", "pets"]
    assert None not in [summary["metrics"][name] for name in ("transfer", "average", "last", "forgetting")]
    assert summary["comparable"] is False
    assert "eurosat: not on disk, so skipped; 10 class names still compete" in summary["caveats"]


def test_xtail_keeps_its_1100_classes_whatever_is_on_disk(tmp_path):
    benchmark = load_profile("xtail", [f"benchmark.root={put(tmp_path, *ON_DISK)}", SKIP]).benchmark
    stream = load_stream(benchmark)
    assert [task.name for task in stream.tasks] == ["dtd", "eurosat", "pets", "cars"]
    assert sum(len(task.classes) for task in (*stream.tasks, *stream.rivals)) == 1100
    cars = stream.tasks[-1]
    assert [cars.classes[label] for label in sorted(set(cars.test.labels))] == [
        "2012 FIAT 500 Abarth",
        "2012 Ram C/V Cargo Van Minivan",
    ]


def test_the_shipped_names_are_rails(real_data):
    theirs = json.loads((real_data.parent / "xtail/classnames.json").read_text())
    benchmark = load_profile("xtail").benchmark
    ours = rivals(benchmark.skipping(benchmark.task_names()))
    assert {task.name: sorted(task.classes) for task in ours} == {
        name: sorted(listed["rail_classnames"]) for name, listed in theirs.items()
    }


def test_a_copy_with_other_names_or_chosen_classes_gains_none(tmp_path):
    write_class_folders(tmp_path / "pets", ("pug", "dachshund"))
    put(tmp_path, "dtd")
    assert load("pets", root=tmp_path, missing="skip").classes == ["dachshund", "pug"]
    assert load({"name": "dtd", "classes": ["banded"]}, root=tmp_path, missing="skip").classes == ["banded"]
    assert len(label_space("dtd")) == len(load("dtd", root=tmp_path, missing="skip").classes) == 47


def test_under_mtil_nothing_competes_with_another_task():
    assert rivals(benchmark_of("dtd", "pets").skipping(["pets"])) == []


def test_a_set_that_comes_later_stays_out_of_the_run_and_joins_the_next(profile, tmp_path):
    run = new_run(profile, SKIP)
    put(tmp_path / "root", "eurosat")
    assert resume(run) == 0
    assert run.summary()["tasks"] == ["dtd", "pets"]
    plan = plan_run(profile, [SKIP])
    assert asked_changes(plan.profile, plan.stated, run.profile()) == []
    shutil.move(tmp_path / "root/dtd", tmp_path / "away")
    plan = plan_run(profile, [SKIP])
    assert asked_changes(plan.profile, plan.stated, run.profile()) == []
    shutil.move(tmp_path / "away", tmp_path / "root/dtd")

    child = train(profile, "benchmark.missing=refuse", parent=run.path)
    assert child.summary()["tasks"] == ["dtd", "pets", "eurosat"]
    assert child.profile().benchmark.left_out.tasks == []
    assert child.state().plan.unscored == []


def test_xtail_quotes_coops_counts(tmp_path):
    for split in ("train", "test"):
        write_class_folders(tmp_path / "dtd" / split, ON_DISK["dtd"], each=2)
    caveat = load("dtd", root=tmp_path, protocol="xtail").caveats[0]
    assert "4 training images (official: 2,820), 4 test images (official: 1,692)" in caveat


@pytest.mark.parametrize("profile_name", ["xtail", "mtil-coop", "vlcl", "construct-vl"])
def test_the_refusal_is_one_table_that_fits_a_screen(profile_name):
    with pytest.raises(InputError) as refused:
        plan_run(profile_name).refuse_missing_data()
    lines = f"error: {refused.value}".splitlines()
    assert len(lines) <= 21 and max(map(len, lines)) <= 80
    for name in load_profile(profile_name).benchmark.task_names():
        assert sum(line.split()[:2] == [name, "missing"] for line in lines) == 1


@pytest.mark.parametrize("start", [["run"], ["batch", "--seeds", "0,1"], ["check"]])
def test_missing_data_is_refused_without_torch_or_an_image_or_a_folder(profile, tmp_path, start):
    write_text(tmp_path / "barred/torch.py", "raise SystemExit('it was imported')")
    for image in (tmp_path / "root/dtd").rglob("*.png"):
        image.write_text("")
    paths = os.pathsep.join([str(tmp_path / "barred"), *sys.path])
    done = subprocess.run(
        [sys.executable, "-m", "picca_tui", *start, profile],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    rows = [line.split() for line in done.stderr.splitlines()]
    assert done.returncode == 2 and not (tmp_path / "logs").exists()
    assert rows[2:5] == [
        ["dtd", "found", "dtd"],
        ["eurosat", "missing", CATALOGUE["eurosat"].origin],
        ["pets", "found", "pets"],
    ]
    assert done.stderr.count("error:") == 1 and f"--set {SKIP}" in done.stderr


def test_python_is_refused_before_a_folder_is_made(profile, tmp_path):
    with pytest.raises(InputError, match="1 of 3 sets is missing"):
        runs.train(profile, logs=tmp_path / "logs")
    assert not (tmp_path / "logs").exists()


def test_with_no_task_on_disk_there_is_nothing_to_skip_to(tmp_path):
    write_text(tmp_path / "dtd/split_zhou_DescribableTextures.json", "{}")
    with pytest.raises(InputError, match="10 of 10 sets are missing") as refused:
        plan_run("xtail", [f"benchmark.root={tmp_path}", SKIP]).refuse_missing_data()
    assert "To run without" not in str(refused.value)


def test_a_folder_without_its_data_is_refused_before_any_set_is_decoded(profile, tmp_path):
    write_text(tmp_path / "root/eurosat/EuroSAT.zip", "")
    run = new_run(profile)
    assert resume(run) == 2 and "has none of its files" in run.summary()["message"]
    assert "Checking dtd" not in run.events_file.read_text()


def test_a_study_scales_the_rate_of_the_task_that_it_means(tmp_path):
    given = [f"benchmark.root={put(tmp_path, 'dtd')}", SKIP, "benchmark.tasks.dtd.learning_rate=0.5"]
    given += ["method.name=lora"]
    last = drift.variants(StudyOptions(load_profile("xtail", given)))[-1]
    (task,) = load_profile("xtail", [*given, *last.overrides]).benchmark.tasks
    assert task.learning_rate == 0.5 * drift.RATE_FACTORS[-1]

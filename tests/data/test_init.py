import json
import shutil
from pathlib import Path

import pytest

from picca_engine.contract.launching import run_job
from picca_engine.data.stream import load_stream
from picca_engine.errors import InputError
from picca_engine.jobs.init import main as init
from picca_engine.settings.loading import load_profile
from tests.support.datasets import write_class_folders, write_images, write_split_folders, write_text


def stream_of(profile):
    return load_stream(load_profile(profile).benchmark)


def write_manifest(file, column, texts):
    names = [f"{file.stem} images/{number}.png" for number in range(20)]
    write_images(file.parent, names)
    rows = "".join(f"{name},{texts[row % len(texts)]}\n" for row, name in enumerate(names))
    return write_text(file, f"image,{column}\n{rows}")


def test_each_folder_and_manifest_becomes_a_task_and_the_profile_moves_with_them(tmp_path):
    folder = tmp_path / "my data"
    write_class_folders(folder / 'caf\u00e9 "1" [x]', ["a \\ b", "c"])
    write_split_folders(folder / "parts", classes=["bolt", "nut"])
    write_manifest(folder / "birds.csv", "label", ["owl", "wren"])
    write_manifest(folder / "scenes.csv", "caption", ["a beach", "a road"])
    write_manifest(folder / "verbs.csv", "caption,negative", ["a beach,a road"])
    write_text(folder / "README.md", "notes")
    assert run_job("init", folder=folder, to=None) == 0
    stream = stream_of(shutil.move(folder, tmp_path / "moved") / "picca.toml")
    assert [(task.name, task.classes) for task in stream.tasks] == [
        ("birds", ["owl", "wren"]),
        ('caf\u00e9 "1" [x]', ["a \\ b", "c"]),
        ("parts", ["bolt", "nut"]),
        ("scenes", ()),
    ]
    assert [(task.name, task.kind) for task in stream.holdout] == [("verbs", "concepts")]


def test_the_commented_settings_work_once_uncommented(tmp_path):
    init(str(write_class_folders(tmp_path, ['say "hi"', "yak"])))
    lines = (tmp_path / "picca.toml").read_text().splitlines()
    keys = ("steps", "batch_size", "split", "shots", "class_names", "templates")
    text = "\n".join(
        line[2:] if line.startswith(tuple(f"# {key} =" for key in keys)) else line for line in lines
    )
    profile = load_profile(write_text(tmp_path / "edited.toml", text))
    assert (profile.benchmark.shots, profile.benchmark.split) == (16, "val")
    assert load_stream(profile.benchmark).tasks[0].classes == ["better words", "yak"]


@pytest.mark.parametrize("layout", ["class folders", "split folders", "manifest", "two manifests"])
def test_a_folder_that_is_one_dataset_is_one_task(tmp_path, layout):
    folder = tmp_path / "pets"
    if layout == "class folders":
        write_class_folders(folder)
    if layout == "split folders":
        write_split_folders(folder)
    for name in {"manifest": ("all",), "two manifests": ("train", "test")}.get(layout, ()):
        write_manifest(folder / f"{name}.csv", "label", ["cat", "dog"])
    init(str(folder), to=str(tmp_path))
    assert [(task.name, task.classes) for task in stream_of(tmp_path / "picca.toml").tasks] == [
        ("pets", ["cat", "dog"])
    ]


def entries_of(profile):
    return [(task.name, Path(task.path)) for task in load_profile(profile).benchmark.tasks]


@pytest.mark.parametrize("layout", ["class folders", "split folders", "manifest"])
def test_a_lone_month_keeps_its_name_and_later_ones_are_added(tmp_path, layout):
    def month(name):
        if layout == "manifest":
            return write_manifest(tmp_path / f"{name}.csv", "label", ["cat", "dog"])
        (write_class_folders if layout == "class folders" else write_split_folders)(tmp_path / name)
        return tmp_path / name

    profile, expected = tmp_path / "picca.toml", [("jan", month("jan"))]
    init(str(tmp_path))
    assert entries_of(profile) == expected
    mine = profile.read_text().replace("# batch_size = 64", "batch_size = 8  # Mine.") + "[lora]\nrank = 2\n"
    profile.write_text(mine)
    profile.chmod(0o640)
    if layout == "split folders":
        shutil.rmtree(tmp_path / "jan/train")
    expected.append(("feb", month("feb")))
    init(str(tmp_path))
    assert entries_of(profile) == expected and profile.read_text().startswith(mine)
    assert profile.stat().st_mode & 0o777 == 0o640
    with pytest.raises(InputError, match="already"):
        init(str(tmp_path))
    assert entries_of(profile) == expected


def test_a_month_joins_a_list_of_tasks_under_a_name_of_its_own(tmp_path):
    mine = '[benchmark]\nprotocol = "incremental"\ntasks = [\n  {name = "jan", path = "gone"},  # Mine.\n]\n'
    profile = write_text(tmp_path / "months.toml", mine)
    init(str(write_class_folders(tmp_path / "2027/jan", ["cat"])), to=str(profile))
    assert entries_of(profile) == [("jan", tmp_path / "gone"), ("2027-jan", tmp_path / "2027/jan")]
    assert "# Mine." in profile.read_text()


def test_a_month_that_the_protocol_cannot_train_on_is_not_added(tmp_path):
    mine = '[benchmark]\nprotocol = "mtil"\n[[benchmark.tasks]]\nname = "jan"\npath = "gone"\n'
    profile = write_text(tmp_path / "picca.toml", mine)
    write_manifest(tmp_path / "feb.csv", "caption", ["a beach", "a road"])
    with pytest.raises(InputError, match="incremental"):
        init(str(tmp_path))
    assert profile.read_text() == mine


def test_the_protocol_follows_the_data(tmp_path):
    write_manifest(tmp_path / "captions/a.csv", "caption", ["a beach"])
    write_manifest(tmp_path / "concepts/a.csv", "caption,negative", ["a beach,a road"])
    write_class_folders(tmp_path / "labels")
    for name, protocol in (("labels", "incremental"), ("captions", "incremental"), ("concepts", "concepts")):
        init(str(tmp_path / name))
        assert load_profile(tmp_path / name / "picca.toml").benchmark.protocol == protocol


def test_what_cannot_be_read_is_named_and_left_out(tmp_path, capsys):
    for name in ("one", "two"):
        write_class_folders(tmp_path / name)
    write_text(tmp_path / "faulty.jsonl", json.dumps({"image": "a.png", "label": "a"}) + "\n{")
    init(str(tmp_path))
    assert f"left out: {tmp_path}/faulty.jsonl: row 2" in capsys.readouterr().err
    assert [task.name for task in stream_of(tmp_path / "picca.toml").tasks] == ["one", "two"]


def test_it_says_what_check_would(tmp_path, capsys):
    write_manifest(tmp_path / "contest/train.csv", "label", ["cat", "dog"])
    write_manifest(tmp_path / "contest/sample_submission.csv", "label", ["cat"])
    init(str(tmp_path / "contest"))
    (task,) = stream_of(tmp_path / "contest/picca.toml").tasks
    out = capsys.readouterr().out
    assert "sample_submission.csv: not used" in out and all(note in out for note in task.notes)
    with pytest.raises(InputError, match="one class"):
        init(str(write_class_folders(tmp_path / "lone", ["cat"])))


def test_a_terminal_that_lacks_a_names_letters_gets_stand_ins(tmp_path, monkeypatch, capfd):
    write_class_folders(tmp_path / "猫")
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    assert run_job("init", folder=tmp_path / "猫", to=None) == 0
    assert "\\u732b: class folders" in capfd.readouterr().out


def test_it_overwrites_nothing_and_refuses_a_folder_without_tasks(tmp_path):
    write_text(write_class_folders(tmp_path / "done") / "picca.toml", "mine")
    (tmp_path / "empty").mkdir()
    for name, message in (("done", "exists already"), ("empty", "no tasks found"), ("gone", "not a folder")):
        with pytest.raises(InputError, match=message):
            init(str(tmp_path / name))
    assert (tmp_path / "done/picca.toml").read_text() == "mine" and not list((tmp_path / "empty").iterdir())

import io
import pickle
import shutil
import tarfile

import numpy as np
import pytest

from picca_engine.data.images import digest
from tests.support.datasets import contents, load, noise, png, refusal, write_images, write_text

datasets = pytest.importorskip("datasets")
webdataset = pytest.importorskip("webdataset")


@pytest.fixture(autouse=True)
def _own_arrow_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "arrow")


def table(split, count=4, /, **columns):
    images = [{"bytes": png((split, row)), "path": None} for row in range(count)]
    return datasets.Dataset.from_dict({"image": images, **columns}).cast_column("image", datasets.Image())


def labelled(split, labels=(0, 1, 1, 0)):
    return table(split, label=list(labels)).cast_column(
        "label", datasets.ClassLabel(names=["sea_lion", "ant"])
    )


def assert_is_the_test_split(task):
    assert (task.classes, task.test.labels, len(task.train)) == (["sea lion", "ant"], [0, 1, 1, 0], 4)
    in_a_worker = pickle.loads(pickle.dumps(task.test.images))
    assert all(np.array_equal(image.open(), noise(("test", row))) for row, image in enumerate(in_a_worker))
    assert len({image.cache_key for image in [*task.train.images, *task.test.images]}) == 8


def test_a_saved_dataset_keeps_its_label_order_and_ignores_a_withheld_test_split(tmp_path):
    splits = {
        "train": labelled("train"),
        "validation": labelled("test"),
        "test": labelled("hidden", [-1] * 4),
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert_is_the_test_split(load(tmp_path / "saved"))


def test_parquet_files_as_the_hub_lays_them_out(tmp_path):
    (tmp_path / "clone/data").mkdir(parents=True)
    for split in ("train", "test"):
        labelled(split).to_parquet(tmp_path / f"clone/data/{split}-00000-of-00001.parquet")
    assert_is_the_test_split(load(tmp_path / "clone"))
    write_images(tmp_path / "clone", ["assets/logo.png", "figures/plot.png"])
    assert 'set layout = "table"' in refusal(tmp_path / "clone")
    assert_is_the_test_split(load({"path": tmp_path / "clone", "layout": "table"}))


def test_each_parquet_splits_labels_go_by_its_own_names(tmp_path, monkeypatch):
    # Nor does the library need a home of its own.
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", write_text(tmp_path / "home", "") / "cache")
    labelled("train").to_parquet(tmp_path / "train.parquet")
    test = table("test", label=[1, 0, 0, 1]).cast_column(
        "label", datasets.ClassLabel(names=["ant", "sea_lion"])
    )
    test.to_parquet(tmp_path / "test.parquet")
    labelled("extra").to_parquet(tmp_path / "extra.parquet")
    assert_is_the_test_split(task := load(tmp_path))
    assert task.notes == ["4 rows left out, as extra.parquet is not train, val or test"]
    test.to_parquet(tmp_path / "train-2.parquet")
    assert "its label names are not those of" in refusal(tmp_path)


def test_a_split_column_outranks_the_hubs_own_split(tmp_path):
    own = table("test", 3, caption=[["a", "b"], ["c"], ["d"]], split=["train", "val", "test"])
    datasets.DatasetDict({"test": own}).save_to_disk(tmp_path / "flickr30k")
    task = load("flickr30k", root=tmp_path, protocol="retrieval")
    assert (task.train.captions, task.test.captions) == ([("a", "b")], [("d",)])
    assert "no 'label' column" in refusal(tmp_path / "flickr30k", protocol="mtil")


def test_a_dataset_of_file_names_finds_its_images(tmp_path):
    write_images(tmp_path, names := ["val2017/a.jpg", "val2017/b.jpg"])
    datasets.Dataset.from_dict({"file_name": names, "captions": [["x"], ["y"]]}).save_to_disk(
        tmp_path / "saved"
    )
    task = load(tmp_path / "saved", protocol="retrieval")
    assert {image.name for image in [*task.train.images, *task.test.images]} == {
        str(tmp_path / name) for name in names
    }


def write_shard(file, samples):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream, webdataset.TarWriter(stream) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"s{number:04d}", **sample})


def test_shards_as_clip_benchmark_lays_them_out(tmp_path):
    for split in ("train", "test"):
        samples = [{"png": png((split, row)), "cls": label} for row, label in enumerate((0, 1, 1, 0))]
        write_shard(tmp_path / split / "0.tar", samples[:2])
        write_shard(tmp_path / split / "1.tar", samples[2:])
    write_text(tmp_path / "classnames.txt", "sea_lion\nant\n")
    write_text(tmp_path / "zeroshot_classification_templates.txt", "a sketch of a {c}.\n")
    assert_is_the_test_split(task := load(tmp_path))
    assert task.templates == ("a sketch of a {}.",)


@pytest.mark.parametrize(
    ("image", "text"),
    [("s{}.png", "s{}.txt"), ("cam_1.{}.png", "cam_1.{}.txt"), ("s{}.in.png", "s{}.out.txt")],
)
def test_members_are_paired_whatever_their_dots_and_order(tmp_path, image, text):
    members = {image.format(n): png(n) for n in range(6)} | {text.format(n): b"no. %d" % n for n in range(6)}
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    task = load(tmp_path, protocol="retrieval")
    pairs = sorted(contents(task, "train") + contents(task, "test"))
    assert pairs == sorted((digest(png(n)), (f"no. {n}",)) for n in range(6))
    assert "ends in .cls for its label" in refusal(tmp_path, protocol="mtil")


def test_a_brace_pattern_picks_captioned_shards(tmp_path):
    for number in range(3):
        write_shard(tmp_path / f"part-{number}.tar", [{"png": png(number), "txt": f"one {number}\ntwo"}])
    task = load(tmp_path / "part-{0..1}.tar", protocol="retrieval")
    assert sorted([*task.train.captions, *task.test.captions]) == [("one 0", "two"), ("one 1", "two")]
    assert "not a whole" in refusal(write_text(tmp_path / "part-2.tar", "<html>"), protocol="retrieval")


def test_a_hub_dataset_is_fetched_once_and_kept_under_the_root(tmp_path, monkeypatch):
    # A folder of Parquet files stands in for the hub: the library loads both alike.
    (tmp_path / "owner/name").mkdir(parents=True)
    for split in ("train", "test"):
        labelled(split).to_parquet(tmp_path / f"owner/name/{split}.parquet")
    (tmp_path / "root").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    task = {"path": "hf:owner/name"}
    assert_is_the_test_split(load(task, root=tmp_path / "root"))
    shutil.rmtree(tmp_path / "owner")
    assert_is_the_test_split(again := load(task, root=tmp_path / "root"))
    assert again.location.startswith(str(tmp_path / "root/downloads"))

"""The disk cache never changes a result, and holds nothing of data that is gone."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from picca_engine.batches.images import ImageReader
from picca_engine.data import verify
from picca_engine.data.images import FileImage
from picca_engine.errors import ignore_progress
from picca_engine.host.cache_folder import SUFFIX, entries
from picca_engine.models import disk_cache
from picca_engine.models.disk_cache import DiskCache
from picca_engine.settings.profile import CacheSettings
from tests.support.datasets import caption_tasks, identities, load, noise, write_class_folders, write_images
from tests.support.engine import train
from tests.support.steps import Stepper
from tests.support.tiny import write_tiny_profile


@pytest.fixture(scope="module")
def stepper(tiny):
    return Stepper(tiny, method="lora")


@pytest.fixture
def read(stepper):
    """As a new command would, four images to an entry."""

    def read(images):
        reader = ImageReader(stepper.model, stepper.profile, ignore_progress)
        reader.chunk = 4
        return torch.cat([features for _, features in reader.chunks(images, "", cached=True)])

    return read


def png(seed):
    Image.fromarray(noise(seed)).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def zeroed(start):
    def damage(content, _):
        at = start % len(content)
        return content[:at] + bytes(10) + content[at + 10 :]

    return damage


DAMAGE = {
    "lead": zeroed(8),
    "header": zeroed(60),
    "payload": zeroed(-100),
    "cut": lambda content, _: content[:-64],
    "emptied": lambda *_: b"",
    "swapped": lambda _, other: other,
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_entry_is_made_again(kind, stepper, cache, tmp_path):
    images = load(write_class_folders(tmp_path / "pets")).train.images
    reader = ImageReader(stepper.model, stepper.profile, ignore_progress)
    reader.chunk = 4
    wanted = reader.embed(images, "", cached=True)
    sound = files_in(cache)
    first, second, *_ = sound
    first.write_bytes(DAMAGE[kind](sound[first], sound[second]))
    assert torch.equal(reader.embed(images, "", cached=True), wanted)
    assert files_in(cache) == sound


@pytest.mark.parametrize("kind", ["edited", "swapped"])
def test_a_damaged_record_of_readable_images_is_made_again(kind, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(verify, "REMEMBERED_FROM", 2)
    pets = write_class_folders(tmp_path / "pets")
    wanted = identities(load(pets).test)
    ((record, sound),) = files_in(cache).items()
    load(write_class_folders(tmp_path / "birds", ("owl", "jay")))
    (other,) = set(entries()) - {record}
    edited = sound.replace(min(wanted).encode(), b"0" * 32)
    record.write_bytes(edited if kind == "edited" else other.read_bytes())
    assert identities(load(pets).test) == wanted
    assert record.read_bytes() == sound
    monkeypatch.setattr(FileImage, "verify", lambda _: pytest.fail("the record was not used"))
    assert identities(load(pets).test) == wanted


def test_tensors_come_back_as_they_were():
    tensors = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "half": torch.randn(2, 5).bfloat16().T,
        "none": torch.zeros(0, 4),
        "scalar": torch.tensor(7),
    }
    DiskCache(CacheSettings()).remember(["key"], lambda: tensors)
    found = DiskCache(CacheSettings()).remember(["key"], dict)
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def as_shard(folder):
    with tarfile.open(folder / "all.tar", "w") as shard:
        for row in range(20):
            for suffix, content in (("png", png(row)), ("cls", str(row % 2).encode())):
                member = tarfile.TarInfo(f"{row}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    (folder / "classnames.txt").write_text("cat\ndog\n")


def table_of(images):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"image": images, "label": ["cat", "dog"] * 10})
    return table.cast_column("image", datasets.Image())


def table():
    return table_of([{"bytes": png(row), "path": None} for row in range(20)])


def as_arrays(folder):
    for prefix in ("train", "t10k"):
        images = np.stack([noise((prefix, row))[..., 0] for row in range(10)])
        for name, array in (("images-idx3", images), ("labels-idx1", np.arange(10, dtype=np.uint8))):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            (folder / f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())


LAYOUTS = {
    "files": write_class_folders,
    "shards": as_shard,
    "parquet": lambda folder: table().to_parquet(folder / "all.parquet"),
    "saved": lambda folder: table().save_to_disk(folder),
    "arrays": as_arrays,
}


def change(folder):
    for file in files_in(folder):
        os.utime(file, (0, 0))


@pytest.mark.parametrize("fate", [shutil.rmtree, change], ids=["deleted", "changed"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_outlives_its_source(layout, fate, read, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("datasets").config, "HF_DATASETS_CACHE", tmp_path / "theirs")
    monkeypatch.setattr(verify, "REMEMBERED_FROM", 2)
    staying = write_class_folders(tmp_path / "staying", ("owl", "jay"))
    read(load(staying).test.images)
    before = files_in(cache)
    (going := tmp_path / "going").mkdir()
    LAYOUTS[layout](going)
    read(load(going).test.images)
    held = files_in(cache)
    load(staying)
    assert files_in(cache) == held and len(held) > len(before)
    fate(going)
    load(staying)
    assert files_in(cache) == before
    assert not list((tmp_path / "theirs").rglob("*.arrow"))


def test_images_that_a_table_only_names_are_sources_too(read, tmp_path):
    folder = write_images(tmp_path / "images", names := [f"{row}.png" for row in range(20)])
    table_of([{"bytes": None, "path": str(folder / name)} for name in names]).to_parquet(
        tmp_path / "names.parquet"
    )
    read(load(tmp_path / "names.parquet").test.images)
    held = len(entries())
    shutil.rmtree(folder)
    DiskCache(CacheSettings())
    assert len(entries()) == held - 1


def test_a_damaged_copy_of_parquet_is_made_again(cache, tmp_path):
    table().to_parquet(file := tmp_path / "all.parquet")
    wanted = load(file).classes
    (copy,) = cache.rglob("*.arrow")
    made = copy.stat().st_mtime_ns
    assert (load(file).classes, copy.stat().st_mtime_ns) == (wanted, made)
    copy.write_bytes(copy.read_bytes().replace(b"dog", b"hog"))
    assert load(file).classes == wanted


def test_a_run_on_captions_leaves_nothing_of_deleted_data(cache, tmp_path):
    benchmark = {"protocol": "retrieval", "tasks": caption_tasks(tmp_path / "data")[:1], "holdout": []}
    profile = write_tiny_profile(tmp_path, ("low",), benchmark=benchmark, method={"name": "lora"})
    train(profile, "train.steps=1")
    assert entries()
    shutil.rmtree(tmp_path / "data")
    DiskCache(CacheSettings())
    assert not entries()


def test_prune_needs_no_torch_and_drops_only_what_is_stale(read, cache, tmp_path):
    read(load(write_class_folders(tmp_path / "staying")).test.images)
    (cache / "thesis.tex").touch()
    (cache / f".being-written{SUFFIX}.1.partial").touch()
    before = files_in(cache)
    read(load(write_class_folders(tmp_path / "going")).test.images)
    shutil.rmtree(tmp_path / "going")
    safetensors.torch.save_file({"features": torch.ones(4)}, cache / f"names-no-sources{SUFFIX}")
    (abandoned := cache / f".abandoned{SUFFIX}.1.partial").write_bytes(b"pixels")
    os.utime(abandoned, (0, 0))
    without_torch = "import sys; sys.modules['torch'] = None; from picca_tui.cli import main; main()"
    told = subprocess.check_output([sys.executable, "-c", without_torch, "cache", "prune"], text=True)
    assert told.startswith("Deleted 3 cache files")
    assert files_in(cache) == before


def test_entries_are_private_in_an_open_folder(read, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(verify, "REMEMBERED_FROM", 2)
    cache.mkdir()
    cache.chmod(0o777)
    table().to_parquet(tmp_path / "all.parquet")
    read(load(tmp_path / "all.parquet").test.images)
    assert {path.stat().st_mode & 0o077 for path in cache.iterdir()} == {0}


def test_writes_wait_for_a_slow_disk_only_when_too_much_is_unwritten(monkeypatch):
    disk, write, waits = threading.Event(), disk_cache.write_entry, []
    monkeypatch.setattr(disk_cache, "write_entry", lambda *entry: disk.wait(60) and write(*entry))
    monkeypatch.setattr(disk_cache, "MOST_UNWRITTEN_BYTES", 3000)
    monkeypatch.setattr(disk_cache, "PATIENCE_SECONDS", 0.01)

    def while_waiting():
        waits.append(number)
        disk.set()

    cache, reused = DiskCache(CacheSettings(), while_waiting), torch.empty(1000, dtype=torch.uint8)
    for number in range(5):
        cache.put([str(number)], {"features": reused.fill_(number)}, origins=())
    cache.flush()
    assert waits[0] == 3
    assert [cache.get([str(number)])["features"].unique().item() for number in range(5)] == [0, 1, 2, 3, 4]


def test_the_least_recently_used_make_room(cache):
    def put(name):
        DiskCache(CacheSettings(disk_gb=25e-6)).remember([name], lambda: {"zeros": torch.zeros(2500)})

    for name in ("old", "used"):
        put(name)
    for path in entries():
        os.utime(path, (0, 0))
    for name in ("used", "new"):
        put(name)
    assert [DiskCache(CacheSettings()).has([name]) for name in ("old", "used", "new")] == [False, True, True]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("blocks", [0, 1])
def test_a_gpu_gets_from_loaders_and_the_cache_what_it_decodes_itself(blocks, tiny):
    ours = Stepper(tiny, "train.device=cuda", "train.workers=0", f"lora.blocks={blocks}", method="lora")
    reader, images = ours.reader, ours.stream.tasks[0].train.images
    reader.chunk = 2
    wanted = reader.embed(images, "", cached=False)
    reader.workers = 2
    cold, warm = (reader.embed(images, "", cached=True) for _ in range(2))
    assert len(entries()) == len(images) // 2
    assert torch.equal(cold.cpu(), wanted.cpu()) and torch.equal(warm.cpu(), wanted.cpu())

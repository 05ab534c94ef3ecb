import gzip
import hashlib
import json
import shutil
import stat
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tomli_w

from picca_engine.contract.sources import SOURCES
from picca_engine.jobs.__main__ import main as run_job
from tests.support.datasets import contents, load, write_class_folders, write_images, write_text
from tests.support.tiny import write_tiny_clip


@pytest.fixture
def check(tmp_path, capsys):
    """Checks a profile of these tasks under tmp_path/root; gives (exit code, stdout, stderr)."""

    def call(*tasks, download=False, model=None, **benchmark):
        entries = [{"name": task} if isinstance(task, str) else task for task in tasks]
        profile = {
            "model": model or write_tiny_clip(tmp_path / "model"),
            "benchmark": {"root": "root", "tasks": entries, **benchmark},
        }
        file = write_text(tmp_path / "ours.toml", tomli_w.dumps(profile))
        code = run_job("check", json.dumps({"profile": str(file), "overrides": [], "download": download}))
        return code, *capsys.readouterr()

    return call


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.asked.append(self.path)
        super().do_GET()

    def copyfile(self, source, output):
        output.write(source.read(self.server.most_bytes))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves tmp_path/served. The catalogue's sources point nowhere else."""
    folder = tmp_path / "served"
    folder.mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=folder)) as own:
        own.folder, own.url, own.asked, own.most_bytes = folder, f"http://127.0.0.1:{own.server_port}", [], -1
        for name, source in SOURCES.items():
            files = {f"{own.url}/{Path(url).name}": None for url in source.files}
            monkeypatch.setitem(SOURCES, name, replace(source, files=files))
        threading.Thread(target=own.serve_forever, args=[0.01], daemon=True).start()
        yield own
        own.shutdown()


def pack(archive, folder, *inner):
    made = shutil.make_archive(archive, "zip" if archive.suffix == ".zip" else "gztar", folder, *inner)
    return Path(made).rename(archive)


def serve_official_archives(folder, tree):
    """The miniature sets, packed as their publishers pack them."""
    for archive, start, inner in (
        ("fgvc-aircraft-2013b.tar.gz", "", "fgvc-aircraft-2013b"),
        ("cifar-100-python.tar.gz", "", "cifar-100-python"),
        ("dtd-r1.0.1.tar.gz", "dtd", "dtd"),
        ("EuroSAT.zip", "eurosat", "2750"),
        ("102flowers.tgz", "flowers-102", "jpg"),
        ("food-101.tar.gz", "", "food-101"),
        ("images.tar.gz", "oxford-iiit-pet", "images"),
        ("annotations.tar.gz", "oxford-iiit-pet", "annotations"),
        ("caltech-101/101_ObjectCategories.tar.gz", "caltech101", "101_ObjectCategories"),
    ):
        pack(folder / archive, tree / start, inner)
    pack(folder / "caltech-101.zip", folder, "caltech-101")
    for file in (tree / "flowers-102").glob("*.mat"):
        shutil.copy(file, folder)
    for file in (tree / "MNIST/raw").iterdir():
        (folder / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_the_table_has_each_tasks_counts_place_layout_and_prompt(check, tmp_path, torchvision_tree):
    own = write_class_folders(tmp_path / "root/[bold]ours", ["sea_lion", "yak"])
    holdout = [{"name": "dtd", "path": str(torchvision_tree / "dtd")}]
    code, out, err = check({"name": "[red]", "path": "[bold]ours"}, holdout=holdout)
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (code, err, lines[-1]) == (0, "", "Ready to run.")
    assert lines[0] == "Task Classes Train Test Location Layout Sample prompt"
    assert lines[2] == f"[red] 2 16 4 {own} class folders a photo of a sea lion."
    assert lines[3] == f"dtd 2 held out 4 {torchvision_tree}/dtd/dtd torchvision a photo of a banded texture."
    assert lines[4].startswith("dtd: not comparable with published results: it has 2 classes (official: 47)")


def test_skipped_images_and_doubtful_classes_are_named(check, tmp_path):
    own = write_class_folders(tmp_path / "own", ["1", "2"], each=15)
    write_text(own / "1/broken.jpg", "")
    code, out, _ = check({"name": "own", "path": "own"})
    assert code == 0 and f"own: 1 unreadable image skipped:\n  {own}/1/broken.jpg: it is empty" in out
    assert "class names are numbers" in out


def test_a_scored_image_that_is_also_trained_on_is_named(check, tmp_path):
    own = write_images(
        tmp_path / "own", [f"{split}/cat/{n}.png" for split in ("train", "test") for n in "ab"]
    )
    assert "trained on too" not in check({"name": "own", "path": "own"})[1]
    shutil.copy(own / "train/cat/a.png", own / "test/cat/copy.png")
    code, out, _ = check({"name": "own", "path": "own"})
    assert code == 0 and f"1 of its scored images, such as {own}/test/cat/copy.png, are trained on" in out


def test_good_tasks_are_shown_and_every_problem_is_reported_at_once(check, tmp_path):
    write_class_folders(tmp_path / "own")
    tasks = ["dtd", {"name": "own", "path": "own"}, {"name": "gone", "path": "gone"}]
    code, out, err = check(*tasks, model={"name": "ViT-B-61"})
    assert code == 2 and "class folders" in out and "Ready" not in out
    missing, gone, model = err.splitlines()
    assert str(tmp_path / "root") in missing and "Source: https://" in missing
    assert "does not exist" in gone and "ViT-B-61" in model


def test_nothing_is_fetched_without_being_asked(check, server):
    assert check("dtd")[0] == 2
    code, out, _ = check({"name": "far", "path": f"{server.url}/far.zip"})
    assert code == 0 and "not downloaded yet" in out and "Ready" not in out and not server.asked


def test_downloads_give_the_official_layouts_and_the_root_is_then_only_read(
    check, server, tmp_path, torchvision_tree
):
    serve_official_archives(server.folder, torchvision_tree)
    code, _, err = check(*SOURCES, download=True)
    assert code == 0 and "Downloading dtd-r1.0.1.tar.gz" in err
    root = tmp_path / "root"
    for name in SOURCES:
        assert contents(load(name, root=root), "test") == contents(load(name, root=torchvision_tree), "test")
    assert not [*root.rglob(".download*"), *root.rglob("*.tar.gz"), *root.rglob("*.zip")]
    before = snapshot(root)
    server.asked.clear()
    try:
        for path in before:
            path.chmod(path.stat().st_mode & ~0o222)
        assert check(*SOURCES, download=True)[0] == 0
        assert not server.asked and snapshot(root) == before
    finally:
        for path in before:
            path.chmod(path.stat().st_mode | stat.S_IWUSR)


def test_images_are_downloaded_beside_a_coop_split_file(check, server, tmp_path, coop_tree):
    folder = tmp_path / "root/oxford_pets"
    folder.mkdir(parents=True)
    shutil.copy(coop_tree / "oxford_pets/split_zhou_OxfordPets.json", folder)
    pack(server.folder / "images.tar.gz", coop_tree / "oxford_pets", "images")
    pack(server.folder / "annotations.tar.gz", write_text(tmp_path / "a/annotations/README", "").parents[1])
    assert "--download" in check("pets")[2]
    code, out, _ = check("pets", download=True)
    assert code == 0 and "CoOp split" in out


@pytest.mark.parametrize(
    ("fault", "message"),
    [("gone", "404"), ("cut", "bytes early"), ("changed", "its MD5 is"), ("web page", "cannot be unpacked")],
)
def test_a_failed_download_is_explained_and_leaves_nothing(
    check, server, tmp_path, torchvision_tree, monkeypatch, fault, message
):
    archive = pack(server.folder / "EuroSAT.zip", torchvision_tree / "eurosat", "2750")
    if fault == "gone":
        archive.unlink()
    elif fault == "cut":
        server.most_bytes = 500
    elif fault == "changed":
        files = {f"{server.url}/EuroSAT.zip": hashlib.md5(b"other").hexdigest()}
        monkeypatch.setitem(SOURCES, "eurosat", replace(SOURCES["eurosat"], files=files))
    else:
        archive.write_text("<html>Sign in</html>")
    code, _, err = check("eurosat", "cars", download=True)
    assert code == 2 and message in err and "cars: not found" in err
    assert not list((tmp_path / "root").iterdir())


def test_a_root_that_cannot_be_written_is_bad_input(check, server, tmp_path):
    write_text(tmp_path / "root", "a file")
    code, _, err = check("eurosat", download=True)
    assert code == 2 and "cannot be written" in err and not server.asked


def test_a_web_address_is_fetched_once(check, server, tmp_path):
    pack(server.folder / "ours.zip", write_class_folders(tmp_path / "ours"))
    (tmp_path / "root").mkdir()
    task = {"name": "far", "path": f"{server.url}/ours.zip"}
    assert check(task, download=True)[0] == 0
    assert contents(load(task, root=tmp_path / "root"), "test") == contents(load(tmp_path / "ours"), "test")
    assert server.asked == ["/ours.zip"]

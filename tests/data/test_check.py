import gzip
import hashlib
import io
import re
import shlex
import shutil
import stat
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tomli_w
import torch

from picca_engine.data.remote import fetch_remote
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError, ignore_progress
from picca_engine.jobs.__main__ import perform
from picca_engine.jobs.check_machine import cached_bytes
from picca_engine.models.factory import build_model
from picca_engine.settings.catalogue import SOURCES
from picca_engine.settings.loading import load_profile
from tests.support.datasets import (
    contents,
    load,
    write_class_folders,
    write_rows,
    write_split_folders,
    write_text,
)
from tests.support.engine import train
from tests.support.tiny import write_tiny_clip, write_tiny_profile


@pytest.fixture
def check(tmp_path, capsys):
    """Checks a profile of these tasks under tmp_path/root; gives (exit code, stdout, stderr)."""

    def call(*tasks, download=False, model=None, overrides=(), **benchmark):
        entries = [{"name": task} if isinstance(task, str) else task for task in tasks]
        profile = {
            "model": model or write_tiny_clip(tmp_path / "model"),
            "benchmark": {"root": "root", "tasks": entries, **benchmark},
        }
        file = write_text(tmp_path / "ours.toml", tomli_w.dumps(profile))
        code = perform("check", {"profile": str(file), "overrides": [*overrides], "download": download})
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
    own = write_split_folders(tmp_path / "own")
    assert "trained on too" not in check({"name": "own", "path": "own"})[1]
    shutil.copy(own / "train/cat/0.png", own / "test/cat/copy.png")
    code, out, _ = check({"name": "own", "path": "own"})
    assert code == 0 and f"1 of its 11 scored images, such as {own}/test/cat/copy.png, are trained on" in out


def test_texts_that_the_models_context_makes_equal_are_found(check, tmp_path):
    write_class_folders(tmp_path / "own")
    names = [f"{'spare part ' * 20}{colour}" for colour in ("red", "green")]
    code, _, err = check({"name": "own", "path": "own", "class_names": names})
    assert code == 2 and "have the same prompt" in err
    rows = [(f"{n}.png", text, "test" if n else "train") for n, text in enumerate(["a", "b", *names])]
    write_rows(tmp_path / "long.csv", "image,caption,split", rows)
    code, out, _ = check({"name": "long", "path": "long.csv"}, protocol="retrieval")
    assert code == 0 and "2 of 3 scored captions are cut to the model's context, and 2 then equal" in out


def test_good_tasks_are_shown_and_every_problem_is_reported_at_once(check, tmp_path):
    write_class_folders(tmp_path / "own")
    write_text(tmp_path / "root/dtd/notes.txt", "")
    write_text(tmp_path / "empty.csv", "")
    tasks = ["dtd", {"name": "own", "path": "own"}, {"name": "empty", "path": "empty.csv"}]
    code, out, err = check(*tasks, model={"name": "ViT-B-61"})
    assert code == 2 and "class folders" in out and "Ready" not in out
    imageless, empty, model = err.splitlines()
    assert str(tmp_path / "root") in imageless and "Source: https://" in imageless
    assert f"`picca-tui check {tmp_path}/ours.toml --download`" in imageless
    assert "it is empty" in empty and "ViT-B-61" in model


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
    assert code == 2 and message in err and "cars     missing" in err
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


def check_job(profile, *overrides, download=False, **options):
    arguments = {"profile": str(profile), "overrides": overrides, "download": download, **options}
    return perform("check", arguments)


def test_the_hinted_download_works_as_typed_and_ends_the_skipping(
    server, tmp_path, torchvision_tree, capsys, monkeypatch
):
    serve_official_archives(server.folder, torchvision_tree)
    monkeypatch.chdir(tmp_path)
    model = write_tiny_clip(tmp_path / "model")
    tasks = [{"name": "dtd"}, {"name": "eurosat"}]
    write_text(
        tmp_path / "my profiles/two.toml", tomli_w.dumps({"model": model, "benchmark": {"tasks": tasks}})
    )
    assert check_job("my profiles/two.toml", "benchmark.root=new data") == 2
    (hint,) = re.findall("picca-tui check .*", capsys.readouterr().err)
    _, _, profile, option, override, download = shlex.split(hint)
    assert (option, download) == ("--set", "--download")
    assert check_job(profile, override, download=True) == 0
    shutil.rmtree(tmp_path / "new data/eurosat")
    capsys.readouterr()
    assert check_job(profile, override, "benchmark.missing=skip") == 0
    assert "eurosat: not on disk, so skipped" in capsys.readouterr().out
    assert check_job(profile, override, "benchmark.missing=skip", download=True) == 0
    assert "skipped" not in capsys.readouterr().out and (tmp_path / "new data/eurosat").is_dir()


def test_the_machine_and_the_room_in_the_cache_are_reported(tmp_path, capsys):
    profile = write_tiny_profile(tmp_path)
    assert check_job(profile, "train.workers=3", "cache.disk_gb=0.0001") == 0
    out = capsys.readouterr().out
    assert "device: cpu, fp32\ndriver: " in out and "\nloaders: 3; " in out
    assert "cache: 1 MB for 60 images; " in out and "--set cache.disk_gb=1\n" in out


@pytest.mark.skipif(torch.cuda.device_count() > 7, reason="needs a device that is not there")
def test_a_device_that_is_not_there_fails_the_check_but_no_download(tmp_path, capsys):
    profile = write_tiny_profile(tmp_path)
    assert check_job(profile, "train.device=cuda:7") == 2
    assert "cuda:7" in capsys.readouterr().err
    assert check_job(profile, "train.device=cuda:7", download=True) == 0


@pytest.mark.parametrize("blocks", [0, 1, 2])
def test_the_room_for_an_image_is_what_the_model_caches(tmp_path, blocks):
    profile = load_profile(write_tiny_profile(tmp_path), [f"lora.blocks={blocks}"])
    assert cached_bytes(profile, Placement()) == build_model(profile, Placement()).image_bytes


def test_xtails_test_images_take_13_gb_on_a_gpu():
    each = cached_bytes(load_profile("xtail", ["lora.blocks=1"]), Placement(torch.device("cuda")))
    assert round(89_913 * each / 1e9, 1) == 13.5


def test_from_checks_the_new_tasks_and_says_which_old_ones_are_gone(tmp_path, capsys):
    parent = train(write_tiny_profile(tmp_path, ("low", "mid"), method={"name": "lora"}), "train.steps=1")
    shutil.rmtree(tmp_path / "data/low")
    own = write_class_folders(tmp_path / "own")
    child = write_text(tmp_path / "child.toml", '[[benchmark.tasks]]\nname = "own"\npath = "own"\n')
    options = {"parent": parent.name, "logs": str(tmp_path / "logs")}
    capsys.readouterr()
    assert check_job(child, **options) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "low is not scored" in out and "mid 3 done 18" in out and f"own 2 16 4 {own}" in out
    assert check_job(child, "lora.rank=2", **options) == 2
    assert "the run given by --from has 16" in capsys.readouterr().err


def serve_tar(server, *members):
    """A member is (name, type, content or the target of a link)."""
    with tarfile.open(server.folder / "set.tar.gz", "w:gz") as packed:
        for name, kind, content in members:
            member = tarfile.TarInfo(name)
            member.type, member.mode = kind, 0o4777
            member.size, member.linkname = (len(content), "") if kind == tarfile.REGTYPE else (0, content)
            packed.addfile(member, io.BytesIO(content.encode()))
    return f"{server.url}/set.tar.gz"


def test_an_archive_yields_its_files_and_links_without_their_permissions(server, tmp_path):
    url = serve_tar(
        server,
        ("./", tarfile.DIRTYPE, ""),
        ("b/first", tarfile.SYMTYPE, "soft"),
        ("b/soft", tarfile.SYMTYPE, "../a/file"),
        ("./a/file", tarfile.REGTYPE, "text"),
        ("b/hard", tarfile.LNKTYPE, "./a/file"),
        ("/rooted", tarfile.REGTYPE, "text"),
    )
    folder = fetch_remote(url, tmp_path, ignore_progress)
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if not path.is_dir()}
    assert files.keys() == {"a/file", "b/first", "b/soft", "b/hard", "rooted"}
    for file in files.values():
        assert file.read_text() == "text" and file.resolve().is_relative_to(folder)
        assert not file.stat().st_mode & 0o4022


@pytest.mark.parametrize(
    "members",
    [
        [("a/../../../../private/file", tarfile.REGTYPE, "new")],
        [("link", tarfile.SYMTYPE, "../../../private"), ("link/file", tarfile.REGTYPE, "new")],
        [("link", tarfile.SYMTYPE, "{private}/file")],
        [("link", tarfile.LNKTYPE, "{private}/file"), ("link", tarfile.REGTYPE, "new")],
        [("here", tarfile.SYMTYPE, "."), ("here/up", tarfile.SYMTYPE, "..")],
        [("one", tarfile.SYMTYPE, "two"), ("two", tarfile.SYMTYPE, "one")],
        [("pipe", tarfile.FIFOTYPE, "")],
    ],
)
def test_an_archive_cannot_reach_out_of_its_folder(server, tmp_path, members):
    private = write_text(tmp_path / "private/file", "old")
    url = serve_tar(
        server, *((name, kind, text.format(private=private.parent)) for name, kind, text in members)
    )
    with pytest.raises(InputError, match=r"set\.tar\.gz: cannot be unpacked"):
        fetch_remote(url, tmp_path, ignore_progress)
    assert private.read_text() == "old" and not list((tmp_path / "downloads").iterdir())


@pytest.mark.parametrize("protocol", ["mtil", "xtail", "incremental"])
def test_tasks_that_share_a_class_are_pointed_to_incremental(check, tmp_path, protocol):
    for name, classes in (("jan", ["cat", "sea_lion"]), ("feb", ["dog", "Sea Lion"])):
        write_class_folders(tmp_path / name, classes)
    code, out, _ = check(*({"name": name, "path": name} for name in ("jan", "feb")), protocol=protocol)
    pointed = "'sea lion' in jan and feb" in out and 'protocol = "incremental"' in out
    assert (code, pointed) == (0, protocol != "incremental")


@pytest.mark.parametrize("method", ["lada", "lora"])
def test_a_method_that_keeps_features_of_single_images_says_so(check, tmp_path, method):
    write_class_folders(tmp_path / "jan", ["cat", "dog"])
    code, out, _ = check({"name": "jan", "path": "jan"}, overrides=[f"method.name={method}"])
    assert (code, "features of single training images" in out) == (0, method == "lada")

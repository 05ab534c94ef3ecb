"""Downloads files and unpacks archives. A folder gets its name only once it is whole."""

import gzip
import hashlib
import http.client
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from picca_engine.errors import InputError, Progress
from picca_engine.settings.catalogue import Source

BLOCK = 1 << 20
TIMEOUT_SECONDS = 60
ARCHIVES = (".tar.gz", ".tgz", ".zip")


def fetch_source(source: Source, target: Path, progress: Progress) -> None:
    with staged(target) as staging:
        for url, md5 in source.files.items():
            file = staging / Path(urlsplit(url).path).name
            _fetch_file(url, md5, file, progress)
            if file.name.endswith(ARCHIVES):
                _unpack(file, progress)
        if source.nested:
            _unpack(staging / source.nested, progress)
        publish(staging / source.inner, target)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields an empty folder on `target`'s disk, and removes it afterwards."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=target.parent) as folder:
            # The temporary folder itself is closed to the other users of a shared root.
            (Path(folder) / "files").mkdir()
            yield Path(folder) / "files"
    except OSError as error:
        raise InputError(
            f"{target}: cannot be written ({error.strerror or error}); use a root with room and write access"
        ) from error


def publish(folder: Path, target: Path) -> None:
    """Moves a folder to `target`, and keeps whatever the user has there, such as a split file."""
    if not target.exists():
        folder.rename(target)
        return
    for child in folder.iterdir():
        if not (target / child.name).exists():
            child.rename(target / child.name)


def _fetch_file(url: str, md5: str | None, file: Path, progress: Progress) -> None:
    checksum = hashlib.md5(usedforsecurity=False)
    with file.open("wb") as stream:
        for block, size in _blocks(url):
            stream.write(block)
            checksum.update(block)
            progress(f"Downloading {file.name}", stream.tell(), size)
    if md5 is not None and checksum.hexdigest() != md5:
        raise InputError(
            f"{url}: its MD5 is {checksum.hexdigest()}, not {md5}; try again, or fetch it by hand"
        )


def _blocks(url: str) -> Iterator[tuple[bytes, int]]:
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            size = response.length or 0
            while block := response.read(BLOCK):
                yield block, size
            if response.length:
                raise OSError(f"it ended {response.length:,} bytes early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"{url}: the download failed ({error}); try again, or fetch it by hand") from error


def _unpack(archive: Path, progress: Progress) -> None:
    what = f"Unpacking {archive.name}"
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                for done, name in enumerate(names := zipped.namelist()):
                    progress(what, done, len(names))
                    zipped.extract(name, archive.parent)
        else:
            size = archive.stat().st_size
            with archive.open("rb") as stream, tarfile.open(fileobj=stream) as packed:
                _untar(packed, archive.parent, lambda: progress(what, stream.tell(), size))
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, KeyError) as error:
        raise InputError(f"{archive.name}: cannot be unpacked ({error}); fetch it by hand") from error
    archive.unlink()


def _untar(packed: tarfile.TarFile, folder: Path, advance: Callable[[], None]) -> None:
    for member in packed:
        advance()
        if not member.issym():
            packed.extract(member, folder, filter="data")
    # Links come last and may only name files, as links to folders get round the filter before Python 3.11.13.
    links = [member for member in packed if member.issym()]
    for link in links:
        packed.extract(link, folder, filter="data")
        if (folder / link.name).is_dir():
            raise tarfile.TarError(f"the link {link.name!r} names a folder")
    if broken := [link.name for link in links if not (folder / link.name).is_file()]:
        raise tarfile.TarError(f"the link {broken[0]!r} names no file in it")

"""Paths that are not on disk: `hf:OWNER/NAME[:CONFIG]` and web addresses. Each is fetched once."""

import os
import re
from pathlib import Path

from picca_engine.data.download import fetch_source, publish, staged
from picca_engine.data.readers import hub, shards
from picca_engine.errors import InputError, Progress
from picca_engine.settings.catalogue import Source
from picca_engine.settings.presence import download_folders, fetched_copy


def fetch_remote(path: str, root: Path | None, progress: Progress) -> Path:
    """Returns a remote path's copy on disk: under the root if that can be written, else in the cache."""
    if copy := fetched_copy(path, root):
        return copy
    target = download_folders(path, root if root and os.access(root, os.W_OK) else None)[0]
    if path.startswith("hf:"):
        _fetch_from_hub(path, target, progress)
    elif path.startswith(("http://", "https://")):
        urls = shards.expand(path) if "{" in path else [path]
        fetch_source(Source("", dict.fromkeys(urls)), target, progress)
    else:
        raise InputError(f"{path}: only hf:, http:// and https:// can be fetched; copy it to a folder")
    return target


def _fetch_from_hub(path: str, target: Path, progress: Progress) -> None:
    repository, _, config = re.sub("^hf:(//)?(datasets/)?", "", path).partition(":")
    datasets = hub.library()
    progress(f"Downloading {repository}", 0, 0)
    with staged(target) as staging:
        datasets.enable_progress_bars()
        try:
            loaded = datasets.load_dataset(repository, config or None, cache_dir=str(staging / "cache"))
            loaded.save_to_disk(str(staging / "saved"))
        except Exception as error:  # The library raises many kinds, from several HTTP clients.
            raise InputError(
                f"{path}: the download failed ({error}); check the name and the connection, "
                "or save the dataset elsewhere with save_to_disk and set path to that folder"
            ) from error
        finally:
            datasets.disable_progress_bars()
        publish(staging / "saved", target)

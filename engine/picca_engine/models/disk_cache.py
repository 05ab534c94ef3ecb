"""Tensors that are dear to make and the same in every run, kept in one size-capped folder."""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from picca_engine.contract.cache_folder import SUFFIX, cache_folder, entries
from picca_engine.contract.settings import CacheSettings
from picca_engine.contract.stored import FORMAT, write_atomically

Key = Sequence[str]
Tensors = dict[str, Tensor]


class DiskCache:
    """Never a cause of failure: what cannot be read or written is made again."""

    def __init__(self, settings: CacheSettings) -> None:
        self.settings = settings
        self._opened = time.time()
        self._room = 0.0

    def has(self, key: Key) -> bool:
        with suppress(OSError):
            return self.settings.enabled and self._path(key).exists()
        return False

    def get(self, key: Key) -> Tensors | None:
        """Mapped from the file, to spare a copy: whoever keeps them copies them."""
        if not self.settings.enabled:
            return None
        path, tensors = self._path(key), None
        # torch reports a file that it cannot map, such as one just evicted, as a RuntimeError.
        with suppress(OSError, RuntimeError):
            try:
                tensors = safetensors.torch.load_file(path)
            except SafetensorError:
                path.unlink()
            else:
                os.utime(path)
        return tensors

    def put(self, key: Key, tensors: Tensors) -> None:
        if self.settings.enabled:
            packed = {name: tensor.contiguous() for name, tensor in tensors.items()}
            with suppress(OSError):
                self._store(self._path(key), safetensors.torch.save(packed, {"format": str(FORMAT)}))

    def remember(self, key: Key, make: Callable[[], Tensors]) -> Tensors:
        """On the CPU if they were found, else wherever `make` put them."""
        if (found := self.get(key)) is not None:
            return {name: tensor.clone() for name, tensor in found.items()}
        self.put(key, made := make())
        return made

    def _path(self, key: Key) -> Path:
        text = "\0".join((str(FORMAT), *key)).encode(errors="surrogateescape")
        return cache_folder() / f"{hashlib.sha256(text).hexdigest()[:32]}{SUFFIX}"

    def _store(self, path: Path, content: bytes) -> None:
        if self._room < len(content):
            self._room = self._make_room(len(content))
        if self._room >= len(content):
            # Other users have no business reading these images.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, content, durable=False)
            self._room -= len(content)

    def _make_room(self, needed: int) -> float:
        """Drop the least recently used, but nothing that this run uses: it reads them in a cycle."""
        found = sorted(
            (status.st_mtime, status.st_size, path) for path in entries() for status in [path.stat()]
        )
        cap = self.settings.disk_gb * 1e9
        room = cap - sum(size for _, size, _ in found)
        for used, size, path in found:
            if room >= needed or used >= self._opened - 1:
                break
            path.unlink(missing_ok=True)
            room += size
        # Other runs fill the folder too, so look again before long.
        return min(room, max(needed, cap / 50))

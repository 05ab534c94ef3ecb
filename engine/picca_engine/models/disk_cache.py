"""Tensors that are dear to make and the same in every run, kept in one size-capped folder."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from picca_engine.host.cache_folder import (
    ALIGNMENT,
    COPIES,
    Bytes,
    Key,
    drop,
    entries,
    entry_path,
    open_cache,
    read_entry,
    write_entry,
)
from picca_engine.settings.profile import CacheSettings

Tensors = dict[str, Tensor]
MOST_UNWRITTEN_BYTES = 2**29
PATIENCE_SECONDS = 2.0


class DiskCache:
    """Never a cause of failure: what is damaged, or cannot be read or written, is made again."""

    def __init__(self, settings: CacheSettings, while_waiting: Callable[[], None] = lambda: None) -> None:
        """`while_waiting` is called now and then while the disk keeps the caller waiting. It may raise."""
        self.settings, self._while_waiting = settings, while_waiting
        self._opened = time.time()
        self._room = 0.0
        self._writer = ThreadPoolExecutor(1, "cache writer")
        self._unwritten: deque[tuple[Future[None], int]] = deque()
        open_cache()

    def has(self, key: Key) -> bool:
        """Only `get` tells whether it is sound."""
        with suppress(OSError):
            return self.settings.enabled and entry_path(key).exists()
        return False

    def get(self, key: Key) -> Tensors | None:
        """Mapped from the file, to spare a copy: whoever keeps them copies them."""
        if not self.settings.enabled or (entry := read_entry(entry_path(key))) is None:
            return None
        payload = torch.frombuffer(entry.payload, dtype=torch.uint8)
        return {
            name: payload[start:end].view(getattr(torch, dtype)).view(shape)
            for name, (dtype, shape, start, end) in entry.about.items()
        }

    def put(self, key: Key, tensors: Tensors, origins: Sequence[str]) -> None:
        """Written in the background, and kept while the user's files that they were made from are."""
        if not self.settings.enabled:
            return
        size = sum(tensor.nbytes for tensor in tensors.values())
        self.flush(down_to=max(0, MOST_UNWRITTEN_BYTES - size))
        copies = {
            name: tensor.detach().to("cpu", copy=True, non_blocking=tensor.is_cuda)
            for name, tensor in tensors.items()
        }
        copied = None
        if any(tensor.is_cuda for tensor in tensors.values()):
            copied = torch.cuda.Event()
            copied.record()
        writing = self._writer.submit(self._store, entry_path(key), copies, origins, copied)
        self._unwritten.append((writing, size))

    def flush(self, down_to: int = 0) -> None:
        """Wait until at most so many bytes are yet to be written."""
        while sum(size for _, size in self._unwritten) > down_to:
            while wait([self._unwritten[0][0]], PATIENCE_SECONDS).not_done:
                self._while_waiting()
            self._unwritten.popleft()[0].result()

    def remember(self, key: Key, make: Callable[[], Tensors]) -> Tensors:
        """On the CPU if they were found, else wherever `make` put them.

        Not for anything made from the user's data, as the entry would outlive that.
        """
        if (found := self.get(key)) is not None:
            return {name: tensor.clone() for name, tensor in found.items()}
        self.put(key, made := make(), origins=())
        self.flush()
        return made

    def _store(
        self, path: Path, tensors: Tensors, origins: Sequence[str], copied: "torch.cuda.Event | None"
    ) -> None:
        if copied is not None:
            copied.synchronize()
        # Not safetensors, which would copy every byte while it keeps Python's lock from the main thread.
        payload: list[Bytes] = []
        layout, size = {}, 0
        for name, tensor in tensors.items():
            dtype, end = str(tensor.dtype).removeprefix("torch."), size + tensor.nbytes
            layout[name] = (dtype, tensor.shape, size, end)
            padding = bytes(-end % ALIGNMENT)
            payload += [tensor.contiguous().view(-1).view(torch.uint8).numpy().data, padding]
            size = end + len(padding)
        with suppress(OSError):
            if self._room < size:
                self._room = self._make_room(size)
            if self._room >= size:
                self._room -= write_entry(path, origins, payload, layout)

    def _make_room(self, needed: int) -> float:
        """Drop the least recently used, but nothing that this run uses: it reads them in a cycle."""
        found = []
        for path in entries():
            with suppress(FileNotFoundError):
                if path.suffix != COPIES:
                    found.append(((status := path.stat()).st_mtime, status.st_size, path))
        cap = self.settings.disk_gb * 1e9
        room = cap - sum(size for _, size, _ in found)
        for used, _, path in sorted(found):
            if room >= needed or used >= self._opened - 1:
                break
            room += sum(drop([path]).sizes)
        # Other runs fill the folder too, so look again before long.
        return min(room, max(needed, cap / 50))

"""Tensors that are dear to make and the same in every run, kept in one size-capped folder."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from picca_engine.host import cache_folder
from picca_engine.host.cache_folder import ALIGNMENT, COPIES, Bytes, Key, entry_path, read_entry, write_entry
from picca_engine.settings.profile import CacheSettings

Tensors = dict[str, Tensor]
MOST_UNWRITTEN_BYTES = 2**29
PATIENCE_SECONDS = 2.0


class DiskCache:
    """A cache that never fails: what is damaged, or cannot be read or written, is made again."""

    def __init__(self, settings: CacheSettings, while_waiting: Callable[[], None] = lambda: None) -> None:
        """Opens the cache. `while_waiting` is called now and then while the disk is slow, and may raise."""
        self.settings = settings
        self._while_waiting = while_waiting
        self._opened = time.time()
        self._room = 0.0
        self._writer = ThreadPoolExecutor(1, "cache writer")
        self._unwritten: deque[tuple[Future[None], int]] = deque()
        cache_folder.open_cache()

    def has(self, key: Key) -> bool:
        """Tells whether an entry exists. Only `get` tells whether it is sound."""
        with suppress(OSError):
            return self.settings.enabled and entry_path(key).exists()
        return False

    def get(self, key: Key) -> Tensors | None:
        """Maps an entry's tensors from its file, to spare a copy. Whoever keeps them copies them."""
        if not self.settings.enabled or (entry := read_entry(entry_path(key))) is None:
            return None
        payload = torch.frombuffer(entry.payload, dtype=torch.uint8)
        return {
            name: payload[start:end].view(getattr(torch, dtype)).view(shape)
            for name, (dtype, shape, start, end) in entry.about.items()
        }

    def put(self, key: Key, tensors: Tensors, origins: Sequence[str]) -> None:
        """Writes an entry in the background. It is kept as long as `origins`, the user's files, are."""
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
        """Waits until at most so many bytes are yet to be written."""
        while sum(size for _, size in self._unwritten) > down_to:
            while wait([self._unwritten[0][0]], PATIENCE_SECONDS).not_done:
                self._while_waiting()
            self._unwritten.popleft()[0].result()

    def remember(self, key: Key, make: Callable[[], Tensors]) -> Tensors:
        """Returns an entry's tensors on the CPU, or else makes and stores them, wherever `make` puts them.

        It is not for anything made from the user's data, as the entry would outlive that.
        """
        if (stored := self.get(key)) is not None:
            return {name: tensor.clone() for name, tensor in stored.items()}
        self.put(key, made := make(), origins=())
        self.flush()
        return made

    def _store(
        self, path: Path, tensors: Tensors, origins: Sequence[str], copied: "torch.cuda.Event | None"
    ) -> None:
        if copied is not None:
            copied.synchronize()
        # safetensors would copy every byte while it keeps Python's lock from the main thread.
        payload: list[Bytes] = []
        layout = {}
        size = 0
        for name, tensor in tensors.items():
            end = size + tensor.nbytes
            layout[name] = (str(tensor.dtype).removeprefix("torch."), tensor.shape, size, end)
            padding = bytes(-end % ALIGNMENT)
            payload += [tensor.contiguous().view(-1).view(torch.uint8).numpy().data, padding]
            size = end + len(padding)
        with suppress(OSError):
            if self._room < size:
                self._room = self._make_room(size)
            if self._room >= size:
                self._room -= write_entry(path, origins, payload, layout)

    def _make_room(self, needed: int) -> float:
        """Drops the least recently used entries, but none of this run's, as it reads them in a cycle."""
        files = []
        for path in cache_folder.entries():
            with suppress(FileNotFoundError):
                if path.suffix != COPIES:
                    files.append(((status := path.stat()).st_mtime, status.st_size, path))
        cap = self.settings.disk_gb * 1e9
        room = cap - sum(size for _, size, _ in files)
        for used, _, path in sorted(files):
            if room >= needed or used >= self._opened - 1:
                break
            room += sum(cache_folder.drop([path]).sizes)
        # Other runs fill the folder too, so look again before long.
        return min(room, max(needed, cap / 50))

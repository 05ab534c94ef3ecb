"""Processes that decode images into memory which they share with the engine.

torch's DataLoader hands batches over through /dev/shm, of which Docker gives 64 MB, and hangs when that is
full. An anonymous mapping has no such limit. Threads would take Python's lock from the steps that feed a GPU.
"""

import atexit
import math
import mmap
import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain, cycle, islice
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from picca_engine.data.tasks import ImageSource
from picca_engine.errors import PiccaError
from picca_engine.models.encoder import Resizer

# Only a fork inherits an anonymous mapping, but macOS's frameworks do not survive one.
FORKS = sys.platform == "linux"
# A batch is shared out among the loaders, in pieces that are worth a message.
SMALLEST_PIECE = 16
BATCHES_AHEAD = 3
PATIENCE_SECONDS = 2.0
Order = Sequence[tuple[int, int | None]]
"""One batch: each image's index, and the seed of its augmentation if it has one."""


class DataFault(PiccaError):
    """An image that was readable when the run was checked can no longer be read."""


class Decoder(NamedTuple):
    sources: Sequence[ImageSource]
    resizer: Resizer

    def shape(self, images: int) -> tuple[int, ...]:
        return (images, 3, *self.resizer.size)

    def fill(self, pixels: Tensor, order: Order) -> Tensor:
        for row, (index, augment_seed) in enumerate(order):
            source = self.sources[index]
            try:
                pixels[row] = self.resizer(source.open(), augment_seed)
            except OSError as error:
                raise DataFault(f"{source.name} can no longer be read ({error}); put it back") from None
        return pixels


def load(
    decoder: Decoder,
    orders: Iterable[Order],
    most_loaders: int,
    batches: int,
    while_waiting: Callable[[], None],
) -> Iterator[Tensor]:
    """Yields each order's pixels, which last until the next are taken. No order is longer than the first.

    `while_waiting` is called now and then while a loader keeps the caller waiting. It may raise.
    """
    orders = iter(orders)
    if not most_loaders or not batches:
        for order in orders:
            yield decoder.fill(torch.empty(decoder.shape(len(order)), dtype=torch.uint8), order)
        return
    first = next(orders)
    orders = chain([first], orders)
    size = len(first)
    piece = max(SMALLEST_PIECE, math.ceil(size / most_loaders))
    pieces = math.ceil(size / piece)
    count = min(most_loaders, pieces * batches)
    # Each loader needs a piece to go on with while the caller holds a batch.
    slots = min(batches, 1 + max(BATCHES_AHEAD, math.ceil(2 * count / pieces)))
    with closing(_Loaders(decoder, slots * size, while_waiting)) as loaders:
        loaders.start(count)
        starts = cycle(range(0, slots * size, size))
        pending: deque[tuple[slice, list[_Loader]]] = deque()
        for left in reversed(range(batches)):
            pending += [
                loaders.ask(order, next(starts), piece) for order in islice(orders, slots - len(pending))
            ]
            rows, working = pending.popleft()
            for loader in working:
                loaders.wait_for(loader)
            if not left:
                # The caller need not come back for more.
                loaders.close()
            yield loaders.pixels[rows]


class _Loader(NamedTuple):
    process: Any
    pipe: Connection


class _Loaders:
    def __init__(self, decoder: Decoder, images: int, while_waiting: Callable[[], None]) -> None:
        self.decoder, self.while_waiting = decoder, while_waiting
        self.context: Any = multiprocessing.get_context("fork" if FORKS else "spawn")
        size = math.prod(decoder.shape(images))
        self.memory = mmap.mmap(-1, size) if FORKS else self.context.RawArray("B", size)
        self.pixels = _as_pixels(self.memory, decoder)
        self.loaders: deque[_Loader] = deque()
        self.owner = os.getpid()

    def start(self, count: int) -> None:
        # At exit, multiprocessing would send them SIGTERM, and wait for ever.
        atexit.register(self.close)
        for _ in range(count):
            engines_end, loaders_end = self.context.Pipe()
            inherited = [engines_end, *(loader.pipe for loader in self.loaders)] if FORKS else []
            arguments = (self.decoder, self.memory, loaders_end, inherited)
            process = self.context.Process(target=_serve, args=arguments, daemon=True)
            with loaders_end:
                process.start()
            self.loaders.append(_Loader(process, engines_end))

    def ask(self, order: Order, start: int, piece: int) -> tuple[slice, list[_Loader]]:
        """Shares out an order. Returns the rows that will hold its pixels, and the loader of each piece."""
        working = []
        for done in range(0, len(order), piece):
            self.loaders.rotate()
            working.append(loader := self.loaders[0])
            with _naming_a_death(loader):
                loader.pipe.send((start + done, order[done : done + piece]))
        return slice(start, start + len(order)), working

    def wait_for(self, loader: _Loader) -> None:
        """Waits until a loader has done its oldest piece."""
        while not loader.pipe.poll(PATIENCE_SECONDS):
            self.while_waiting()
        with _naming_a_death(loader):
            problems = loader.pipe.recv()
        if problems:
            raise DataFault(*problems)

    def close(self) -> None:
        # A later fork may collect its copy of this.
        if os.getpid() != self.owner:
            return
        atexit.unregister(self.close)
        for process, pipe in self.loaders:
            process.kill()
            pipe.close()
        # The wait has an end, as a loader may be stuck on a network file system.
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.loaders:
            self.loaders.pop().process.join(max(0, deadline - time.monotonic()))


@contextmanager
def _naming_a_death(loader: _Loader) -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        loader.process.join(PATIENCE_SECONDS)
        raise PiccaError(
            f"an image loader process died (exit code {loader.process.exitcode}). A lack of memory does "
            "that, and the run's log names any other cause; resume, with fewer loaders if it recurs: "
            "--set train.workers=2"
        ) from None


def _as_pixels(memory: Any, decoder: Decoder) -> Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8).view(decoder.shape(-1))


def _serve(decoder: Decoder, memory: Any, pipe: Connection, inherited: list[Connection]) -> None:
    # Slurm and Ctrl-C signal every process, and the engine needs its loaders until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    # Else no pipe would end when the engine dies.
    for engines_end in inherited:
        engines_end.close()
    torch.set_num_threads(1)
    pixels = _as_pixels(memory, decoder)
    with suppress(EOFError, ConnectionError):
        while True:
            start, order = pipe.recv()
            try:
                decoder.fill(pixels[start:], order)
            except DataFault as fault:
                pipe.send(fault.problems)
            else:
                pipe.send(None)

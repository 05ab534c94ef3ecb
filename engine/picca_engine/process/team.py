"""How the ranks of a run find each other, and how each learns at once that another is gone."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from picca_engine.errors import PiccaError

if TYPE_CHECKING:
    from picca_engine.devices.placement import World

# One rank may wait while another downloads or reads. A death needs no timeout to be noticed.
PATIENCE = timedelta(hours=6)
FOR_EVER = timedelta(days=365)
MESSAGE_BYTES = 4096
LAST_WORDS_SECONDS = 1.0
GRACE_SECONDS = 10.0


def death_of(rank: int) -> str:
    return (
        f"rank {rank} died without a message, as a process does that is killed or runs out of memory. "
        "The other ranks were ended; resume goes on from the last checkpoint"
    )


@dataclass
class Team:
    """The ranks of a run. Beside the collectives, a line stays open between the leader and each follower.

    A collective on a GPU would wait for a dead rank until its timeout; the line breaks at once.
    """

    rank: int
    size: int
    local_rank: int
    local_size: int
    joined: bool = False
    _line: Any = None
    _loss: str = ""
    _lost: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def from_environment(cls) -> Self:
        """Reads the variables that torchrun sets."""
        rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        return cls(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)))

    @property
    def world(self) -> "World":
        from picca_engine.devices.placement import World

        return World(self.rank, self.size, self.local_rank, self.local_size)

    def join(self) -> None:
        """Connects the ranks, and returns when every one has called it."""
        import torch
        import torch.distributed as dist

        if not self.joined:
            # Tensors on the host go by gloo, so a decision between two steps never waits for a GPU.
            has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
            dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=PATIENCE)
            self._line = dist.new_group(backend="gloo", timeout=FOR_EVER)
            self.joined = True
            # A leader with nothing to do would else leave while a follower is still connecting to it.
            if self.rank:
                dist.send(torch.zeros(1), 0, self._line)
            else:
                for rank in range(1, self.size):
                    dist.recv(torch.zeros(1), rank, self._line)

    def watch_followers(self, give_up: Callable[[str], None]) -> None:
        """Calls `give_up` with the cause, from a thread, if this process outlives a follower for long."""

        def watch(rank: int) -> None:
            message = self._listen(rank)
            self._loss = self._loss or (f"rank {rank}: {message}" if message else death_of(rank))
            self._lost.set()
            time.sleep(GRACE_SECONDS)
            give_up(self._loss)

        for rank in range(1, self.size):
            threading.Thread(target=watch, args=[rank], daemon=True).start()

    @contextmanager
    def naming_losses(self) -> Iterator[None]:
        """Reports a rank's death in place of the broken collective or the SIGTERM that follows from it."""
        try:
            yield
        except PiccaError:
            raise
        except BaseException:
            if self._lost.wait(LAST_WORDS_SECONDS):
                raise PiccaError(self._loss) from None
            raise

    def wait_for_the_leaders_end(self) -> None:
        self._listen(0)

    def tell_the_leader(self, fault: str) -> None:
        import torch
        import torch.distributed as dist

        message = bytearray(fault.encode(errors="replace")[:MESSAGE_BYTES].ljust(MESSAGE_BYTES))
        with suppress(RuntimeError):
            dist.send(torch.frombuffer(message, dtype=torch.uint8), 0, self._line)

    def _listen(self, rank: int) -> str:
        """Blocks until the rank sends its last words, or is gone."""
        import torch
        import torch.distributed as dist

        message = torch.zeros(MESSAGE_BYTES, dtype=torch.uint8)
        try:
            dist.recv(message, rank, self._line)
        except RuntimeError:
            return ""
        return message.numpy().tobytes().decode(errors="ignore").strip()

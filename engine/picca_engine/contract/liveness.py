"""Whether an engine has a run: by its lock on the same host, by its heartbeat from another."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from picca_engine.errors import InputError, PiccaError
from picca_engine.stored import NewerFormatError, read_json, write_json

HEARTBEAT_SECONDS = 1.0
# Long enough for a network file system's attribute cache and a little clock skew.
SILENCE_SECONDS = 90.0
FADING_SECONDS = 10.0
# How long a claim waits for an engine's last processes, and for those who share the lock.
DYING_SECONDS, SHARING_SECONDS = 0.2, 10.0


class Liveness:
    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.lock_file = run_dir / "engine.lock"
        self.heartbeat_file = run_dir / "heartbeat.json"

    def beat(self) -> None:
        write_json(self.heartbeat_file, {"host": socket.gethostname(), "time": time.time()}, durable=False)

    def stop_beating(self) -> None:
        self.heartbeat_file.unlink(missing_ok=True)

    def last_beat(self) -> tuple[str, float] | None:
        """Returns the last heartbeat's host, and how many seconds ago it came."""
        try:
            beat = read_json(self.heartbeat_file)
            return str(beat["host"]), time.time() - float(beat["time"])
        except NewerFormatError:
            raise
        except (InputError, KeyError, TypeError, ValueError):
            return None

    def other_host(self) -> str | None:
        """Returns the name of another host whose engine has this run."""
        beat = self.last_beat()
        return beat[0] if beat and beat[0] != socket.gethostname() and beat[1] < SILENCE_SECONDS else None

    def is_fading(self) -> bool:
        """Whether all that holds the run is another host's heartbeat, which has stopped of late."""
        beat = self.last_beat()
        return bool(beat and beat[1] > FADING_SECONDS and self.other_host() and not self.is_locked())

    def is_alive(self) -> bool:
        """Whether an engine has the run. It takes read permission only."""
        return self.is_locked() or self.other_host() is not None

    def is_locked(self) -> bool:
        try:
            with self.lock_file.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            pass
        return False

    def refuse_if_alive(self) -> None:
        if self.is_alive():
            raise self._taken()

    def claim(self) -> int:
        """Takes the run, and returns the descriptor that holds it.

        A launcher hands the descriptor to the engine, so the run is never unheld in between.
        """
        try:
            descriptor = os.open(self.lock_file, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(
                f"{self.lock_file}: cannot be opened: {error.strerror}; work on your own copy of the run"
            ) from None
        try:
            self._take(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps engines out while the folder is changed."""
        descriptor = self.claim()
        try:
            yield
        finally:
            self.stop_beating()
            os.close(descriptor)

    @contextmanager
    def held_as_ended(self) -> Iterator[None]:
        """Keeps engines out of a run whose engine has died, while nobody takes the run for a live one."""
        with self.lock_file.open("rb") as lock:
            if not self._lock(lock.fileno(), fcntl.LOCK_SH) or self.other_host():
                raise self._taken()
            try:
                yield
            finally:
                self.stop_beating()

    def _take(self, descriptor: int) -> None:
        try:
            locked = self._lock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            raise InputError(
                f"{self.lock_file}: cannot be locked: {error.strerror}; use --logs DIR on a file system "
                "that supports flock"
            ) from None
        if not locked or self.other_host():
            raise self._taken()
        try:
            self.beat()
        except OSError as error:
            raise PiccaError(
                f"{self.run_dir}: cannot be written: {error.strerror}; make room and retry"
            ) from None

    def _taken(self) -> InputError:
        host = self.other_host()
        lapse = f". If that host is down, the run is free {SILENCE_SECONDS:.0f} s after its last heartbeat"
        return InputError(
            f"{self.run_dir}: an engine on {host or 'this host'} is running it; "
            f"watch it with `picca-tui attach`, or end it with `picca-tui stop`{lapse if host else ''}"
        )

    def _lock(self, descriptor: int, kind: int) -> bool:
        """Tries for the lock. It waits longer for those who share it, as a viewer soon lets go."""
        start = time.monotonic()
        while True:
            try:
                fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() - start > (DYING_SECONDS if self.is_locked() else SHARING_SECONDS):
                    return False
                time.sleep(0.02)
            else:
                return True

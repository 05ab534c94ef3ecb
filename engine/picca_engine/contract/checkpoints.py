"""A run's checkpoints: safetensors files, each vouched for by a JSON file that is written last.

    task-002-step-000060.json          where the run stood, and the SHA-256 of the two files below
    task-002-step-000060.safetensors   adapters and running state; the optimiser until the last step
    carried-002.safetensors            what changes only at task ends, as of two finished tasks

Only their owner can read these files, as they hold sums over the data.
Randomness and the data's order are functions of the seed and the position, so the position is their state.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from picca_engine import migration
from picca_engine.errors import InputError, PiccaError
from picca_engine.stored import (
    RESTORE,
    TASK_RECORD,
    DamageError,
    NewerFormatError,
    read_json,
    run_id_of,
    sha256,
    sync,
    unreadable,
    verify_file,
    write_atomically,
    write_json,
)


class Position(NamedTuple):
    task: int
    """How many tasks are finished and scored."""
    task_step: int

    @property
    def stem(self) -> str:
        return f"task-{self.task:03d}-step-{self.task_step:06d}"


@dataclass(frozen=True)
class Checkpoint:
    record: Path
    position: Position
    hashes: dict[str, str]

    @classmethod
    def read(cls, record: Path) -> "Checkpoint":
        content = read_json(record, run_id=run_id_of(record.parent.parent))
        try:
            checkpoint = cls(record, Position(content["task"], content["task_step"]), dict(content["sha256"]))
            if checkpoint.position.stem == record.stem:
                return checkpoint
        except (KeyError, TypeError, ValueError):
            pass
        raise DamageError.of(record, "it is not this checkpoint's record")

    @property
    def state_file(self) -> Path:
        return self.record.with_suffix(".safetensors")

    @property
    def carried_file(self) -> Path:
        return _carried_file(self.record.parent, self.position)

    def verify(self) -> None:
        for file in (self.state_file, self.carried_file):
            verify_file(file, self.hashes.get(file.name))


class Checkpoints:
    def __init__(self, folder: Path, keep: int = 2) -> None:
        self.folder, self.keep = folder, keep
        self.latest: Checkpoint | None = None
        self._damaged: list[Path] = []
        require_readable(folder)

    def records(self) -> list[Path]:
        """Returns the checkpoints' JSON files, newest first."""
        return sorted(self.folder.glob("task-*-step-*[0-9].json"), key=_numbers, reverse=True)

    def open_newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """Returns the newest whole checkpoint. Damaged ones stay restorable until the next is written."""
        for record in self.records():
            try:
                checkpoint = Checkpoint.read(record)
                checkpoint.verify()
            except NewerFormatError:
                raise
            except InputError as error:
                cause = error.__cause__
                if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
                    # It may well be whole, and going back would write over it.
                    raise PiccaError(
                        f"{cause.filename or record}: cannot be read ({cause.strerror}); put that right "
                        f"and resume, or delete {record.name} to go back to what was saved before it"
                    ) from None
                finding = error.problems[0].removesuffix(f"; {RESTORE}")
                warn(f"{finding}; going back to what was saved before it")
                self._damaged.append(record)
            else:
                self.latest = checkpoint
                return checkpoint
        return None

    def final(self, tasks: int) -> Checkpoint:
        """Returns the last checkpoint of a finished run, and changes nothing in the folder."""
        checkpoint = Checkpoint.read(self.folder / f"{Position(tasks, 0).stem}.json")
        checkpoint.verify()
        return checkpoint

    def write(self, position: Position, state: bytes, carried: Callable[[], bytes]) -> None:
        record, carried_file = self.folder / f"{position.stem}.json", _carried_file(self.folder, position)
        run_id = run_id_of(self.folder.parent)
        self.folder.mkdir(0o700, exist_ok=True)
        migration.make_private(self.folder)
        while self._damaged:
            damaged = self._damaged.pop()
            damaged.replace(damaged.with_suffix(".damaged"))
        hashes = {}
        if self.latest is not None and self.latest.position.task == position.task:
            hashes[carried_file.name] = self.latest.hashes[carried_file.name]
        else:
            hashes |= _store(carried_file, carried())
        hashes |= _store(record.with_suffix(".safetensors"), state)
        sync(self.folder)
        write_json(record, {**position._asdict(), "sha256": hashes}, run_id=run_id, private=True)
        sync(self.folder)
        self.latest = Checkpoint(record, position, hashes)
        self._prune()

    def _prune(self) -> None:
        records = self.records()
        # A task's checkpoints share one carried file, so an earlier task's last stays in case it is damaged.
        # That one holds no optimiser. A finished task's other checkpoints tell of its last batches.
        present = [record for record in records if _numbers(record)[0] == _numbers(records[0])[0]]
        kept = {*present[: self.keep], *records[len(present) :][:1]}
        needed = {record.with_suffix(".safetensors") for record in kept}
        needed |= {_carried_file(self.folder, Position(*_numbers(record))) for record in kept}
        patterns = ("task-*-step-*.safetensors", "carried-*.safetensors", ".*.partial")
        for file in [*records, *(file for pattern in patterns for file in self.folder.glob(pattern))]:
            if file not in kept and file not in needed:
                file.unlink(missing_ok=True)


def require_readable(checkpoints: Path) -> None:
    """Raises if the checkpoints folder cannot be read, as a colleague's run would else seem to have none."""
    try:
        os.scandir(checkpoints).close()
    except PermissionError as error:
        raise unreadable(checkpoints, error) from None
    except FileNotFoundError:
        pass


def task_folder(checkpoints: Path, finished: int) -> Path:
    """Returns the folder of the adapter, certificate and head after that many tasks. It is never pruned."""
    return checkpoints / f"after-task-{finished:03d}"


def write_task_files(folder: Path, files: dict[str, bytes]) -> None:
    """Fills a `task_folder`. The record that vouches for its files comes last."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    hashes: dict[str, str] = {}
    for name, content in files.items():
        hashes |= _store(folder / name, content)
    sync(folder)
    record = {"folder": folder.name, "sha256": hashes}
    write_json(folder / TASK_RECORD, record, run_id=run_id_of(folder.parent.parent), private=True)
    sync(folder)


def _carried_file(folder: Path, position: Position) -> Path:
    return folder / f"carried-{position.task:03d}.safetensors"


def _numbers(record: Path) -> list[int]:
    return [int(part) for part in record.stem.split("-") if part.isdecimal()]


def _store(file: Path, content: bytes) -> dict[str, str]:
    write_atomically(file, content, private=True)
    return {file.name: sha256(content)}

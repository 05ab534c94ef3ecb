"""The folder that an export goes to: never written over, and never left with half a model."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from picca_engine.contract.errors import InputError, PiccaError

STAGING = ".exporting-"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Files written to the yielded folder move into `folder` once all are whole."""
    made = not os.path.lexists(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # What a killed export left behind is no reason to refuse.
        if present := sorted(path.name for path in folder.iterdir() if not path.name.startswith(STAGING)):
            raise InputError(
                f"{folder}: it holds {present[0]}, and nothing is written over; use a new folder"
            )
        staging = Path(tempfile.mkdtemp(prefix=STAGING, dir=folder))
    except OSError as error:
        raise InputError(f"{folder}: cannot be written to: {error.strerror}; use a new folder") from None
    try:
        yield staging
        _publish(staging, folder)
    except (OSError, SafetensorError) as error:
        raise PiccaError(f"{folder}: cannot be written ({error}); make room and export again") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if made:
            with suppress(OSError):
                folder.rmdir()


def _publish(staging: Path, folder: Path) -> None:
    # safetensors makes files that only their owner can read, and a server seldom runs as that user.
    mode = (staging / "README.md").stat().st_mode
    for file in staging.rglob("*.safetensors"):
        file.chmod(mode)
    for path in list(staging.iterdir()):
        path.rename(folder / path.name)

"""Tells a path's layout, and reads it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from picca_engine.contract.errors import InputError
from picca_engine.data.dataset import Dataset, Request
from picca_engine.data.files import read_json
from picca_engine.data.readers import arrays, class_folders, coop

Reader = Callable[[Path, Request], Dataset | None]

# The more a layout demands of a folder, the earlier it stands.
FOLDER_READERS: tuple[Reader, ...] = (
    coop.read,
    arrays.read_mnist,
    arrays.read_cifar100,
    class_folders.read,
    class_folders.read_bare,
)


def read_path(path: Path, request: Request) -> Dataset:
    with explained(path):
        if path.is_dir():
            dataset = next(filter(None, (read(path, request) for read in FOLDER_READERS)), None)
        else:
            dataset = coop.parse(path, read_json(path), request)
    if dataset is None:
        raise InputError(f"{path}: no images in a known layout")
    return dataset


@contextmanager
def explained(path: Path | str) -> Iterator[None]:
    """A file that is not shaped as its layout says is bad input, not a crash."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or path}: cannot be read: {error.strerror or error}") from error
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path}: not as its layout should be ({fault}); repair it or fetch it again"
        ) from error

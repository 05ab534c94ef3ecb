"""Reads the pickles that CIFAR and ConStruct-VL ship, without running what a pickle may name."""

import pickle
from pathlib import Path
from typing import Any

from picca_engine.errors import InputError

_ARRAY_BUILDERS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 spells bytes.
            return lambda text, _encoding: text.encode("latin-1")
        current = module.replace("numpy.core", "numpy._core")
        if (current, name) not in _ARRAY_BUILDERS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(current, name)


def read_pickle(file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            return _DataOnly(stream, encoding="latin1").load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise InputError(f"{file}: not a pickle of plain data and arrays ({error}); fetch it again") from None

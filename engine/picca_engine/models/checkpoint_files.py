"""Reads the tensors of a checkpoint file. Nothing that the file names is imported or run."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from picca_engine.errors import InputError

_ZIP, _POINTER = b"PK\x03\x04", b"version https://git-lfs"
_STORAGES = {
    f"{kind}Storage": getattr(torch, kind.lower())
    for kind in ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Bool")
} | {"CharStorage": torch.int8, "ByteStorage": torch.uint8}
# A pickled nn.Module keeps its parts in these, which are no part of their names.
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


def read_checkpoint(file: Path) -> dict[str, Tensor]:
    """Reads every tensor but an optimiser's, under the keys that lead to it, joined by dots."""
    start = refuse_stand_in(file)
    # A safetensors file begins with the length of its JSON header.
    if start[8:9] == b"{" or file.suffix == ".safetensors":
        return safetensors.torch.load_file(file)
    try:
        # A file that is no archive is from torch before 1.6.
        stored = (
            _Archive(file).load() if start.startswith(_ZIP) else torch.load(file, "cpu", weights_only=True)
        )
    except (pickle.UnpicklingError, EOFError, RuntimeError) as error:
        reason = str(error).partition(".")[0][:100]
        raise InputError(
            f"{file}: it is damaged, cut short or not a checkpoint that can be read ({reason}); "
            "fetch it again, or save its weights alone with torch.save(model.state_dict(), FILE)"
        ) from None
    return dict(_tensors_in(stored, "", set()))


def refuse_stand_in(file: Path) -> bytes:
    """Refuses what a failed download leaves instead of a file. Returns the first bytes of any other."""
    with file.open("rb") as stream:
        start = stream.read(len(_POINTER))
    if start.startswith(_POINTER):
        raise InputError(f"{file}: it is a Git LFS pointer, and not the file itself; run `git lfs pull`")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")) or not start:
        raise InputError(f"{file}: it is {'a web page' if start else 'empty'}; download it again")
    return start


class _Inert:
    """Stands for whatever a pickle would build or call, and only keeps what it is given."""

    def __new__(cls, *_: Any, **__: Any) -> "_Inert":
        inert = super().__new__(cls)
        inert.parts = {}
        return inert

    parts: dict[Any, Any]

    def __setstate__(self, state: Any) -> None:
        self.parts |= state if isinstance(state, dict) else {"state": state}

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts[key] = value

    def append(self, value: Any) -> None:
        self.parts[len(self.parts)] = value


class _Archive(pickle.Unpickler):
    """Reads what torch.save and torch.jit.save write. The code in a TorchScript archive is never opened.

    torch's `weights_only` refuses those, and any file with one numpy scalar or argparse.Namespace in it.
    """

    def __init__(self, file: Path) -> None:
        self._records: Any = torch.PyTorchFileReader(str(file))
        self._storages: dict[str, Tensor] = {}
        super().__init__(io.BytesIO(self._records.get_record("data.pkl")), encoding="utf-8")

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is handed, so that is immutable or made anew.
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *_: storage.as_strided(size, stride, offset)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module.startswith("torch.") and name.startswith("_rebuild"):
            raise pickle.UnpicklingError("it holds sparse, quantised or sharded tensors")
        return type("Inert", (_Inert,), {})

    def persistent_load(self, named: Any) -> Tensor:
        _, dtype, key, *_ = named
        if not isinstance(dtype, torch.dtype):
            raise pickle.UnpicklingError("it holds tensors of a type that is not read, such as 8-bit floats")
        if key not in self._storages:
            content = bytearray(self._records.get_record(f"data/{key}"))
            self._storages[key] = torch.frombuffer(content, dtype=dtype) if content else torch.zeros(0)
        return self._storages[key]


def _tensors_in(value: Any, name: str, above: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
        return
    parts = value.parts if isinstance(value, _Inert) else value
    if id(value) in above or not isinstance(parts, dict | list | tuple):
        return
    if isinstance(parts, dict) and "param_groups" in parts:
        return
    above.add(id(value))
    for key, inner in parts.items() if isinstance(parts, dict) else enumerate(parts):
        step = name if key in _MODULE_PARTS else f"{name}.{key}" if name else str(key)
        yield from _tensors_in(inner, step, above)
    above.remove(id(value))

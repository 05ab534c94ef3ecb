"""Where a model's weights come from: a folder, a file or the Hugging Face hub."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tqdm import tqdm

from picca_engine.errors import InputError, PiccaError, Progress
from picca_engine.models.checkpoint_files import refuse_stand_in
from picca_engine.settings.profile import WEIGHT_SUFFIXES, ModelSettings

ADAPTER_FILE = "adapter_config.json"
# A peft adapter's folder names its base model, and transformers takes it for a model.
MARKS = {"local-dir": ("open_clip_config.json",), "transformers": ("config.json", ADAPTER_FILE)}
# The second is the key's default, which a profile may still hold from before it named a folder.
OWN_WEIGHTS = ("own", "openai")
MEGABYTE = 1_000_000
Note = Callable[[str], None]
"""A function that is told how a model differs from the one that its name alone would give."""


def with_scheme(name: str) -> str:
    """Prefixes the path of a model's folder with its format. Any other name stays as it is."""
    folder = os.path.abspath(os.path.expanduser(name))  # noqa: PTH100, PTH111 (never raises)
    return next((f"{scheme}:{folder}" for scheme in MARKS if name and _holds(folder, scheme)), name)


def check_folder(scheme: str, folder: str) -> None:
    if _holds(folder, scheme):
        return
    if not os.path.isdir(folder):  # noqa: PTH112
        raise InputError(f"model.name: {folder} is no folder; its path starts at the profile's folder")
    other = with_scheme(folder)
    way_out = "name a model's folder" if other == folder else f'for the model there, write "{other}"'
    raise InputError(f"model.name: {folder} holds no {MARKS[scheme][0]}; {way_out}")


def weights_file(settings: ModelSettings) -> Path | None:
    """Returns the checkpoint file that `pretrained` names, if it names one."""
    pretrained = settings.pretrained
    if Path(pretrained).is_absolute():
        if not os.path.isfile(pretrained):  # noqa: PTH113
            raise InputError(f"model.pretrained is {pretrained!r}, which is no file; correct the path")
        return Path(pretrained)
    if ":" in settings.name and pretrained not in (*OWN_WEIGHTS, "none"):
        raise InputError(
            f"model.pretrained is {pretrained!r}, but {settings.name} brings its own weights; "
            'remove the key, or use a checkpoint file or "none"'
        )
    return None


def weights_in_folder(folder: str, usual: Sequence[str]) -> Path:
    """Returns the folder's first file of a usual name, or else its only checkpoint."""
    files = {file.name: file for file in sorted(Path(folder).iterdir()) if file.suffix in WEIGHT_SUFFIXES}
    for name in files if len(files) == 1 else usual:
        if name in files:
            return files[name]
    if not files:
        raise InputError(f"{folder}: it holds no {usual[0]}; put it there, or set model.pretrained to a file")
    raise InputError(f"{folder}: it holds {', '.join([*files][:5])}; set model.pretrained to one of them")


def _holds(folder: str, scheme: str) -> bool:
    return any(os.path.isfile(f"{folder}/{file}") for file in MARKS[scheme])  # noqa: PTH113


def fetch(repository: str, filename: str, progress: Progress) -> str:
    """Downloads a file unless the hub's cache has it, and returns its path there."""

    class Reporting(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            done, total = (int(size // MEGABYTE) for size in (self.n, self.total or 0))
            progress(f"downloading {repository} (MB)", done, total)

    return hf_hub_download(repository, filename, tqdm_class=Reporting)


@contextmanager
def loading(model: str, way_out: str, folder: str | None = None) -> Iterator[None]:
    """Turns a library's failure to load a model, of whatever type, into a refusal.

    The cause is first looked for among the files of the model's `folder`.
    """
    try:
        yield
    except (PiccaError, MemoryError):
        raise
    except Exception as error:
        if folder and Path(folder).is_absolute():
            for file in sorted(Path(folder).glob("*.*"), key=lambda file: file.suffix != ".safetensors"):
                if file.is_file() and file.suffix in (*WEIGHT_SUFFIXES, ".json", ".model"):
                    refuse_stand_in(file)
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"{model}: cannot be loaded ({type(error).__name__}: {reason}). {way_out}"
        ) from error

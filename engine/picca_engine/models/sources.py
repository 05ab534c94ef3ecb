"""Where a model's weights come from: a folder, a file or the Hugging Face hub."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from huggingface_hub.utils import validate_repo_id
from tqdm import tqdm

from picca_engine.errors import InputError, PiccaError, Progress
from picca_engine.models.checkpoint_files import refuse_stand_in
from picca_engine.settings.profile import WEIGHT_SUFFIXES, ModelSettings

ADAPTER_FILE, MODULES_FILE = "adapter_config.json", "modules.json"
# The folders of peft and of sentence-transformers name a model of transformers.
MARKS = {"local-dir": ("open_clip_config.json",), "transformers": ("config.json", ADAPTER_FILE, MODULES_FILE)}
# The second is the key's default, which a profile may still hold from before it named a folder.
OWN_WEIGHTS = ("own", "openai")
MEGABYTE = 1_000_000
Note = Callable[[str], None]
"""A function that is told how a model differs from the one that its name alone would give."""
Arguments = ParamSpec("Arguments")
Loaded = TypeVar("Loaded")


class NotLoadedError(InputError):
    """A model cannot be loaded, perhaps only because some of its files are not downloaded yet."""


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


def is_downloaded(repository: str) -> bool:
    """Tells whether the hub's cache has weights of that repository, under any name."""
    with loading(f"model.name: {repository}", "A repository is named OWNER/NAME, and a folder ./NAME"):
        validate_repo_id(repository)
    files = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots").rglob("*")
    return any(file.suffix in WEIGHT_SUFFIXES for file in files)


def prefetch(repository: str, usual_weights: str, progress: Progress) -> None:
    """Shows the download of weights that have the usual name. Their library knows the other names."""
    try:
        if not is_downloaded(repository):
            fetch(repository, usual_weights, progress)
    except (EntryNotFoundError, HfHubHTTPError):
        if constants.HF_HUB_OFFLINE:
            raise


def cache_first(load: Callable[Arguments, Loaded]) -> Callable[Arguments, Loaded]:
    """Makes a loader ask the hub only if the hub's cache does not suffice.

    The libraries ask about every file, and wait out a silent hub each time. open_clip has no such option.
    """

    @wraps(load)
    def load_cached(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Loaded:
        if not constants.HF_HUB_OFFLINE:
            generator_state = torch.get_rng_state()
            constants.HF_HUB_OFFLINE = True
            try:
                return load(*arguments, **keywords)
            except NotLoadedError:
                # The adapters are drawn next, and must not depend on what was cached.
                torch.set_rng_state(generator_state)
            finally:
                constants.HF_HUB_OFFLINE = False
        return load(*arguments, **keywords)

    return load_cached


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
        raise NotLoadedError(
            f"{model}: cannot be loaded ({type(error).__name__}: {reason}). {way_out}"
        ) from error

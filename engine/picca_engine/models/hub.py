"""Downloads from the Hugging Face hub, with progress."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import hf_hub_download
from tqdm import tqdm

from picca_engine.contract.errors import InputError, PiccaError, Progress, import_extra

MEGABYTE = 1_000_000


def fetch(repository: str, filename: str, progress: Progress) -> str:
    """The file's path in the hub's cache, which also answers when the hub is out of reach."""

    class Reporting(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            progress(
                f"downloading {repository} (MB)", int(self.n // MEGABYTE), int((self.total or 0) // MEGABYTE)
            )

    return hf_hub_download(repository, filename, tqdm_class=Reporting)


@contextmanager
def loading(model: str, way_out: str) -> Iterator[None]:
    """Libraries report a missing or mismatched model with all kinds of exception."""
    try:
        yield
    except (PiccaError, MemoryError):
        raise
    except Exception as error:
        if re.search("sentencepiece|protobuf", str(error), re.IGNORECASE):
            for module in ("sentencepiece", "google.protobuf"):
                import_extra(module, "transformers", f"The tokenizer of {model}")
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"{model}: cannot be loaded ({type(error).__name__}: {reason}). {way_out}"
        ) from error

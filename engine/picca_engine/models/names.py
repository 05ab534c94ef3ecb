"""Which library a model's name or folder belongs to."""

import os

# A peft adapter's folder names its base model, and transformers loads it as a model.
TRANSFORMERS_FILES = ("config.json", "adapter_config.json")
OPEN_CLIP_FILE = "open_clip_config.json"


def with_scheme(name: str) -> str:
    """The prefixed name of a model's folder. Any other name stays as it is."""
    folder = os.path.expanduser(name)  # noqa: PTH111 (never raises)
    for scheme, files in (("local-dir", [OPEN_CLIP_FILE]), ("transformers", TRANSFORMERS_FILES)):
        if any(os.path.isfile(f"{folder}/{file}") for file in files):  # noqa: PTH113
            return f"{scheme}:{os.path.abspath(folder)}"  # noqa: PTH100
    return name

"""Where the disk cache lies, which all of a user's runs share."""

import os
from pathlib import Path

import platformdirs

SUFFIX = ".picca-cache"


def cache_folder() -> Path:
    return Path(os.environ.get("PICCA_CACHE") or platformdirs.user_cache_dir("picca-tui")).expanduser()


def entries() -> list[Path]:
    """Our own files only, half-written ones included: PICCA_CACHE may name a folder that holds others."""
    return sorted(cache_folder().glob(f"*{SUFFIX}*"))

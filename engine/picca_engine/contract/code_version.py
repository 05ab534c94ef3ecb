"""A fingerprint of the code that computes a run's results."""

import hashlib
from contextlib import suppress
from pathlib import Path

from picca_engine.contract.method_settings import is_custom
from picca_engine.contract.settings import Profile

ENGINE = Path(__file__).parent.parent
COMPUTING = ("compute", "data", "evaluation", "feeding", "geometry", "methods", "models", "training")


def code_version(profile: Profile) -> str:
    """Changes with any source file that takes part in training or scoring, a custom method's included."""
    files = sorted(
        file for name in COMPUTING for file in (ENGINE / name).rglob("*") if file.suffix in (".py", ".toml")
    )
    if is_custom(profile.method.name):
        files.append(Path(profile.method.name.rpartition(":")[0]))
    digest = hashlib.sha256()
    for file in files:
        # The engine reports a method's file that is missing.
        with suppress(OSError):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]

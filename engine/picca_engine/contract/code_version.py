"""A fingerprint of the code that computes a run's results."""

import hashlib
from contextlib import suppress
from pathlib import Path

from picca_engine.contract.errors import InputError
from picca_engine.contract.method_code import MethodCode, code_of, method_file
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.settings import Profile

ENGINE = Path(__file__).parent.parent
COMPUTING = ("compute", "data", "evaluation", "feeding", "geometry", "methods", "models", "training")


def code_version(profile: Profile, run: Path | None = None) -> str:
    """Changes with any source file that takes part in training or scoring, a custom method's included.

    Given a run's folder, the method is the copy there.
    """
    files = sorted(
        file for name in COMPUTING for file in (ENGINE / name).rglob("*") if file.suffix in (".py", ".toml")
    )
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes())
    # The engine reports a method's file that is missing.
    with suppress(InputError):
        code = code_of(RunFolder(run)) if run else MethodCode.read(method_file(profile))
        digest.update(b"".join(code.sources.values()) if code else b"")
    return digest.hexdigest()[:16]

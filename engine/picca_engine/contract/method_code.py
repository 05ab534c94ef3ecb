"""A custom method's source: the copy that a run keeps, and whether this user lets it run.

What a user trusts is recorded in that user's state folder, as a run folder may come from anyone.
"""

import ast
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import platformdirs

from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError
from picca_engine.settings.methods import is_custom
from picca_engine.settings.profile import Profile
from picca_engine.stored import write_atomically

COPY = "method"


@dataclass(frozen=True)
class MethodCode:
    file: Path
    """The file that it was read from."""
    sources: dict[str, bytes]
    """The file and those beside it that it imports, by their paths from its folder."""

    @classmethod
    def read(cls, file: Path | None) -> Self | None:
        """Reads a method's file and its imports. Returns None if there is no such file."""
        if file is None or not os.path.isfile(file):  # noqa: PTH113 (never raises)
            return None
        sources = {}
        waiting = [Path(file.name)]
        try:
            while waiting:
                if str(name := waiting.pop()) not in sources and (file.parent / name).is_file():
                    sources[str(name)] = (file.parent / name).read_bytes()
                    waiting += _imported(name, sources[str(name)])
        except OSError as error:
            raise InputError(f"method.name: {error.filename}: cannot be read: {error.strerror}") from None
        return cls(file, sources)

    @property
    def digest(self) -> str:
        return _digest(*sorted(self.sources.items()))

    @property
    def _trusted_copy(self) -> Path:
        return _state_folder() / self.digest

    def trust(self) -> None:
        with _writing_state() as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
            if not self._is_trusted():
                self._write(Path(scratch, COPY))
                shutil.rmtree(self._trusted_copy, ignore_errors=True)
                # Another rank may have been quicker.
                with suppress(OSError):
                    Path(scratch, COPY).rename(self._trusted_copy)
            _mark(self.digest, self.file).touch()

    def require_trust(self) -> None:
        if not self._is_trusted():
            others = ", ".join(sorted(self.sources.keys() - {self.file.name}))
            beside = f" (with {others} beside it)" if others else ""
            raise InputError(
                f"{self.file}: the run's method is this Python code{beside}, which you have neither "
                "named nor run before. Read it, and if you trust it, add --trust-code to `picca-tui resume` "
                "or to the command with --from"
            )

    def file_to_import(self, named: Path) -> Path:
        """Returns `named`, among its data files, if this user gave that path and the code is unchanged.

        Else it returns the user's trusted copy, beside which nobody can have put another module.
        """
        self.require_trust()
        there = self.read(named) if _mark(self.digest, named).exists() else None
        return named if there and there.sources == self.sources else self._trusted_copy / self.file.name

    def keep_in(self, run: RunFolder, *, named: bool = False) -> None:
        """Copies the code into a run. If `named`, this user gave the file, and so owns a correction to it."""
        self._write(run.path / COPY)
        run.update_record(method_sha256=self.digest)
        if named:
            with _writing_state():
                _mark(run.path, self.file).touch()

    def _is_trusted(self) -> bool:
        kept = self.read(self._trusted_copy / self.file.name)
        return kept is not None and kept.sources == self.sources

    def _write(self, folder: Path) -> None:
        for name, source in self.sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, source)


def method_file(profile: Profile) -> Path | None:
    """Returns a custom method's file, or None for a built-in method."""
    return Path(profile.method.name.rpartition(":")[0]) if is_custom(profile.method.name) else None


def code_of(run: RunFolder) -> MethodCode | None:
    """Returns the code that a run was trained with, trusted or not. None for a built-in method."""
    if (named := method_file(run.profile())) is None:
        return None
    # A run with no recorded digest has no copy either, so the named file stands for it.
    recorded = run.record().get("method_sha256")
    copy = run.path / COPY / named.name
    for file in (copy, named):
        if (code := MethodCode.read(file)) and recorded in (None, code.digest):
            return code
    if recorded is None:
        raise InputError(f"method.name: {named} is no file; its path starts at the profile's folder")
    raise InputError(
        f"{copy}: it is missing, or is not the code that the run began with, which --trust-code does not "
        "mend; restore it from a copy of the run, or name the code with --set method.name=FILE:CLASS"
    )


def admit_code(run: RunFolder, *, trust: bool = False) -> None:
    """Raises unless a run's code is trusted. A failed run takes up its user's correction of the file."""
    if (named := method_file(run.profile())) is None:
        return
    if _mark(run.path, named).exists() and run.reader().catch_up().status == "failed":
        corrected = MethodCode.read(named)
        if corrected is not None:
            corrected.trust()
            corrected.keep_in(run)
    code = code_of(run)
    assert code is not None
    code.trust() if trust else code.require_trust()
    if code.file == named:
        code.keep_in(run)


def _imported(name: Path, source: bytes) -> Iterator[Path]:
    """Yields every file that an import statement of the source could mean."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return  # Importing it says what is wrong.
    for node in nodes:
        if isinstance(node, ast.Import):
            modules = [Path(*alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(name.parents):
            start = name.parents[node.level - 1] if node.level else Path()
            modules = [start.joinpath(*(node.module or "").split("."), alias.name) for alias in node.names]
        else:
            continue
        for part in (path for module in modules for path in (module, *module.parents[:-1])):
            yield from (part.with_suffix(".py"), part / "__init__.py")


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _state_folder() -> Path:
    return platformdirs.user_state_path("picca-tui") / "trusted-code"


def _mark(subject: object, file: Path) -> Path:
    """Returns the file that exists once this user has given `file` for that digest or that run."""
    return _state_folder() / f"{_digest(str(subject), str(file))}.named"


@contextmanager
def _writing_state() -> Iterator[Path]:
    folder = _state_folder()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise InputError(
            f"{folder}: cannot record that you trust the method's code: {error.strerror}; "
            "set XDG_STATE_HOME to a folder of your own"
        ) from None


ENGINE = Path(__file__).parent.parent
# All else counts, so a new or renamed folder cannot drop out of the fingerprint.
NOT_COMPUTING = ("api", "contract", "jobs", "profiles")


def code_version(profile: Profile, run: Path | None = None) -> str:
    """Returns a hash of the source files that take part in training or scoring, a custom method's too.

    Given a run's folder, the method is the copy there.
    """
    sources = (file for file in ENGINE.rglob("*") if file.suffix in (".py", ".toml"))
    files = sorted(file for file in sources if file.relative_to(ENGINE).parts[0] not in NOT_COMPUTING)
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes())
    # The engine reports a method's file that is missing.
    with suppress(InputError):
        code = code_of(RunFolder(run)) if run else MethodCode.read(method_file(profile))
        digest.update(b"".join(code.sources.values()) if code else b"")
    return digest.hexdigest()[:16]

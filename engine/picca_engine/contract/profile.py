"""Finding, reading, overriding and writing profiles."""

import copy
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tomli
import tomli_w
from pydantic import ValidationError

from picca_engine.contract import limits
from picca_engine.contract.defaults import Table, model_defaults
from picca_engine.contract.errors import InputError, suggest
from picca_engine.contract.explain import explain, keys_of
from picca_engine.contract.method_settings import BUILT_IN_METHODS, MethodSettings, is_custom
from picca_engine.contract.settings import Profile
from picca_engine.contract.stored import FORMAT, check_format

SHIPPED = (Path(__file__).parent.parent / "profiles").resolve()
# A continued run takes these from its parent, where its own profile is silent.
INHERITED_TABLES = ("model", "lora", "method", "head", "benchmark", "train", "evaluation")


def shipped_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def find_profile(name: str | Path) -> Path:
    """A path, or the bare name of a shipped profile."""
    path, shipped = Path(os.path.expanduser(name)), shipped_profiles()  # noqa: PTH111 (never raises)
    if path.is_file():
        return path
    if str(name) in shipped:
        return shipped[str(name)]
    raise InputError(f"{name}: no such profile file. For a shipped profile, {suggest(path.stem, shipped)}")


def load_profile(name: str | Path, overrides: Sequence[str] = (), parent: Profile | None = None) -> Profile:
    """Read a profile and apply `key=value` overrides. `parent` is that of a run being continued."""
    path = find_profile(name)
    table = _read_table(path)
    overridden = _apply_overrides(table, overrides)
    try:
        return build_profile(table, path.absolute().parent, parent)
    except ValidationError as error:
        method = BUILT_IN_METHODS.get(str(_named(table, "method", parent)), MethodSettings)
        findings = explain(error, list(keys_of(Profile, {"method": method})))
        raise InputError(
            *(f"{path}{' (--set)' if key in overridden else ''}: {message}" for key, message in findings)
        ) from None


def build_profile(table: Table, folder: Path, parent: Profile | None = None) -> Profile:
    """Validate a table over the defaults of its model. Relative paths start at `folder`."""
    beneath = model_defaults(_named(table, "model", parent), _named(table, "method", parent))
    if parent is not None:
        beneath = _merged(beneath, _inherited(parent, table))
    if os.environ.get("PICCA_DATA"):
        beneath = _merged(beneath, {"benchmark": {"root": _from_here(os.environ["PICCA_DATA"])}})
    profile = Profile.model_validate(_merged(beneath, table), context={"folder": folder})
    return _with_task_paths(profile, folder)


def stated_keys(name: str | Path, overrides: Sequence[str] = ()) -> frozenset[str]:
    """The dotted keys that a profile and its overrides give, as against those left to defaults."""
    table = _read_table(find_profile(name))
    _apply_overrides(table, overrides)
    return frozenset(key for key, _ in flatten(table))


def differences(one: Profile, other: Profile) -> Iterator[tuple[str, Any, Any]]:
    """(dotted key, one's value, the other's) wherever they differ; None stands for an unset key."""
    ones, others = dict(flatten(to_table(one))), dict(flatten(to_table(other)))
    for key in ones | others:
        if ones.get(key) != others.get(key):
            yield key, ones.get(key), others.get(key)


def to_table(profile: Profile) -> Table:
    return profile.model_dump(exclude_none=True)


def dump_profile(profile: Profile) -> str:
    return tomli_w.dumps(to_table(profile))


def flatten(table: Table, at: str = "") -> Iterator[tuple[str, Any]]:
    """(dotted key, value) for every setting; lists stay whole."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{at}{name}.")
        else:
            yield f"{at}{name}", value


def _read_table(path: Path) -> Table:
    try:
        size = path.stat().st_size
        if size > limits.PROFILE_BYTES:
            raise InputError(f"{path}: it has {size:,} bytes; a profile's limit is {limits.PROFILE_BYTES:,}")
        table = tomli.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path}: not valid TOML: {error}. Text needs straight quotes, and a backslash needs 'single' ones"
        ) from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    check_format(table.get("format", FORMAT), path)
    return table


def _apply_overrides(table: Table, overrides: Sequence[str]) -> set[str]:
    parsed = [_parse_override(override) for override in overrides]
    for section in ("method", "model"):
        # The file's other keys belong to the method or model that it named.
        chosen = dict(parsed).get(f"{section}.name")
        if chosen is not None and isinstance(table.get(section), dict):
            named = table[section].get("name", chosen)
            table[section] = table[section] if named == chosen else {}
    for key, value in parsed:
        _assign(table, key, value)
        if key.endswith(".steps"):
            _assign(table, key.removesuffix("steps") + "epochs", None)
    return {key for key, _ in parsed}


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise InputError(f"--set {override}: write key=value, as in --set train.steps=100")
    try:
        value = tomli.loads(f"value = {text}")["value"]
    except (tomli.TOMLDecodeError, RecursionError):
        value = text
    # A path typed in a shell means what it means in that shell, if it is there.
    if isinstance(value, str) and key.endswith((".root", ".path", ".reference", ".certificate", ".anchors")):
        value = _from_here(value) if os.path.exists(value) else value  # noqa: PTH110 (never raises)
    elif key == "method.name" and os.path.isfile(str(value).rpartition(":")[0]):  # noqa: PTH113
        value = _from_here(value)
    return key, value


def _from_here(path: str) -> str:
    return path if path.startswith("~") else str(Path(path).absolute())


def _assign(table: Table, key: str, value: Any) -> None:
    """Set a dotted key; a number picks an entry of a list, as in benchmark.tasks.0.steps."""
    *path, leaf = key.split(".")
    place: Any = table
    try:
        for part in path:
            place = place[int(part)] if isinstance(place, list) else place.setdefault(part, {})
        place[int(leaf) if isinstance(place, list) else leaf] = value
    except (AttributeError, IndexError, TypeError, ValueError):
        raise InputError(
            f"--set {key}: the profile has no such place; use table.key, or a list's position from 0 "
            "as in benchmark.tasks.0.steps"
        ) from None


def _inherited(parent: Profile, table: Table) -> Table:
    inherited = {name: settings for name, settings in to_table(parent).items() if name in INHERITED_TABLES}
    del inherited["benchmark"]["tasks"], inherited["benchmark"]["holdout"]
    if _named(table, "method", parent) != parent.method.name and not is_custom(parent.method.name):
        del inherited["method"]
    if "train.steps" in dict(flatten(table)):
        inherited["train"].pop("epochs", None)
    return inherited


def _named(table: Table, section: str, parent: Profile | None) -> object:
    fallback = getattr(parent, section).name if parent else {"method": "picca"}.get(section)
    found = table.get(section)
    return found.get("name", fallback) if isinstance(found, dict) else fallback


def _merged(beneath: Table, above: Table) -> Table:
    merged = copy.deepcopy(beneath)
    for key, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_tables else value
    return merged


def _with_task_paths(profile: Profile, folder: Path) -> Profile:
    """Make each task's path absolute: from the profile's folder, unless it lies only under the root."""
    benchmark = profile.benchmark

    def located(path: str | None) -> str | None:
        if path is None or "://" in path or path.startswith("hf:"):
            return path
        places = [Path(start) / os.path.expanduser(path) for start in (folder, benchmark.root) if start]  # noqa: PTH111
        return str(next((place for place in places if os.path.exists(place)), places[0]))  # noqa: PTH110

    entries = {
        key: [task.model_copy(update={"path": located(task.path)}) for task in getattr(benchmark, key)]
        for key in ("tasks", "holdout")
    }
    return profile.model_copy(update={"benchmark": benchmark.model_copy(update=entries)})

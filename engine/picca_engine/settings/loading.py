"""Finding, reading, overriding and writing profiles."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import tomli
import tomli_w
from pydantic import ValidationError

from picca_engine import limits, migration
from picca_engine.errors import InputError, suggest
from picca_engine.host.text import read_text
from picca_engine.protocols import DEFAULT_PROTOCOL
from picca_engine.settings.ancestry import defaults_from
from picca_engine.settings.benchmark import BenchmarkSettings
from picca_engine.settings.methods import BUILT_IN_METHODS, MethodSettings, is_custom
from picca_engine.settings.overrides import apply_overrides, from_here
from picca_engine.settings.presence import without_missing
from picca_engine.settings.profile import Profile, Table, model_defaults
from picca_engine.settings.recipes import own_defaults, published_recipe
from picca_engine.settings.section import explain, keys_of
from picca_engine.stored import FORMAT, RECORD_FILE, check_format

SHIPPED = (Path(__file__).parent.parent / "profiles").resolve()
MOST_PROBLEMS = 20
# A continued run takes these from its parent, where its own profile is silent.
INHERITED_TABLES = ("model", "lora", "method", "head", "benchmark", "train", "evaluation")
FALLBACK_TABLES = ("lora", "train")
LENGTHS = {"steps", "epochs"}


def shipped_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def find_profile(name: str | Path) -> Path:
    """Returns the file of a profile that is given by its path, or by a shipped one's bare name."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (never raises)
    shipped = shipped_profiles()
    if os.path.isfile(path):  # noqa: PTH113
        return path
    if str(name) in shipped:
        return shipped[str(name)]
    if os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"{name}: it is a folder; name a .toml file, or make one with `picca-tui init`")
    raise InputError(f"{name}: no such profile file. For a shipped profile, {suggest(path.stem, shipped)}")


def load_profile(name: str | Path, overrides: Sequence[str] = (), parent: Profile | None = None) -> Profile:
    """Reads a profile and applies `key=value` overrides. `parent` is that of a run being continued."""
    path = find_profile(name)
    table = migration.profile(read_table(path), path)
    overridden = apply_overrides(table, overrides, path.parent)
    check_format(table.get("format", FORMAT), path)
    if "fallback" in table:
        _check_fallback(table["fallback"], path)
    try:
        profile = build_profile(table, path.absolute().parent, parent)
    except ValidationError as error:
        built_in = BUILT_IN_METHODS.get(str(_named(table, "method", parent)))
        method = built_in.settings if built_in else MethodSettings
        findings = islice(explain(error, list(keys_of(Profile, {"method": method}))), MOST_PROBLEMS)
        raise InputError(
            *(f"{path}{' (--set)' if key in overridden else ''}: {message}" for key, message in findings)
        ) from None
    try:
        dump_profile(profile).encode()
    except UnicodeEncodeError as error:
        line = error.object[: error.end].rpartition("\n")[2]
        raise InputError(f"{path}: {line}... is not UTF-8, so no run can store it; rename it") from None
    return profile.model_copy(update={"benchmark": without_missing(profile.benchmark)})


def build_profile(table: Table, folder: Path, parent: Profile | None = None) -> Profile:
    """Validates a table over the defaults of its model. Relative paths start at `folder`."""
    method = _named(table, "method", parent)
    # A run's own profile holds its defaults already, and its method's file may have changed since.
    is_stored = "format" in table and os.path.isfile(folder / RECORD_FILE)  # noqa: PTH113
    if not is_stored:
        method = defaults_from(method, folder)
    beneath = model_defaults(_named(table, "model", parent), method)
    if parent is not None:
        beneath = _merged(beneath, _inherited(parent, table))
    if os.environ.get("PICCA_DATA"):
        beneath = _merged(beneath, {"benchmark": {"root": from_here(os.environ["PICCA_DATA"])}})
    whole = _merged(beneath, table)
    whole = whole if is_stored else _with_recipe(whole, method)
    return _with_task_paths(Profile.model_validate(whole, context={"folder": folder}), folder)


def _check_fallback(fallback: object, path: Path) -> None:
    """Checks `[fallback]` by itself, as a recipe or the profile may hide a mistake in it."""
    if not isinstance(fallback, dict) or fallback.keys() - set(FALLBACK_TABLES):
        raise InputError(f"{path}: [fallback] takes only the tables [fallback.lora] and [fallback.train]")
    try:
        Profile.model_validate(fallback | {"benchmark": {"tasks": [{"name": "mnist"}]}})
    except ValidationError as error:
        findings = explain(error, list(keys_of(Profile, {}, "fallback.")), "fallback.")
        raise InputError(*(f"{path}: {message}" for _, message in findings)) from None


def _recipe(method: object, protocol: object, shots: object, fallback: Table) -> Table:
    """Returns the tables beneath a profile: our defaults, then its fallback, then a published recipe."""
    ours = _laid_over(own_defaults(method, protocol), fallback)
    return _laid_over(ours, published_recipe(method, protocol, shots))


def _laid_over(beneath: Table, above: Table) -> Table:
    """Merges two tables. A length in steps replaces one in epochs, and the reverse."""
    merged = _merged(beneath, above)
    if given := LENGTHS & _inner(above, "train").keys():
        for key in LENGTHS - given:
            merged["train"].pop(key, None)
    return copy.deepcopy(merged)


def _with_recipe(table: Table, method: object) -> Table:
    """Lays a table over its method's recipe. What the profile states in `[train]` holds for every task."""
    benchmark, fallback = _inner(table, "benchmark"), table.pop("fallback", {})
    recipe = _recipe(method, benchmark.get("protocol", DEFAULT_PROTOCOL), benchmark.get("shots"), fallback)
    by_task = recipe.pop("tasks", {})
    stated = set(_inner(table, "train"))
    stated |= LENGTHS if stated & LENGTHS else set()
    whole = _laid_over(recipe, table)
    entries = _inner(whole, "benchmark").get("tasks")
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict):
            overruled = stated | ({"epochs"} if "steps" in entry else set())
            usual = by_task.get(str(entry.get("name")), {})
            entry |= {key: value for key, value in usual.items() if key not in overruled and key not in entry}
    return whole


def method_defaults(method: str, rivals: Iterable[str], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a method's default for each dotted key that its own recipe or a rival's sets."""
    benchmark = settings.get("benchmark.protocol"), settings.get("benchmark.shots")
    recipes = {name: dict(flatten(_recipe(name, *benchmark, {}))) for name in (method, *rivals)}
    silent = Profile(benchmark=BenchmarkSettings.model_construct(tasks=[]))
    defaults = dict(flatten(to_table(silent))) | recipes[method]
    return {key: defaults.get(key) for recipe in recipes.values() for key in recipe}


def _inner(table: Table, name: str) -> Table:
    """Returns an inner table, or an empty one for any other value, which validation will name."""
    return inner if isinstance(inner := table.get(name), dict) else {}


def stated_keys(name: str | Path, overrides: Sequence[str] = ()) -> frozenset[str]:
    """Returns the dotted keys that a profile and its overrides give, as against those left to defaults."""
    table = read_table(find_profile(name))
    apply_overrides(table, overrides)
    return frozenset(key for key, _ in flatten(table))


def differences(first: Profile, second: Profile) -> Iterator[tuple[str, Any, Any]]:
    """Yields (dotted key, first value, second value) wherever they differ. None stands for an unset key."""
    firsts, seconds = dict(flatten(to_table(first))), dict(flatten(to_table(second)))
    for key in firsts | seconds:
        if firsts.get(key) != seconds.get(key):
            yield key, firsts.get(key), seconds.get(key)


def to_table(profile: Profile, above: Table | None = None) -> Table:
    return _merged(profile.model_dump(exclude_none=True), above or {})


def dump_profile(profile: Profile, above: Table | None = None) -> str:
    return tomli_w.dumps(to_table(profile, above))


def flatten(table: Table, at: str = "") -> Iterator[tuple[str, Any]]:
    """Yields (dotted key, value) for every setting. Lists stay whole."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{at}{name}.")
        else:
            yield f"{at}{name}", value


def read_table(path: Path) -> Table:
    try:
        size = path.stat().st_size
        if size > limits.PROFILE_BYTES:
            raise InputError(f"{path}: it has {size:,} bytes; a profile's limit is {limits.PROFILE_BYTES:,}")
        return tomli.loads(read_text(path))
    except tomli.TOMLDecodeError as error:
        # repr shows what the eye cannot, such as a no-break space.
        line = error.doc.split("\n")[error.lineno - 1][:100]
        raise InputError(
            f"{path}: not valid TOML: {error}: {line!r}. "
            "Text needs straight quotes, and a backslash needs 'single' ones"
        ) from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: not a profile that can be read: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None


def _inherited(parent: Profile, table: Table) -> Table:
    inherited = {name: settings for name, settings in to_table(parent).items() if name in INHERITED_TABLES}
    del inherited["benchmark"]["tasks"], inherited["benchmark"]["holdout"]
    inherited["benchmark"].pop("skipped", None)
    if _named(table, "method", parent) != parent.method.name and not is_custom(parent.method.name):
        del inherited["method"]
    if "steps" in _inner(table, "train"):
        inherited["train"].pop("epochs", None)
    return inherited


def _named(table: Table, section: str, parent: Profile | None) -> object:
    fallback = getattr(parent, section).name if parent else {"method": "picca"}.get(section)
    return _inner(table, section).get("name", fallback)


def _merged(beneath: Table, above: Table) -> Table:
    merged = copy.deepcopy(beneath)
    for key, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_tables else value
    return merged


def _with_task_paths(profile: Profile, folder: Path) -> Profile:
    """Makes each task's path absolute: from the profile's folder, unless it lies only under the root."""
    benchmark = profile.benchmark

    def located(path: str | None) -> str | None:
        if path is None or "://" in path or path.startswith("hf:"):
            return path
        paths = [Path(start) / os.path.expanduser(path) for start in (folder, benchmark.root) if start]  # noqa: PTH111
        return str(next((full for full in paths if os.path.exists(full)), paths[0]))  # noqa: PTH110

    entries = {
        key: [task.model_copy(update={"path": located(task.path)}) for task in getattr(benchmark, key)]
        for key in ("tasks", "holdout")
    }
    return profile.model_copy(update={"benchmark": benchmark.model_copy(update=entries)})

"""Finding, reading, overriding and writing profiles."""

import copy
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import tomli
import tomli_w
from pydantic import ValidationError

from picca_engine import limits, migration
from picca_engine.errors import InputError, suggest
from picca_engine.host.text import read_text
from picca_engine.protocols import DEFAULT_PROTOCOL, protocols_for
from picca_engine.settings.methods import BUILT_IN_METHODS, MethodSettings, is_custom, recipe_of
from picca_engine.settings.overrides import apply_overrides, from_here
from picca_engine.settings.presence import without_missing
from picca_engine.settings.profile import Profile, Table, model_defaults
from picca_engine.settings.section import explain, keys_of
from picca_engine.stored import FORMAT, check_format

SHIPPED = (Path(__file__).parent.parent / "profiles").resolve()
MOST_PROBLEMS = 20
# A continued run takes these from its parent, where its own profile is silent.
INHERITED_TABLES = ("model", "lora", "method", "head", "benchmark", "train", "evaluation")


def shipped_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def find_profile(name: str | Path) -> Path:
    """A path, or the bare name of a shipped profile."""
    path, shipped = Path(os.path.expanduser(name)), shipped_profiles()  # noqa: PTH111 (never raises)
    if os.path.isfile(path):  # noqa: PTH113
        return path
    if str(name) in shipped:
        return shipped[str(name)]
    if os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"{name}: it is a folder; name a .toml file, or make one with `picca-tui init`")
    raise InputError(f"{name}: no such profile file. For a shipped profile, {suggest(path.stem, shipped)}")


def load_profile(name: str | Path, overrides: Sequence[str] = (), parent: Profile | None = None) -> Profile:
    """Read a profile and apply `key=value` overrides. `parent` is that of a run being continued."""
    path = find_profile(name)
    table = migration.profile(read_table(path), path)
    overridden = apply_overrides(table, overrides, path.parent)
    check_format(table.get("format", FORMAT), path)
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
    """Validate a table over the defaults of its model. Relative paths start at `folder`."""
    beneath = model_defaults(_named(table, "model", parent), _named(table, "method", parent))
    if parent is not None:
        beneath = _merged(beneath, _inherited(parent, table))
    if os.environ.get("PICCA_DATA"):
        beneath = _merged(beneath, {"benchmark": {"root": from_here(os.environ["PICCA_DATA"])}})
    whole = _with_recipe(_merged(beneath, table), _named(table, "method", parent))
    return _with_task_paths(Profile.model_validate(whole, context={"folder": folder}), folder)


def _with_recipe(table: Table, method: object) -> Table:
    """Over its method's own settings. What the profile states in `[train]` holds for every task."""
    recipe = recipe_of(str(method))
    # A recipe with a head was chosen on labels, its rate too.
    protocol = _inner(table, "benchmark").get("protocol", DEFAULT_PROTOCOL)
    if "head" in recipe and protocol not in protocols_for("classes"):
        recipe = {}
    by_task, stated = recipe.pop("tasks", {}), set(_inner(table, "train"))
    if "steps" in stated:
        stated.add("epochs")
        recipe.get("train", {}).pop("epochs", None)
    whole = copy.deepcopy(_merged(recipe, table))
    entries = _inner(whole, "benchmark").get("tasks")
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict):
            overruled = stated | ({"epochs"} if "steps" in entry else set())
            own = by_task.get(str(entry.get("name")), {})
            entry |= {key: value for key, value in own.items() if key not in overruled and key not in entry}
    return whole


def _inner(table: Table, name: str) -> Table:
    """What is no table is left for validation to name."""
    return found if isinstance(found := table.get(name), dict) else {}


def stated_keys(name: str | Path, overrides: Sequence[str] = ()) -> frozenset[str]:
    """The dotted keys that a profile and its overrides give, as against those left to defaults."""
    table = read_table(find_profile(name))
    apply_overrides(table, overrides)
    return frozenset(key for key, _ in flatten(table))


def differences(one: Profile, other: Profile) -> Iterator[tuple[str, Any, Any]]:
    """(dotted key, one's value, the other's) wherever they differ; None stands for an unset key."""
    ones, others = dict(flatten(to_table(one))), dict(flatten(to_table(other)))
    for key in ones | others:
        if ones.get(key) != others.get(key):
            yield key, ones.get(key), others.get(key)


def to_table(profile: Profile, above: Table | None = None) -> Table:
    return _merged(profile.model_dump(exclude_none=True), above or {})


def dump_profile(profile: Profile, above: Table | None = None) -> str:
    return tomli_w.dumps(to_table(profile, above))


def flatten(table: Table, at: str = "") -> Iterator[tuple[str, Any]]:
    """(dotted key, value) for every setting; lists stay whole."""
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
        table = tomli.loads(read_text(path))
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
    return table


def _inherited(parent: Profile, table: Table) -> Table:
    inherited = {name: settings for name, settings in to_table(parent).items() if name in INHERITED_TABLES}
    del inherited["benchmark"]["tasks"], inherited["benchmark"]["holdout"]
    inherited["benchmark"].pop("skipped", None)
    if _named(table, "method", parent) != parent.method.name and not is_custom(parent.method.name):
        del inherited["method"]
    if isinstance(table.get("train"), dict) and "steps" in table["train"]:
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

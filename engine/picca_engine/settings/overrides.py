"""`--set key=value`: changes to a profile's table before it is validated."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli

from picca_engine.errors import InputError
from picca_engine.settings.ancestry import defaults_from
from picca_engine.settings.methods import BUILT_IN_METHODS, PiccaSettings
from picca_engine.settings.profile import Table

PATH_KEYS = (
    *(".root", ".path", ".images", ".pretrained"),
    *(".reference", ".certificate", ".anchors", ".replay", ".generator"),
)
_FOLDERS = re.compile(r"^((?:local-dir|transformers):)?/(?:.*/)?")
_LENGTH = re.compile(r"((?:train|benchmark\.tasks\.[^.]+)\.)(steps|epochs)")


def apply_overrides(table: Table, overrides: Sequence[str], folder: Path | None = None) -> set[str]:
    """Changes the table in place, and returns the keys that were set. `folder` is the profile's."""
    parsed = [_parse(override) for override in overrides]
    for section in ("method", "model"):
        chosen = dict(parsed).get(f"{section}.name")
        if isinstance(chosen, str) and isinstance(table.get(section), dict):
            table[section] = _still_meant(table[section], section, chosen, folder or Path())
    for key, value in parsed:
        # A root that --download is yet to make must not go beside a shipped profile.
        is_root = key == "benchmark.root" and isinstance(value, str)
        if is_root and folder and not os.path.exists(folder / value):  # noqa: PTH110 (never raises)
            value = from_here(value)
        assign(table, key, value)
        # A length in one unit replaces the file's length in the other.
        if (length := _LENGTH.fullmatch(key)) and key != "train.epochs":
            assign(table, length[1] + ("epochs" if length[2] == "steps" else "steps"), None)
    return {key for key, _ in parsed}


def from_here(path: str) -> str:
    return path if path.startswith("~") else str(Path(path).absolute())


def is_moved(now: object, before: object) -> bool:
    """Whether two settings name a file or folder of the same name, wherever it lies."""
    names = [_FOLDERS.sub(r"\1/", value) for value in (now, before) if isinstance(value, str)]
    return len(names) == 2 and names[0] == names[1]


def _still_meant(settings: Table, section: str, chosen: str, folder: Path) -> Table:
    """Returns the file's keys that still apply, as they belong to the method or model that it named."""
    if "name" in settings:
        is_meant = is_moved(chosen, settings["name"]) or defaults_from(chosen, folder) == settings["name"]
        return settings if is_meant else {}
    if section == "method" and chosen in BUILT_IN_METHODS:
        only_the_defaults = (
            PiccaSettings.model_fields.keys() - BUILT_IN_METHODS[chosen].settings.model_fields.keys()
        )
        return {key: value for key, value in settings.items() if key not in only_the_defaults}
    return settings


def _parse(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise InputError(f"--set {override}: write key=value, as in --set train.steps=100")
    value = _value(text)
    # A task may be named 2024, and a folder 2024-05-01.
    if key.endswith((*PATH_KEYS, ".name")) and not isinstance(value, str | list | dict):
        value = text
    return key, _located(key, value) if isinstance(value, str) else value


def _value(text: str) -> Any:
    """Parses TOML, or else takes a bare word. `True` and `.5` are not TOML, but their meaning is clear."""
    if text in ("True", "False"):
        return text == "True"
    try:
        return tomli.loads(f"value = {re.sub(r'^[.](?=[0-9])', '0.', text)}")["value"]
    except (ValueError, RecursionError):
        return text


def _located(key: str, value: str) -> str:
    """Makes a typed path absolute if it exists, as it means what it means in the user's shell."""
    if key == "model.pretrained":
        return from_here(value) if os.path.isfile(value) else value  # noqa: PTH113 (never raises)
    if key.endswith(PATH_KEYS):
        return from_here(value) if os.path.exists(value) else value  # noqa: PTH110
    if key == "method.name" and os.path.isfile(value.rpartition(":")[0]):  # noqa: PTH113
        return from_here(value)
    scheme, _, folder = value.partition(":")
    if key == "model.name" and scheme in ("local-dir", "transformers") and os.path.isdir(folder):  # noqa: PTH112
        return f"{scheme}:{from_here(folder)}"
    return value


def assign(table: Table, key: str, value: Any) -> None:
    """Sets a dotted key. An index or a name picks an entry of a list, as in benchmark.tasks.0.steps."""
    *path, leaf = key.split(".")
    inner: Any = table
    try:
        for part in path:
            inner = inner[_index(inner, part)] if isinstance(inner, list) else inner.setdefault(part, {})
        inner[int(leaf) if isinstance(inner, list) else leaf] = value
    except (AttributeError, IndexError, TypeError, ValueError):
        raise InputError(
            f"--set {key}: the profile has no such entry; use table.key, or a task's name or index from 0 "
            "as in benchmark.tasks.0.steps"
        ) from None


def _index(entries: list[Any], part: str) -> int:
    if re.fullmatch(r"[-+]?\d+", part):
        return int(part)
    return [entry.get("name") for entry in entries].index(part)

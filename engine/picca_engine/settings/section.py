"""The base of every table in a profile, and its errors: each names the key, the value and the way out."""

import difflib
import re
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo

from picca_engine.errors import suggest


class Section(BaseModel):
    """A table of a profile. It is strict, so that `steps = true` or `steps = "5"` is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


def absolute(path: str, info: ValidationInfo) -> str:
    """Makes a path absolute from the profile's folder, which the loader passes as context."""
    folder = (info.context or {}).get("folder", Path.cwd())
    try:
        return str(folder / Path(path).expanduser())
    except RuntimeError:
        raise ValueError("that user has no home folder; write the path in full") from None


LocalPath = Annotated[str, AfterValidator(absolute)]


WAYS_OUT = {
    "greater_than_equal": "use {ge} or more",
    "greater_than": "use more than {gt}",
    "less_than_equal": "use {le} or less",
    "less_than": "use less than {lt}",
    "int_type": "use a whole number, without quotes",
    "float_type": "use a number, without quotes",
    "finite_number": "use a finite number",
    "bool_type": "use true or false",
    "string_type": "use text in quotes",
    "string_too_short": "it cannot be empty",
    "string_too_long": "use at most {max_length} characters",
    "list_type": "use a list, as in [...] or [[a.table]]",
    "model_type": "use a table of keys",
    "too_short": "give at least {min_length}",
    "too_long": "the limit is {max_length:,} entries",
}


def keys_of(section: type[BaseModel], nested: Mapping[str, type[BaseModel]], at: str = "") -> Iterator[str]:
    """Yields every dotted key of a section. `nested` overrides the class at a key."""
    for name, field in section.model_fields.items():
        key = f"{at}{name}"
        yield key
        for kind in [nested[key]] if key in nested else [field.annotation, *get_args(field.annotation)]:
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from keys_of(kind, nested, f"{key}.")


def explain(error: ValidationError, keys: list[str], at: str = "") -> Iterator[tuple[str, str]]:
    """Yields (dotted key, message) for each finding. `keys` are all the valid ones."""
    for finding in error.errors():
        key = at + ".".join(str(part) for part in finding["loc"])
        kind, value = finding["type"], finding["input"]
        if kind == "extra_forbidden":
            yield key, f"{key} is not a known key; {_nearest_key(key, keys)}"
        elif kind == "missing":
            yield key, f"{key} is missing; add it"
        elif kind == "value_error" and isinstance(value, dict):
            yield key, f"{key}: {_way_out(finding)}" if key else _way_out(finding)
        else:
            yield key, f"{key} is {reprlib.repr(value)}; {_way_out(finding)}"


def _way_out(finding: Any) -> str:
    kind, context = finding["type"], finding.get("ctx", {})
    if kind == "literal_error":
        return suggest(str(finding["input"]), re.findall(r"'([^']*)'", context["expected"]))
    if kind == "value_error":
        return str(context["error"])
    if kind == "string_pattern_mismatch":
        return f"use a value that matches {context['pattern']}"
    return WAYS_OUT[kind].format(**context) if kind in WAYS_OUT else str(finding["msg"])


def _nearest_key(key: str, keys: list[str]) -> str:
    """Suggests a near spelling in the same table, else the same key in another, else the table's keys."""
    table, _, leaf = re.sub(r"\.\d+(?=\.)", "", key).rpartition(".")
    siblings = [valid.rpartition(".")[2] for valid in keys if valid.rpartition(".")[0] == table]
    prefix = f"{table}." if table else ""
    spelt = leaf.lower().replace("-", "_")
    initials = [name for name in siblings if "".join(word[0] for word in name.split("_")) == spelt]
    elsewhere = [valid for valid in keys if valid.rpartition(".")[2] == spelt]
    near = [prefix + name for name in initials + difflib.get_close_matches(spelt, siblings, cutoff=0.6)]
    candidates = near or sorted(elsewhere, key=lambda valid: valid.count("."))
    if candidates:
        return f"did you mean {candidates[0]}?"
    return f"{f'[{table}]' if table else 'a profile'} takes {', '.join(siblings)}"

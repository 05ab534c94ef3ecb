"""Writes docs/profiles.md from the settings' declarations: `python scripts/document_profiles.py`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from picca_engine import limits
from picca_engine.settings.methods import BUILT_IN_METHODS, MethodSettings
from picca_engine.settings.profile import Profile, model_defaults

PAGE = Path(__file__).parent.parent / "docs" / "profiles.md"
# Their entries have the keys of a task.
WITHOUT_A_TABLE = ("benchmark.holdout", "benchmark.skipped")
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
KINDS = {
    int: "whole number",
    float: "number",
    bool: "`true`, `false`",
    str: "text",
    list: "list",
    dict: "table",
}

OPENING = """\
<!-- Written by scripts/document_profiles.py. Edit that script or the settings, then run it. -->
# Profiles

A profile is a TOML file that describes one run. Only the tasks are required; every other key has a default
that suits the chosen model.

```toml
[model]
name = "ViT-B-16-quickgelu"

[benchmark]
protocol = "xtail"
root = "~/data"
shots = 16

[[benchmark.tasks]]
name = "eurosat"     # a catalogue name, found under the root
[[benchmark.tasks]]
name = "our-parts"
path = "parts"

[[benchmark.holdout]]  # scored, never trained on
name = "caltech101"

[train]
steps = 500
```

Relative paths start at the profile's folder.

A rival's name brings its [recipe](methods.md#rivals), and what the profile states overrules that. Keys under
`[fallback.lora]` and `[fallback.train]` hold only where that recipe is silent.

## Overrides

`--set key=value` takes a dotted key and a TOML value or a bare word. It can be repeated.

| Example | Note |
|---|---|
| `--set train.steps=100` | Replaces the file's `train.epochs` too. |
| `--set method.name=lora` | Drops the file's keys for its own method; so does `model.name`. |
| `--set benchmark.tasks.0.steps=50` | A number from 0, or a name, picks an entry of a list. |
| `--set benchmark.root=data` | A path that exists from the working folder is taken from there. |
| `--set 'benchmark.holdout=[{name="dtd"}]'` | A list is replaced whole. |
"""


def page() -> str:
    bridge = model_defaults("bridge", "picca")
    parts = [OPENING, *_sections(Profile, "", bridge), _limits()]
    return "\n".join(parts)


def _sections(parent: type[BaseModel], at: str, bridge: Mapping[str, Any]) -> Iterator[str]:
    for name, field in parent.model_fields.items():
        section, key = _section_of(field), f"{at}{name}"
        if section is MethodSettings:
            yield from _methods()
        elif section is not None and key not in WITHOUT_A_TABLE:
            listed = get_origin(field.annotation) is list
            title = f"`[[{key}]]` and `[[{at}holdout]]`" if listed else f"`[{key}]`"
            yield f"{'###' if at else '##'} {title}\n\n{_table(section.model_fields, bridge.get(name, {}))}"
            yield from _sections(section, f"{key}.", {})


def _methods() -> Iterator[str]:
    yield (
        f"## `[method]`\n\n{_table(MethodSettings.model_fields, {})}\n"
        "[Methods](methods.md) that are not listed below have no further keys.\n"
    )
    for name, method in BUILT_IN_METHODS.items():
        fields = {key: field for key, field in method.settings.model_fields.items() if key != "name"}
        if fields:
            yield f"### `{name}`\n\n{_table(fields, model_defaults('bridge', name).get('method', {}))}"


def _table(fields: Mapping[str, FieldInfo], bridge: Mapping[str, Any]) -> str:
    rows = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for key, field in fields.items():
        default = "required" if field.is_required() else _value(field.get_default(call_default_factory=True))
        if key in bridge and _value(bridge[key]) != default:
            default += f"; `bridge`: {_value(bridge[key])}"
        takes = ", ".join([*dict.fromkeys(_kinds(field.annotation)), *_bounds(field)])
        meaning = (field.description or "").replace("|", r"\|")
        rows.append(f"| `{key}` | {takes} | {default} | {meaning} |")
    return "\n".join(rows) + "\n"


def _value(value: object) -> str:
    return "unset" if value is None else f"`{json.dumps(value, ensure_ascii=False)}`"


def _kinds(annotation: Any) -> Iterator[str]:
    origin = get_origin(annotation) or annotation
    if origin is Literal:
        yield from (f"`{choice}`" for choice in get_args(annotation))
    elif isinstance(origin, type) and issubclass(origin, BaseModel):
        yield "table"
    elif isinstance(origin, type) and origin in KINDS:
        yield KINDS[origin]
    else:
        for member in get_args(annotation):
            yield from _kinds(member)


def _bounds(field: FieldInfo) -> Iterator[str]:
    for constraint in field.metadata:
        for name, sign in BOUNDS.items():
            if (bound := getattr(constraint, name, None)) is not None:
                yield f"{sign} {'2⁶³' if bound == 2**63 else bound}"


def _section_of(field: FieldInfo) -> type[BaseModel] | None:
    kinds = [field.annotation, *get_args(field.annotation)]
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def _limits() -> str:
    rows = {
        "A profile's size": f"{limits.PROFILE_BYTES // 2**20} MiB",
        "Tasks and held-out sets together": f"{limits.TASKS:,}",
        "Characters in a task's name": f"{limits.NAME_LENGTH:,}",
        "Classes in a task": f"{limits.CLASSES_PER_TASK:,}",
        "Pixels in an image": f"{limits.IMAGE_PIXELS:,}",
        "An image's long side over its short one": f"{limits.ASPECT_RATIO:,}",
        "Characters in a caption, class name, template, label or anchor": f"{limits.TEXT_LENGTH:,}",
        "Letters in one word of those": f"{limits.WORD_LENGTH:,}",
        "A line of `events.jsonl`": f"{limits.EVENT_BYTES // 2**20} MiB",
    }
    table = "".join(f"| {what} | {limit} |\n" for what, limit in rows.items())
    return f"## Limits\n\nInput past a limit is refused.\n\n| What | At most |\n|---|--:|\n{table}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

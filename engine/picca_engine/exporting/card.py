"""The model card: export.json, for people."""

import re
from importlib.resources import files
from typing import Any

import jinja2

from picca_engine.contract.text import printable


def model_card(record: dict[str, Any]) -> str:
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"text": _text, "figure": _figure, "python": repr}
    template = files(__package__).joinpath("card.md.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(record) + "\n"


def _text(text: str) -> str:
    """Users' names stay text, and never become a link, a tag or a table's border."""
    return re.sub(r"([\\`*_{}\[\]<>|#!&~$@]|:(?=//))", r"\\\1", printable(text))


def _figure(score: float | None) -> str:
    return "-" if score is None else f"{score:z.1f}"

"""What a study asks for, and what each kind of study provides."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from picca_engine.errors import InputError
from picca_engine.settings.methods import CertificateSettings
from picca_engine.settings.profile import Profile
from picca_tui.reporting.document import Section

if TYPE_CHECKING:
    from picca_tui.studies.stored import Study

MOST_VARIANTS = 1_000
Varied = Mapping[str, Sequence[str]]
"""Each key's values, as `--set` takes them."""
_PIECE = re.compile(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class Variant:
    label: str
    overrides: Sequence[str] = ()
    order: Sequence[int] = ()
    """The places of the profile's tasks, where they are trained in another order."""


@dataclass(frozen=True)
class Request:
    profile: Profile
    varied: Varied = field(default_factory=dict)
    orders: int = 5


@dataclass(frozen=True)
class Kind:
    title: str
    variants: Callable[[Request], list[Variant]]
    analyse: Callable[["Study"], Section]
    """Of the runs that have finished, however few."""
    options: Sequence[str] = ()
    """Those of the command's options that only some kinds take."""
    measure: Callable[["Study", int | None], int] | None = None
    """What it needs beyond the runs' own results, on the given GPU if any. Returns an exit code."""


def certificate_of(profile: Profile, kind: str) -> CertificateSettings:
    if not isinstance(profile.method, CertificateSettings):
        raise InputError(
            f"study {kind}: method.name is {profile.method.name!r}, which has no certificate; "
            "add --set method.name=picca or picca-paper, or vary its own keys with `study grid`"
        )
    return profile.method


def parse_varied(texts: Sequence[str]) -> Varied:
    varied: dict[str, list[str]] = {}
    for text in texts:
        key, _, listed = (part.strip() for part in text.partition("="))
        values = _split(listed.removesuffix(","))
        if not key or not all(values):
            raise InputError(f"--vary {text}: write a key and its values, as in --vary lora.rank=4,8,16")
        if key in varied:
            raise InputError(f"--vary {text}: {key} is varied twice; list all its values in one --vary")
        if key == "train.seed":
            raise InputError(f"--vary {text}: every variant runs with each seed; use --seeds")
        varied[key] = values
    return varied


def combinations(varied: Varied) -> list[Variant]:
    """Labelled by the keys' last words, where those tell them apart."""
    words = [key.rpartition(".")[2] for key in varied]
    names = words if len(set(words)) == len(words) else list(varied)
    chosen = list(itertools.islice(itertools.product(*varied.values()), MOST_VARIANTS + 1))
    if len(chosen) > MOST_VARIANTS:
        raise InputError(f"--vary: it gives more than {MOST_VARIANTS:,} combinations; list fewer values")
    return [
        Variant(" ".join(map(_word, names, values)), list(map("{}={}".format, varied, values)))
        for values in chosen
    ]


def _word(name: str, value: str) -> str:
    return value if name == "name" else f"{name}={value}"


def _split(text: str) -> list[str]:
    """At the commas that are in no string, list or table."""
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]

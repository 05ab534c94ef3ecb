"""What a study asks for, what each kind provides, and its folder.

study.json names the runs; every figure is read from those.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, ValidationError

from picca_engine.contract.requirements import SCORED, figures_of
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError
from picca_engine.settings.methods import CertificateSettings
from picca_engine.settings.profile import Profile
from picca_engine.stored import read_json, write_json
from picca_tui.reports.comparison import Group, Member
from picca_tui.reports.document import Section

STUDIES = "studies"
RECORD = "study.json"


class VariantRecord(BaseModel):
    label: str
    overrides: list[str]
    runs: list[str]
    """The runs' folders, which lie beside `studies`; one for each seed."""


class StudyRecord(BaseModel):
    kind: str
    profile: str
    seeds: list[int]
    metric: str
    draws: int
    variants: list[VariantRecord]
    left_out: list[str] = []
    """Why each variant that was asked for and not trained is the same as another."""


@dataclass(frozen=True)
class Study:
    folder: Path
    record: StudyRecord

    def write(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(self.folder / RECORD, self.record.model_dump())
        except OSError as error:
            raise InputError(f"{self.folder}: cannot be written: {error.strerror}; use --logs DIR") from None

    @cached_property
    def groups(self) -> list[Group]:
        """A group for each variant, with the runs that exist."""
        return [Group("", variant.label, self._members(variant.runs)) for variant in self.record.variants]

    def _members(self, names: Sequence[str]) -> list[Member]:
        runs = [RunFolder(self.folder.resolve().parent.parent / name) for name in names]
        return [Member.of(run) for run in runs if run.is_run()]

    def by_seed(self, group: Group, key: str | None = None) -> dict[int | None, float]:
        """Returns each finished run's figure; by default, the study's metric."""
        scores = {run.seed: figures_of(run.summary).get(key or self.record.metric) for run in group.finished}
        return {seed: score for seed, score in scores.items() if score is not None}

    @property
    def sign(self) -> int:
        """The sign that makes the study's metric better where it is higher."""
        metric = self.record.metric
        return -1 if "forgetting" in metric and "." not in metric.removeprefix(SCORED) else 1


def find_study(name: str, logs: Path) -> Study | None:
    """Returns the study that has this folder or this name, if any."""
    for folder in (Path(name), logs / STUDIES / name):
        if (folder / RECORD).is_file():
            try:
                return Study(folder, StudyRecord.model_validate(read_json(folder / RECORD)))
            except ValidationError:
                raise InputError(
                    f"{folder / RECORD}: it is damaged; repeat the `picca-tui study` command, "
                    "which writes it again and keeps the runs"
                ) from None
    return None


MOST_VARIANTS = 1_000
Varied = Mapping[str, Sequence[str]]
"""Each key's values, as `--set` takes them."""
_PIECE = re.compile(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class Variant:
    label: str
    overrides: Sequence[str] = ()
    order: Sequence[int] = ()
    """The indices of the profile's tasks, where they are trained in another order."""


@dataclass(frozen=True)
class StudyOptions:
    profile: Profile
    varied: Varied = field(default_factory=dict)
    orders: int = 5


@dataclass(frozen=True)
class Kind:
    title: str
    variants: Callable[[StudyOptions], list[Variant]]
    analyse: Callable[[Study], Section]
    """Analyses the runs that have finished, however few."""
    options: Sequence[str] = ()
    """Those of the command's options that only some kinds take."""
    measure: Callable[[Study, int | None], int] | None = None
    """Measures what the runs did not, on the given GPU if any, and returns an exit code."""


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
    """Returns a variant for each combination, labelled by the keys' last words if those tell them apart."""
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
    """Splits values at the commas that are in no string, list or table."""
    values = [""]
    depth = 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]

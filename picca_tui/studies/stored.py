"""A study's folder. study.json names the runs; every figure is read from those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, ValidationError

from picca_engine.contract.requirements import SCORED, figures_of
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError
from picca_engine.stored import read_json, write_json
from picca_tui.comparing.groups import Group, Member
from picca_tui.comparing.settings import stored_settings

STUDIES, RECORD = "studies", "study.json"


class VariantRecord(BaseModel):
    label: str
    overrides: list[str]
    runs: list[str]
    """Folders beside `studies`, one for each seed."""


class StudyRecord(BaseModel):
    kind: str
    profile: str
    seeds: list[int]
    metric: str
    draws: int
    variants: list[VariantRecord]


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
        """One for each variant, with the runs that exist."""
        return [Group("", variant.label, self._members(variant.runs)) for variant in self.record.variants]

    def _members(self, names: Sequence[str]) -> list[Member]:
        runs = [RunFolder(self.folder.resolve().parent.parent / name) for name in names]
        return [Member(run, stored_settings(run), run.state()) for run in runs if run.is_run()]

    def by_seed(self, group: Group, key: str | None = None) -> dict[int | None, float]:
        """Each finished run's figure; by default, the study's metric."""
        found = {one.seed: figures_of(one.summary).get(key or self.record.metric) for one in group.finished}
        return {seed: score for seed, score in found.items() if score is not None}

    @property
    def sign(self) -> int:
        """The metric times this is better where it is higher."""
        metric = self.record.metric
        return -1 if "forgetting" in metric and "." not in metric.removeprefix(SCORED) else 1


def find_study(name: str, logs: Path) -> Study | None:
    """By its folder, or by its name."""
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

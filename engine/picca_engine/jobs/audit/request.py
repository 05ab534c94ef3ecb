"""From the words after `picca-tui audit` to the models and the pairs that they mean."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from picca_engine import limits
from picca_engine.contract.run_folder import RunFolder, find_run, list_runs
from picca_engine.errors import InputError, suggest
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings
from picca_engine.settings.loading import build_profile, load_profile
from picca_engine.settings.profile import WEIGHT_SUFFIXES

BASE_EXAMPLE = "--base ViT-B-16-quickgelu@openai"


@dataclass(frozen=True)
class Subject:
    """A run, or a name with its weights, or a bare file of weights."""

    label: str
    run: str | None = None
    after: str | None = None
    name: str = ""
    pretrained: str | None = None
    file: str | None = None


@dataclass(frozen=True)
class Pairs:
    entry: TaskSettings
    benchmark: BenchmarkSettings
    """Says how the entry is split and worded, and whether it was trained on."""
    run: str | None = None
    """The run whose own set it is, and whose records say which images that scored."""


@dataclass(frozen=True)
class AuditRequest:
    base: Subject | None
    """None for the model that the tuned run began with."""
    tuned: Subject
    pairs: list[Pairs]

    @property
    def scope(self) -> str:
        """The part of a verdict's key by which an audit of other sets or models lifts no miss."""
        what = f"the audit on {', '.join(sorted(pairs.entry.name for pairs in self.pairs))}"
        what += f" after {self.tuned.after}" if self.tuned.after else ""
        return what + (f" against {self.base.label}" if self.base else "")


def subjects(tuned: str, base: str | None, after: str | None, logs: Path) -> tuple[Subject | None, Subject]:
    """Returns (base, tuned)."""
    subject, base_subject = _subject(tuned, logs), None if base is None else _subject(base, logs)
    if not subject.run and base_subject is None:
        runs = [run.name for run in list_runs(logs)[-20:]]
        hint = f" ({suggest(tuned, runs)})" if runs and not subject.file else ""
        raise InputError(
            f"{tuned}: it is no run in {logs}{hint}; "
            f"for a model from elsewhere, say what it was fine-tuned from, as in {BASE_EXAMPLE}"
        )
    if base_subject is not None and base_subject.file:
        raise InputError(f"--base {base}: a file does not say its architecture; write NAME@{base}")
    if after is not None and not subject.run:
        raise InputError(f"--after {after}: it picks a task of a run, and {tuned} is none; leave it out")
    label = subject.label if after is None else f"{subject.label} after {after}"
    return base_subject, replace(subject, after=after, label=label)


def _subject(text: str, logs: Path) -> Subject:
    path = _located(text)
    if not text.strip():
        raise InputError("a model's name is empty; name a run, a folder, a file or a model")
    for folder in (path, logs / text):
        if RunFolder(folder).is_run():
            return Subject(label=text, run=str(find_run(folder, logs).path))
    if os.path.isfile(path):  # noqa: PTH113 (never raises)
        return Subject(label=text, file=str(path))
    name, _, weights = (text, "", "") if os.path.isdir(path) else text.partition("@")  # noqa: PTH112
    if name.endswith(WEIGHT_SUFFIXES) and not os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"{text}: no such file; correct the path")
    is_file = weights and os.path.isfile(_located(weights))  # noqa: PTH113
    return Subject(label=text, name=name, pretrained=str(_located(weights)) if is_file else weights or None)


def model_name(subject: Subject) -> str:
    return RunFolder(Path(subject.run)).profile().model.name if subject.run else subject.name


def pairs_named(texts: Sequence[str], base: Subject | None, tuned: Subject, root: str | None) -> list[Pairs]:
    """Resolves --pairs, by default to a run's held-out sets. A run's sets are read as it read them."""
    run = tuned.run or (base.run if base else None)
    of_run = RunFolder(Path(run)).profile().benchmark if run else None
    if not texts and not (of_run and of_run.holdout):
        raise InputError(
            f"{tuned.label}: it brings no held-out set; name image-text pairs or labelled images with "
            "--pairs, as a path or a catalogue name"
        )
    table = {"model": {"name": model_name(base or tuned)}, "benchmark": {"tasks": [{"name": " "}]}}
    usual = build_profile(table, Path.cwd()).benchmark
    chosen = (
        [] if texts or of_run is None else [Pairs(entry=entry, benchmark=of_run) for entry in of_run.holdout]
    )
    stems = Counter(_located(text).name for text in set(texts))
    for text in dict.fromkeys(texts):
        chosen += _pairs(text, of_run, usual, by_stem=stems[_located(text).name] == 1)
    names = Counter(name for pairs in chosen for name in pairs.entry.part_names())
    for name in (name for name, count in names.items() if count > 1):
        raise InputError(f"--pairs: two sets are named {name}; leave one out")
    moved = {"root": str(_located(root))} if root else {}
    return [
        Pairs(
            pairs.entry, pairs.benchmark.model_copy(update=moved), run if pairs.benchmark is of_run else None
        )
        for pairs in chosen
    ]


def _pairs(
    text: str, of_run: BenchmarkSettings | None, usual: BenchmarkSettings, *, by_stem: bool
) -> list[Pairs]:
    if not text.strip():
        raise InputError("--pairs is empty; give a path or a catalogue name")
    if text.endswith(".toml"):
        benchmark = load_profile(text).benchmark
        return [Pairs(entry=entry, benchmark=benchmark) for entry in (*benchmark.tasks, *benchmark.holdout)]
    path = _located(text)
    for entry in (*of_run.tasks, *of_run.holdout) if of_run else ():
        # By its path too, or a folder that the run split would be scored with its training images.
        if of_run and (entry.name == text or (entry.path and Path(entry.path).resolve() == path.resolve())):
            return [Pairs(entry=entry, benchmark=of_run)]
    if "://" in text or text.startswith("hf:"):
        entry = TaskSettings(name=text[-limits.NAME_LENGTH :], path=text)
    elif os.path.exists(path) or "/" in text or "." in text:  # noqa: PTH110
        entry = TaskSettings(name=((by_stem and path.name) or text)[-limits.NAME_LENGTH :], path=str(path))
    else:
        entry = TaskSettings(name=text[: limits.NAME_LENGTH])
    kept = of_run.model_dump(include={"root", "prompts", "split_source"}, exclude_none=True) if of_run else {}
    placeholder = TaskSettings(name=f"not {entry.name}"[: limits.NAME_LENGTH])
    benchmark = usual.model_copy(update=kept | {"tasks": [placeholder], "holdout": [entry]})
    return [Pairs(entry=entry, benchmark=benchmark)]


def _located(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111 (never raises)

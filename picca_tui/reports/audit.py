"""`picca-tui audit`: hands the engine its job, and shows what that found."""

import os
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from picca_engine import limits
from picca_engine.contract.audit_request import FIGURES, Pairs, Subject
from picca_engine.contract.metrics import Score, mean_of_all
from picca_engine.contract.run_folder import RunFolder, find_run, list_runs
from picca_engine.errors import InputError, suggest
from picca_engine.settings.benchmark import BenchmarkSettings, TaskSettings
from picca_engine.settings.loading import build_profile, load_profile
from picca_engine.settings.profile import WEIGHT_SUFFIXES
from picca_tui.reports.document import (
    NOT_CLIP,
    Cell,
    Column,
    Document,
    Figure,
    Plot,
    Section,
    Table,
    Trace,
    ranked,
)

BASE_EXAMPLE = "--base ViT-B-16-quickgelu@openai"


def subjects(tuned: str, base: str | None, after: str | None, logs: Path) -> tuple[Subject | None, Subject]:
    """(base, tuned)"""
    ours, theirs = _subject(tuned, logs), None if base is None else _subject(base, logs)
    if not ours.run and theirs is None:
        runs = [run.name for run in list_runs(logs)[-20:]]
        hint = f" ({suggest(tuned, runs)})" if runs and not ours.file else ""
        raise InputError(
            f"{tuned}: it is no run in {logs}{hint}; "
            f"for a model from elsewhere, say what it was fine-tuned from, as in {BASE_EXAMPLE}"
        )
    if theirs is not None and theirs.file:
        raise InputError(f"--base {base}: a file does not say its architecture; write NAME@{base}")
    if after is not None and not ours.run:
        raise InputError(f"--after {after}: it picks a task of a run, and {tuned} is none; leave it out")
    label = ours.label if after is None else f"{ours.label} after {after}"
    return theirs, ours.model_copy(update={"after": after, "label": label})


def _subject(text: str, logs: Path) -> Subject:
    path = _located(text)
    if not text.strip():
        raise InputError("a model's name is empty; name a run, a folder, a file or a model")
    for place in (path, logs / text):
        if RunFolder(place).is_run():
            return Subject(label=text, run=str(find_run(place, logs).path))
    if os.path.isfile(path):  # noqa: PTH113 (never raises)
        return Subject(label=text, file=str(path))
    name, _, weights = (text, "", "") if os.path.isdir(path) else text.partition("@")  # noqa: PTH112
    if name.endswith(WEIGHT_SUFFIXES) and not os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"{text}: no such file; correct the path")
    is_file = weights and os.path.isfile(_located(weights))  # noqa: PTH113
    return Subject(label=text, name=name, pretrained=str(_located(weights)) if is_file else weights or None)


def model_name(subject: Subject) -> str:
    return RunFolder(Path(subject.run)).profile().model.name if subject.run else subject.name


def pairs_named(texts: Sequence[str], base: Subject | None, tuned: Subject, root: Path | None) -> list[Pairs]:
    """A run's own sets are read as the run read them. With none named, its held-out sets are taken."""
    run = tuned.run or (base and base.run)
    own = RunFolder(Path(run)).profile().benchmark if run else None
    if not texts and not (own and own.holdout):
        raise InputError(
            f"{tuned.label}: it brings no held-out set; name image-text pairs or labelled images with "
            "--pairs, as a path or a catalogue name"
        )
    table = {"model": {"name": model_name(base or tuned)}, "benchmark": {"tasks": [{"name": " "}]}}
    usual = build_profile(table, Path.cwd()).benchmark
    found = [] if texts or own is None else [Pairs(entry=entry, benchmark=own) for entry in own.holdout]
    stems = Counter(_located(text).name for text in set(texts))
    for text in dict.fromkeys(texts):
        found += _pairs(text, own, usual, by_stem=stems[_located(text).name] == 1)
    names = Counter(name for pairs in found for name in pairs.entry.part_names())
    for name in (name for name, count in names.items() if count > 1):
        raise InputError(f"--pairs: two sets are named {name}; leave one out")
    moved = {"root": str(_located(str(root)))} if root else {}
    return [Pairs(entry=one.entry, benchmark=one.benchmark.model_copy(update=moved)) for one in found]


def _pairs(
    text: str, own: BenchmarkSettings | None, usual: BenchmarkSettings, *, by_stem: bool
) -> list[Pairs]:
    if not text.strip():
        raise InputError("--pairs is empty; give a path or a catalogue name")
    if text.endswith(".toml"):
        benchmark = load_profile(text).benchmark
        return [Pairs(entry=entry, benchmark=benchmark) for entry in (*benchmark.tasks, *benchmark.holdout)]
    path = _located(text)
    for entry in (*own.tasks, *own.holdout) if own else ():
        # By its path too, or a folder that the run split would be scored with its training images.
        if own and (entry.name == text or (entry.path and Path(entry.path).resolve() == path.resolve())):
            return [Pairs(entry=entry, benchmark=own)]
    if "://" in text or text.startswith("hf:"):
        entry = TaskSettings(name=text[-limits.NAME_LENGTH :], path=text)
    elif os.path.exists(path) or "/" in text or "." in text:  # noqa: PTH110
        entry = TaskSettings(name=((by_stem and path.name) or text)[-limits.NAME_LENGTH :], path=str(path))
    else:
        entry = TaskSettings(name=text[: limits.NAME_LENGTH])
    kept = own.model_dump(include={"root", "prompts", "split_source"}, exclude_none=True) if own else {}
    placeholder = TaskSettings(name=f"not {entry.name}"[: limits.NAME_LENGTH])
    benchmark = usual.model_copy(update=kept | {"tasks": [placeholder], "holdout": [entry]})
    return [Pairs(entry=entry, benchmark=benchmark)]


def _located(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111 (never raises)


Audit = dict[str, Any]
MOST_DRAWN = 8
LIBRARIES = ("picca-tui", "torch", "open_clip_torch", "transformers")
GEOMETRY = (
    Column("image_angle", "Image angle (°)", 1),
    Column("text_angle", "Text angle (°)", 1),
    Column("spectral", "Spectral drift", 3),
    Column("image_cka", "Image CKA", 3),
    Column("text_cka", "Text CKA", 3),
)
ACCURACY = (
    Column("base_accuracy", "Base", 1),
    Column("accuracy", "Tuned", 1),
    Column("accuracy_change", "Change", 1, signed=True),
)


def figure_names(pairs: Sequence[Pairs]) -> list[str]:
    names = [name for one in pairs for name in one.entry.part_names()]
    return [*FIGURES, *(f"set.{name}.{key}" for name in names for key in FIGURES)]


def means(sets: Sequence[dict[str, Any]]) -> dict[str, Score]:
    return {key: mean_of_all(one["figures"][key] for one in sets) for key in FIGURES}


def figures_of(audit: Audit) -> dict[str, Score]:
    own = {
        f"set.{one['name']}.{key}": value for one in audit["sets"] for key, value in one["figures"].items()
    }
    return audit["figures"] | own


def audit_document(audit: Audit, *, in_full: bool) -> Document:
    sets = audit["sets"]

    def rows(first: Sequence[Sequence[Cell]], columns: Sequence[Column]) -> list[list[Cell]]:
        own = [
            [one["name"], *start, *(one["figures"][c.key] for c in columns)]
            for one, start in zip(sets, first, strict=True)
        ]
        mean = ["(mean)", *[""] * len(first[0]), *(audit["figures"][column.key] for column in columns)]
        return own + [mean] * (len(sets) > 1)

    accuracy = Table(
        "accuracy",
        "Score in percent",
        [Column("set", "Set"), Column("metric", "Metric"), Column("pairs", "Images", 0), *ACCURACY],
        rows([[one["metric"], one["pairs"]] for one in sets], ACCURACY),
    )
    geometry = Table(
        "geometry",
        "Drift from the base",
        [Column("set", "Set"), Column("directions", "k", 0), *GEOMETRY],
        rows([[len(one["spectrum"])] for one in sets], GEOMETRY),
        "Angles are the mean principal angle between the two models' top k canonical subspaces, and spectral "
        "drift the distance between their canonical correlations. "
        "A CKA of 1 is no change beyond rotation and scale.",
    )
    sections = [Section("Results", [accuracy, geometry])]
    if in_full:
        sections += [_spectra(sets), _checks(audit), _versions(audit)]
    notes = [NOT_CLIP] * (audit["model"] == "bridge")
    notes += [
        f"{name}: {count:,} unreadable images are left out."
        for name, count in audit["skipped_images"].items()
    ]
    return Document(
        "Audit", f"{audit['tuned']} against {audit['base']}", [one for one in sections if one.items], notes
    )


def _spectra(sets: Sequence[dict[str, Any]]) -> Section:
    def traces(one: dict[str, Any], labels: dict[str, str]) -> list[Trace]:
        return [
            Trace(label, ranked(one[key]), markers=True, reference=label == "base")
            for key, label in labels.items()
        ]

    spectra = {"base_spectrum": "base", "spectrum": "tuned"}
    angles = {"image_angles": "image tower", "text_angles": "text tower"}
    plots = [
        Plot(f"{one['name']}: {title}", "Direction", y, traces(one, labels), floor=0, whole_x=True)
        for one in sets[:MOST_DRAWN]
        for title, y, labels in (
            ("canonical spectra", "Correlation ρ", spectra),
            ("principal angles", "Degrees", angles),
        )
    ]
    titles = ("Base ρ", "Tuned ρ", "Image angle (°)", "Text angle (°)")
    columns = [Column("set", "Set"), Column("direction", "Direction", 0)]
    columns += map(Column, spectra | angles, titles, (3, 3, 1, 1))
    rows = [
        [one["name"], place, *values]
        for one in sets
        for place, values in enumerate(zip(*map(one.get, spectra | angles), strict=True), 1)
    ]
    caption = "Correlations descend and angles ascend, so the two panels number their directions apart."
    cut = [f"Only the first {MOST_DRAWN} sets are drawn."] * (len(sets) > MOST_DRAWN)
    table = Table("spectra", "Spectra and angles", columns, rows, folded=True)
    return Section("Spectra and angles", [Figure("spectra", caption, plots), table], cut)


def _checks(audit: Audit) -> Section:
    columns = [
        Column("requirement", "Requirement"),
        Column("verdict", "Verdict"),
        Column("value", "Value", 3),
    ]
    rows = [
        [one["requirement"], "holds" if one["holds"] else "missed", one["value"]]
        for one in audit["requirements"]
    ]
    return Section(
        "Requirements", [Table("requirements", "Conditions of --require", columns, rows)] if rows else []
    )


def _versions(audit: Audit) -> Section:
    rows = [["device", audit["device"]], *([name, version(name)] for name in LIBRARIES)]
    return Section(
        "Versions",
        [Table("versions", "Measured with", [Column("name", "Name"), Column("version", "Version")], rows)],
    )

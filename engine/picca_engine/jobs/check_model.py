"""The part of `picca-tui check` that loads the model, and draws what it will see."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from picca_engine.batches.inspection import inspect_images
from picca_engine.data.task_pixels import spread
from picca_engine.data.task_records import read_task_records
from picca_engine.data.tasks import Split, Task, pair_texts
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError, Progress, printable
from picca_engine.models.encoder import DualEncoder, Resizer, plain_resizer
from picca_engine.models.factory import NOT_DOWNLOADED, build_model, check_model
from picca_engine.settings.profile import Profile

COLUMNS, MOST_ROWS = 6, 60
TILE, GAP, LINE, PROMPT_LINES, LETTERS = 224, 12, 18, 3, 28
# No grey, so that white, black and padded images all show their edges.
PAPER, INK = (226, 232, 242), (20, 24, 32)
MARK = "picca-tui check --preview"


@dataclass
class Tried:
    model: DualEncoder | None = None
    """On the CPU. None if it cannot be loaded, or has not been downloaded."""
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def try_model(
    profile: Profile,
    tasks: Sequence[Task],
    progress: Progress,
    *,
    download: bool = False,
    preview: str | None = None,
    parent: Path | None = None,
) -> Tried:
    tried, inherited = Tried(), read_task_records(parent) if parent else {}
    try:
        found = check_model(profile.model, False)
        if download or NOT_DOWNLOADED not in found:
            tried.model = _loaded(profile, progress)
            found = f"{profile.model.name}: loads" if download else f"{found}; it loads"
        tried.notes += [f"model {found}", *(tried.model.backbone.notes if tried.model else ())]
    except InputError as error:
        tried.problems += error.problems
    # What is blank when it is whole is blank to any model.
    resizer = tried.model.backbone.resizer if tried.model else plain_resizer((TILE, TILE), "squash")
    try:
        tried.notes += inspect_images([task for task in tasks if task.name not in inherited], resizer)
    except InputError as error:
        tried.problems += error.problems
    if preview and tried.model is None and not tried.problems:
        tried.problems.append("--preview needs the model, which is not downloaded yet; add --download")
    if preview and tried.model and tasks:
        try:
            tried.notes.append(write_preview(Path(preview).expanduser(), tasks, resizer))
        except InputError as error:
            tried.problems += error.problems
    return tried


@torch.no_grad()
def _loaded(profile: Profile, progress: Progress) -> DualEncoder:
    model = build_model(profile, Placement(), progress)
    for name, tensor in model.backbone.net.named_parameters():
        if not tensor.isfinite().all():
            raise InputError(f"{profile.model.name}: {name} holds values that are not finite; use others")
    return model


def write_preview(file: Path, tasks: Sequence[Task], resizer: Resizer) -> str:
    """A row for each split of each task. Returns a note."""
    from matplotlib import get_data_path

    font = ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 14)
    splits = [
        (f"{task.name}: {len(split):,} {what}", task, split)
        for task in tasks
        for what, split in (("to train on", task.train), ("to score", task.test))
        if split
    ]
    rows, height = splits[:MOST_ROWS], GAP + LINE + GAP // 2 + TILE + PROMPT_LINES * LINE + GAP // 2
    sheet = Image.new("RGB", (GAP + COLUMNS * (TILE + GAP), len(rows) * height), PAPER)
    pen = ImageDraw.Draw(sheet)
    for row, (title, task, split) in enumerate(rows):
        pen.text((GAP, row * height + GAP), printable(title), INK, font, stroke_width=0.3)
        top, shown = row * height + GAP + LINE + GAP // 2, _varied(split)
        for column, (source, text) in enumerate(zip(shown.images, pair_texts(task, shown), strict=True)):
            left, seen = GAP + column * (TILE + GAP), resizer.resize(source.open())
            zoom = TILE / max(seen.size)
            # Not smoothed, so that it shows how few pixels the model has.
            size = (round(seen.width * zoom), round(seen.height * zoom))
            sheet.paste(seen.resize(size, Image.Resampling.NEAREST if zoom >= 1 else None), (left, top))
            lines = textwrap.wrap(printable(text[:500]), LETTERS, max_lines=PROMPT_LINES, placeholder=" ...")
            pen.multiline_text((left, top + TILE + 3), "\n".join(lines), INK, font)
    try:
        if file.exists() and MARK.encode() not in file.read_bytes():
            raise InputError(f"--preview {file}: it exists, and is no earlier preview; name another")
        about = PngImagePlugin.PngInfo()
        about.add_text("Software", MARK)
        sheet.save(file, "PNG", pnginfo=about)
    except OSError as error:
        raise InputError(f"--preview {file}: cannot be written: {error.strerror}; name another") from None
    some = f"the first {len(rows)} of {len(splits):,} splits" if splits[MOST_ROWS:] else "each split"
    return f"Wrote {file}: images of {some} as the model sees them, with their prompts"


def _varied(split: Split) -> Split:
    """A row's worth, of as many classes as fit."""
    by_label: dict[int, list[int]] = {}
    for index, label in enumerate(split.labels or [0] * len(split)):
        by_label.setdefault(label, []).append(index)
    groups = [spread(by_label[label], COLUMNS) for label in spread(sorted(by_label), COLUMNS)]
    turns = [index for index in chain.from_iterable(zip_longest(*groups)) if index is not None]
    return split.take(sorted(turns[:COLUMNS]))

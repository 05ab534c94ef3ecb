"""The part of `picca-tui check` that loads the model, and draws what it will see."""

import textwrap
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from picca_engine.batches.inspection import inspect_images
from picca_engine.contract.new_run import PlannedRun
from picca_engine.data.judging import judge_texts
from picca_engine.data.task_pixels import spread
from picca_engine.data.task_records import read_task_records
from picca_engine.data.tasks import Split, Task, pair_texts
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError, Progress, collecting, printable
from picca_engine.jobs.check_machine import describe_machine
from picca_engine.methods.registry import check_method, resolve_method
from picca_engine.models.encoder import DualEncoder, Resizer, plain_resizer
from picca_engine.models.factory import NOT_DOWNLOADED, build_model, check_model
from picca_engine.settings.profile import Profile

COLUMNS, MOST_ROWS = 6, 60
TILE, GAP, LINE = 224, 12, 18
PROMPT_LINES, LETTERS = 3, 28
# The paper is no grey, so that white, black and padded images all show their edges.
PAPER, INK = (226, 232, 242), (20, 24, 32)
MARK = "picca-tui check --preview"


def try_model(
    plan: PlannedRun,
    tasks: Sequence[Task],
    problems: list[str],
    progress: Progress,
    *,
    download: bool,
    preview: str | None,
) -> tuple[list[str], bool]:
    """Tries the model, the method and the device. Returns (notes, whether the model loaded).

    What stands in a run's way is added to `problems`.
    """
    profile = plan.profile
    inherited = read_task_records(plan.parent) if plan.parent else {}
    new_tasks = [task for task in tasks if task.name not in inherited]
    model = None
    notes = []
    with collecting(problems):
        state = check_model(profile.model, False)
        if download or NOT_DOWNLOADED not in state:
            model = _loaded(profile, progress)
            state = f"{profile.model.name}: loads" if download else f"{state}; it loads"
        notes += [f"model {state}", *(model.backbone.notes if model else ())]
        if preview and model is None:
            raise InputError("--preview needs the model, which is not downloaded yet; add --download")
    # What is blank when it is whole is blank to any model.
    resizer = model.backbone.resizer if model else plain_resizer((TILE, TILE), "squash")
    with collecting(problems):
        notes += inspect_images(new_tasks, resizer)
    if preview and model and tasks:
        with collecting(problems):
            notes.append(write_preview(Path(preview).expanduser(), tasks, resizer))
    with collecting(problems):
        notes += judge_texts(new_tasks, model.backbone.tokenize) if model else ()
    with collecting(problems):
        # What a parent's method started from need not exist for ever.
        (resolve_method if plan.parent else check_method)(profile, plan.code)
    # Downloads are often made on a login node, which has no GPU.
    with collecting(notes if download else problems):
        notes += describe_machine(profile, tasks)
    return [line for note in notes for line in note.splitlines()], model is not None


@torch.no_grad()
def _loaded(profile: Profile, progress: Progress) -> DualEncoder:
    model = build_model(profile, Placement(), progress)
    for name, tensor in model.backbone.net.named_parameters():
        # A sum is not finite if any of its terms is not, and it needs no copy.
        if not tensor.sum().isfinite():
            raise InputError(f"{profile.model.name}: {name} holds values that are not finite; use others")
    return model


def write_preview(file: Path, tasks: Sequence[Task], resizer: Resizer) -> str:
    """Draws a row of images for each split of each task, and returns a note."""
    from matplotlib import get_data_path

    font = ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 14)
    splits = [
        (f"{task.name}: {len(split):,} {what}", task, split)
        for task in tasks
        for what, split in (("to train on", task.train), ("to score", task.test))
        if split
    ]
    rows = splits[:MOST_ROWS]
    height = GAP + LINE + GAP // 2 + TILE + PROMPT_LINES * LINE + GAP // 2
    sheet = Image.new("RGB", (GAP + COLUMNS * (TILE + GAP), len(rows) * height), PAPER)
    pen = ImageDraw.Draw(sheet)
    for row, (title, task, split) in enumerate(rows):
        pen.text((GAP, row * height + GAP), printable(title), INK, font, stroke_width=0.3)
        top = row * height + GAP + LINE + GAP // 2
        shown = _varied(split)
        for column, (source, text) in enumerate(zip(shown.images, pair_texts(task, shown), strict=True)):
            left = GAP + column * (TILE + GAP)
            image = resizer.resize(source.open())
            zoom = TILE / max(image.size)
            # It is not smoothed, so that it shows how few pixels the model has.
            size = (round(image.width * zoom), round(image.height * zoom))
            sheet.paste(image.resize(size, Image.Resampling.NEAREST if zoom >= 1 else None), (left, top))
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
    """Returns a row's worth of a split, with as many classes as fit."""
    by_label: dict[int, list[int]] = {}
    for index, label in enumerate(split.labels or [0] * len(split)):
        by_label.setdefault(label, []).append(index)
    groups = [spread(by_label[label], COLUMNS) for label in spread(sorted(by_label), COLUMNS)]
    turns = [index for index in chain.from_iterable(zip_longest(*groups)) if index is not None]
    return split.take(sorted(turns[:COLUMNS]))

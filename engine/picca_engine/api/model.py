"""A model to embed and classify with."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from picca_engine.api.labels import class_names, resolve_labels, rule_for, sets_meant
from picca_engine.api.restore import (
    exported_head,
    exported_sets,
    head_tensors,
    in_full_precision,
    open_encoder,
    restore_encoder,
    with_update,
)
from picca_engine.api.runs import PathName, read_run
from picca_engine.api.task_ends import TaskEnd, find_task_end
from picca_engine.contract.export_record import HEAD_FILE, RECORD_FILE, WAY_OUT, read_export, verify_export
from picca_engine.data.decoding import size_fault, upright
from picca_engine.data.images import FileImage
from picca_engine.data.pixels import as_stored, to_rgb
from picca_engine.data.task_records import TaskRecord, read_task_records
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError, PiccaError, Progress, ignore_progress, suggest
from picca_engine.evaluation.heads import HEADS, Asked, Head, untouched_logits
from picca_engine.evaluation.scores import are_unit_rows
from picca_engine.limits import text_fault
from picca_engine.models.encoder import DualEncoder
from picca_engine.protocols import PROTOCOLS

AT_ONCE = 64
Picture = Image.Image | PathName
Meant = Sequence[Sequence[TaskRecord]]
Item = TypeVar("Item")


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """Results are fp32 tensors on the CPU, without gradients."""

    encoder: DualEncoder
    tasks: Sequence[TaskRecord] = ()
    head: Head | None = None
    trained: bool = True
    other_sets: Sequence[TaskRecord] = ()
    """Those that the run scored it on without training it on them."""
    base: Callable[[], DualEncoder] | None = None
    """Where the update is merged into `encoder`, this gives the encoder without it."""
    joined: bool = False
    """Whether its tasks' classes are one label space, in which equal names are one class."""

    @property
    def untrained(self) -> "Model":
        """The model that the run began with. A run's shares this one's memory."""
        return replace(self, head=None, trained=False)

    @property
    def classes(self) -> list[str]:
        """The distinct class names of the tasks that it was trained on."""
        return class_names(self.tasks)

    def embed_images(self, images: Iterable[Picture], *, task: str | None = None) -> Tensor:
        """Unit-length rows, for files or Pillow images. `task` says whose range deep ones get."""
        rows = map(self._embed, self._features(images, self._meant(task)))
        return torch.cat([torch.zeros(0, self.encoder.dim), *rows])

    def embed_texts(self, texts: Iterable[str]) -> Tensor:
        """Unit-length rows."""
        encoder, rows = self.encoder_of(self.trained), [torch.zeros(0, self.encoder.dim)]
        with encoder.adapters.merged() if self.trained else encoder.adapters.off():
            rows += [
                encoder.embed_texts(encoder.prepare_texts(_checked(part))).cpu() for part in _parts(texts)
            ]
        return _finite(torch.cat(rows))

    def classify(
        self,
        images: Iterable[Picture],
        labels: Sequence[str] | None = None,
        template: str | None = None,
        *,
        task: str | None = None,
    ) -> Tensor:
        """(images, labels): a softmax over the labels, by default `classes`, blended with any head."""
        return self.classify_by([self], images, labels, template, task)[0]

    def classify_by(
        self,
        versions: Sequence["Model"],
        images: Iterable[Picture],
        labels: Sequence[str] | None,
        template: str | None = None,
        task: str | None = None,
    ) -> list[Tensor]:
        """`classify` by this model or its untrained one, or by both with one pass through what they share."""
        labels = self.classes if labels is None else labels
        scorers = [version.scorer(labels, template) for version in versions]
        found = [[torch.zeros(0, len(labels))] for _ in versions]
        for features in self._features(images, self._meant(task, labels)):
            for version, score, rows in zip(versions, scorers, found, strict=True):
                rows.append(score(version._embed(features), version._seen(features)))
        return [torch.cat(rows) for rows in found]

    def label_vectors(self, labels: Sequence[str], template: str | None = None) -> Tensor:
        """(labels, d): the mean embedding of each label's prompts, at unit length."""
        sets = [*self.other_sets, *self.tasks]
        chosen = resolve_labels(labels, template, sets, self.tasks if self.joined else ())
        prompts = self.embed_texts(prompt for label in chosen for prompt in label.prompts)
        means = [rows.mean(dim=0) for rows in prompts.split([len(label.prompts) for label in chosen])]
        return functional.normalize(torch.stack(means))

    def scorer(self, labels: Sequence[str], template: str | None = None) -> Callable[..., Tensor]:
        """Gives the labels' scores from images' embeddings, and from what the head has seen of them."""
        head, scale, vectors = self.head, self.encoder.logit_scale, self.label_vectors(labels, template)
        columns = head.columns_for(labels, joined=self.joined) if head else ()
        before = self.untrained.label_vectors(labels, template) if head and head.reads_hidden_states else None

        def score(embeddings: Tensor, seen: Tensor | None = None) -> Tensor:
            logits = scale * embeddings @ vectors.T
            if head is None or seen is None:
                return logits.softmax(dim=1)
            return head.blend(Asked(logits, seen, untouched_logits(seen, before, scale)), columns)

        return score

    def encoder_of(self, trained: bool) -> DualEncoder:
        return self.encoder if trained or self.base is None else self.base()

    def _meant(self, task: str | None, labels: Sequence[str] = ()) -> Meant:
        if task is None:
            return sets_meant(labels, self.tasks, self.other_sets)
        sets = {one.name: one for one in (*self.tasks, *self.other_sets)}
        if task not in sets:
            raise InputError(f"task is {task!r}; {suggest(task, sets) if sets else 'this model has none'}")
        return [[sets[task]]]

    def _features(self, images: Iterable[Picture], meant: Meant) -> Iterator[Tensor]:
        """After the frozen stage. An update lies above it, so the untrained model's are the same."""
        for part in _parts(images):
            pixels = torch.stack([self.encoder.backbone.resizer(_decoded(image, meant)) for image in part])
            yield self.encoder.prepare_images(pixels)

    def _embed(self, features: Tensor) -> Tensor:
        encoder = self.encoder_of(self.trained)
        with encoder.adapters.merged() if self.trained else encoder.adapters.off():
            return _finite(encoder.embed_images(features).cpu())

    def _seen(self, features: Tensor) -> Tensor | None:
        if self.head is None:
            return None
        encoder = self.encoder_of(False)
        with encoder.adapters.off():
            return self.head.read(encoder, features).cpu()


def load_model(run: PathName, *, after: int | str | None = None, device: str = "auto") -> Model:
    """A run's model after its last finished task, or `after` a task's name or a number of tasks."""
    return model_at(find_task_end(read_run(run).folder, after), in_full_precision(device))


def model_at(task_end: TaskEnd, placement: Placement, progress: Progress = ignore_progress) -> Model:
    tasks, head = task_end.entries(), read_head(task_end)
    if head is None and tasks and task_end.run.profile().has_head:
        lost = f"{task_end.run.path} no longer keeps its head of {tasks[-1].name}: this is the model alone"
        warnings.warn(lost, stacklevel=3)
    task_records = read_task_records(task_end.run.path) if tasks else {}
    others = [entry for name, entry in task_records.items() if name not in task_end.tasks]
    encoder, joined = (
        restore_encoder(task_end, placement, progress),
        task_end.run.profile().benchmark.rules.grows,
    )
    return Model(encoder, tasks, head, other_sets=others, joined=joined)


def read_head(task_end: TaskEnd) -> Head | None:
    """None if the run has no head, or is of the first release and has pruned that of this moment."""
    profile = task_end.run.profile()
    file = task_end.head_file() if profile.has_head and task_end.tasks else None
    if file is None:
        return None
    kind = HEADS[str(profile.head_name)]
    classes = [(task.name, name) for task in task_end.entries() for name in task.classes]
    return kind(head_tensors(file, kind, "head."), classes, profile.head.share)


def load_checkpoint(name: PathName, pretrained: PathName | None = None, *, device: str = "auto") -> Model:
    """An export with its head and classes, or whatever `model.name` and `model.pretrained` can name."""
    weights = None if pretrained is None else os.fspath(pretrained)
    return open_model(os.fspath(name), weights, in_full_precision(device))


def open_model(
    name: str, pretrained: str | None, placement: Placement, progress: Progress = ignore_progress
) -> Model:
    folder = Path(os.path.abspath(os.path.expanduser(re.sub("^(local-dir|transformers):", "", name))))  # noqa: PTH100, PTH111 (never raises)
    record = read_export(folder) if name and pretrained is None else None
    if record is None:
        if pretrained is None and os.path.isfile(folder / HEAD_FILE):  # noqa: PTH113 (never raises)
            raise InputError(f"{folder / RECORD_FILE}: it is missing, and the head needs it; {WAY_OUT}")
        return Model(open_encoder(name, pretrained, placement, progress))
    is_merged = record["library"] is not None
    verify_export(folder)
    sets = exported_sets(record)

    def opened(sign: int) -> DualEncoder:
        name, fit = str(folder) if is_merged else "bridge", record["base"].get("fit")
        encoder = open_encoder(name, None, placement, progress, fit=fit, strict=record["base"]["strict"])
        return with_update(encoder, folder, sign) if sign else encoder

    return Model(
        opened(0 if is_merged else 1),
        [one for one in sets if one.name in record["tasks"]],
        exported_head(folder, record),
        other_sets=[one for one in sets if one.name not in record["tasks"]],
        base=cache(lambda: opened(-1 if is_merged else 0)),
        joined=PROTOCOLS[record["results"]["protocol"]].grows,
    )


def _finite(embeddings: Tensor) -> Tensor:
    if not are_unit_rows(embeddings):
        raise PiccaError("the model's embeddings are not finite: its training has diverged; train it again")
    return embeddings


def _checked(texts: list[str]) -> list[str]:
    for fault in filter(None, map(text_fault, texts)):
        raise InputError(f"a text {fault}")
    return texts


def _decoded(image: Picture, meant: Meant) -> Image.Image:
    if not isinstance(image, Image.Image | str | os.PathLike):
        raise InputError(f"an image is of type {type(image).__name__}; give a file's path or a Pillow image")
    try:
        if isinstance(image, Image.Image):
            if fault := size_fault(*image.size):
                raise OSError(fault)
            stored = as_stored(upright(image))
            return to_rgb(stored, rule_for(stored, meant))
        file = FileImage(Path(image))
        file.rule = rule_for(stored := file.stored(), meant)
        return to_rgb(stored, file.rule)
    except (OSError, ValueError) as error:
        name = "an image" if isinstance(image, Image.Image) else image
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def _parts(items: Iterable[Item]) -> Iterator[list[Item]]:
    """A single text or image counts as a list of one, and not as a list of letters."""
    stream = iter([items] if isinstance(items, str | os.PathLike | Image.Image) else items)
    while part := list(islice(stream, AT_ONCE)):
        yield part  # type: ignore[misc]

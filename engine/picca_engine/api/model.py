"""A model to embed and classify with."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from picca_engine.api.labels import class_names, resolve_labels, rule_for, sets_meant
from picca_engine.api.restore import (
    exported_head,
    exported_sets,
    in_full_precision,
    open_encoder,
    served_at,
    with_update,
)
from picca_engine.api.runs import PathName, read_run
from picca_engine.api.task_ends import TaskEnd, find_task_end
from picca_engine.contract.export_record import HEAD_FILE, RECORD_FILE, WAY_OUT, read_export, verify_export
from picca_engine.data.decoding import size_fault, upright
from picca_engine.data.images import FileImage
from picca_engine.data.pixels import as_stored, to_rgb
from picca_engine.data.task_records import TaskRecord, read_task_records
from picca_engine.data.verify import THREADS
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError, PiccaError, Progress, ignore_progress, suggest
from picca_engine.evaluation.merged_classes import merging
from picca_engine.evaluation.served import Classifier, Predictions, ServedModel
from picca_engine.evaluation.sets import are_unit_rows
from picca_engine.limits import text_fault
from picca_engine.models.encoder import DualEncoder
from picca_engine.models.modes import OneDnnProducts
from picca_engine.protocols import PROTOCOLS

AT_ONCE = 64
KEPT_CLASSIFIERS = 8
Picture = Image.Image | PathName
Meant = Sequence[Sequence[TaskRecord]]
Item = TypeVar("Item")


class Prediction(NamedTuple):
    label: str | None
    confidence: float


def named(predictions: Predictions, labels: Sequence[str]) -> list[Prediction]:
    pairs = zip(predictions.label.tolist(), predictions.confidence.tolist(), strict=True)
    return [
        Prediction(None if index < 0 else labels[index], round(confidence, 4)) for index, confidence in pairs
    ]


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A served model for images and texts as users hold them. Results are fp32 tensors on the CPU."""

    served: ServedModel
    tasks: Sequence[TaskRecord] = ()
    other_sets: Sequence[TaskRecord] = ()
    """The sets that the run scored it on without training it on them."""
    joined: bool = False
    """Whether its tasks' classes are one label space, in which equal names are one class."""

    @cached_property
    def untrained(self) -> "Model":
        """The base model. A run's shares this one's memory."""
        return replace(self, served=self.served.base)

    @property
    def classes(self) -> list[str]:
        """The distinct class names of the tasks that it was trained on."""
        return class_names(self.tasks)

    def embed_images(self, images: Iterable[Picture], *, task: str | None = None) -> Tensor:
        """Returns unit-length rows for files or Pillow images. `task` says whose range deep ones get."""
        rows = map(self._embed, self._prepared(images, self._meant(task)))
        return torch.cat([torch.zeros(0, self.served.encoder.dim), *rows])

    def embed_texts(self, texts: Iterable[str]) -> Tensor:
        """Returns unit-length rows."""
        with self.served.loaded() as encoder, OneDnnProducts():
            rows = [
                encoder.embed_texts(encoder.prepare_texts(_checked(part))).cpu() for part in _parts(texts)
            ]
        return _finite(torch.cat([torch.zeros(0, encoder.dim), *rows]))

    def classify(
        self,
        images: Iterable[Picture],
        labels: Sequence[str] | None = None,
        template: str | None = None,
        *,
        task: str | None = None,
    ) -> Tensor:
        """Returns (images, labels) scores: a softmax over the labels, by default `classes`, and any head."""
        labels = self.classes if labels is None else labels
        rows = [part.scores for part in self._predictions(images, labels, template, task)]
        return torch.cat([torch.zeros(0, len(labels)), *rows])

    def predict(
        self,
        images: Iterable[Picture],
        labels: Sequence[str] | None = None,
        template: str | None = None,
        *,
        task: str | None = None,
    ) -> list[Prediction]:
        """Returns each image's label, or None for none of these, with its confidence in percent."""
        labels = self.classes if labels is None else labels
        return [
            each for part in self._predictions(images, labels, template, task) for each in named(part, labels)
        ]

    def _predictions(
        self, images: Iterable[Picture], labels: Sequence[str], template: str | None, task: str | None
    ) -> list[Predictions]:
        classifier = self.classifier(labels, template)
        return [
            classifier.predict(*self._read(part))
            for part in self._prepared(images, self._meant(task, labels))
        ]

    def predict_beside_base(
        self, images: Iterable[Picture], labels: Sequence[str], template: str | None
    ) -> Iterator[tuple[Predictions, Predictions]]:
        """Yields the base model's answers and this one's for each part of the images, from shared passes."""
        base, served = self.untrained.classifier(labels, template), self.classifier(labels, template)
        for part in self._prepared(images, self._meant(None, labels)):
            embeddings, features = self._read(part)
            base_embeddings = (
                self.untrained._embed(part) if features is None else features[:, : embeddings.shape[1]]
            )
            yield base.predict(base_embeddings), served.predict(embeddings, features)

    def classifier(self, labels: Sequence[str], template: str | None = None) -> Classifier:
        return self._classifiers(labels if isinstance(labels, str) else tuple(labels), template)

    @cached_property
    def _classifiers(self) -> Callable[[Sequence[str], str | None], Classifier]:
        # Embedding the labels costs more than an image does, and a server asks with the same ones each time.
        return lru_cache(KEPT_CLASSIFIERS)(self._build_classifier)

    def _build_classifier(self, names: Sequence[str], template: str | None) -> Classifier:
        sets = [*self.other_sets, *self.tasks]
        labels = resolve_labels(names, template, sets, self.tasks if self.joined else ())
        prompts = self.embed_texts(prompt for label in labels for prompt in label.prompts)
        means = [rows.mean(dim=0) for rows in prompts.split([len(label.templates) for label in labels])]
        base = self.untrained.classifier(names, template).vectors if self.served.reads_hidden_states else None
        return merging(
            Classifier(self.served, labels, functional.normalize(torch.stack(means)), base, self.joined)
        )

    def _meant(self, task: str | None, labels: Sequence[str] = ()) -> Meant:
        if task is None:
            return sets_meant(labels, self.tasks, self.other_sets)
        sets = {record.name: record for record in (*self.tasks, *self.other_sets)}
        if task not in sets:
            raise InputError(f"task is {task!r}; {suggest(task, sets) if sets else 'this model has none'}")
        return [[sets[task]]]

    def _prepared(self, images: Iterable[Picture], meant: Meant) -> Iterator[Tensor]:
        """Takes images through the frozen stage. Updates lie above it, so the base model's is the same."""
        encoder, lock = self.served.encoder, threading.Lock()

        def pixels(image: Picture) -> Tensor:
            # A Pillow image loads at its first use, and may be given twice.
            with lock if isinstance(image, Image.Image) else nullcontext():
                decoded = _decoded(image, meant)
            return encoder.backbone.resizer(decoded)

        with ThreadPoolExecutor(THREADS) as pool:
            decoding = (pool.map(pixels, part) for part in _parts(images))
            # The next part is decoded while the device works on this one.
            for part, _ in pairwise(chain(decoding, [iter(())])):
                with OneDnnProducts():
                    prepared = encoder.prepare_images(torch.stack(list(part)))
                yield prepared

    def _embed(self, prepared: Tensor) -> Tensor:
        with self.served.loaded() as encoder, OneDnnProducts():
            return _finite(encoder.embed_images(prepared).cpu())

    def _read(self, prepared: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns what a classifier takes: the embeddings, and any head features."""
        if self.served.head is None:
            return self._embed(prepared), None
        with self.served.base.loaded() as base, OneDnnProducts():
            features = self.served.head.read(base, prepared).cpu()
        return self._embed(prepared), features


def load_model(run: PathName, *, after: int | str | None = None, device: str = "auto") -> Model:
    """Loads a run's model after its last finished task, or `after` a task's name or a number of tasks."""
    return model_at(find_task_end(read_run(run).folder, after), in_full_precision(device))


def model_at(task_end: TaskEnd, placement: Placement, progress: Progress = ignore_progress) -> Model:
    served = served_at(task_end, placement, progress)
    task_records = read_task_records(task_end.run.path) if task_end.tasks else {}
    others = [entry for name, entry in task_records.items() if name not in task_end.tasks]
    return Model(served, task_end.entries(), others, task_end.run.profile().benchmark.rules.grows)


def load_checkpoint(name: PathName, pretrained: PathName | None = None, *, device: str = "auto") -> Model:
    """Loads an export with its head and classes, or whatever `model.name` and `model.pretrained` can name."""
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
        return Model(ServedModel(open_encoder(name, pretrained, placement, progress)))
    is_merged = record["library"] is not None
    verify_export(folder)
    sets = exported_sets(record)

    def opened(sign: int) -> DualEncoder:
        base = record["base"]
        # A tag's preprocessing is in the export's own files.
        preprocess = "library" if base["preprocess"] == "library" else "auto"
        keys = {"fit": base.get("fit"), "strict": base["strict"], "preprocess": preprocess}
        encoder = open_encoder(str(folder) if is_merged else "bridge", None, placement, progress, **keys)
        return with_update(encoder, folder, sign) if sign else encoder

    tasks = [entry for entry in sets if entry.name in record["tasks"]]
    others = [entry for entry in sets if entry.name not in record["tasks"]]
    encoder = opened(0 if is_merged else 1)
    served = ServedModel(
        encoder, {}, exported_head(folder, record), tasks, lambda: opened(-1 if is_merged else 0)
    )
    return Model(served, tasks, others, PROTOCOLS[record["results"]["protocol"]].grows)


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
    """Cuts items into parts. A single text or image counts as a list of one,."""
    stream = iter([items] if isinstance(items, str | os.PathLike | Image.Image) else items)
    while part := list(islice(stream, AT_ONCE)):
        yield part  # type: ignore[misc]

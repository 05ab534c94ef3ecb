"""A model to embed and classify with."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from picca_engine.api.head import Head, read_head
from picca_engine.api.labels import class_names, resolve_labels
from picca_engine.api.milestone import Milestone, find_milestone
from picca_engine.api.restore import in_full_precision, open_encoder, restore_encoder
from picca_engine.api.runs import PathName, read_run
from picca_engine.contract.errors import InputError
from picca_engine.data.images import FileImage, to_rgb
from picca_engine.models.encoder import DualEncoder
from picca_engine.training.ledger import Entry

AT_ONCE = 64
Picture = Image.Image | PathName
Item = TypeVar("Item")


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """Results are fp32 tensors on the CPU, without gradients."""

    encoder: DualEncoder
    tasks: Sequence[Entry] = ()
    head: Head | None = None
    trained: bool = True

    @property
    def untrained(self) -> "Model":
        """The model that the run began with. It shares this one's memory."""
        return replace(self, head=None, trained=False)

    @property
    def classes(self) -> list[str]:
        """The distinct class names of the tasks that it was trained on."""
        return class_names(self.tasks)

    def embed_images(self, images: Iterable[Picture]) -> Tensor:
        """Unit-length rows, for files or Pillow images."""
        return self._embed_images(images, [self.trained])[0]

    def embed_texts(self, texts: Iterable[str]) -> Tensor:
        """Unit-length rows."""
        encoder, rows = self.encoder, [torch.zeros(0, self.encoder.dim)]
        with encoder.adapters.merged() if self.trained else encoder.adapters.off():
            rows += [encoder.embed_texts(encoder.prepare_texts(part)).cpu() for part in _parts(texts)]
        return torch.cat(rows)

    def classify(
        self, images: Iterable[Picture], labels: Sequence[str], template: str | None = None
    ) -> Tensor:
        """(images, labels): a softmax over the labels, blended with the head's scores if there is one."""
        chosen = resolve_labels(labels, template, self.tasks)
        prompts = self.embed_texts(prompt for label in chosen for prompt in label.prompts)
        means = [rows.mean(dim=0) for rows in prompts.split([len(label.prompts) for label in chosen])]
        embedded = self._embed_images(images, [self.trained, False] if self.head else [self.trained])
        cosines = embedded[0] @ functional.normalize(torch.stack(means)).T
        probabilities = (self.encoder.logit_scale * cosines).softmax(dim=1)
        if self.head is None:
            return probabilities
        columns: dict[object, int] = {learned: column for column, learned in enumerate(self.head.classes)}
        return self.head.blend(probabilities, embedded[1], [columns.get(label.learned) for label in chosen])

    def _embed_images(self, images: Iterable[Picture], versions: list[bool]) -> list[Tensor]:
        """For each of `versions`, with adapters or without. Each image is decoded once."""
        encoder, rows = self.encoder, [[torch.zeros(0, self.encoder.dim)] for _ in versions]
        for part in _parts(images):
            pixels = torch.stack([encoder.backbone.resizer(_decoded(image)) for image in part])
            features = encoder.prepare_images(pixels)
            for own, trained in zip(rows, versions, strict=True):
                with encoder.adapters.merged() if trained else encoder.adapters.off():
                    own.append(encoder.embed_images(features).cpu())
        return [torch.cat(own) for own in rows]


def load_model(run: PathName, *, after: int | str | None = None, device: str = "auto") -> Model:
    """A run's model after its last finished task, or `after` a task's name or a number of tasks."""
    return model_at(find_milestone(read_run(run).folder, after), device)


def model_at(milestone: Milestone, device: str) -> Model:
    encoder = restore_encoder(milestone, in_full_precision(device))
    return Model(encoder, milestone.entries(), read_head(milestone))


def load_checkpoint(name: PathName, pretrained: PathName | None = None, *, device: str = "auto") -> Model:
    """A model that no run made: a folder, or whatever `model.name` and `model.pretrained` can name."""
    weights = None if pretrained is None else os.fspath(pretrained)
    return Model(open_encoder(os.fspath(name), weights, in_full_precision(device)))


def _decoded(image: Picture) -> Image.Image:
    if isinstance(image, Image.Image):
        return to_rgb(ImageOps.exif_transpose(image))
    if not isinstance(image, str | os.PathLike):
        raise InputError(f"an image is of type {type(image).__name__}; give a file's path or a Pillow image")
    try:
        return FileImage(Path(image)).open()
    except OSError as error:
        raise InputError(f"{image}: {error.strerror or error}") from None


def _parts(items: Iterable[Item]) -> Iterator[list[Item]]:
    """A single text or image counts as a list of one, and not as a list of letters."""
    stream = iter([items] if isinstance(items, str | os.PathLike | Image.Image) else items)
    while part := list(islice(stream, AT_ONCE)):
        yield part  # type: ignore[misc]

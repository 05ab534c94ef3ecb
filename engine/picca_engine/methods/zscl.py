"""`zscl`: distil the base model on reference data, stay near the task's start, and average weights."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from picca_engine.batches.feed import Batch, Feed, TaskInputs
from picca_engine.batches.texts import TextBank
from picca_engine.data.stream import load_pairs
from picca_engine.data.tasks import Task, pair_texts
from picca_engine.devices.placement import generator, sample
from picca_engine.errors import InputError, Progress, ignore_progress
from picca_engine.methods.base import RemembersAdapters, distillation, prefixed, under
from picca_engine.models.adapters import squared_change
from picca_engine.settings.methods import ZsclSettings
from picca_engine.settings.profile import Profile


def load_reference(settings: ZsclSettings, profile: Profile, progress: Progress = ignore_progress) -> Task:
    root = profile.benchmark.root
    path = settings.reference or str(Path(root or "$PICCA_DATA", "coco", "val2017"))
    # COCO keeps a folder's captions beside it.
    captions = Path(path).parent / "annotations" / f"captions_{Path(path).name}.json"
    try:
        return load_pairs(
            str(captions) if captions.is_file() else path, root, progress, settings.reference_size
        )
    except InputError as error:
        raise InputError(
            f"method zscl needs captioned reference images: {error}. Put COCO's val2017 and annotations "
            "under coco/ in the data root (cocodataset.org), or set method.reference"
        ) from None


class Zscl(RemembersAdapters):
    settings: ZsclSettings

    @classmethod
    def check(cls, settings: ZsclSettings, profile: Profile) -> None:
        load_reference(settings, profile)

    def begin_task(self, feed: Feed) -> None:
        self._start = self.previous
        self._steps = feed.steps
        self._features, self._base_images, self._base_texts = self._reference

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        model, adapters, settings = self.model, self.model.adapters, self.settings
        chosen = sample(batch.rng, len(self._features), len(batch))
        share = chosen[model.placement.world.share(len(chosen))]
        images = model.embed_images(model.placement.put(self._features[share]), len(chosen))
        texts = model.logit_scale * self._base_texts.T
        teacher = self._base_images[model.placement.put(chosen)] @ texts
        now = adapters.parameters()
        moved = [
            squared_change(adapters.factors(name, now), adapters.factors(name, self._start))
            for name in adapters.layers
        ]
        return {
            "task": batch.task_loss(batch.embed()),
            "distil": settings.weight * distillation(teacher, images @ texts, settings.temperature),
            "pull": settings.consolidation * torch.stack(moved).sum(),
        }

    def after_step(self, batch: Batch) -> None:
        taken = self._snapshots_after(batch.step + 1)
        if taken > self._snapshots_after(batch.step):
            mean = under("mean.", self.running.values) or self._start
            now = self.model.adapters.snapshot()
            self.running.values |= prefixed(
                "mean.", {key: mean[key].lerp(now[key], 1 / (taken + 1)) for key in now}
            )

    def end_task(self, feed: TaskInputs) -> None:
        if mean := under("mean.", self.running.values):
            self.model.adapters.load_state_dict(mean)
        self.running.values.clear()
        super().end_task(feed)

    def _snapshots_after(self, steps: int) -> int:
        return steps * min(self.settings.snapshots, self._steps) // self._steps

    @cached_property
    def _reference(self) -> tuple[Tensor, Tensor, Tensor]:
        """The reference images' features, on the host, and the base model's image and text embeddings."""
        model, reader, most = self.model, self.context.reader, self.settings.reference_size
        task = load_reference(self.settings, self.context.profile, reader.progress)
        captions = [text for texts in task.test.captions for text in texts] or pair_texts(task, task.test)
        captions = list(dict.fromkeys(captions))
        texts = [captions[index] for index in sorted(sample(generator(0, "zscl"), len(captions), most))]
        features, images = [], []
        with model.adapters.off():
            for _, chunk in reader.chunks(task.test.images, "reading reference images", cached=True):
                features.append(chunk.cpu())
                images.append(model.embed_images(chunk))
            reader.progress("embedding reference captions", 0, 0)
            return torch.cat(features), torch.cat(images), TextBank(model, texts).embed_all()

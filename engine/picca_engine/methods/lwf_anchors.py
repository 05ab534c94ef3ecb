"""`lwf-anchors`: LwF between the batch's images and sampled anchors, through both towers."""

from torch import Tensor

from picca_engine.batches.feed import Batch, Feed
from picca_engine.devices.placement import sample
from picca_engine.methods.anchors import anchor_names, as_prompts
from picca_engine.methods.base import Context, RemembersAdapters, Teacher, distillation
from picca_engine.settings.methods import LwfAnchorsSettings
from picca_engine.settings.profile import Profile


class LwfAnchors(RemembersAdapters):
    settings: LwfAnchorsSettings

    def __init__(self, settings: LwfAnchorsSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.anchors = as_prompts(anchor_names(settings.anchors), context).bank

    @classmethod
    def check(cls, settings: LwfAnchorsSettings, profile: Profile) -> None:
        anchor_names(settings.anchors)

    def begin_task(self, feed: Feed) -> None:
        self.teacher = Teacher.as_of(feed, self.previous)
        with self.teacher.active():
            self._teacher_anchors = self.anchors.embed_all()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        chosen = sample(batch.rng, len(self.anchors), self.settings.anchors_per_step)
        embedded = batch.embed(self.anchors.take(chosen))
        scale = self.model.logit_scale
        distance = distillation(
            scale * self.teacher.images(batch) @ self._teacher_anchors[self.model.placement.put(chosen)].T,
            scale * embedded.images @ embedded.extra[0].T,
            self.settings.temperature,
        )
        return {"task": batch.task_loss(embedded), "distil": self.settings.weight * distance}

"""`lwf`: Learning without Forgetting, as ZSCL's authors ran it on CLIP."""

from torch import Tensor

from picca_engine.batches.feed import Batch, Feed
from picca_engine.methods.base import RemembersAdapters, Teacher, distillation
from picca_engine.settings.methods import LwfSettings


class Lwf(RemembersAdapters):
    settings: LwfSettings

    def begin_task(self, feed: Feed) -> None:
        self.teacher = Teacher.as_of(feed, self.previous)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        embedded = batch.embed()
        # Both sides take the teacher's texts, so the term never reaches the text tower.
        texts = self.model.logit_scale * self.teacher.texts(batch.texts).T
        distance = distillation(
            self.teacher.images(batch) @ texts, embedded.images @ texts, self.settings.temperature
        )
        return {"task": batch.task_loss(embedded), "distil": self.settings.weight * distance}

"""`mod-x`: hold the off-diagonal of the batch's similarity matrix to the previous model's."""

from torch import Tensor
from torch.nn import functional

from picca_engine.batches.feed import Batch, Feed, same_text
from picca_engine.methods.base import RemembersAdapters, Teacher
from picca_engine.settings.methods import ModXSettings


def screened_divergence(teacher: Tensor, student: Tensor, positives: Tensor) -> Tensor:
    """KL between rows of raw cosines, summed over the rows where the teacher is right."""
    rows = functional.kl_div(
        student.log_softmax(dim=1), teacher.log_softmax(dim=1), reduction="none", log_target=True
    )
    return (rows * positives.gather(1, teacher.argmax(dim=1, keepdim=True))).sum()


class ModX(RemembersAdapters):
    settings: ModXSettings

    def begin_task(self, feed: Feed) -> None:
        self.teacher = Teacher.as_of(feed, self.previous)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        embedded = batch.embed()
        positives = same_text(batch.matches)
        student = embedded.images @ embedded.texts[batch.matches].T
        teacher = self.teacher.images(batch) @ self.teacher.texts(batch.texts)[batch.matches].T
        forth = screened_divergence(teacher, student, positives)
        back = screened_divergence(teacher.T, student.T, positives)
        return {"task": batch.task_loss(embedded), "align": self.settings.weight * (forth + back) / 2}

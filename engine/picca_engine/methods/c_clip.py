"""`c-clip`: a fresh adapter for each task, partly merged, and contrastive knowledge consolidation."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.batches.feed import Batch, Feed, TaskInputs, contrastive_loss, same_text
from picca_engine.devices.placement import draw_seed, seeded
from picca_engine.methods.base import RemembersAdapters, Teacher
from picca_engine.settings.methods import CClipSettings


class CClip(RemembersAdapters):
    settings: CClipSettings

    def begin_task(self, feed: Feed) -> None:
        self.teacher = Teacher.as_of(feed, self.previous)
        d = self.model.dim
        with seeded(draw_seed(feed.rng("projector"))):
            self.projector = nn.Sequential(
                nn.Linear(d, 2 * d, bias=False),
                nn.BatchNorm1d(2 * d, track_running_stats=False),
                nn.ReLU(),
                nn.Linear(2 * d, d),
            ).to(self.model.placement.device)

    def parameters(self) -> Mapping[str, nn.Parameter]:
        return dict(self.projector.named_parameters(prefix="projector"))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        embedded = batch.embed()
        same = same_text(batch.matches)
        new = functional.normalize(
            self.projector(torch.cat([embedded.images, embedded.texts[batch.matches]]))
        )
        old = torch.cat([self.teacher.images(batch), self.teacher.texts(batch.texts)[batch.matches]])
        consolidation = contrastive_loss(
            new @ old.T / self.settings.temperature, torch.block_diag(same, same)
        )
        return {"task": batch.task_loss(embedded), "ckc": self.settings.weight * consolidation}

    def end_task(self, feed: TaskInputs) -> None:
        self.model.adapters.absorb(self.settings.merge, draw_seed(feed.rng("fresh adapters")))
        super().end_task(feed)

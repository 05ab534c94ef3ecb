"""The boundary: a task's prompts may not take over the images of earlier classes, which are gone.

Three d × d sums over all finished tasks' image-prompt pairs stand in for those images. They give a linear
map from a class's prompt to its mean image, and the scatter around that.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.compute.seeds import sample
from picca_engine.feeding.feed import Feed
from picca_engine.geometry.cca import mean_variance, moment, with_ridge

MOST_IMAGES = 8192
# In units of the prompts' mean second moment.
RIDGE = 0.1


def with_task(sums: Mapping[str, Tensor], feed: Feed) -> dict[str, Tensor]:
    """A task counts by its classes, however many images it has. Every rank must call it."""
    train, images = feed.task.train, feed.embed_held_images()
    if images is None:
        train = train.take(np.sort(sample(feed.rng("boundary"), len(train), MOST_IMAGES)).tolist())
        images = feed.reader.embed(
            train.images, "embedding training images", cached=feed.profile.cache.training
        )
    prompts = feed.phrases.plain.embed_all()[feed.model.placement.put(np.array(train.labels))]
    own = {
        "tt": moment(prompts, prompts),
        "tv": moment(prompts, images),
        "vv": moment(images, images),
        "count": images.new_ones(()),
    }
    return {name: len(feed.phrases) * value + sums.get(name, 0) for name, value in own.items()}


class Boundary:
    """The loss for one task. `earlier` holds the earlier classes' prompts, (n, d)."""

    def __init__(self, sums: Mapping[str, Tensor], earlier: Tensor, logit_scale: float) -> None:
        tt, tv, vv = (sums[name] / sums["count"] for name in ("tt", "tv", "vv"))
        to_image = torch.linalg.solve(with_ridge(tt, RIDGE * mean_variance(tt)), tv)
        scatter = vv - to_image.T @ tv - tv.T @ to_image + to_image.T @ tt @ to_image
        means = logit_scale * earlier @ to_image
        # For a Gaussian image x, log E exp(xᵀu) = meanᵀu + uᵀ scatter u / 2. Here u is a new prompt less
        # an earlier one, and the terms are sorted by whether they hold the new one twice, once or not at all.
        self._quadratic = logit_scale**2 / 2 * scatter
        scattered = earlier @ self._quadratic
        self._linear = means - 2 * scattered
        self._constant = ((scattered - means) * earlier).sum(dim=1, keepdim=True)

    def loss(self, prompts: Tensor) -> Tensor:
        """A bound on the cross-entropy of earlier images between their own prompt and these, (c, d)."""
        gaps = ((prompts @ self._quadratic) * prompts).sum(dim=1) + self._linear @ prompts.T + self._constant
        return functional.softplus(gaps.logsumexp(dim=1)).mean()

"""A learner on a profile's stream, stepped by hand."""

from pathlib import Path

import torch

from picca_engine.batches.feed import Feed
from picca_engine.batches.images import ImageReader
from picca_engine.data.stream import load_stream
from picca_engine.devices.choosing import choose_placement
from picca_engine.devices.placement import Placement, seeded
from picca_engine.errors import ignore_progress
from picca_engine.methods.anchors import anchor_names
from picca_engine.methods.base import Context
from picca_engine.methods.registry import build_method, built_in_method
from picca_engine.models.factory import build_model
from picca_engine.settings.loading import load_profile
from picca_engine.settings.methods import BUILT_IN_METHODS
from picca_engine.training.learner import Learner
from picca_engine.training.step import TaskTraining

TRAINED_METHODS = [name for name in BUILT_IN_METHODS if built_in_method(name).trains]
STEPS = 1000
PAPERS_PROMPT_TERM = ["method.prompt_target=certificate", "method.lambda3=0.3"]


class AsOnGpu(Placement):
    """A CPU on which the towers take the form that they have on a GPU."""

    saves_launches = True


def quickly(file, method="picca"):
    """Overrides that choose a method, with few anchors, and reference images where it needs them."""
    folder, overrides = Path(file).parent, [f"method.name={method}"]
    if "anchors" in BUILT_IN_METHODS[method].settings.model_fields:
        (folder / "anchors.txt").write_text("\n".join(anchor_names(None)[::25]))
        overrides += [f"method.anchors={folder / 'anchors.txt'}"]
    if "anchors_per_step" in BUILT_IN_METHODS[method].settings.model_fields:
        overrides.append("method.anchors_per_step=9")
    if method == "gift":
        overrides += [f"method.replay={folder / 'data' / 'rest'}", "method.pairs_per_step=9"]
    if method == "zscl":
        overrides.append(f"method.reference={folder / 'data' / 'rest'}")
    return overrides


class Stepper:
    def __init__(self, file, *overrides, method="picca", placement=None):
        self.profile = profile = load_profile(file, [*quickly(file, method), *overrides])
        self.stream = load_stream(profile.benchmark)
        self.model = build_model(profile, placement or choose_placement(profile.train))
        if profile.train.cuda_graphs:
            self.model.record_graphs()
        self.reader = ImageReader(self.model, profile, ignore_progress)
        self.learner = Learner(build_method(Context(profile, self.model, self.reader)))

    def feed(self, index):
        tasks = self.stream.tasks
        return Feed(tasks[index], index, STEPS, tasks[:index], self.reader, self.profile)

    def begin(self, index):
        feed = self.feed(index)
        self.learner.begin_task(feed)
        self.training = TaskTraining(self.learner.method, lambda step: self.profile.train.learning_rate)
        self.batches = feed.batches()
        return feed

    def in_second_task(self):
        """With adapters that are not zero, and have moved since the first task, every term is at work."""
        self.learner.start(self.feed(0))
        self.shake(1)
        self.learner.end_task(self.begin(0))
        self.shake(2)
        self.begin(1)
        return self

    @torch.no_grad()
    def shake(self, seed):
        with seeded(seed):
            for parameter in self.model.adapters.parameters().values():
                parameter.add_(0.02 * torch.randn(parameter.shape).to(parameter.device))
        return self

    def step(self):
        """The named losses, and whether the step counted."""
        logged = []
        next(self.training.steps(self.batches, lambda batch, rate, *values: logged.append(values[:2])))
        return logged[0]

    def losses(self, steps):
        """Each step's terms. A later step's depend on all that the earlier ones did."""
        return [self.step()[0] for _ in range(steps)]

    def gradients(self):
        """Of the next batch's whole loss, end to end."""
        with self.model.stepping():
            losses = self.learner.method.losses(next(self.batches))
            gradients = self.training.optimiser.gradients(torch.stack(list(losses.values())).sum())
        return torch.cat([gradient.flatten() for gradient in gradients])


def distance(found, wanted):
    """Relative to the size of what is wanted."""
    return float((found.cpu() - wanted.cpu()).norm() / wanted.norm().cpu())

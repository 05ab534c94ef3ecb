import pytest
import torch

from picca_engine.batches.feed import Feed
from picca_engine.batches.images import ImageReader
from picca_engine.data.stream import load_stream
from picca_engine.devices.choosing import choose_placement
from picca_engine.errors import ignore_progress
from picca_engine.methods.base import Context
from picca_engine.methods.registry import build_method
from picca_engine.models.factory import build_model
from picca_engine.settings.loading import load_profile
from picca_engine.training.learner import Learner
from picca_engine.training.step import TaskTraining
from tests.support.tiny import DIGITS, write_tiny_profile


class Workbench:
    """A method on the tiny model, driven by hand so that tests can look between its steps."""

    def __init__(self, profile):
        self.profile, self.tasks = profile, load_stream(profile.benchmark, ignore_progress).tasks
        self.model = build_model(profile, choose_placement(profile.train))
        self.adapters = self.model.adapters
        self.reader = ImageReader(self.model, profile, ignore_progress)
        self.method = build_method(Context(profile, self.model, self.reader))
        self.learner = Learner(self.method)

    def feed_of(self, index):
        steps = self.profile.train.steps
        return Feed(self.tasks[index], index, steps, self.tasks[:index], self.reader, self.profile)

    def begin(self, index):
        self.feed = self.feed_of(index)
        if index == 0:
            self.learner.start(self.feed)
        self.learner.begin_task(self.feed)
        return next(self.feed.batches())

    def take_steps(self):
        """The adapters after each step."""
        training = TaskTraining(self.method, lambda step: self.profile.train.learning_rate)
        return [self.adapters.snapshot() for _ in training.steps(self.feed.batches(), lambda *_: None)]

    def learn(self, index):
        self.begin(index)
        self.take_steps()
        self.learner.end_task(self.feed)

    def gradient_norms(self, loss):
        """By tower."""
        parameters = self.adapters.parameters()
        gradients = torch.autograd.grad(
            loss, list(parameters.values()), materialize_grads=True, retain_graph=True
        )
        norms = {"image": 0.0, "text": 0.0}
        for name, gradient in zip(parameters, gradients, strict=True):
            norms[self.adapters.tower_of[name.rsplit(".", 2)[0]]] += gradient.norm().item()
        return norms

    def updates(self, values=None):
        """Each layer's ΔW in full: of the given adapters, or all by which the model has changed."""
        factors = self.adapters.whole_updates()
        if values is not None:
            factors = {name: self.adapters.factors(name, values) for name in factors}
        return {name: torch.mm(*pair).detach() for name, pair in factors.items()}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_profile(tmp_path_factory.mktemp("methods"))


@pytest.fixture(scope="session")
def anchors(tiny):
    """An override for few anchors, which is quicker than ImageNet's."""
    file = tiny.parent / "anchors.txt"
    file.write_text("\n".join(f"{kind} {digit}" for kind in ("red", "old", "big", "wet") for digit in DIGITS))
    return f"method.anchors={file}"


@pytest.fixture
def workbench(tiny):
    return lambda method, *overrides: Workbench(load_profile(tiny, [f"method.name={method}", *overrides]))

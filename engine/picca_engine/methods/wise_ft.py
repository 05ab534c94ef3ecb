"""`wise-ft`: after each task, mix the tuned weights with those that it began with."""

from picca_engine.batches.feed import TaskInputs
from picca_engine.methods.base import RemembersAdapters
from picca_engine.settings.methods import WiseFtSettings


class WiseFt(RemembersAdapters):
    settings: WiseFtSettings

    def end_task(self, feed: TaskInputs) -> None:
        previous = self.previous
        for name, parameter in self.model.adapters.parameters().items():
            parameter.lerp_(previous[name], 1 - self.settings.weight)
        super().end_task(feed)

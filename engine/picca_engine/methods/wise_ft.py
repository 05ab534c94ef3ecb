"""`wise-ft`: after each task, mix the tuned weights with those that it began with."""

from picca_engine.contract.method_settings import WiseFtSettings
from picca_engine.feeding.feed import Feed
from picca_engine.methods.base import RemembersAdapters


class WiseFt(RemembersAdapters):
    Settings = WiseFtSettings
    settings: WiseFtSettings

    def end_task(self, feed: Feed) -> None:
        previous = self.previous
        for name, parameter in self.model.adapters.parameters().items():
            parameter.lerp_(previous[name], 1 - self.settings.weight)
        super().end_task(feed)

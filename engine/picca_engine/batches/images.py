"""Decodes images, in worker processes where that pays, and caches what the frozen stage makes of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from picca_engine.batches.loaders import Decoder, Order, load
from picca_engine.data.images import EncodedImage
from picca_engine.data.tasks import ImageSource
from picca_engine.devices.placement import Placement
from picca_engine.errors import Progress
from picca_engine.host.resources import usable_cores
from picca_engine.models.disk_cache import DiskCache
from picca_engine.models.encoder import DualEncoder
from picca_engine.settings.profile import Profile

CPU_CHUNK = 32
MOST_WORKERS = 16


def loader_count(profile: Profile, placement: Placement) -> int:
    """Returns how many processes decode images for each rank. With none, the engine does so itself."""
    if profile.train.workers is not None:
        return profile.train.workers
    # One core stays with the process that feeds the GPU.
    spare = max(0, usable_cores() // placement.world.local_size - 1) if placement.on_cuda else 0
    return min(MOST_WORKERS, spare)


def _pixels_key(source: ImageSource) -> str:
    return source.cache_key + (source.rule_key if isinstance(source, EncodedImage) else "")


class ImageReader:
    def __init__(self, model: DualEncoder, profile: Profile, progress: Progress) -> None:
        self.model, self.progress = model, progress
        self.cache = DiskCache(profile.cache, partial(self._waiting, "the disk cache"))
        placement = model.placement
        self.chunk = CPU_CHUNK if placement.on_cpu else profile.evaluation.batch_size
        self.workers = loader_count(profile, placement)

    def spans(self, images: int, *, shared: bool = False) -> list[range]:
        """Cuts rows always alike, as a product's last bits depend on its shape. `shared` gives a rank's."""
        world = self.model.placement.world
        spans = [range(start, min(start + self.chunk, images)) for start in range(0, images, self.chunk)]
        return spans[world.rank :: world.size] if shared else spans

    def decode(
        self, sources: Sequence[ImageSource], orders: Iterable[Order], batches: int
    ) -> Iterator[Tensor]:
        """Yields features on the device for each of `batches` orders, none longer than the first."""
        decoder, waiting = Decoder(sources, self.model.backbone.resizer), partial(self._waiting, "images")
        on_cuda = self.model.placement.on_cuda
        for pixels in load(decoder, orders, self.workers, batches, waiting):
            # Copied, as the loaders will write there again.
            yield self.model.prepare_images(pixels.pin_memory() if on_cuda else pixels.clone())

    def chunks(
        self, sources: Sequence[ImageSource], what: str, *, cached: bool, shared: bool = False
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yields (rows, their features), whose bits never depend on the cache. `shared` gives a rank's."""
        spans = self.spans(len(sources), shared=shared)
        keys = {
            span: self._cache_key(sources, span) if cached and self.cache.settings.enabled else None
            for span in spans
        }
        missing = [span for span, key in keys.items() if key is None or not self.cache.has(key)]
        # Before the loaders read them: an entry must not pass for that of a file edited since.
        origins = {span: self._origins(sources, span) if keys[span] else None for span in missing}
        decoded = self._decode_spans(sources, missing)
        for span, key in keys.items():
            self.progress(what, span.start, len(sources))
            if span in origins:
                features = next(decoded)
            elif (entry := self.cache.get(key or ())) is not None:
                # Copied on a CPU too, where a product's last bits can depend on its input's alignment.
                mapped, placement = entry["features"], self.model.placement
                features = mapped.clone() if placement.on_cpu else placement.put(mapped)
            else:
                origins[span] = self._origins(sources, span)
                features = next(self._decode_spans(sources, [span]))
            if key is not None and (made_from := origins.pop(span, None)) is not None:
                self.cache.put(key, {"features": features}, made_from)
            yield slice(span.start, span.stop), features
        # The writer must be idle by the next step, which may be recorded as a CUDA graph.
        self.cache.flush()

    def embed(
        self, sources: Sequence[ImageSource], what: str, *, cached: bool, hidden_states: bool = False
    ) -> Tensor:
        """Embeds images under the adapters as they stand, with `hidden_states` if asked for."""
        chunks = self.chunks(sources, what, cached=cached, shared=True)
        return self.gather(
            chunks, len(sources), self.model.head_features if hidden_states else self.model.embed_images
        )

    @torch.no_grad()
    def gather(
        self, chunks: Iterable[tuple[slice, Tensor]], images: int, compute: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Computes a row for each of so many images, from each rank's chunks. Every rank must call it."""
        result = None
        for rows, features in chunks:
            computed = compute(features)
            result = computed.new_zeros(images, computed.shape[1]) if result is None else result
            result[rows] = computed
        if result is None:
            result = torch.zeros_like(compute(self.model.blank_image)).repeat(images, 1)
        return self.model.placement.world.sum(result)

    def _decode_spans(self, sources: Sequence[ImageSource], spans: list[range]) -> Iterator[Tensor]:
        return self.decode(sources, ([(index, None) for index in span] for span in spans), len(spans))

    def _cache_key(self, sources: Sequence[ImageSource], span: range) -> list[str] | None:
        try:
            return [*self.model.features_key, *(_pixels_key(sources[index]) for index in span)]
        except OSError:
            # Decoding will name the image that is gone.
            return None

    def _origins(self, sources: Sequence[ImageSource], span: range) -> list[str] | None:
        try:
            return [origin for index in span for origin in sources[index].origins]
        except OSError:
            return None

    def _waiting(self, what: str) -> None:
        """Reports a wait, as reporting progress is what lets a run be stopped."""
        self.progress(f"waiting for {what}", 0, 0)

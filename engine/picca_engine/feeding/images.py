"""Decodes images, in worker processes where that pays, and caches what the frozen stage makes of them."""

import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from picca_engine.compute.cores import usable_cores
from picca_engine.compute.placement import Placement
from picca_engine.contract.errors import PiccaError, Progress
from picca_engine.contract.settings import Profile
from picca_engine.data.tasks import ImageSource
from picca_engine.models.backbone import Resizer
from picca_engine.models.disk_cache import DiskCache
from picca_engine.models.encoder import DualEncoder

CPU_CHUNK = 32
MOST_WORKERS = 16
# A worker leaves when its parent dies. A fork server's would not notice that the engine has.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
Order = Sequence[tuple[int, int | None]]
"""One batch: each image's index, and the seed of its augmentation if it has one."""


class DataFault(PiccaError):
    """An image that was readable when the run was checked no longer is."""


def loader_count(profile: Profile, placement: Placement) -> int:
    """How many processes decode images for each rank. With none, the engine does so itself."""
    if profile.train.workers is not None:
        return profile.train.workers
    # One core stays with the process that feeds the GPU.
    spare = max(0, usable_cores() // placement.world.local_size - 1) if placement.on_cuda else 0
    return min(MOST_WORKERS, spare)


class _Decoder(Dataset[Tensor | str]):
    def __init__(self, sources: Sequence[ImageSource], resizer: Resizer) -> None:
        self.sources, self.resizer = sources, resizer

    def __getitem__(self, order: Any) -> Tensor | str:
        """The pixels, or what went wrong: a worker's exception would come wrapped in its traceback."""
        pixels = []
        for index, augment_seed in order:
            try:
                pixels.append(self.resizer(self.sources[index].open(), augment_seed))
            except OSError as error:
                return f"{self.sources[index].name} can no longer be read ({error}); put it back"
        return torch.stack(pixels)


def _leave_signals_to_the_engine(worker: int) -> None:
    # Slurm and Ctrl-C signal every process, and the engine needs its workers until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


class ImageReader:
    def __init__(self, model: DualEncoder, profile: Profile, progress: Progress) -> None:
        self.model, self.progress = model, progress
        self.cache = DiskCache(profile.cache)
        placement = model.placement
        self.chunk = CPU_CHUNK if placement.on_cpu else profile.evaluation.batch_size
        self.workers = loader_count(profile, placement)

    def spans(self, images: int, *, shared: bool = False) -> list[range]:
        """Always cut alike, as a product's last bits depend on its shape. If `shared`, only this rank's."""
        world = self.model.placement.world
        spans = [range(start, min(start + self.chunk, images)) for start in range(0, images, self.chunk)]
        return spans[world.rank :: world.size] if shared else spans

    def decode(
        self, sources: Sequence[ImageSource], orders: Iterable[Order], batches: int
    ) -> Iterator[Tensor]:
        """Features on the device, for each of `batches` orders."""
        workers = min(self.workers, batches)
        loader = DataLoader(
            _Decoder(sources, self.model.backbone.resizer),
            batch_size=None,
            sampler=orders,
            num_workers=workers,
            multiprocessing_context=START_METHOD if workers else None,
            pin_memory=self.model.placement.on_cuda,
            worker_init_fn=_leave_signals_to_the_engine,
            # Or it would draw from the global generator, at a point that a resumed run does not share.
            generator=torch.Generator(),
        )
        for pixels in loader:
            if isinstance(pixels, str):
                raise DataFault(pixels)
            yield self.model.prepare_images(pixels)

    def chunks(
        self, sources: Sequence[ImageSource], what: str, *, cached: bool, shared: bool = False
    ) -> Iterator[tuple[slice, Tensor]]:
        """(rows, their features), whose bits never depend on the cache. If `shared`, only this rank's."""
        spans = self.spans(len(sources), shared=shared)
        keys = [self._cache_key(sources, span) if cached else None for span in spans]
        missing = {
            span for span, key in zip(spans, keys, strict=True) if key is None or not self.cache.has(key)
        }
        decoded = self._decode_spans(sources, [span for span in spans if span in missing])
        for span, key in zip(spans, keys, strict=True):
            self.progress(what, span.start, len(sources))
            if span in missing:
                features = next(decoded)
            elif (found := self.cache.get(key or ())) is not None:
                # Copied on a CPU too, where a product's last bits can depend on its input's alignment.
                mapped, placement = found["features"], self.model.placement
                features = mapped.clone() if placement.on_cpu else placement.put(mapped)
            else:
                features = next(self._decode_spans(sources, [span]))
            if key is not None and not self.cache.has(key):
                self.cache.put(key, {"features": features})
            yield slice(span.start, span.stop), features

    @torch.no_grad()
    def embed(self, sources: Sequence[ImageSource], what: str, *, cached: bool) -> Tensor:
        """(n, d) under the adapters as they stand. Every rank must call it."""
        embeddings = torch.zeros(len(sources), self.model.dim, device=self.model.placement.device)
        for rows, features in self.chunks(sources, what, cached=cached, shared=True):
            embeddings[rows] = self.model.embed_images(features)
        return self.model.placement.world.sum(embeddings)

    def _decode_spans(self, sources: Sequence[ImageSource], spans: list[range]) -> Iterator[Tensor]:
        return self.decode(sources, ([(index, None) for index in span] for span in spans), len(spans))

    def _cache_key(self, sources: Sequence[ImageSource], span: range) -> list[str] | None:
        try:
            return [*self.model.features_key, *(sources[index].cache_key for index in span)]
        except OSError:
            # Decoding will name the image that is gone.
            return None

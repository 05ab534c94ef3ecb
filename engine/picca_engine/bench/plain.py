"""The baselines for training and evaluation: what one writes with open_clip and peft in an afternoon."""

from collections.abc import Callable, Sequence

import torch
from peft import inject_adapter_in_model
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from picca_engine.bench.workload import Workload
from picca_engine.compute.seeds import seeded
from picca_engine.contract.errors import ignore_progress
from picca_engine.data.tasks import ImageSource, fill
from picca_engine.models.adapters import lora_config
from picca_engine.models.backbone import Resizer
from picca_engine.models.encoder import DualEncoder
from picca_engine.models.factory import build_model
from picca_engine.models.open_clip_layers import split_attention
from picca_engine.models.open_clip_loading import create_open_clip


class _Pixels(Dataset[Tensor]):
    def __init__(self, sources: Sequence[ImageSource], resizer: Resizer) -> None:
        self.sources, self.resizer = sources, resizer

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> Tensor:
        return self.resizer(self.sources[index].open())


class Plain:
    """A model of its own, with LoRA on the layers that `ours` adapts. Its prompts fill the whole context."""

    net: nn.Module
    encode_images: Callable[[Tensor], Tensor]
    encode_texts: Callable[[Tensor, Tensor], Tensor]

    def __init__(self, workload: Workload, ours: DualEncoder) -> None:
        profile, task, self.placement = workload.profile, workload.task, workload.placement
        self.task, self.resizer, self.logit_scale = task, ours.backbone.resizer, ours.logit_scale
        if ours.backbone.library == "open_clip":
            with seeded(profile.train.seed):
                self.net = net = create_open_clip(profile.model, ignore_progress)[0]
            # peft cannot adapt q, k, v and o together while they are packed.
            split_attention(net)
            inject_adapter_in_model(
                lora_config(ours.adapters.layers, profile.lora.rank, profile.lora.scale), net
            )
            net.to(self.placement.device).set_grad_checkpointing(profile.train.gradient_checkpointing)
            self.encode_images = lambda pixels: net.encode_image(ours.backbone.normalised(pixels))
            self.encode_texts = lambda tokens, _: net.encode_text(tokens)
        else:
            own = build_model(profile, self.placement).backbone
            self.net = own.net
            self.encode_images = lambda pixels: own.embed_images(own.image_features(pixels))
            self.encode_texts = lambda tokens, lengths: own.embed_texts(
                own.text_features(tokens, lengths), lengths
            )
        self._tokenize = ours.backbone.tokenize
        self._trained = [parameter for parameter in self.net.parameters() if parameter.requires_grad]
        self._optimiser = torch.optim.AdamW(self._trained, profile.train.learning_rate, weight_decay=0)
        # Its batch waits on the device, so the baseline's step pays nothing for data.
        self._pixels = self.placement.put(
            torch.stack([self.resizer(image.open()) for image in task.train.images])
        )
        self._labels, self._prompts = self.placement.put(torch.tensor(task.train.labels)), self._tokens()
        self._towers: tuple[Callable[..., Tensor], ...] = (self.encode_images, self.encode_texts)
        self._graphed = False

    def compile(self, *, cuda_graphs: bool) -> None:
        self._graphed = cuda_graphs
        mode = "reduce-overhead" if self._graphed else None
        self._towers = (
            torch.compile(self.encode_images, mode=mode),
            torch.compile(self.encode_texts, mode=mode),
        )

    def step(self) -> Tensor:
        self._optimiser.zero_grad()
        if self._graphed:
            torch.compiler.cudagraph_mark_step_begin()
        with self.placement.autocast():
            images, texts = self._towers[0](self._pixels), self._towers[1](*self._prompts)
        logits = self.logit_scale * _unit(images) @ _unit(texts).T
        loss = functional.cross_entropy(logits, self._labels)
        loss.backward()
        nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimiser.step()
        return loss.detach()

    @torch.no_grad()
    def evaluate(self, batch_size: int, workers: int) -> float:
        """Accuracy in per cent."""
        pixels = _Pixels(self.task.test.images, self.resizer)
        loader = DataLoader(pixels, batch_size, num_workers=workers, pin_memory=self.placement.on_cuda)
        texts = self.embed_classes()
        with self.placement.autocast():
            images = torch.cat([self.encode_images(self.placement.put(batch)) for batch in loader])
        found = (_unit(images) @ texts.T).argmax(dim=1).cpu()
        return 100 * int((found == torch.tensor(self.task.test.labels)).sum()) / len(found)

    def embed_classes(self) -> Tensor:
        with self.placement.autocast():
            texts = self.encode_texts(*self._tokens())
        return _unit(texts)

    def _tokens(self) -> tuple[Tensor, Tensor]:
        tokens, lengths = self._tokenize([fill(self.task.templates[0], name) for name in self.task.classes])
        return self.placement.put(tokens), self.placement.put(lengths)


def _unit(embeddings: Tensor) -> Tensor:
    return functional.normalize(embeddings.float())

"""`bridge`: a small dual encoder with real zero-shot ability that trains on a CPU. It is not CLIP.

A ResNet-18's classifier rows say what each ImageNet class looks like, and MiniLM's embeddings say what
its name means. A ridge regression between the two maps image features into the text space.
"""

from collections.abc import Sequence

import timm
import torch
from open_clip.zero_shot_metadata import IMAGENET_CLASSNAMES
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import InterpolationMode, Resize
from transformers import BertConfig, BertModel

from picca_engine.errors import Progress
from picca_engine.geometry.cca import with_ridge
from picca_engine.models.disk_cache import DiskCache
from picca_engine.models.encoder import Backbone, Resizer
from picca_engine.models.sources import cache_first, fetch, loading

IMAGE_MODEL = "timm/resnet18.a1_in1k"
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SIZE = (128, 128)
CONTEXT = 77
PROJECTION_RIDGE = 0.3


class Bridge(Backbone):
    logit_scale = 30.0
    image_tower, text_tower = "image", "text"
    text_mean: Tensor
    projection: Tensor

    def __init__(self, resnet: nn.Module, bert: nn.Module, tokenizer: Tokenizer, adapted_blocks: int) -> None:
        net = nn.ModuleDict({"image": resnet, "text": bert})
        super().__init__(net, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
        self.resizer = Resizer(Resize(SIZE, InterpolationMode.BICUBIC), SIZE, "squash 128 bicubic")
        self.frozen_stage = f"all but {adapted_blocks} blocks"
        self.tokenizer = tokenizer
        # These are lists, so that no module is registered under a second name.
        image = dict(resnet.named_children())
        blocks = [image[name] for name in ("conv1", "bn1", "act1", "maxpool")]
        blocks += [block for stage in range(1, 5) for block in image[f"layer{stage}"].children()]
        layers = list(bert.get_submodule("encoder.layer").children())
        image_cut, text_cut = -min(adapted_blocks or 8, 8), -(adapted_blocks or len(layers))
        self._frozen_blocks, self._adapted_blocks = blocks[:image_cut], blocks[image_cut:]
        self._frozen_layers, self._adapted_layers = layers[:text_cut], layers[text_cut:]
        self.register_buffer("text_mean", torch.zeros(()), persistent=False)
        self.register_buffer("projection", torch.zeros(()), persistent=False)

    def tokenize(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        encodings = self.tokenizer.encode_batch(list(texts))
        tokens = torch.tensor([encoding.ids for encoding in encodings])
        return tokens, torch.tensor([sum(encoding.attention_mask) for encoding in encodings])

    def image_features(self, pixels: Tensor) -> Tensor:
        features = self.normalised(pixels)
        for block in self._frozen_blocks:
            features = block(features)
        return features

    def embed_images(self, features: Tensor) -> Tensor:
        for block in self._adapted_blocks:
            features = block(features)
        return features.mean(dim=(2, 3)) @ self.projection

    def text_features(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        embedded = self.net.get_submodule("text.embeddings")(input_ids=tokens)
        return _through(self._frozen_layers, embedded, lengths)

    def embed_texts(self, features: Tensor, lengths: Tensor) -> Tensor:
        hidden = _through(self._adapted_layers, features, lengths)
        return hidden.sum(dim=1) / lengths[:, None] - self.text_mean

    @torch.no_grad()
    def fit_projection(self, progress: Progress) -> dict[str, Tensor]:
        prompts = [f"a photo of a {name}." for name in IMAGENET_CLASSNAMES]
        pooled = []
        for start in range(0, len(prompts), 100):
            progress("building bridge", start, len(prompts))
            tokens, lengths = self.tokenize(prompts[start : start + 100])
            pooled.append(self.embed_texts(self.text_features(tokens, lengths), lengths))
        mean = torch.cat(pooled).mean(dim=0)
        names = functional.normalize(torch.cat(pooled) - mean).double()
        rows = self.net.get_parameter("image.fc.weight").double()
        solved = torch.linalg.solve(
            with_ridge(names.T @ names, PROJECTION_RIDGE), names.T @ (rows - rows.mean(dim=0))
        )
        return {"text_mean": mean, "projection": solved.T.float().contiguous()}


def _through(layers: list[nn.Module], hidden: Tensor, lengths: Tensor) -> Tensor:
    """Runs BERT's layers with the padding masked, and zero in the result."""
    real = torch.arange(hidden.shape[1], device=hidden.device) < lengths[:, None]
    for layer in layers:
        hidden = layer(hidden, real[:, None, None, :])
    return hidden * real[..., None]


@cache_first
def load_bridge(adapted_blocks: int, cache: DiskCache, progress: Progress) -> Bridge:
    way_out = (
        f"Run `picca-tui check PROFILE --download` where huggingface.co ({IMAGE_MODEL}, {TEXT_MODEL}) answers"
    )
    with loading("bridge", way_out):
        image_weights = fetch(IMAGE_MODEL, "model.safetensors", progress)
        text_weights = fetch(TEXT_MODEL, "model.safetensors", progress)
        config = BertConfig.from_pretrained(
            fetch(TEXT_MODEL, "config.json", progress), attn_implementation="sdpa"
        )
        tokenizer = Tokenizer.from_file(fetch(TEXT_MODEL, "tokenizer.json", progress))
        resnet = timm.create_model("resnet18")
        resnet.load_state_dict(load_file(image_weights))
        bert = BertModel(config)
        # The file holds a table of positions that BertModel no longer stores.
        bert.load_state_dict(
            {name: value for name, value in load_file(text_weights).items() if "position_ids" not in name}
        )
    tokenizer.enable_padding()
    tokenizer.enable_truncation(CONTEXT)
    bridge = Bridge(resnet, bert, tokenizer, adapted_blocks).eval()
    # The hub's paths hold the revisions.
    fitted = cache.remember(("bridge", image_weights, text_weights), lambda: bridge.fit_projection(progress))
    bridge.text_mean, bridge.projection = fitted["text_mean"], fitted["projection"]
    return bridge

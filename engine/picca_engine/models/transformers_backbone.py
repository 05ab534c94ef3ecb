"""transformers' CLIPModel and SiglipModel, from the hub or from a folder, with their own processor."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import open_clip
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from peft import PeftModel
from PIL import Image
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torchvision.transforms.functional import to_pil_image

from picca_engine.devices.placement import Placement
from picca_engine.devices.recording import Recorder
from picca_engine.errors import InputError, Progress
from picca_engine.models.adapters import Adapters
from picca_engine.models.encoder import Backbone, Resizer, thick_enough
from picca_engine.models.peft_folders import base_of, merge_adapter
from picca_engine.models.sources import (
    ADAPTER_FILE,
    MODULES_FILE,
    Note,
    cache_first,
    check_folder,
    fetch,
    loading,
    prefetch,
    weights_file,
)
from picca_engine.models.taps import mean_patch, tapped_depths
from picca_engine.models.tokenizing import lower_if_trained_so, require_vocabulary
from picca_engine.models.transformers_towers import CutTower
from picca_engine.models.weights import (
    is_derived,
    load_whole,
    not_ignored,
    refuse_missing,
    refuse_unused,
    side_for,
    weights_in,
)
from picca_engine.settings.profile import Fit, ModelSettings

KINDS = ("clip", "siglip")
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
PROCESSORS = ("preprocessor_config.json", "processor_config.json")
POSITIONS = "vision_model.embeddings.position_embedding.weight"
# Early configurations give this as the end-of-text id, and the library then pools at the highest id.
POOLS_AT_HIGHEST = 2
WAY_OUT = (
    "Run `picca-tui check PROFILE --download` where huggingface.co answers, or set model.name to "
    '"transformers:FOLDER", a folder in which save_pretrained has put both the model and its processor. '
    'Some tokenizers need: pip install ".[transformers]"'
)


class TransformersBackbone(Backbone):
    net: Any
    library = "transformers"
    image_tower, text_tower = "vision_model", "text_model"
    _images: CutTower | None = None
    _texts: CutTower | None = None

    def __init__(self, net: Any, processor: Any, settings: ModelSettings) -> None:
        _check_kind(net.config)
        images = processor.image_processor
        # The processor's steps after resizing are done on the device.
        unit = 255 * images.rescale_factor if images.do_rescale else 255
        mean, std = (images.image_mean, images.image_std) if images.do_normalize else (0.0, 1.0)
        super().__init__(net, *((torch.tensor(values) / unit).expand(3).tolist() for values in (mean, std)))
        side = net.config.vision_config.image_size
        self.resizer = _resizer(images, side)
        if (size := self.resizer.resize(Image.new("RGB", (60, 40))).size) != (side, side):
            raise InputError(
                f"model.name: its processor makes an image {size[0]} × {size[1]} pixels, and the model takes "
                f"{side} × {side}; save the processor that belongs to the model beside it"
            )
        self.logit_scale = net.logit_scale.exp().item()
        self._is_siglip = net.config.model_type == "siglip"
        self.logit_bias = net.logit_bias.item() if self._is_siglip else None
        self._processor = processor
        if settings.corrects_preprocessing:
            lower_if_trained_so(processor.tokenizer, is_siglip=self._is_siglip)
        # Google's SigLIP processors give no mask, as its models were trained with none.
        self._masks = self._is_siglip and "attention_mask" in processor.tokenizer.model_input_names

    def _resizer_for(self, fit: Fit) -> Resizer:
        side = self.resizer.size[0]
        self._processor.image_processor = _refitted(self._processor.image_processor, side, fit)
        return _resizer(self._processor.image_processor, side)

    def tokenize(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        encoded = self._processor.tokenizer(
            list(texts),
            padding="max_length" if self._is_siglip else "longest",
            padding_side="right",
            truncation=True,
            max_length=self.net.config.text_config.max_position_embeddings,
            return_attention_mask=True,
            return_tensors="pt",
        )
        tokens, real = encoded["input_ids"], encoded["attention_mask"].bool()
        if not self._is_siglip:
            return tokens, real.sum(dim=1)
        # SigLIP pads with its end-of-text token, so the ids alone would not tell the mask.
        marked = torch.where(real, tokens, ~tokens) if self._masks else tokens
        return marked, torch.full((len(tokens),), tokens.shape[1])

    def tune(self, adapters: Adapters, placement: Placement, recorder: Recorder, adapted: int) -> None:
        images, texts = (tower.encoder.layers for tower in (self.net.vision_model, self.net.text_model))
        self._images = self._texts = None
        if 0 < adapted < len(images):
            self._images = CutTower(images, adapted, tapped_depths(len(images)))
        # CLIP's prompts are short and masked, while SigLIP's are padded to their full length.
        if 0 < adapted < len(texts) and self._is_siglip and not self._masks:
            self._texts = CutTower(texts, adapted)
        self.frozen_stage = ""
        if self._images or self._texts:
            # Models with equal weights can differ in these.
            kinds = [tower.config.hidden_act for tower in (self.net.vision_model, self.net.text_model)]
            tokens = self.tokenize(["A Red_Fox."])[0][0, :8].tolist()
            self.frozen_stage = f"tapped, all but {adapted} blocks, {kinds}, tokens {tokens}"

    def image_features(self, pixels: Tensor) -> Tensor:
        if self._images is None:
            return pixels
        tower = self.net.vision_model
        hidden = tower.embeddings(self.normalised(pixels))
        return self._images.lower(hidden if self._is_siglip else tower.pre_layrnorm(hidden))

    def text_features(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        return self._texts.lower(self.net.text_model.embeddings(tokens)) if self._texts else tokens

    def embed_images(self, features: Tensor) -> Tensor:
        if self._images:
            return self.head_features(features)[0]
        return self.net.get_image_features(pixel_values=self.normalised(features)).pooler_output

    def head_features(self, features: Tensor) -> list[Tensor]:
        if self._images:
            hidden, means = self._images.upper(features, None if self._is_siglip else 0)
            pool = self.net.vision_model.head if self._is_siglip else self.net.visual_projection
            return [pool(self.net.vision_model.post_layernorm(hidden)), *means]
        output = self.net.get_image_features(
            pixel_values=self.normalised(features), output_hidden_states=True
        )
        taps = tapped_depths(self.net.config.vision_config.num_hidden_layers)
        return [output.pooler_output, *(mean_patch(output.hidden_states[depth]) for depth in taps)]

    def embed_texts(self, features: Tensor, lengths: Tensor) -> Tensor:
        if self._texts:
            tower = self.net.text_model
            return tower.head(tower.final_layer_norm(self._texts.upper(features, -1)[0]))
        # CLIP's causal mask hides the padding from the token that is pooled.
        real = features >= 0 if self._masks else None
        tokens = features if real is None else torch.where(real, features, ~features)
        return self.net.get_text_features(input_ids=tokens, attention_mask=real).pooler_output

    def enable_gradient_checkpointing(self) -> None:
        # The library's own acts only in training mode, which would turn dropout on too.
        for layer in (*self.net.vision_model.encoder.layers, *self.net.text_model.encoder.layers):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)

    def save(self, folder: Path, state: Mapping[str, Tensor]) -> None:
        with _no_progress_bars():
            self.net.save_pretrained(folder, state_dict=dict(state))
        self._processor.save_pretrained(folder)


def _resizer(images: Any, side: int) -> Resizer:
    key = f"transformers {transformers.__version__} {images.to_json_string()}"
    return Resizer(partial(_resize, images, side), (side, side), key)


def _refitted(images: Any, side: int, fit: Fit) -> Any:
    square = {"height": side, "width": side}
    # A centre crop pads what is too small for it.
    sizes = {
        "crop": {"shortest_edge": side},
        "pad": {"max_height": side, "max_width": side},
        "squash": square,
    }
    changes = {"do_resize": True, "size": sizes[fit], "do_center_crop": fit != "squash", "crop_size": square}
    return type(images).from_dict(images.to_dict() | changes)


def _resize(processor: Any, side: int, image: Image.Image) -> Image.Image:
    if processor.size.get("max_height"):
        image = thick_enough(image, (side, side))
    resized = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")
    return to_pil_image(resized["pixel_values"][0].to(torch.uint8))


def _check_kind(config: Any) -> None:
    if config.model_type not in KINDS:
        raise InputError(
            f"model.name: {config.name_or_path} is a {config.model_type} model; "
            "of transformers' models, use a CLIPModel or a SiglipModel, with both towers"
        )


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    switches = transformers.utils.logging
    shown = switches.is_progress_bar_enabled()
    switches.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            switches.enable_progress_bar()


def check_transformers(settings: ModelSettings) -> str | None:
    """Refuses what cannot work. Returns the hub repository that holds the weights, if one does."""
    source = settings.name.partition(":")[2]
    file = weights_file(settings)
    if Path(source).is_absolute():
        check_folder("transformers", source)
        return None
    return None if file or settings.pretrained == "none" else source


@cache_first
@_no_progress_bars()
def load_transformers(settings: ModelSettings, progress: Progress, note: Note) -> TransformersBackbone:
    check_transformers(settings)
    source = settings.name.partition(":")[2]
    with loading(settings.name, WAY_OUT, source):
        net, processor = (_load if settings.strict else _load_unchecked)(source, settings, progress, note)
        return TransformersBackbone(net.eval(), processor, settings)


def _load_unchecked(source: str, settings: ModelSettings, progress: Progress, _: Note) -> tuple[Any, Any]:
    """Leaves loading to the libraries, and refuses only missing weights."""
    is_adapter = _files_in(source, [ADAPTER_FILE]) and not _files_in(source, ["config.json"])
    base = base_of(source) if is_adapter else source
    config, processor = _config(base), _processor(base)
    if (file := weights_file(settings)) or settings.pretrained == "none":
        net = _random(config)
        weights = open_clip.factory.load_state_dict(file) if file else net.state_dict()
        refuse_missing(file or base, net.load_state_dict(weights, strict=False).missing_keys)
    else:
        net, report = _published(base, config, progress)
        refuse_missing(base, report["missing_keys"])
    if is_adapter:
        net = PeftModel.from_pretrained(net, source).merge_and_unload(safe_merge=True)
    return net, processor


def _load(source: str, settings: ModelSettings, progress: Progress, note: Note) -> tuple[Any, Any]:
    if _files_in(source, [ADAPTER_FILE]):
        if whole := _files_in(source, WEIGHTS):
            raise InputError(f"{source}: it holds both {whole[0].name} and a peft adapter; move one away")
        base = base_of(source)
        with loading(f"{source}: its base model, {base}", WAY_OUT, base):
            net, processor = _load(base, settings, progress, note)
        return merge_adapter(net, source), processor
    source = _model_folder(source, progress, note)
    file = weights_file(settings)
    config, processor = _config_and_processor(source, file, note)
    _suit_the_tokenizer(config, processor.tokenizer, source, note)
    if not file and settings.pretrained == "none":
        return _random(config), processor
    if not file and (net := _if_whole(source, config, settings, progress)) is not None:
        return net, processor
    return _from_file(file or _files_in(source, WEIGHTS)[0], config, processor, settings, note), processor


def _model_folder(source: str, progress: Progress, note: Note) -> str:
    """Returns where the model is, which sentence-transformers may keep in a subfolder."""
    folder = source
    if not Path(source).is_dir():
        try:
            fetch(source, "config.json", progress)
        except EntryNotFoundError:
            with suppress(EntryNotFoundError):
                first = json.loads(Path(fetch(source, MODULES_FILE, progress)).read_bytes())[0]
                folder = snapshot_download(source, allow_patterns=f"{first['path']}/*")
    if _files_in(folder, ["config.json"]) or not _files_in(folder, [MODULES_FILE]):
        return source
    first, *later = json.loads(Path(folder, MODULES_FILE).read_bytes())
    for module in later:
        if not module["type"].endswith("Normalize"):
            raise InputError(
                f"{source}: its {MODULES_FILE} adds {module['type']}, which cannot be trained here; "
                "name a CLIP or SigLIP model with both towers and nothing after them"
            )
    note(f"the model is the one in {first['path']}, as {MODULES_FILE} says")
    return str(Path(folder, first["path"]))


def _files_in(folder: str | Path, names: Sequence[str]) -> list[Path]:
    return [file for name in names if (file := Path(folder, name)).is_file()]


def _config_and_processor(source: str, file: Path | None, note: Note) -> tuple[Any, Any]:
    """Loads both, preferring those beside a checkpoint file, which it was trained with."""
    sources = {"configuration": source, "processor": source}
    if file and (beside := file.parent) != Path(source):
        # Training scripts give that name to their own settings too.
        if any(b'"vision_config"' in config.read_bytes() for config in _files_in(beside, ["config.json"])):
            sources["configuration"] = str(beside)
        if _files_in(beside, PROCESSORS) and _files_in(beside, ["tokenizer_config.json"]):
            sources["processor"] = str(beside)
        if taken := [part for part in sources if sources[part] != source]:
            note(f"the model has the {' and '.join(taken)} from beside {file.name}, not model.name's")
    return _config(sources["configuration"]), _processor(sources["processor"])


def _suit_the_tokenizer(config: Any, tokenizer: Any, source: str, note: Note) -> None:
    text = config.text_config
    end = tokenizer.eos_token_id
    highest = max(tokenizer.get_vocab().values())
    if highest >= text.vocab_size:
        raise InputError(
            f"{source}: its tokenizer has {highest + 1:,} tokens, and the model embeds {text.vocab_size:,}; "
            "save the model after resize_token_embeddings, or use the tokenizer that it was trained with"
        )
    pooled_at = highest if text.eos_token_id == POOLS_AT_HIGHEST else text.eos_token_id
    if config.model_type == "clip" and end is not None and pooled_at != end:
        note(f"texts are pooled at their end (token {end}), not as eos_token_id = {text.eos_token_id} says")
        text.eos_token_id = end


def _config(source: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    _check_kind(config)
    return config


def _processor(source: str) -> Any:
    processor = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
    require_vocabulary(getattr(processor, "tokenizer", None), source)
    return processor


def _random(config: Any) -> Any:
    return transformers.AutoModel.from_config(config, dtype=torch.float32)


def _published(source: str, config: Any, progress: Progress) -> tuple[Any, dict[str, Any]]:
    """Loads a folder's or a repository's weights by the library, and returns its report too."""
    if not Path(source).is_dir():
        prefetch(source, WEIGHTS[0], progress)
    return transformers.AutoModel.from_pretrained(
        source, config=config, dtype=torch.float32, output_loading_info=True
    )


def _if_whole(source: str, config: Any, settings: ModelSettings, progress: Progress) -> Any | None:
    """Loads by the library, which knows shards and its earlier names, or returns None for `_from_file`."""
    has_file = bool(_files_in(source, WEIGHTS))
    try:
        net, report = _published(source, config, progress)
    except (RuntimeError, UnpicklingError, ValueError):
        if has_file:
            return None
        raise
    if has_file and report["missing_keys"]:
        return None
    unused = [
        name for name in not_ignored(report["unexpected_keys"], settings.ignore) if not is_derived(name)
    ]
    refuse_missing(source, report["missing_keys"], unused)
    refuse_unused(source, unused)
    return net


def _from_file(file: Path, config: Any, processor: Any, settings: ModelSettings, note: Note) -> Any:
    """Loads a file whose names may have prefixes, and whose images may be of another size."""
    net = _random(config)
    weights = weights_in(file, net, settings.ignore)
    positions = net.get_parameter(POSITIONS)
    size = config.vision_config.image_size
    if (side := side_for(weights.get(POSITIONS, positions), positions, size)) != size:
        note(f"{file.name} was made for images of {side} px, and is run at that size, not at {size}")
        config.vision_config.image_size = side
        images = processor.image_processor
        processor.image_processor = _refitted(images, side, "crop" if images.do_center_crop else "squash")
        net = _random(config)
    load_whole(net, weights, file)
    return net

"""Small real CLIP and SigLIP models of both libraries, saved with random weights as their makers would."""

import io
import json
import re

import open_clip
import safetensors.torch
import sentencepiece
import torch
import transformers
from open_clip.zero_shot_metadata import IMAGENET_CLASSNAMES
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.tiny import DIGITS, TINY_CLIP

KINDS = ("open_clip-clip", "open_clip-siglip", "transformers-clip", "transformers-siglip")
PIECES, CONTEXT = 400, 16
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = TOWER | {"image_size": 32, "patch_size": 8}
OPEN_SIGLIP = open_clip.get_model_config("ViT-B-16-SigLIP")
OPEN_SIGLIP["embed_dim"] = 32
OPEN_SIGLIP["init_logit_scale"] = 2.3
OPEN_SIGLIP["vision_cfg"] |= {
    "image_size": 32,
    "timm_model_kwargs": {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2},
}
OPEN_SIGLIP["text_cfg"] |= {
    "context_length": CONTEXT,
    "vocab_size": PIECES,
    "width": 32,
    "heads": 2,
    "layers": 2,
}


def write_model(kind, folder, **tokenizer_options):
    """Returns the `[model]` table."""
    folder.mkdir(parents=True, exist_ok=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if kind == "open_clip-clip":
            _write_open_clip(folder, TINY_CLIP, {})
        elif kind == "open_clip-siglip":
            _siglip_tokenizer(folder).save_pretrained(folder)
            _write_open_clip(
                folder, OPEN_SIGLIP, {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
            )
        elif kind == "transformers-clip":
            _write_transformers_clip(folder)
        else:
            _write_transformers_siglip(folder, **tokenizer_options)
    scheme = "local-dir" if kind.startswith("open_clip") else "transformers"
    return {"name": f"{scheme}:{folder}", "pretrained": "own"}


def letter_tokenizer():
    """A tokenizer of single bytes, to which case, punctuation and spaces all matter."""
    words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
    return transformers.RobertaTokenizer({word: index for index, word in enumerate(words)}, [])


def python_blocks(markdown):
    return re.findall(r"^```python\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)


def _write_open_clip(folder, config, preprocess):
    (folder / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": config, "preprocess_cfg": preprocess})
    )
    net = open_clip.create_model(f"local-dir:{folder}")
    safetensors.torch.save_file(net.state_dict(), folder / "open_clip_model.safetensors")


def _write_transformers_clip(folder):
    letters = sorted(ByteLevel.alphabet())
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({word: place for place, word in enumerate(words)}, [])
    special = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    text = TOWER | special | {"vocab_size": len(words), "max_position_embeddings": 32}
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=32)
    transformers.CLIPModel(config).save_pretrained(folder)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    transformers.CLIPProcessor(images, tokenizer).save_pretrained(folder)


def _write_transformers_siglip(folder, model_input_names=("input_ids",)):
    special = {"bos_token_id": None, "eos_token_id": 1, "pad_token_id": 1}
    text = TOWER | special | {"vocab_size": PIECES, "max_position_embeddings": CONTEXT}
    net = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=VISION))
    net.logit_scale.data.fill_(2.3)
    net.logit_bias.data.fill_(-10)
    net.save_pretrained(folder)
    tokenizer = _siglip_tokenizer(folder, model_input_names=list(model_input_names))
    images = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    transformers.SiglipProcessor(images, tokenizer).save_pretrained(folder)


def _siglip_tokenizer(folder, **options):
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(
            f"a photo of a {name.lower()}" for name in (*IMAGENET_CLASSNAMES[:300], *DIGITS * 9)
        ),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=PIECES,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "num_threads": 1, "minloglevel": 2},
    )
    (folder / "spiece.model").write_bytes(pieces.getvalue())
    return transformers.SiglipTokenizer(str(folder / "spiece.model"), model_max_length=CONTEXT, **options)

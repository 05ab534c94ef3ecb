"""Embeds as someone would who has only open_clip, transformers and peft."""

import os
import sys

import open_clip
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

TEXTS = ["seven", "A photo of a Great White Shark, far off.", "a very long text " * 20]


@torch.no_grad()
def embeddings(photos, model, preprocess=None, tokenizer=None, processor=None, **_):
    images = [Image.open(photo) for photo in photos]
    # peft freezes the weights, and torch picks a product's kernel, and so its rounding, by that flag.
    model.requires_grad_(False)
    if processor is None:
        pixels = torch.stack([preprocess(image) for image in images])
        return normalize(model.encode_image(pixels)), normalize(model.encode_text(tokenizer(TEXTS)))
    context = model.config.text_config.max_position_embeddings
    inputs = processor(
        text=TEXTS,
        images=images,
        padding="max_length",
        truncation=True,
        max_length=context,
        return_tensors="pt",
    )
    output = model(**inputs)
    return output.image_embeds, output.text_embeds


def load(name):
    """The library's own model and what goes with it, for a `model.name`."""
    scheme, _, folder = name.partition(":")
    if scheme == "transformers":
        processor = transformers.AutoProcessor.from_pretrained(folder)
        return {"model": transformers.AutoModel.from_pretrained(folder), "processor": processor}
    model, _, preprocess = open_clip.create_model_and_transforms(name)
    return {"model": model.eval(), "preprocess": preprocess, "tokenizer": open_clip.get_tokenizer(name)}


def main(jobs, result):
    """Runs each job's blocks of code, in a process of its own that can no longer import our packages."""
    sys.modules.update({name: None for name in sys.modules if name.startswith("picca")})
    embedded = []
    for job in jobs:
        os.chdir(job["cwd"])
        # A block that loads only a model keeps the tokenizer and the processor of the block before it.
        names = {"folder": "exported", "base": "base"}
        for block in job["blocks"]:
            names.pop("model", None)
            exec(block, names)
            embedded.append(embeddings(job["photos"], **names))
    torch.save(embedded, result)

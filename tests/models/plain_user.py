"""Embeds as someone would who has only open_clip, transformers and peft. As a script: REQUEST RESULT."""

import json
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
    found = model(**inputs)
    return found.image_embeds, found.text_embeds


def load(name):
    """The library's own model and what goes with it, for a `model.name`."""
    scheme, _, folder = name.partition(":")
    if scheme == "transformers":
        processor = transformers.AutoProcessor.from_pretrained(folder)
        return {"model": transformers.AutoModel.from_pretrained(folder), "processor": processor}
    model, _, preprocess = open_clip.create_model_and_transforms(name)
    return {"model": model.eval(), "preprocess": preprocess, "tokenizer": open_clip.get_tokenizer(name)}


def main(request, result):
    found = []
    for job in json.loads(request):
        os.chdir(job["cwd"])
        # A block that loads only a model keeps the tokenizer and the processor of the block before it.
        names = {"folder": "exported", "base": "base"}
        for block in job["blocks"]:
            names.pop("model", None)
            exec(block, names)
            found.append(embeddings(job["photos"], **names))
    assert not [name for name in sys.modules if name.startswith("picca")]
    torch.save(found, result)


if __name__ == "__main__":
    main(*sys.argv[1:])

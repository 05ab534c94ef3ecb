"""A real open_clip ViT small enough for tests of logic, and a stream of real digits for it."""

import json

import tomli_w
from PIL import Image
from sklearn.datasets import load_digits

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
TINY_CLIP = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 2},
    "text_cfg": {"context_length": 32, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2},
}


def write_tiny_clip(folder, config=TINY_CLIP):
    """Returns the `[model]` table of a model with random weights."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": {}}))
    return {"name": f"local-dir:{folder}", "pretrained": "none"}


def write_digit_task(folder, digits, train=8, test=6):
    """Class folders of scikit-learn's handwritten digits."""
    bundle = load_digits()
    for digit in digits:
        for number, pixels in enumerate(bundle.images[bundle.target == digit][: train + test]):
            place = folder / ("train" if number < train else "test") / DIGITS[digit]
            place.mkdir(parents=True, exist_ok=True)
            Image.fromarray((pixels * 15).astype("uint8")).save(place / f"{number}.png")
    return folder


def write_tiny_profile(folder, tasks=("low", "mid", "high"), **tables):
    """Up to three digit tasks and the held-out set "rest". `tables` are laid over the profile's.

    It sets sizes and nothing else, so that tests run what is shipped. A test of another setting states it.
    """
    digits = {"low": (0, 1, 2), "mid": (3, 4, 5), "high": (6, 7), "rest": (8, 9)}
    entries = [
        {"name": name, "path": str(write_digit_task(folder / "data" / name, digits[name]))}
        for name in (*tasks, "rest")
    ]
    profile = {
        "model": write_tiny_clip(folder / "model"),
        "benchmark": {"tasks": entries[:-1], "holdout": entries[-1:]},
        "train": {"steps": 4, "batch_size": 8, "device": "cpu"},
    }
    for name, table in tables.items():
        profile[name] = profile.get(name, {}) | table
    (folder / "tiny.toml").write_text(tomli_w.dumps(profile))
    return folder / "tiny.toml"

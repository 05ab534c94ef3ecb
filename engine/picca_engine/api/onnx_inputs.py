"""What the ONNX files are fed: pixels as Pillow alone makes them, and tokens as `tokenizers` alone does."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import transformers
from PIL import Image
from tokenizers import Regex, Tokenizer, normalizers

from picca_engine.api.labels import agreed_rule
from picca_engine.data.pixels import WHITE
from picca_engine.data.task_records import TaskRecord
from picca_engine.errors import InputError
from picca_engine.models.encoder import Backbone
from picca_engine.settings.profile import Fit

# Each library rounds in its own way, and an image that is off by a pixel can change its class.
SCALED_SIZE = {
    "exact": "{width}, {height}",
    "short side, down": "({width} * side // min(image.size) for side in image.size)",
    "cover, nearest": "(round(side / min(image.width / {width}, image.height / {height})) for side in image.size)",  # noqa: E501
    "within, nearest": "(max(1, round(side / max(image.width / {width}, image.height / {height}))) for side in image.size)",  # noqa: E501
    "within, down": "(max(1, int(side * ({width} / max(image.size)))) for side in image.size)",
}
ROUNDED_OFFSET = {"half to even": "round", "towards zero": "int"}
ENTITIES = ("&amp;", "&lt;", "&gt;", "&quot;", "&apos;", "&#39;", "&#x27;", "&nbsp;")
# Latin letters and controls, typographic punctuation, ligatures, and full-width and half-width forms.
CLEANED_CHARACTERS = (range(0x300), range(0x2000, 0x2070), range(0xFB00, 0xFB07), range(0xFEFF, 0x10000))


def preprocessing(
    backbone: Backbone, saved: Path, fit: Fit | None, tasks: Sequence[TaskRecord]
) -> dict[str, Any]:
    """Describes how an image is scaled and centred on a canvas, for a backbone that was `saved` there."""
    size = list(backbone.resizer.size[::-1])
    steps: dict[str, Any] = {"size": size, "scale_to": size, "scaling": "exact", "filter": "bicubic"}
    steps |= {"offset": "towards zero", "fill": [0, 0, 0]}
    if backbone.library == "open_clip":
        steps |= _as_open_clip(open_clip.get_model_preprocess_cfg(backbone.net), size)
    elif backbone.library == "transformers":
        steps |= _as_transformers(transformers.AutoProcessor.from_pretrained(saved).image_processor)
    elif fit in ("crop", "pad"):
        steps["scaling"] = f"ImageOps.{'fit' if fit == 'crop' else 'pad'}"
    for key, default in (("range", None), ("ground", WHITE)):
        try:
            steps[key] = agreed_rule([tasks], key, default)
        except ValueError:
            steps[key] = None
    # A range that goes by data type has no fixed values.
    return steps | {"range": list(steps["range"]) if isinstance(steps["range"], tuple) else None}


def _as_open_clip(config: dict[str, Any], size: list[int]) -> dict[str, Any]:
    scaling = {
        "shortest": "short side, down" if size[0] == size[1] else "cover, nearest",
        "longest": "within, nearest",
        "squash": "exact",
    }
    mode = config["resize_mode"]
    return {
        "scaling": scaling[mode],
        "filter": "bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        "offset": "half to even" if mode == "shortest" else "towards zero",
        "fill": np.broadcast_to(config["fill_color"], 3).tolist(),
    }


def _as_transformers(processor: Any) -> dict[str, Any]:
    size = processor.size
    if side := size.get("shortest_edge"):
        scaled = {"scaling": "short side, down", "scale_to": [side, side]}
    elif side := size.get("max_height"):
        scaled = {"scaling": "within, down", "scale_to": [side, side]}
    elif size.get("height"):
        scaled = {"scale_to": [size.get("width"), size.get("height")]}
    else:
        raise InputError(
            f"--onnx: the model's processor resizes to {size}; set model.fit, or leave out --onnx"
        )
    return scaled | {"filter": Image.Resampling(processor.resample).name.lower()}


def serving_lines(steps: dict[str, Any], *, classifies: bool) -> str:
    """Writes the card's lines that serve images. They hold numbers alone, and no user's text."""
    lines = [f"import {'json, pathlib, ' if classifies else ''}numpy as np, onnxruntime"]
    lines += ["from PIL import Image, ImageOps", "", "def pixels(file):"]
    lines += [f"    {line}" for line in (*_decoding(steps), *_fitting(steps))]
    graph, output = ("classifier", "scores") if classifies else ("image", "embeddings")
    feed = '{"pixels": np.stack([pixels(file) for file in files])}'
    run = f'session.run(["{output}"], {feed})[0]'
    lines += ["", f'session = onnxruntime.InferenceSession(f"{{folder}}/onnx/{graph}.onnx")']
    if not classifies:
        return "\n".join([*lines, "", "def embed_images(files):", f"    return {run}"])
    lines += ['classes = json.loads(pathlib.Path(folder, "onnx/classes.json").read_bytes())', ""]
    lines += ["def classify(files):", f"    return [classes[row.argmax()] for row in {run}]", ""]
    lines += ["def predict(files):", f'    answers = session.run(["label", "confidence"], {feed})']
    lines += ["    return [(None if at < 0 else classes[at], float(sure)) for at, sure in zip(*answers)]"]
    return "\n".join(lines)


def _decoding(steps: dict[str, Any]) -> list[str]:
    """Writes the lines that decode an image. Pillow alone would clip a deep one, and ignore transparency."""
    lines = ["image = ImageOps.exif_transpose(Image.open(file))"]
    if steps["range"]:
        low, high = steps["range"]
        values = f'(np.nan_to_num(np.asarray(image, "f"), nan={low}).clip({low}, {high}) - {low})'
        scaled = f'({values} * {255 / (high - low)}).round().astype("uint8")'
        lines.append(f'image = Image.fromarray({scaled}) if image.mode[0] in "IF" else image')
    else:
        lines.append('assert image.mode[0] not in "IF", "scale the image to eight bits first"')
    if steps["ground"] is None:
        return [*lines, 'assert not image.has_transparency_data, "lay the image on its ground first"']
    ground = f'Image.new("RGBA", image.size, {(steps["ground"],) * 3})'
    return [*lines, f'image = Image.alpha_composite({ground}, image.convert("RGBA"))']


def _fitting(steps: dict[str, Any]) -> list[str]:
    width, height = steps["scale_to"]
    size = tuple(steps["size"])
    rgb = 'image.convert("RGB")'
    if steps["scaling"] not in SCALED_SIZE:
        return [f"return np.asarray({steps['scaling']}({rgb}, {size}))"]
    kind = f"Image.{steps['filter'].upper()}"
    rounded = ROUNDED_OFFSET[steps["offset"]]
    if steps["scaling"] == "exact" and size == (width, height):
        return [f"return np.asarray({rgb}.resize({size}, {kind}))"]
    scaled = SCALED_SIZE[steps["scaling"]].format(width=width, height=height)
    corner = f"({rounded}(({size[0]} - w) / 2), {rounded}(({size[1]} - h) / 2))"
    return [
        f"(w, h), canvas = {f'({scaled})' if scaled[0] != '(' else scaled}, "
        f'Image.new("RGB", {size}, {tuple(steps["fill"])})',
        f"canvas.paste({rgb}.resize((w, h), {kind}), {corner})",
        "return np.asarray(canvas)",
    ]


def portable_tokenizer(
    backbone: Backbone, saved: Path, texts: Sequence[str], ids: np.ndarray
) -> Tokenizer | None:
    """Returns a tokenizer that gives `ids` for `texts`, of which the first is padded, if one can be made.

    SentencePiece tokenizers that clean texts in Python, as the first SigLIP's in transformers, have none.
    """
    source: Any = getattr(backbone, "tokenizer", None)
    if isinstance(source, Tokenizer):
        tokenizer = Tokenizer.from_str(source.to_str())
    elif (saved / "tokenizer.json").exists():
        tokenizer = Tokenizer.from_file(str(saved / "tokenizer.json"))
    elif isinstance(source, open_clip.SimpleTokenizer):
        start, end = (source.decoder[token] for token in (source.sot_token_id, source.eot_token_id))
        special = {"bos_token": start, "eos_token": end, "unk_token": end, "pad_token": end}
        tokenizer = transformers.CLIPTokenizer(
            source.encoder, list(source.bpe_ranks), **special
        ).backend_tokenizer
    else:
        return None
    if clean := getattr(source, "clean_fn", None):
        steps = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([*_cleaning_steps(clean), *steps])
    padding = int(ids[0, -1])
    tokenizer.enable_truncation(ids.shape[1])
    tokenizer.enable_padding(pad_id=padding, pad_token=tokenizer.id_to_token(padding), length=ids.shape[1])
    encodings = tokenizer.encode_batch(list(texts))
    return tokenizer if [encoding.ids for encoding in encodings] == ids.tolist() else None


def _cleaning_steps(clean: Callable[[str], str]) -> Iterator[Any]:
    """Yields normalisers that do what open_clip's function does, which is asked character by character."""
    lowers = clean("A") == "a"
    for piece in (*ENTITIES, *map(chr, chain(*CLEANED_CHARACTERS))):
        cleaned = clean(f"0{piece}0")[1:-1]
        if cleaned != (piece.lower() if lowers else piece):
            yield normalizers.Replace(piece, cleaned)
    yield from (normalizers.NFC(), normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip())
    if lowers:
        # Python gives a word's last sigma its own form.
        yield from (normalizers.Replace(Regex(r"(?<=\p{L})Σ(?!\p{L})"), "ς"), normalizers.Lowercase())

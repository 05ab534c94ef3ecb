"""What a user would write with open_clip, peft and onnxruntime alone, for `interfaces` to be timed against.

    python -m benchmarks.plain FUNCTION ARGUMENT...

None of these has a head, a certificate or checks of its input, and `predict` answers with one model.
"""

import copy
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

BASE, BATCH = ("ViT-B-16-quickgelu", "openai"), 16


class Clip:
    def __init__(self, name: str, pretrained: str | None = None) -> None:
        self.net, self.preprocess = open_clip.create_model_from_pretrained(name, pretrained)
        self.net.eval()
        self.tokenizer = open_clip.get_tokenizer(name)

    def pixels(self, files: Sequence[Path]) -> Tensor:
        return torch.stack([self.preprocess(Image.open(file)) for file in files])

    def prompts(self, names: Sequence[str]) -> Tensor:
        return self.tokenizer([f"a photo of a {name}." for name in names])

    @torch.inference_mode()
    def images(self, files: Sequence[Path]) -> Tensor:
        batches = (self.pixels(files[start : start + BATCH]) for start in range(0, len(files), BATCH))
        return torch.cat([self.net.encode_image(batch, normalize=True) for batch in batches])

    @torch.inference_mode()
    def texts(self, names: Sequence[str]) -> Tensor:
        return self.net.encode_text(self.prompts(names), normalize=True)


def labelled(folder: Path) -> tuple[list[Path], Tensor, list[str]]:
    """Returns the files in a folder of class folders, their labels and the class names."""
    files = sorted(folder.glob("*/*"))
    names = sorted({file.parent.name for file in files})
    return files, torch.tensor([names.index(file.parent.name) for file in files]), names


def with_lora(net: Any) -> list[Tensor]:
    """Adapts each tower's last block, and returns the parameters to train."""
    from peft import LoraConfig, inject_adapter_in_model

    inject_adapter_in_model(LoraConfig(r=16, target_modules=r".*resblocks\.11\..*(c_fc|_proj)"), net)
    return [parameter for parameter in net.parameters() if parameter.requires_grad]


def stepper(
    net: Any, parameters: list[Tensor], protection: Callable[[Tensor, Tensor], Tensor | float]
) -> Callable[[Tensor, Tensor, Tensor], None]:
    optimiser = torch.optim.AdamW(parameters, lr=1e-3)

    def step(pixels: Tensor, prompts: Tensor, labels: Tensor) -> None:
        images, texts, scale = net(pixels, prompts)[:3]
        loss = functional.cross_entropy(scale * images @ texts.T, labels) + protection(pixels, images)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return step


def distilling_stepper(net: Any) -> Callable[[Tensor, Tensor, Tensor], None]:
    teacher = copy.deepcopy(net.visual).requires_grad_(False)
    return stepper(
        net,
        with_lora(net),
        lambda pixels, images: functional.mse_loss(images, functional.normalize(teacher(pixels))),
    )


def run(data: str, batch: str) -> None:
    """Scores the base model, and takes one LoRA step."""
    clip = Clip(*BASE)
    files, labels, names = labelled(Path(data, "test"))
    print(((clip.images(files) @ clip.texts(names).T).argmax(dim=1) == labels).float().mean())
    files, labels, _ = labelled(Path(data, "train"))
    step = stepper(clip.net, with_lora(clip.net), lambda *_: 0)
    step(clip.pixels(files[: int(batch)]), clip.prompts(names), labels[: int(batch)])


def check(data: str) -> None:
    clip = Clip(*BASE)
    for split in ("train", "test"):
        files, _, names = labelled(Path(data, split))
        print(clip.pixels(files).shape, clip.prompts(names).shape)


def predict(model: str, folder: str, labels: str) -> None:
    clip, files, names = Clip(f"local-dir:{model}"), sorted(Path(folder).iterdir()), labels.split(",")
    scores = (100 * clip.images(files) @ clip.texts(names).T).softmax(dim=1)
    for file, row in zip(files, scores.tolist(), strict=True):
        print(json.dumps({"image": str(file), **dict(zip(names, row, strict=True))}))


def export(adapters: str, to: str) -> None:
    from open_clip.push_to_hf_hub import save_for_hf
    from peft import PeftModel

    clip = Clip(*BASE)
    for adapter in Path(adapters).iterdir():
        clip.net = PeftModel.from_pretrained(clip.net, adapter).merge_and_unload()
    save_for_hf(clip.net, clip.tokenizer, open_clip.get_model_config(BASE[0]), to, safe_serialization=True)


def diff(model: str, data: str) -> list[tuple[Tensor, Tensor]]:
    """Prints the images whose answer has changed, and returns both models' image and text embeddings."""
    files, _, names = labelled(Path(data, "test"))
    embedded = [(clip.images(files), clip.texts(names)) for clip in (Clip(*BASE), Clip(f"local-dir:{model}"))]
    before, after = ((images @ texts.T).argmax(dim=1) for images, texts in embedded)
    print([files[row] for row in (before != after).nonzero()[:, 0]])
    return embedded


def audit(model: str, data: str) -> None:
    """Adds each tower's linear CKA to `diff`."""
    for base, tuned in zip(*diff(model, data), strict=True):
        base, tuned = base - base.mean(dim=0), tuned - tuned.mean(dim=0)
        print((base.T @ tuned).square().sum() / ((base.T @ base).norm() * (tuned.T @ tuned).norm()))


def session(file: Path) -> Any:
    """Opens an ONNX graph with as many threads as torch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(file, options)


def onnx_classifier(clip: Clip, names: Sequence[str], file: Path) -> Callable[[Sequence[Path]], np.ndarray]:
    if not file.exists():
        blank, axes = torch.zeros(2, 3, 224, 224), {"pixels": {0: "batch"}}
        torch.onnx.export(
            clip.net.visual, (blank,), file, input_names=["pixels"], dynamic_axes=axes, dynamo=False
        )
    tower, vectors = session(file), clip.texts(names).numpy()
    return lambda files: (tower.run(None, {"pixels": clip.pixels(files).numpy()})[0] @ vectors.T).argmax(1)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

"""An export's `onnx/` folder: both towers and the whole classifier, each checked against the torch model."""

import json
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import GraphProto, ModelProto, NodeProto, compose, helper, numpy_helper
from PIL import ExifTags, Image
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.api.model import Model
from picca_engine.api.onnx_inputs import portable_tokenizer, preprocessing, serving_lines
from picca_engine.contract.export_record import ONNX_FOLDER
from picca_engine.data.decoding import upright
from picca_engine.errors import PiccaError
from picca_engine.evaluation.served import Predictions
from picca_engine.models.adapters import Factors
from picca_engine.models.encoder import Backbone
from picca_engine.settings.profile import Fit
from picca_engine.stored import FORMAT

OPSET = 18
# Of embeddings and of scores from 0 to 1; a logit scale of 100 magnifies rounding a hundredfold.
TOLERANCE = {"embeddings": 1e-4, "scores": 2e-3, "label": 0, "confidence": 0.2}
# transformers resizes by torchvision, which rounds some pixels the other way.
GREY_LEVELS = 2
# The first is padded, and the last fills the context.
TEXTS = ("a photo.", "It’s 3 RED_cafés,  (ｆａｒ) oﬀ!", "a very long text " * 200)
WAY_OUT = "export without --onnx, and serve it with picca_engine.load_checkpoint"


@torch.no_grad()
def write_onnx(export: Path, model: Model, fit: Fit | None) -> dict[str, Any]:
    """Writes the folder beside the merged model. Returns its share of export.json."""
    folder, backbone = export / ONNX_FOLDER, model.served.encoder.backbone
    folder.mkdir()
    classifies, steps = len(model.classes) > 1, preprocessing(backbone, export, fit, model.tasks)
    (folder / "preprocess.json").write_text(json.dumps({"format": FORMAT, **steps}, indent=2))
    files = _probe_files()
    pictures = [Image.open(file) for file in files]
    pixels = torch.stack([backbone.resizer(upright(one)) for one in pictures]).permute(0, 2, 3, 1)
    # Traced on one and checked on two, so that a batch size which got into a graph is noticed.
    tower = _write_image_tower(folder, model, pixels[:1])
    wanted = {"embeddings": model.embed_images(pictures[:2])}
    if classifies:
        (folder / "classes.json").write_text(json.dumps(model.classes, indent=0))
        onnx.save(_classifier(tower, model, pixels[:1]), folder / "classifier.onnx")
        ((_, predictions),) = model.predict_beside_base(pictures[:2], model.classes, None)
        wanted |= predictions._asdict()
    lines, names = serving_lines(steps, classifies=classifies), dict[str, Any](folder=str(export))
    exec(lines, names)
    _require_close(
        "preprocess.json", np.stack([names["pixels"](file) for file in files]), pixels, GREY_LEVELS
    )
    feed = {"pixels": pixels[:2].numpy()}
    differences = [_check(names.pop("session"), "classifier" if classifies else "image", feed, wanted)]
    if classifies:
        differences.append(_check(_session(folder / "image.onnx"), "image", feed, wanted))
    texts = _write_text_tower(folder, model)
    difference = max(*differences, texts.pop("difference"))
    return {
        "classifier": classifies,
        "preprocessing": steps,
        "lines": lines,
        "difference": difference,
    } | texts


def _write_image_tower(folder: Path, model: Model, pixels: Tensor) -> ModelProto:
    """Writes image.onnx, and returns it with its weights as references to their file."""
    backbone = model.served.encoder.backbone

    def embed(pixels: Tensor) -> Tensor:
        return functional.normalize(
            backbone.embed_images(backbone.image_features(pixels.permute(0, 3, 1, 2)))
        )

    with model.served.loaded():
        tower = _traced(embed, {"pixels": pixels}, "embeddings", backbone=backbone)
    onnx.save(tower, folder / "image.onnx", save_as_external_data=True, location="image.weights")
    return tower


def _classifier(tower: ModelProto, model: Model, pixels: Tensor) -> ModelProto:
    """Grows the image tower into the classifier, so that both read one file of weights."""
    encoder, head, graph = model.served.encoder, model.served.head, tower.graph
    given = {"embeddings": torch.zeros(1, encoder.dim)}
    if head is not None:

        def read(pixels: Tensor) -> Tensor:
            return head.read(encoder, encoder.backbone.image_features(pixels.permute(0, 3, 1, 2)))

        with model.served.base.loaded():
            given["head_features"] = read(pixels)
            base = _traced(
                read, {"pixels": pixels}, "head_features", backbone=encoder.backbone, weights=False
            )
        _graft(graph, base.graph, "base/", _take_out(graph, encoder.adapters.whole_updates()))

    scoring = _traced(model.classifier(model.classes).predict, given, *Predictions._fields).graph
    graph.output.insert(0, scoring.output[0])
    graph.output.extend(scoring.output[1:])
    _graft(graph, scoring, "classifier/", {})
    return tower


def _take_out(graph: GraphProto, updates: Mapping[str, Factors]) -> dict[str, str]:
    """Adds nodes that give each adapted weight as it is in the base, and returns their names by the weight's.

    A runtime computes them once, as it loads, and the file holds only the thin factors.
    """
    shapes, base = {one.name: one.dims for one in graph.initializer}, {}
    for layer, (up, down) in updates.items():
        if (name := f"backbone.net.{layer}.weight") not in shapes:
            name = f"backbone.net.{layer}.base_layer.weight"
        if name not in shapes or not up.any():
            continue
        arrays = {"up": up.detach().numpy(), "down": down.detach().numpy(), "shape": np.array(shapes[name])}
        graph.initializer.extend(numpy_helper.from_array(one, f"{name}/{key}") for key, one in arrays.items())
        base[name] = f"{name}/base"
        graph.node.extend(
            [
                helper.make_node("MatMul", [f"{name}/up", f"{name}/down"], [f"{name}/flat"]),
                helper.make_node("Reshape", [f"{name}/flat", f"{name}/shape"], [f"{name}/update"]),
                helper.make_node("Sub", [name, f"{name}/update"], [base[name]]),
            ]
        )
    return base


def _graft(graph: GraphProto, other: GraphProto, prefix: str, instead: Mapping[str, str]) -> None:
    """Appends `other`, whose inputs are `graph`'s values of the same names, or those given `instead`.

    What `graph` computes already, such as the blocks below the first adapter, is not computed again.
    """
    other = compose.add_prefix_graph(other, prefix)
    inputs, outputs = (
        {one.name: one.name.removeprefix(prefix) for one in own} for own in (other.input, other.output)
    )
    added = [_alias(instead.get(name, name), own) for own, name in inputs.items()]
    added += [*other.node, *(_alias(own, name) for own, name in outputs.items())]
    # For each value, the first that is known to equal it; and for each piece of work, its first results.
    first: dict[str, str] = {}
    done: dict[tuple[Any, ...], Sequence[str]] = {}

    def earlier(node: NodeProto) -> Sequence[str]:
        taken = [first.get(name, name) for name in node.input]
        work = (node.op_type, *taken, *(one.SerializeToString() for one in node.attribute))
        results = taken if node.op_type == "Identity" else done.setdefault(work, list(node.output))
        first.update(zip(node.output, results, strict=True))
        return results

    for node in graph.node:
        earlier(node)
    for node in added:
        results = earlier(node)
        graph.node.extend([node] if results == list(node.output) else map(_alias, results, node.output))
    graph.initializer.extend(other.initializer)


def _alias(value: str, name: str) -> NodeProto:
    return helper.make_node("Identity", [value], [name])


def _write_text_tower(folder: Path, model: Model) -> dict[str, Any]:
    backbone = model.served.encoder.backbone
    tokens, lengths = backbone.tokenize(TEXTS)
    # A backbone that masks a padding which it also reads marks it by negative ids.
    marks = bool((tokens < 0).any())
    given = {
        "input_ids": torch.where(tokens < 0, ~tokens, tokens),
        "attention_mask": ((torch.arange(tokens.shape[1]) < lengths[:, None]) & (tokens >= 0)).long(),
    }

    def embed(ids: Tensor, mask: Tensor) -> Tensor:
        # open_clip's tokenizers give no mask. Where the length counts, the end has the highest id.
        lengths = ids.argmax(dim=1) + 1 if backbone.library == "open_clip" else mask.sum(dim=1)
        tokens = torch.where(mask > 0, ids, -1 - ids) if marks else ids
        return functional.normalize(backbone.embed_texts(backbone.text_features(tokens, lengths), lengths))

    with model.served.loaded():
        tower = _traced(
            embed, {name: one[:2] for name, one in given.items()}, "embeddings", backbone=backbone
        )
    onnx.save(tower, folder / "text.onnx", save_as_external_data=True, location="text.weights")
    feed = {one.name: given[one.name].numpy() for one in tower.graph.input}
    wanted = {"embeddings": model.embed_texts(TEXTS)}
    if tokenizer := portable_tokenizer(backbone, folder.parent, TEXTS, feed["input_ids"]):
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    return {
        "text_inputs": list(feed),
        "context": tokens.shape[1],
        "tokenizer": tokenizer is not None,
        "difference": _check(_session(folder / "text.onnx"), "text", feed, wanted),
    }


class _Function(nn.Module):
    def __init__(self, compute: Callable[..., Tensor], backbone: Backbone | None) -> None:
        super().__init__()
        self.compute, self.backbone = compute, backbone

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.compute(*inputs)


def _traced(
    compute: Callable[..., Any],
    inputs: Mapping[str, Tensor],
    *outputs: str,
    backbone: Backbone | None = None,
    weights: bool = True,
) -> ModelProto:
    """Traces a function. The backbone's weights keep their names, or without `weights` are inputs."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        # The tracer warns of all that it might get wrong, and the checks say whether it did.
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                _Function(compute, backbone).eval(),
                tuple(inputs.values()),
                file := f"{scratch}/traced.onnx",
                export_params=weights,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)},
                opset_version=OPSET,
                do_constant_folding=False,
                # The exporter that builds on torch.export takes forty times as long.
                dynamo=False,
            )
        except (ImportError, AttributeError, TypeError, NotImplementedError) as error:
            raise PiccaError(
                f"--onnx needs torch's deprecated TorchScript exporter, which fails in torch "
                f"{torch.__version__} ({error}); export under torch 2.14, or {WAY_OUT}"
            ) from error
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise PiccaError(f"this model cannot be written as ONNX ({reason}); {WAY_OUT}") from error
        traced = onnx.load(file)
    # The exporter gives a branch's results wrong shapes, of which onnxruntime would warn at every call.
    for branch in (one.g for node in traced.graph.node for one in node.attribute):
        for value in (*branch.output, *branch.value_info):
            value.type.tensor_type.ClearField("shape")
    return traced


def _probe_files() -> list[BytesIO]:
    """Makes wide and tall images, whose odd margins show each rounding, and one that EXIF turns."""
    draws, files = np.random.default_rng(0), []
    for size, orientation in (((331, 250), 1), ((97, 150), 6), ((250, 333), 1), ((101, 98), 1)):
        image = Image.fromarray(draws.integers(48, 208, (12, 12, 3), dtype=np.uint8)).resize(size)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        files.append(BytesIO())
        image.save(files[-1], "PNG", exif=exif)
    return files


def _session(file: Path) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])


def _check(session: Any, graph: str, feed: Mapping[str, np.ndarray], wanted: Mapping[str, Tensor]) -> float:
    """Checks all of a graph's outputs, and returns the largest difference in its embeddings or scores."""
    names: Sequence[str] = [one.name for one in session.get_outputs()]
    try:
        outputs = session.run(names, dict(feed))
    except Exception as error:  # onnxruntime's errors have no base of their own.
        raise PiccaError(f"{graph}.onnx does not run ({error}); {WAY_OUT}") from error
    differences = {
        name: _require_close(f"{graph}.onnx", actual, wanted[name], TOLERANCE[name])
        for name, actual in zip(names, outputs, strict=True)
    }
    return max(differences["embeddings"], differences.get("scores", 0))


def _require_close(file: str, actual: np.ndarray, wanted: Tensor, tolerance: float) -> float:
    difference = np.abs(actual - wanted.float().numpy()).max() if actual.shape == wanted.shape else np.inf
    if not difference <= tolerance:
        raise PiccaError(
            f"{file} differs from the model by {difference:.2g}, so nothing is written; {WAY_OUT}"
        )
    return float(difference)

"""`export --onnx`, served by the card's own lines."""

import json
import shutil
import sys
from functools import cache
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch
from PIL import ExifTags, Image
from torch.testing import assert_close

import picca_engine
from picca_engine.api import export_onnx
from picca_engine.api.onnx_inputs import preprocessing, serving_lines
from picca_engine.data.images import FileImage
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError, PiccaError
from picca_engine.evaluation.heads import HEADS
from picca_engine.models.factory import build_model
from picca_engine.settings.loading import load_profile
from tests.models.plain_user import TEXTS
from tests.models.test_pixels import scans, write_profile, write_task
from tests.support.datasets import caption_tasks, noise
from tests.support.engine import train
from tests.support.libraries import KINDS, python_blocks
from tests.support.tiny import write_tiny_profile

CLIP = KINDS[0]


def by_the_card(folder):
    names = {"folder": str(folder)}
    for block in python_blocks((folder / "README.md").read_text()):
        if "onnxruntime" in block:
            exec(block, names)
    return names


def outputs(names, files):
    pixels = np.stack([names["pixels"](file) for file in files])
    return [torch.from_numpy(one) for one in names["session"].run(None, {"pixels": pixels})]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def make(path):
        folder = tmp_path_factory.mktemp("onnx")
        return folder, picca_engine.export(path, folder, onnx=True), picca_engine.load_model(path)

    return lambda run: make(run.path)


@pytest.fixture(scope="module")
def odd_photos(photos, tmp_path_factory):
    """Also turned by EXIF, transparent, grey and with a palette."""
    folder, photo, exif = tmp_path_factory.mktemp("odd"), Image.open(photos[0]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 8
    photo.save(folder / "turned.jpg", exif=exif)
    Image.merge("RGBA", [*photo.split(), photo.convert("L")]).save(folder / "clear.png")
    photo.convert("L").save(folder / "grey.png")
    photo.convert("P").save(folder / "palette.gif")
    return [*photos, *sorted(folder.iterdir())]


@pytest.mark.parametrize("kind", KINDS)
def test_the_card_s_lines_give_the_model_s_answers(kind, run_of, exported, odd_photos):
    folder, record, model = exported(run_of(kind))
    names = by_the_card(folder)
    wanted = [model.classify(odd_photos), model.embed_images(odd_photos)]
    ours = [model.served.encoder.backbone.resizer(FileImage(file).open()) for file in odd_photos]
    pixels = torch.stack(ours).permute(0, 2, 3, 1).numpy()
    gap = np.abs(np.stack([names["pixels"](file) for file in odd_photos]).astype(int) - pixels)
    # Pillow and torchvision round a few pixels differently.
    assert gap.mean(axis=(1, 2, 3)).max() <= (0 if "open_clip" in kind else 0.5)
    found = [torch.from_numpy(one) for one in names["session"].run(None, {"pixels": pixels})]
    assert_close(found[:2], wanted, rtol=0, atol=1e-4)
    answers = [
        (None if at < 0 else model.classes[at], sure)
        for at, sure in zip(*(each.tolist() for each in found[2:]), strict=True)
    ]
    assert answers == [(label, pytest.approx(sure, abs=0.01)) for label, sure in model.predict(odd_photos)]
    assert names["classify"](odd_photos) == [model.classes[best] for best in wanted[0].argmax(dim=1)]
    assert record["onnx"]["tokenizer"] == kind.endswith("-clip")
    if record["onnx"]["tokenizer"]:
        assert_close(torch.from_numpy(names["embed_texts"](TEXTS)), model.embed_texts(TEXTS))
    assert len(list(filter(None, record["onnx"]["lines"].partition("def predict")[0].splitlines()))) <= 13
    assert len({file.stat().st_mode for file in folder.rglob("*") if file.is_file()}) == 1


def with_head(head):
    """keeplora folds its adapters into the weights, and the head must read the model without them."""
    return {
        # The default method's run, which other tests share, has this head.
        "gaussian": [],
        "lada": ["method.name=lada"],
        "ridge": [
            "method.name=keeplora",
            "lora.blocks=1",
            "lora.scale=4",
            "head.name=ridge",
            "head.features=64",
        ],
    }[head]


@pytest.mark.parametrize("head", HEADS)
def test_a_head_costs_neither_a_second_tower_nor_a_second_pass_below_the_adapters(
    head, run_of, exported, odd_photos, capfd
):
    folder, _, model = exported(run_of(CLIP, *with_head(head)))
    assert model.served.head.name == head
    assert_close(outputs(by_the_card(folder), odd_photos)[0], model.classify(odd_photos), rtol=0, atol=1e-4)
    assert "onnxruntime" not in capfd.readouterr().err
    assert ("features of single training images" in (folder / "README.md").read_text()) == (head == "lada")
    tower, whole = (
        onnx.load(folder / f"onnx/{name}.onnx", load_external_data=False).graph
        for name in ("image", "classifier")
    )
    stored = [
        [one for one in graph.initializer if one.external_data or one.name.endswith(".weight")]
        for graph in (tower, whole)
    ]
    assert stored[0] == stored[1] != []
    norms = [sum(node.op_type == "LayerNormalization" for node in one.node) for one in (tower, whole)]
    # The last block's first norm lies below its adapters too.
    assert norms[1] - norms[0] < norms[0] - 2


@pytest.mark.parametrize("kind", [CLIP, "transformers-clip"])
@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_pillow_alone_fits_images_of_any_shape_as_the_library_does(kind, fit, profile_of, tmp_path):
    backbone = build_model(load_profile(profile_of(kind), [f"model.fit={fit}"]), Placement()).backbone
    if kind != CLIP:
        backbone.save(tmp_path, backbone.net.state_dict())
    lines, names = serving_lines(preprocessing(backbone, tmp_path, fit, []), classifies=False), {}
    exec(lines.partition("session =")[0], names)
    for size in np.random.default_rng(0).integers(9, 120, (60, 2)).tolist():
        image = Image.fromarray(noise(size, 6) // 2 + 64).resize(size)
        image.save(tmp_path / "image.bmp")
        found = (
            names["pixels"](tmp_path / "image.bmp") - backbone.resizer(image).permute(1, 2, 0).int().numpy()
        )
        assert np.abs(found).max() <= (0 if kind == CLIP else 2), size


def test_deep_images_get_the_run_s_range_or_are_refused(run_of, exported, tmp_path):
    task = write_task(tmp_path / "xray", scans(4095))
    folder, _, model = exported(train(write_profile(tmp_path, task)))
    files = sorted(task.glob("*/0.png"))
    assert_close(outputs(by_the_card(folder), files)[1], model.embed_images(files))
    with pytest.raises(AssertionError, match="eight bits"):
        by_the_card(exported(run_of(CLIP))[0])["classify"](files)


def test_a_run_without_classes_gets_its_towers_alone(exported, photos, tmp_path):
    benchmark = {"protocol": "retrieval", "tasks": caption_tasks(tmp_path)[:1], "holdout": []}
    run = train(write_tiny_profile(tmp_path, (), benchmark=benchmark, method={"name": "lora"}))
    folder, _, model = exported(run)
    assert_close(torch.from_numpy(by_the_card(folder)["embed_images"](photos)), model.embed_images(photos))
    assert not (folder / "onnx/classifier.onnx").exists()


def test_a_graph_that_is_not_the_model_leaves_no_export(run_of, tmp_path, monkeypatch):
    run = run_of(CLIP, *with_head("ridge"))
    monkeypatch.setattr(export_onnx, "_take_out", lambda *_: {})
    with pytest.raises(PiccaError, match=r"classifier\.onnx differs from the model"):
        picca_engine.export(run.path, tmp_path / "out", onnx=True)
    assert not list(tmp_path.iterdir())


def test_the_onnx_folder_and_the_rest_ship_apart(run_of, exported, photos, tmp_path):
    folder, record, model = exported(run_of(CLIP))
    shutil.copytree(folder, tmp_path / "rest")
    (tmp_path / "server").mkdir()
    for name in ("onnx", "README.md"):
        (tmp_path / "rest" / name).rename(tmp_path / "server" / name)
    assert by_the_card(tmp_path / "server")["classes"] == record["classes"] == model.classes
    assert picca_engine.load_checkpoint(tmp_path / "rest").classes == model.classes
    assert json.loads((tmp_path / "server/onnx/preprocess.json").read_text())["size"] == [32, 32]


def test_the_missing_extra_is_named_at_once(run_of, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r'pip install "\.\[onnx\]"'):
        picca_engine.export(run_of(CLIP).path, tmp_path, onnx=True)


@pytest.mark.parametrize("error", [ModuleNotFoundError("torchscript_exporter"), TypeError("no dynamo")])
def test_a_torch_without_the_exporter_is_named(error, run_of, tmp_path, monkeypatch):
    run = run_of(CLIP)
    monkeypatch.setattr(torch.onnx, "export", Mock(side_effect=error))
    with pytest.raises(PiccaError, match=r"TorchScript exporter.*export under torch 2\.14"):
        picca_engine.export(run.path, tmp_path, onnx=True)

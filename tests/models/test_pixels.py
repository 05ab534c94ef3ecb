"""What the model sees of deep, transparent and wide images: in a run, in its export and in `check`."""

from types import SimpleNamespace

import imagecodecs
import numpy as np
import pytest
import tifffile
import tomli_w
import torch
from PIL import Image
from torch.testing import assert_close

import picca_engine
from picca_engine.api import runs
from picca_engine.batches.images import ImageReader
from picca_engine.batches.inspection import inspect_images
from picca_engine.data.task_pixels import keep_pixels, rule_of
from picca_engine.data.task_records import TASKS_FILE
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError, ignore_progress
from picca_engine.evaluation.served import ServedModel
from picca_engine.jobs import check, init
from picca_engine.jobs.check_model import GAP, LINE, TILE
from picca_engine.models.encoder import plain_resizer
from picca_engine.models.factory import build_model
from picca_engine.settings.loading import load_profile
from picca_engine.stored import read_json, run_id_of, write_json
from tests.models import plain_user
from tests.support.datasets import load, noise
from tests.support.engine import resume, train
from tests.support.libraries import KINDS
from tests.support.tiny import write_tiny_clip

CROP = plain_resizer((32, 32), "crop")


def write_task(folder, image_of, classes=("cat", "dog"), suffix="png"):
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for number in range(5):
            image, file = image_of(label, 5 * label + number), folder / name / f"{number}.{suffix}"
            tifffile.imwrite(file, image) if suffix == "tif" else Image.fromarray(image).save(file)
    return folder


def scans(top):
    """The first class is half as bright, which scaling each image by itself would hide."""
    return lambda label, number: (noise(number)[..., 0] / 255 * top / (2 - label)).astype(np.uint16)


def marked_at_the_ends(width):
    def image_of(label, number):
        image = np.tile(noise("ground", 32), (1, width // 32, 1))
        image[:, :8] = (255 * label, 20 * number, 0)
        return image

    return image_of


def write_profile(folder, *tasks):
    table = {
        "model": write_tiny_clip(folder / "model"),
        "lora": {"rank": 2},
        "method": {"name": "lora"},
        "train": {"steps": 2, "batch_size": 4, "device": "cpu"},
        "benchmark": {"protocol": "mtil", "tasks": [{"name": one.name, "path": str(one)} for one in tasks]},
    }
    (folder / "p.toml").write_text(tomli_w.dumps(table))
    return folder / "p.toml"


@pytest.fixture(scope="module")
def deep_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    tasks = [
        write_task(folder / "xray", scans(4095), suffix="tif"),
        write_task(folder / "heat", scans(900), ("cold", "warm")),
    ]
    return train(write_profile(folder, *tasks)), *tasks


def scaled(file, span):
    values = np.asarray(Image.open(file), dtype=np.float32).clip(*span)
    return Image.fromarray(((values - span[0]) * (255 / (span[1] - span[0]))).round().astype(np.uint8))


def test_a_run_and_its_export_serve_deep_images_in_their_task_s_range(deep_run, tmp_path):
    run, xray, heat = deep_run
    record = picca_engine.export(run.path, tmp_path)
    spans = {one["name"]: one["pixel_rule"]["range"] for one in record["sets"]}
    assert spans["xray"][1] == pytest.approx(4095, rel=0.02) and spans["heat"][1] == pytest.approx(
        900, rel=0.02
    )
    assert f"to white at {spans['heat'][1]}" in (tmp_path / "README.md").read_text()
    dark, cold = xray / "cat/0.tif", heat / "cold/0.png"
    for model in (picca_engine.load_model(run.path), picca_engine.load_checkpoint(tmp_path)):
        wanted = model.embed_images([scaled(dark, spans["xray"])] * 2)
        assert_close(model.embed_images([dark, Image.open(dark)], task="xray"), wanted)
        labels = ["warm", "cold"]
        assert_close(model.classify([cold], labels), model.classify([scaled(cold, spans["heat"])], labels))
        with pytest.raises(InputError, match="xray and heat differ in the range"):
            model.embed_images([dark])


def test_a_continued_run_keeps_the_range_without_the_training_images(deep_run, tmp_path, monkeypatch):
    run, xray, _ = deep_run
    seen, embed = {}, ImageReader.chunks

    def chunks(reader, sources, *rest, **options):
        seen.update({one.name: one.rule for one in sources})
        return embed(reader, sources, *rest, **options)

    monkeypatch.setattr(ImageReader, "chunks", chunks)
    write_task(tmp_path / "more", lambda _, number: noise(number), ("ant", "bee"))
    (tmp_path / "later.toml").write_text("[[benchmark.tasks]]\nname = 'more'\npath = 'more'")
    train(tmp_path / "later.toml", parent=run.path)
    rules = {rule for name, rule in seen.items() if name.startswith(str(xray))}
    assert rules == {picca_engine.load_model(run.path).tasks[0].pixel_rule}


def test_a_run_that_recorded_no_rule_scales_by_type_as_it_was_trained(tmp_path):
    run = train(write_profile(tmp_path, write_task(tmp_path / "xray", scans(4095))))
    stored = read_json(run.path / TASKS_FILE, run_id=run_id_of(run.path))
    del stored["tasks"][0]["pixel_rule"]
    write_json(run.path / TASKS_FILE, {"tasks": stored["tasks"]}, run_id=run_id_of(run.path))
    model, grey, colour = picca_engine.load_model(run.path), tmp_path / "xray/dog/0.png", tmp_path / "rgb.png"
    colour.write_bytes(imagecodecs.png_encode(noise("rgb").astype(np.uint16) * 16))
    wanted = [scaled(grey, (0, 65535)), Image.fromarray((noise("rgb") / 257 * 16).round().astype(np.uint8))]
    assert_close(model.embed_images([grey, colour]), model.embed_images(wanted))


def test_the_cache_tells_ranges_apart_and_keys_ordinary_images_as_ever(tmp_path):
    deep = load(write_task(tmp_path / "deep", scans(4095)))
    profile = load_profile(write_profile(tmp_path, tmp_path / "deep"))
    reader = ImageReader(build_model(profile, Placement()), profile, ignore_progress)
    first = reader.embed(deep.test.images, "", cached=True)
    keep_pixels(deep, rule_of(deep)._replace(range=(0, 1000)))
    second = reader.embed(deep.test.images, "", cached=True)
    assert not torch.allclose(first, second)
    assert_close(second, reader.embed(deep.test.images, "", cached=False))
    plain = load(write_task(tmp_path / "plain", lambda _, number: noise(number))).test.images
    reader.embed(plain, "", cached=True)
    assert reader.cache.has([*reader.model.features_key, *(image.cache_key for image in plain)])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_a_fit_is_what_it_says_and_the_saved_model_has_it(kind, fit, profile_of, photos, tmp_path):
    encoder = build_model(load_profile(profile_of(kind), [f"model.fit={fit}"]), Placement())
    backbone, wide = encoder.backbone, Image.new("RGB", (128, 32), "lime")
    wide.paste("red", (0, 0, 24, 32))
    for seed in (None, 1):
        red, green, _ = backbone.resizer(wide, seed)
        assert (red[16, 1] > 200, green[2, 16] > 200) == (fit != "crop", fit != "pad")
    assert backbone.resizer.crops == (fit == "crop")
    assert backbone.resizer(Image.new("RGB", (1000, 1))).shape == (3, 32, 32)
    backbone.save(tmp_path, backbone.library_state(encoder.adapters.merged_state()))
    theirs = plain_user.load(f"{'local-dir' if kind.startswith('open') else 'transformers'}:{tmp_path}")
    assert_close(
        picca_engine.Model(ServedModel(encoder)).embed_images(photos),
        plain_user.embeddings(photos, **theirs)[0],
    )


def test_a_run_refuses_what_the_crop_makes_alike_and_pads_on_request(tmp_path, monkeypatch):
    profile = write_profile(tmp_path, write_task(tmp_path / "strips", marked_at_the_ends(128)))

    def in_this_process(run, detach):
        return SimpleNamespace(wait=lambda: resume(run), communicate=lambda: None)

    monkeypatch.setattr(runs, "start_engine", in_this_process)
    with pytest.raises(InputError, match=r'strips: all its images look alike.*75%.*model.fit = "pad"'):
        picca_engine.train(profile, logs=tmp_path / "logs")
    picca_engine.export(train(profile, "model.fit=pad").path, tmp_path / "out")
    cat, dog = picca_engine.load_checkpoint(tmp_path / "out").embed_images(tmp_path.glob("strips/*/0.png"))
    assert not torch.allclose(cat, dog, atol=1e-3)


@pytest.mark.parametrize(("width", "fit"), [(32, None), (96, "pad"), (256, "squash")])
def test_init_picks_the_fit(width, fit, tmp_path):
    write_task(tmp_path / "strips", marked_at_the_ends(width))
    init.main(str(tmp_path))
    assert load_profile(tmp_path / "picca.toml").model.fit == fit


def speck(colour, number):
    image = np.full((16, 16, 3), colour, dtype=np.uint8)
    image[0, number] += 1
    return image


@pytest.mark.parametrize(
    ("image_of", "suffix", "message"),
    [
        (lambda _, number: speck(0, number), "png", "10 of 10 sampled images are blank"),
        (lambda _, number: noise("same", 16) // 2 + speck(0, number), "png", "all its images look alike"),
        (
            lambda label, number: noise(number)[..., 0] * np.float32(label * 200 + 0.004),
            "tif",
            "on one scale",
        ),
    ],
)
def test_a_task_that_shows_nothing_is_refused(image_of, suffix, message, tmp_path):
    with pytest.raises(InputError, match=message):
        inspect_images([load(write_task(tmp_path, image_of, suffix=suffix))], CROP)


def test_even_colours_and_wide_photos_are_not_refused(tmp_path):
    colours = load(write_task(tmp_path / "a", lambda label, number: speck(200 * label, number)))
    wide = load(write_task(tmp_path / "b", lambda _, number: noise(number, 64)[:16]))
    (note,) = inspect_images([colours, wide], CROP)
    assert "discards 75% of its 4:1 images" in note


def test_check_previews_the_model_s_own_pixels_and_fails_on_weights_that_do_not_load(tmp_path, capsys):
    task = write_task(tmp_path / "strips", marked_at_the_ends(128))
    profile, file = str(write_profile(tmp_path, task)), tmp_path / "seen.png"
    assert check.main(profile, ["model.fit=pad"], False, preview=str(file)) == 0
    top, side = GAP + LINE + GAP // 2, TILE // 32
    tile = np.asarray(Image.open(file))[top : top + TILE : side, GAP : GAP + TILE : side]
    resizer = build_model(load_profile(profile, ["model.fit=pad"]), Placement()).backbone.resizer
    assert any(np.array_equal(tile, resizer.resize(Image.open(one))) for one in task.glob("cat/*"))
    assert "Ready to run" in capsys.readouterr().out
    assert check.main(profile, ["model.fit=squash"], False, preview=str(file)) == 0
    with pytest.raises(InputError, match="no earlier preview"):
        check.main(profile, ["model.fit=pad"], False, preview=str(task / "cat/0.png"))
    torch.save({"weight": torch.ones(2)}, tmp_path / "other.pt")
    with pytest.raises(InputError, match="none of its tensors"):
        check.main(profile, [f"model.pretrained={tmp_path / 'other.pt'}"], False)

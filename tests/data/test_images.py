import os
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from picca_engine import limits
from picca_engine.data import verify
from picca_engine.data.images import FileImage
from picca_engine.data.stream import load_stream
from tests.support.datasets import (
    benchmark_of,
    load,
    noise,
    refusal,
    write_class_folders,
    write_images,
    write_text,
)


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.jpg", flat("L", 90), (90, 90, 90)),
        ("cmyk.jpg", flat("CMYK", (0, 255, 255, 0)), (255, 0, 0)),
        ("opaque.png", flat("RGBA", (10, 20, 30, 255)), (10, 20, 30)),
        ("clear.png", flat("RGBA", (0, 0, 0, 0)), (255, 255, 255)),
        ("half-clear.png", flat("LA", (0, 128)), (127, 127, 127)),
        ("palette.gif", flat("RGB", (0, 0, 255)).convert("P"), (0, 0, 255)),
        ("one-bit.bmp", flat("1", 1), (255, 255, 255)),
        ("sixteen.png", flat("I;16", 32896), (128, 128, 128)),
        ("sixteen.tif", flat("I;16B", 16448), (64, 64, 64)),
        ("float.tif", flat("F", 0.25), (64, 64, 64)),
    ],
)
def test_every_mode_keeps_its_colour(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    source = FileImage(tmp_path / name)
    source.verify()
    assert source.open().mode == "RGB"
    assert source.open().getpixel((4, 4)) == pytest.approx(expected, abs=2)


def test_a_photo_taken_sideways_is_turned_upright(tmp_path):
    upright, exif = Image.fromarray(noise("photo")[:, :8]), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(FileImage(tmp_path / "a.png").open(), upright)


def test_identity_follows_the_content_and_the_cache_key_the_file(tmp_path):
    write_images(tmp_path, ["a.png", "b.png"])
    shutil.copy(tmp_path / "a.png", tmp_path / "copy.png")
    first, copy = FileImage(tmp_path / "a.png"), pickle.loads(pickle.dumps(FileImage(tmp_path / "copy.png")))
    before = (copy.identity, copy.cache_key)
    assert first.identity == before[0] and first.cache_key != before[1]
    Image.fromarray(noise("edited", 20)).save(tmp_path / "copy.png")
    edited = FileImage(tmp_path / "copy.png")
    assert edited.identity != before[0] and edited.cache_key != before[1]


def test_litter_links_and_odd_names_are_taken_in_stride(tmp_path):
    folder = write_images(
        tmp_path / "my data", ["sea_lion/A.JPG", "sea_lion/b c.Png", "sea_lion/more/d.jpeg"]
    )
    write_images(
        folder, ["cafe\u0301/only one.png", ".ipynb_checkpoints/x.png", "sea_lion/.ipynb_checkpoints/y.png"]
    )
    for litter in (".DS_Store", "sea_lion/._A.JPG", "sea_lion/Thumbs.db", "__MACOSX/z.png", "notes.csv"):
        write_text(folder / litter, "litter")
    write_class_folders(tmp_path / "elsewhere", ["linked"], each=2)
    (folder / "linked").symlink_to(tmp_path / "elsewhere/linked")
    (folder / "sea_lion/link.png").symlink_to(tmp_path / "elsewhere/linked/0.png")
    (folder / "sea_lion/more/loop").symlink_to(folder / "sea_lion")
    task = load(folder)
    assert task.classes == ["caf\u00e9", "linked", "sea lion"]
    assert (sorted(task.train.labels), sorted(task.test.labels), task.skipped) == (
        [0, 1, 2, 2, 2],
        [1, 2],
        [],
    )


def test_a_name_from_an_old_encoding_will_do_for_an_image_but_not_for_a_class(tmp_path):
    latin = os.fsdecode(b"caf\xe9")
    (write_class_folders(tmp_path) / "cat/0.png").rename(tmp_path / f"cat/{latin}.png")
    assert load(tmp_path).skipped == []
    (tmp_path / "cat").rename(tmp_path / latin)
    assert "is not UTF-8; rename its folder" in refusal(tmp_path)


def spoil(folder):
    Image.fromarray(noise("large", 200)).save(folder / "cut.jpg")
    os.truncate(folder / "cut.jpg", (folder / "cut.jpg").stat().st_size - 400)
    write_text(folder / "empty.png", "")
    write_text(folder / "page.jpg", "<html>404</html>")
    (folder / "dangling.png").symlink_to(folder / "nothing.png")
    return {
        "cut.jpg": "truncated",
        "empty.png": "empty",
        "page.jpg": "not an image",
        "dangling.png": "No such file",
    }


def test_unreadable_images_are_skipped_and_named_up_to_five_percent(tmp_path):
    reasons = spoil(write_class_folders(tmp_path, each=38) / "cat")
    task = load(tmp_path)
    assert (len(task.train) + len(task.test), len(task.skipped)) == (76, 4)
    for name, reason in reasons.items():
        assert any(name in line and reason in line for line in task.skipped)
    (tmp_path / "dog/0.png").unlink()
    message = refusal(tmp_path)
    assert "4 of its 79 images" in message and all(name in message for name in reasons)


def test_only_the_images_that_are_used_are_checked(tmp_path):
    write_class_folders(tmp_path, ["cat", "dog", "unused"])
    spoil(tmp_path / "unused")
    assert load({"path": tmp_path, "classes": ["cat", "dog"]}).skipped == []


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_past_the_pixel_limit_is_not_decoded(tmp_path):
    Image.new("1", (20_000, limits.IMAGE_PIXELS // 20_000 + 1)).save(tmp_path / "huge.png")
    with pytest.raises(OSError, match="150,000,000 pixels"):
        FileImage(tmp_path / "huge.png").verify()


def test_a_large_set_is_decoded_again_only_after_a_change(tmp_path, monkeypatch):
    write_class_folders(tmp_path, each=15)
    monkeypatch.setattr(verify, "REMEMBERED_FROM", 30)
    first, decoded, decode = load(tmp_path), [], FileImage.verify
    monkeypatch.setattr(FileImage, "verify", lambda image: decoded.append(image) or decode(image))
    again = load(tmp_path)
    assert not decoded
    assert [image.identity for image in again.test.images] == [image.identity for image in first.test.images]
    write_text(tmp_path / "cat/3.png", "spoilt")
    assert len(load(tmp_path).skipped) == len(load(tmp_path).skipped) == 1


def test_a_stop_request_gets_through_while_images_are_checked(tmp_path):
    class StopError(Exception):
        pass

    def progress(what, done, total):
        if what.startswith("Checking") and done:
            raise StopError

    with pytest.raises(StopError):
        load_stream(benchmark_of(write_class_folders(tmp_path)), progress)

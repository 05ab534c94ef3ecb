import os
import pickle
import shutil
import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, PngImagePlugin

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


def exif_of(*entries):
    """(tag, type, count, value) each, as a careless camera writes them."""
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + fields + bytes(4)


@pytest.mark.parametrize(
    ("exif", "size"),
    [
        (exif_of((0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")), (8, 16)),
        (exif_of((0x0112, 2, 4, b"top")), (16, 8)),
        (b"Exif\0\0nonsense", (16, 8)),
    ],
)
@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_odd_exif_costs_no_image(tmp_path, name, exif, size):
    Image.new("RGB", (16, 8)).save(tmp_path / name, exif=exif)
    assert FileImage(tmp_path / name).open().size == size


def test_heic_is_read_and_turned_once(tmp_path):
    image, exif = Image.new("RGB", (64, 32), "red"), Image.Exif()
    image.paste("blue", (32, 0, 64, 32))
    exif[0x0112] = 6
    pillow_heif.encode("RGB", image.size, image.tobytes(), tmp_path / "IMG_1.HEIC", exif=exif.tobytes())
    seen = FileImage(tmp_path / "IMG_1.HEIC").open()
    assert seen.size == (32, 64) and seen.getpixel((16, 8)) == pytest.approx((255, 0, 0), abs=8)


def test_large_metadata_is_read(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "history " * 300_000, zip=True)
    Image.fromarray(noise("edited")).save(tmp_path / "a.png", pnginfo=text, icc_profile=bytes(2_000_000))
    assert np.array_equal(FileImage(tmp_path / "a.png").open(), noise("edited"))


@pytest.mark.parametrize(
    ("dtype", "low", "high", "options"),
    [
        ("uint16", 100, 4095, {"compression": "lzw"}),
        ("int8", -100, 100, {}),
        ("int16", -1000, 400, {"byteorder": ">"}),
        ("uint32", 0, 4e9, {}),
        ("float16", 0, 1.02, {}),
        ("float32", -25, -3, {}),
        ("float64", 270, 310, {}),
        ("uint16", 0, 4095, {"photometric": "rgb"}),
        ("float32", 0, 0.3, {"photometric": "rgb", "planarconfig": "separate"}),
        ("uint16", 0, 1023, {"photometric": "rgb", "png": True}),
    ],
)
def test_deep_images_share_their_task_s_range(tmp_path, dtype, low, high, options):
    wanted = {}
    for number in range(10):
        # Some are darker than others, and must stay so.
        shown = (noise(number) if "photometric" in options else noise(number)[..., 0]) // (1 + number % 2)
        values = (low + shown / 255 * (high - low)).astype(dtype)
        file = tmp_path / ("cat", "dog")[number % 2] / f"{number}.{'png' if 'png' in options else 'tif'}"
        file.parent.mkdir(exist_ok=True)
        if "png" in options:
            file.write_bytes(imagecodecs.png_encode(values))
        else:
            tifffile.imwrite(
                file, np.moveaxis(values, -1, 0) if "planarconfig" in options else values, **options
            )
        wanted[str(file)] = np.atleast_3d(shown).astype(int)
    task = load(tmp_path)
    for image in (*task.train.images, *task.test.images):
        assert np.abs(np.asarray(image.open()) - wanted[image.name]).max() <= 4


@pytest.mark.parametrize("gap", [np.nan, -np.inf, -9999, -3.4e38, -77])
def test_missing_values_and_a_hot_pixel_leave_the_range_alone(tmp_path, gap):
    values = noise("raster", 64)[..., 0].astype("float32") / 10
    values[:20], values[-1, -1] = gap, 1e6
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "-77", True)])
    seen = np.asarray(FileImage(tmp_path / "a.tif").open(), dtype=int)[..., 0]
    assert not seen[:20].any() and np.abs(seen - noise("raster", 64)[..., 0])[20:-1].max() <= 2


def test_a_deep_tiff_is_turned_and_one_of_many_bands_is_named(tmp_path):
    upright = noise("scan")[:, :8, 0]
    tifffile.imwrite(
        tmp_path / "a.tif", np.rot90(upright) * np.uint16(257), extratags=[(274, "H", 1, 6, True)]
    )
    assert np.array_equal(FileImage(tmp_path / "a.tif").open().getchannel(0), upright)
    tifffile.imwrite(tmp_path / "b.tif", np.ones((8, 8, 13), "uint16"), photometric=1, planarconfig="contig")
    with pytest.raises(OSError, match="13 bands"):
        FileImage(tmp_path / "b.tif").open()


@pytest.mark.parametrize(("inks", "ground"), [((0, 90), 255), ((255, 250), 0), ((0, 255), 128)])
def test_transparent_images_are_laid_on_a_ground_that_shows_them(tmp_path, monkeypatch, inks, ground):
    monkeypatch.setattr(verify, "REMEMBERED_FROM", 2)
    for name, ink in zip(("cat", "dog"), inks, strict=True):
        (tmp_path / name).mkdir()
        for number in range(5):
            icon = Image.new("LA", (16, 16))
            icon.paste((ink, 255), (2, 2, 6 + number, 9))
            icon.save(tmp_path / name / f"{number}.png")
    # The second time, the record vouches for them.
    for task in (load(tmp_path), load(tmp_path)):
        assert {image.open().getpixel((0, 0)) for image in task.test.images} == {(ground,) * 3}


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
    (folder / "sea_lion/link.png").symlink_to(write_images(tmp_path, ["alone.png"]) / "alone.png")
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
    (tmp_path / "huge.png").rename(write_class_folders(tmp_path, each=20) / "cat/huge.png")
    assert "huge.png: it has more than 150,000,000 pixels" in refusal(tmp_path)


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

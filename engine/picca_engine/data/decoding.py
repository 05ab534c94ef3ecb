"""From an image file's bytes to its upright values, at the depth at which they are stored."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PREFIXES, SAMPLEFORMAT, TiffImageFile

from picca_engine import limits
from picca_engine.data.pixels import Decoded, Deep, as_stored
from picca_engine.errors import InputError, import_extra

# Left to itself Pillow would also hand a file that holds PostScript to Ghostscript. TGA has no signature.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "TGA")
METADATA_BYTES = 64 * 1024 * 1024
TOO_NARROW = f"and the limit for the ratio of its sides is {limits.ASPECT_RATIO:,}; crop or remove it"
TOO_LARGE = f"it has more than {limits.IMAGE_PIXELS:,} pixels, the limit; scale it down or remove it"
TOO_WORDY = f"it has more than {METADATA_BYTES:,} bytes of metadata, the limit; strip that or remove it"
FATAL_ENDINGS = (TOO_NARROW, TOO_LARGE, TOO_WORDY, '[heic]"')
"""The endings of the faults for which a task is refused, where other faults only skip the image."""
_HEIC_START = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_DEPTH_AT = 24

Image.MAX_IMAGE_PIXELS = limits.IMAGE_PIXELS
# Pillow's 1 MB is less than an editor's history or a printer's colour profile.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = METADATA_BYTES


def size_fault(width: int, height: int) -> str:
    """Returns why an image of this size is unsafe to resize, or nothing.

    A resize brings the short side up to the model's, and the long one with it.
    """
    if width * height > limits.IMAGE_PIXELS:
        return TOO_LARGE
    if max(width, height) > limits.ASPECT_RATIO * min(width, height):
        return f"it is {width:,} x {height:,} pixels, {TOO_NARROW}"
    return ""


def decode(content: bytes, *, side: int | None = None) -> Decoded:
    """Decodes an image file, or raises OSError. With `side`, a JPEG may come reduced, to no less."""
    Image.init()
    with _explained(content):
        try:
            image = Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
        except UnidentifiedImageError:
            if content.startswith(tuple(PREFIXES)):
                return _read_tiff(content)
            if not _HEIC_START.match(content):
                raise
            image = import_extra("pillow_heif", "heic", "a HEIC image").HeifImageFile(io.BytesIO(content))
        _refuse_size(*image.size)
        if isinstance(image, TiffImageFile) and _is_deep(image):
            return _read_tiff(content)
        if image.format == "PNG" and content[_PNG_DEPTH_AT] == 16 and image.mode[0] == "R":
            return _read_png(content, image)
        if side:
            image.draft(None, (side, side))
        return as_stored(upright(image))


def upright(image: Image.Image) -> Image.Image:
    """Turns an image upright. Pillow's exif_transpose fails on any tag that a camera got wrong."""
    image.load()
    turn = _turn_of(image)
    return image if turn is None else image.transpose(turn)


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    except Exception:  # The pixels are whole, and viewers show them as they lie.
        return None


def _refuse_size(width: int, height: int) -> None:
    if fault := size_fault(width, height):
        raise OSError(fault)


@contextmanager
def _explained(content: bytes) -> Iterator[None]:
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise OSError(TOO_LARGE) from None
    except UnidentifiedImageError:
        if content.startswith(b"version https://git-lfs"):
            raise OSError("it is a Git LFS pointer, and not the image; run `git lfs pull`") from None
        raise OSError("not an image in a format that can be read" if content else "it is empty") from None
    except InputError as error:
        raise OSError(str(error)) from None
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Decoders raise many kinds on damaged files.
        raise OSError(TOO_WORDY if "MAX_TEXT" in str(error) else f"it is damaged ({error})") from error


def _is_deep(image: TiffImageFile) -> bool:
    bits, formats = (np.max(image.tag_v2.get(tag, 1)) for tag in (BITSPERSAMPLE, SAMPLEFORMAT))
    return bool(bits > 8 or formats > 1) and image.mode != "CMYK"


def _read_png(content: bytes, opened: Image.Image) -> Deep:
    import imagecodecs

    samples = imagecodecs.png_decode(content)
    return _turned(Deep.of(samples, has_alpha=samples.shape[2] in (2, 4)), _turn_of(opened))


def _read_tiff(content: bytes) -> Decoded:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        _refuse_size(page.imagewidth, page.imagelength)
        bands = page.samplesperpixel
        has_alpha = bands in (2, 4) and any(page.extrasamples)
        if bands - has_alpha not in (1, 3) and not (bands == 4 and page.photometric.name == "RGB"):
            raise OSError(f"it has {bands} bands; save one, or three as RGB")
        if page.imagedepth > 1 or page.photometric.name not in ("MINISBLACK", "MINISWHITE", "RGB"):
            raise OSError("it is a kind of TIFF that cannot be read; save it as grey or RGB")
        samples = page.asarray(maxworkers=1)
        samples = np.moveaxis(samples, 0, -1) if page.axes.startswith("S") else samples
        image = Deep.of(samples, has_alpha=has_alpha)
        if "GDAL_NODATA" in page.tags:
            image.values[image.values == np.float32(page.nodata)] = np.nan
        if page.photometric.name == "MINISWHITE":
            top = 2**page.bitspersample - 1 if samples.dtype.kind == "u" else 0
            image = image._replace(values=top - image.values)
        return _turned(image, _TURNS.get(page.tags.valueof("Orientation")))


def _turned(image: Deep, turn: Image.Transpose | None) -> Deep:
    if turn is None:
        return image
    bands = [Image.fromarray(band).transpose(turn) for band in np.moveaxis(image.values, -1, 0)]
    values = np.stack([np.asarray(band) for band in bands], axis=-1)
    return image._replace(values=values, alpha=image.alpha and image.alpha.transpose(turn))

"""The places an image can be stored, and decoding to upright RGB."""

import hashlib
import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from picca_engine import limits
from picca_engine.host.cache_folder import file_version

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif"),
)
# Left to itself Pillow would also hand a file that holds PostScript to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
TOO_NARROW = f"and the limit for the ratio of its sides is {limits.ASPECT_RATIO:,}; crop or remove it"
Image.MAX_IMAGE_PIXELS = limits.IMAGE_PIXELS


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def shape_fault(image: Image.Image) -> str:
    """A resize brings the short side up to the model's, and the long one with it. Empty if that is safe."""
    if max(image.size) > limits.ASPECT_RATIO * min(image.size):
        return f"it is {image.width:,} x {image.height:,} pixels, {TOO_NARROW}"
    return ""


def to_rgb(image: Image.Image) -> Image.Image:
    """Eight bits a channel, on white where it is transparent."""
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
        white = next((top for top in ranges if values.max() <= top), values.max())
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _decoding(content: bytes) -> Iterator[Image.Image]:
    Image.init()
    try:
        with Image.open(
            io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN]
        ) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise Image.DecompressionBombError
            if fault := shape_fault(image):
                raise OSError(fault)
            yield image
    except Image.DecompressionBombError:
        raise OSError(f"it has more than {limits.IMAGE_PIXELS:,} pixels; scale it down") from None
    except UnidentifiedImageError:
        raise OSError("not an image in a format that can be read" if content else "it is empty") from None
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        raise OSError(f"it is damaged ({error})") from error


class EncodedImage(ABC):
    """An image file's bytes, wherever they are kept."""

    __slots__ = ("_identity",)

    def __init__(self) -> None:
        self._identity = ""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def cache_key(self) -> str: ...

    @property
    @abstractmethod
    def origins(self) -> tuple[str, ...]: ...

    @abstractmethod
    def read(self) -> bytes: ...

    @property
    def identity(self) -> str:
        self._identity = self._identity or digest(self.read())
        return self._identity

    @identity.setter
    def identity(self, known: str) -> None:
        self._identity = known

    def open(self) -> Image.Image:
        with _decoding(self.read()) as image:
            return to_rgb(ImageOps.exif_transpose(image))

    def verify(self) -> None:
        """Raises OSError where `open` would. JPEGs are decoded to the end, but at an eighth of the size."""
        content = self.read()
        with _decoding(content) as image:
            image.draft(None, (1, 1))
            to_rgb(ImageOps.exif_transpose(image))
        self._identity = digest(content)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EncodedImage) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)


class FileImage(EncodedImage):
    __slots__ = ("path",)

    def __init__(self, path: str | Path) -> None:
        super().__init__()
        self.path = str(path)

    @property
    def name(self) -> str:
        return self.path

    @property
    def cache_key(self) -> str:
        return file_version(self.path)

    @property
    def origins(self) -> tuple[str, ...]:
        return (file_version(self.path),)

    def read(self) -> bytes:
        try:
            with open(self.path, "rb") as file:  # noqa: PTH123
                return file.read()
        except ValueError:
            raise OSError("not a possible file name") from None


class PixelImage:
    """Eight-bit pixels in memory, (height, width) or (height, width, 3)."""

    __slots__ = ("name", "origins", "pixels")

    def __init__(self, name: str, pixels: np.ndarray, origins: tuple[str, ...] = ()) -> None:
        self.name, self.pixels, self.origins = name, pixels, origins

    @property
    def identity(self) -> str:
        return digest(str(self.pixels.shape).encode() + self.pixels.tobytes())

    @property
    def cache_key(self) -> str:
        return "|".join((self.identity, *self.origins))

    def open(self) -> Image.Image:
        return Image.fromarray(self.pixels).convert("RGB")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PixelImage) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

"""Images in files and in memory."""

import hashlib
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
from PIL import Image

from picca_engine.data.decoding import decode
from picca_engine.data.pixels import WHITE, Decoded, Deep, PixelRule, is_transparent, to_rgb
from picca_engine.host.cache_folder import file_version

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif", ".hif", ".pnm", ".pfm", ".tga"),
)
DEEP, TRANSPARENT = "d", "t"
_NO_RULE = PixelRule()


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class EncodedImage(ABC):
    """An image file's bytes, wherever they are kept."""

    __slots__ = ("_identity", "rule", "traits")

    def __init__(self) -> None:
        self._identity = ""
        self.rule = _NO_RULE
        self.traits = ""
        """DEEP and TRANSPARENT, where `verify` has found it to be so. Only then does its rule matter."""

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

    @property
    def findings(self) -> str:
        """All that `verify` learns, for a record that spares it the next time."""
        return f"{self.identity} {self.traits}".rstrip()

    @findings.setter
    def findings(self, findings: str) -> None:
        self._identity, _, self.traits = findings.partition(" ")

    @property
    def rule_key(self) -> str:
        """A key for what its pixels depend on, besides the bytes that `cache_key` stands for."""
        return f"|{self.rule}" if DEEP in self.traits or self.rule.ground != WHITE else ""

    def stored(self, side: int | None = None) -> Decoded:
        return decode(self.read(), side=side)

    def open(self, side: int | None = None) -> Image.Image:
        """Returns the image as RGB. With `side`, a JPEG may come reduced, to no less than that."""
        return to_rgb(self.stored(side), self.rule)

    def verify(self) -> None:
        """Raises OSError where `open` would. JPEGs are decoded to the end, but at an eighth of the size."""
        content = self.read()
        image = decode(content, side=1)
        self.traits = DEEP * isinstance(image, Deep) + TRANSPARENT * is_transparent(image)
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

"""From a file or an array's row to an upright RGB picture, at the precision that it has."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps

from lightning_freq.data.config import DataConfig
from lightning_freq.errors import InputError

Picture = Image.Image | np.ndarray
"""8-bit RGB or, where the data is finer than that, H×W×3 float32 in [0, 1]."""
File = Path | IO[bytes]

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".jp2"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm"),
)
MAX_PIXELS = 175_000_000
_WIDE_COLOUR = re.compile(r"(RGB[AX]?|LA);16[BLN]")
_DEFAULTS = DataConfig()


class DamagedImage(InputError):
    """An image cannot be read."""


class Header(NamedTuple):
    """What a file says of itself without being decoded."""

    size: tuple[int, int]
    has_16_bits: bool = False
    has_alpha: bool = False


def size_of(picture: Picture) -> tuple[int, int]:
    """Width and height."""
    return (picture.shape[1], picture.shape[0]) if isinstance(picture, np.ndarray) else picture.size


def decode(file: File, name: object, config: DataConfig = _DEFAULTS) -> Picture:
    """Decode at full scale, by content and not by extension. Messages call the file `name`."""
    with _opened(file, name) as image:
        if _has_16_bits(image):
            return from_values(_wide_levels(file, image), config)
        return _to_rgb(_upright(image), config.alpha)


def read_header(file: File, name: object) -> Header:
    with _opened(file, name) as image:
        return Header(image.size, _has_16_bits(image), image.has_transparency_data)


def read_levels(file: File, name: object) -> np.ndarray:
    """H×W×C uint8 or uint16, with alpha, before any setting is applied."""
    with _opened(file, name) as image:
        if _has_16_bits(image):
            return _wide_levels(file, image)
        return np.asarray(image.convert("RGBA"))


def split_alpha(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The colours of …×C values, and their alpha: the last of two or four channels."""
    return (values[..., :-1], values[..., -1:]) if values.shape[-1] in (2, 4) else (values, None)


def from_values(values: np.ndarray, config: DataConfig) -> Picture:
    """From H×W×C uint8, uint16, or floats in [0, 1]."""
    if values.dtype == np.uint16:
        depths = _channel_depths(values, config.bit_depth or 16)
        if config.quantise:
            values = (values >> (depths - 8)).astype(np.uint8)
        else:
            values = values.astype(np.float32) / (2**depths - 1).astype(np.float32)
    if values.dtype != np.uint8:
        return _floats_to_rgb(values, config.alpha)
    image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    return _to_rgb(image, config.alpha)


@contextmanager
def _opened(file: File, name: object) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise DamagedImage(f"{name} has over {MAX_PIXELS:,} pixels, the limit.") from error
    except Image.UnidentifiedImageError as error:
        raise DamagedImage(f"{name} is damaged, or is not in a known image format.") from error
    except MemoryError:
        raise
    # Pillow's many decoders raise many types.
    except Exception as error:
        reason = getattr(error, "strerror", None) or error
        raise DamagedImage(f"{name} cannot be read: {reason}.") from error


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _channel_depths(levels: np.ndarray, bits: int) -> np.ndarray:
    colours, alpha = split_alpha(levels)
    if int(colours.max()) >> bits:
        raise ValueError(
            f"it holds the value {colours.max():,}, too high for data.bit_depth={bits}"
        )
    depths = np.full(levels.shape[2], bits)
    # Alpha may use all 16 bits, whatever the colours do.
    if alpha is not None and int(alpha.max()) >> bits:
        depths[-1] = 16
    return depths


def _has_16_bits(image: ImageFile.ImageFile) -> bool:
    return image.mode[0] in "IF" or bool(_WIDE_COLOUR.fullmatch(_raw_mode(image)))


def _wide_levels(file: File, image: ImageFile.ImageFile) -> np.ndarray:
    """H×W×C uint16. Pillow's convert() would clip grey to white, and keep a colour's high byte."""
    if image.mode[0] in "IF":
        values = np.asarray(_upright(image))
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
        return values.astype(np.uint16)[..., None]
    channels, order = _raw_mode(image).split(";16")
    if channels == "LA":
        # Read as four channels, these are the two bytes of grey and the two of alpha.
        return _read_as(file, "RGBA").view(">u2").astype(np.uint16)
    # Told the other byte order, Pillow keeps the low byte.
    is_big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
    high = np.asarray(_upright(image)).astype(np.uint16)
    return high << 8 | _read_as(file, f"{channels};16{'L' if is_big_endian else 'B'}")


def _read_as(file: File, raw_mode: str) -> np.ndarray:
    with Image.open(file) as image:
        image.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if type(tile.args) is tuple else raw_mode)
            for tile in image.tile
        ]
        return np.asarray(_upright(image))


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """How the file stores its pixels. Known only until they are loaded."""
    arguments = image.tile[0].args if image.tile else ""
    return str(arguments[0] if arguments and isinstance(arguments, tuple) else arguments)


def _to_rgb(image: Image.Image, alpha: str | None) -> Image.Image:
    if alpha in (None, "drop") or not image.has_transparency_data:
        image.info.pop("transparency", None)
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    if alpha == "only":
        return image.getchannel("A").convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, alpha), image).convert("RGB")


def _floats_to_rgb(values: np.ndarray, alpha: str | None) -> np.ndarray:
    colours, opacity = split_alpha(values)
    if opacity is not None and alpha == "only":
        colours = opacity
    elif opacity is not None and alpha in ("white", "black"):
        background = 1.0 if alpha == "white" else 0.0
        colours = opacity * colours + (1 - opacity) * background
    return np.broadcast_to(colours, (*colours.shape[:2], 3))

"""From a file to an upright 8-bit RGB image."""

from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from lightning_freq.errors import InputError

MAX_PIXELS = 175_000_000


class DamagedImage(InputError):
    pass


def decode(file: Path | IO[bytes], name: object) -> Image.Image:
    """Decode at full scale, by content and not by extension. Alpha is dropped, not blended."""
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except Image.DecompressionBombError as error:
        raise DamagedImage(f"{name} has over {MAX_PIXELS:,} pixels, the limit.") from error
    except Image.UnidentifiedImageError as error:
        raise DamagedImage(f"{name} is damaged, or is not in a known image format.") from error
    # Pillow's many decoders raise many types.
    except Exception as error:
        reason = getattr(error, "strerror", None) or error
        raise DamagedImage(f"{name} cannot be read: {reason}.") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "RGB":
        return image
    if image.mode[0] in "IF":
        # convert() would clip 16-bit grey to white.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    image.info.pop("transparency", None)
    return image.convert("RGB")

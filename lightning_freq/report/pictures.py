"""Images and perturbations, each above its spectrum."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from lightning_freq.spectral import log_spectrum
from lightning_freq.store.files import replacing

_SIDE, _GAP, _TITLE = 224, 8, 40
_MAX_COLUMNS = 6
_POSITIVE, _NEGATIVE = (200, 30, 0), (0, 114, 178)
_IMAGE_DECADES = (-5.0, -1.5)
_PERTURBATION_DECADES = 2.5


@dataclass(frozen=True)
class Tile:
    title: str
    image: Tensor
    """C×H×W."""
    is_perturbation: bool = False
    note: str = ""
    below: Image.Image | None = None
    """What stands in the place of the image's spectrum."""


def draw(rows: Sequence[Sequence[Tile]]) -> Image.Image:
    lines = [row[i : i + _MAX_COLUMNS] for row in rows for i in range(0, len(row), _MAX_COLUMNS)]
    column, line_height = _SIDE + _GAP, _TITLE + 2 * _SIDE + 2 * _GAP
    width = max(2, *map(len, lines)) * column + _GAP
    sheet = Image.new("RGB", (width, len(lines) * line_height + _TITLE + _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for y, line in enumerate(lines):
        for x, tile in enumerate(line):
            left, top = _GAP + x * column, y * line_height + _TITLE
            for row, text in enumerate(filter(None, [tile.note, tile.title])):
                pen.text((left, top - 5 - 17 * row), text[:34], "black", font, anchor="ls")
            above, spectrum = map(_to_image, _levels(tile))
            sheet.paste(above, (left, top))
            sheet.paste(tile.below or spectrum, (left, top + _SIDE + _GAP // 2))
    legend = "Below each image: its log spectrum, with frequency 0 at the centre."
    if any(tile.is_perturbation for line in lines for tile in line):
        legend += "\nPerturbations are stretched to full contrast."
    pen.text((_GAP, len(lines) * line_height + 4), legend, "dimgray", font)
    return sheet


def signed_map(values: Tensor, rings: Tensor, title: str) -> Tile:
    """An H×W map in red and blue, above a bar for each of its rings."""
    # A few bins hold most of an attribution, so the scale is a square root.
    strength = (values / values.abs().max().clamp_min(1e-30)).abs().sqrt()
    colours = torch.tensor([_POSITIVE, _NEGATIVE])[(values < 0).long()].permute(2, 0, 1) / 255
    bars = Image.new("RGB", (_SIDE, _SIDE), "whitesmoke")
    pen, font, width = ImageDraw.Draw(bars), ImageFont.load_default(12), _SIDE / len(rings)
    high, low = max(float(rings.max()), 1e-30), min(float(rings.min()), 0)
    scale = (_SIDE - 44) / (high - low)
    zero = 22 + high * scale
    for radius, total in enumerate(rings.tolist()):
        top, bottom = sorted((zero, zero - total * scale))
        box = radius * width, top, (radius + 0.8) * width, bottom
        pen.rectangle(box, _POSITIVE if total > 0 else _NEGATIVE)
    pen.text((4, 3), "totals by ring", "black", font)
    for radius, anchor in ((0, "ls"), (len(rings) // 2, "ms"), (len(rings) - 1, "rs")):
        pen.text(((radius + 0.5) * width, _SIDE - 4), str(radius), "black", font, anchor=anchor)
    note = f"most at radius {int(rings.argmax())}"
    return Tile(title, 0.96 + strength * (colours - 0.96), note=note, below=bars)


def save(picture: Image.Image, path: Path) -> None:
    with replacing(path) as file:
        picture.save(file, "PNG", compress_level=1)


def png_bytes(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def _levels(tile: Tile) -> tuple[Tensor, Tensor]:
    image = tile.image.detach().float().cpu()
    spectrum = log_spectrum(image[None])
    low, high = _IMAGE_DECADES
    if tile.is_perturbation and image.any():
        high = spectrum.max().item()
        low = high - _PERTURBATION_DECADES
    if tile.is_perturbation:
        image = 0.5 + image / (2 * image.abs().flatten().quantile(0.995).clamp_min(1e-12))
    return image, (spectrum - low) / (high - low)


def _to_image(levels: Tensor) -> Image.Image:
    """Clamped for display only."""
    array = (levels.clamp(0, 1) * 255).round().to(torch.uint8).expand(3, -1, -1).permute(1, 2, 0)
    return Image.fromarray(array.contiguous().numpy()).resize((_SIDE, _SIDE))

"""Images and perturbations, each above its spectrum."""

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
_IMAGE_DECADES = (-5.0, -1.5)
_PERTURBATION_DECADES = 2.5


@dataclass(frozen=True)
class Tile:
    title: str
    image: Tensor
    """C×H×W."""
    is_perturbation: bool = False
    note: str = ""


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
            for offset, levels in enumerate(_levels(tile)):
                sheet.paste(_to_image(levels), (left, top + offset * (_SIDE + _GAP // 2)))
    legend = (
        "Below each image: its log spectrum, with frequency 0 at the centre.\n"
        "Perturbations are stretched to full contrast."
    )
    pen.text((_GAP, len(lines) * line_height + 4), legend, "dimgray", font)
    return sheet


def save(picture: Image.Image, path: Path) -> None:
    with replacing(path) as file:
        picture.save(file, "PNG", compress_level=1)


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

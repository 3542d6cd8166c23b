"""The request for each class's dominant-frequency map, and the filter through one such map."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from PIL import Image
from torch import Tensor

from lightning_freq.errors import MAX_IMAGES, InputError, check_range
from lightning_freq.evaluation.perturbations.base import Perturbation, PerturbationInput, Perturbed
from lightning_freq.report.pictures import png_bytes
from lightning_freq.spectral import Band, BandFilter, Fill

_EXAMPLE_SIDE = 128


@dataclass(frozen=True)
class Shortcuts(Perturbation):
    """`shortcuts:5:500`: maps of 5% of the bins, searched on 500 images and tested on the rest.

    It only stands for its maps, which take its place once they are found.
    """

    percent: float = 5.0
    images: int = 500

    family = "shortcuts"

    def __post_init__(self) -> None:
        check_range("percent", self.percent, 0.001, 50)
        check_range("images", self.images, 1, MAX_IMAGES)

    @classmethod
    def parse(cls, settings: Sequence[str]) -> Self:
        defaults = [str(cls.percent), str(cls.images)]
        return super().parse([*settings, *defaults[len(settings) :]])

    def apply(self, batch: PerturbationInput) -> Perturbed:
        raise InputError(f'"{self.key}" searches many images, so it needs `eval` or `analyze`.')


@dataclass(frozen=True)
class ThroughMap(Perturbation):
    """Keeps only the bins of one class's map, or of the random mask that is its control."""

    request: Shortcuts
    label: int
    band: Band
    fill: Fill
    is_control: bool = False
    examples: tuple[int, ...] = ()
    """The seeds of the images whose records get a picture."""

    family = Shortcuts.family

    @property
    def key(self) -> str:
        return f"{self.request.key}:{self.label}:{self.band}"

    def columns(self) -> dict[str, Any]:
        return {
            "attack": "random_map" if self.is_control else "map",
            "attack_band": str(self.band),
            "variant": f"{self.request.columns()['variant']}:{self.label}",
        }

    def apply(self, batch: PerturbationInput) -> Perturbed:
        filtered = BandFilter(self.band, self.fill)(batch.pixels)
        pictures = [
            _side_by_side(batch.pixels[row], filtered[row]) if seed in self.examples else None
            for row, seed in enumerate(batch.seeds)
        ]
        return Perturbed(filtered, {"example": pictures})


def _side_by_side(image: Tensor, filtered: Tensor) -> bytes:
    """A PNG file of an image and its filtered copy, which is stretched to full contrast."""
    pattern = filtered - filtered.mean((1, 2), keepdim=True)
    stretched = 0.5 + pattern / (2 * pattern.abs().max()).clamp_min(1e-4)
    height, width = image.shape[-2:]
    sheet = Image.new("RGB", (2 * width, height))
    for place, pixels in enumerate((image, stretched)):
        colours = pixels if len(pixels) == 3 else pixels.mean(0).expand(3, -1, -1)
        levels = (colours.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).contiguous()
        sheet.paste(Image.fromarray(levels.cpu().numpy()), (place * width, 0))
    sheet.thumbnail((2 * _EXAMPLE_SIDE, _EXAMPLE_SIDE))
    return png_bytes(sheet)

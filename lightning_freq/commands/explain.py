"""`explain(model, images)`: which frequencies made each prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from lightning_freq.attacks.checks import check_labels, check_model, check_pixels
from lightning_freq.attacks.forward import predict
from lightning_freq.commands.inputs import normalisation_of, prepare_model, unwrapped
from lightning_freq.config import Config
from lightning_freq.data.classes import readable
from lightning_freq.data.external.batches import (
    PIXELS,
    ValueRange,
    as_tensor,
    channels_first,
    check_inputs,
    to_floats,
    to_pixels,
)
from lightning_freq.errors import InputError
from lightning_freq.evaluation.attribution import Attribution, attribute
from lightning_freq.evaluation.measure import measuring
from lightning_freq.models.classifier import Classifier, device_of, fit_to, with_channels
from lightning_freq.models.config import ModelConfig
from lightning_freq.report import pictures
from lightning_freq.report.attributions import attribution_page
from lightning_freq.report.page import Page
from lightning_freq.spectral import Band, BandFilter, Fill

_MOST_DRAWN = 16
_COLUMNS = (
    "output",
    "change",
    "steps",
    "output_of_top",
    "output_without_top",
    "output_without_random",
)


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns. In a notebook it shows its page."""

    pixels: Tensor
    """N×C×H×W: the images as the model saw them."""
    labels: Sequence[int]
    names: Sequence[str]
    """The class that is explained for each image."""
    attributions: Sequence[Attribution]

    @property
    def maps(self) -> Tensor:
        """N×H×W: what each bin adds to the output, with frequency 0 at the centre."""
        return torch.fft.fftshift(torch.stack([one.bins for one in self.attributions]), dim=(1, 2))

    @property
    def rings(self) -> Tensor:
        """N×R: the maps' totals for each ring of width 1, from radius 0."""
        return torch.stack([one.rings for one in self.attributions]).float()

    @property
    def rebuilt(self) -> Tensor:
        """N×C×H×W: each image from its top bins alone."""
        return torch.stack([one.rebuilt for one in self.attributions])

    @property
    def table(self) -> pd.DataFrame:
        """A row for each image: its output, the sum of its map, its top bins and their control."""
        rows = [
            {"label": label, "class": name, "top_radius": int(one.rings.argmax())}
            | {"sum": float(one.bins.sum()), "top_bins": int(one.top.sum())}
            | {column: getattr(one, column) for column in _COLUMNS}
            for label, name, one in zip(self.labels, self.names, self.attributions, strict=True)
        ]
        return pd.DataFrame(rows)

    @property
    def picture(self) -> Image.Image:
        """A row for each of the first images: itself, its map and rings, and its top bins."""
        return pictures.draw(self.tiles())

    def tiles(self) -> list[list[pictures.Tile]]:
        rows = []
        for row, (one, centred) in enumerate(
            zip(self.attributions[:_MOST_DRAWN], self.maps, strict=False)
        ):
            image, count = self.pixels[row], int(one.top.sum())
            flat = one.rebuilt.mean((1, 2), keepdim=True)
            control = f"without random ones: {one.output_without_random:.1f}"
            rows.append(
                [
                    pictures.Tile(self.names[row], image, note=f"logit {one.output:.1f}"),
                    pictures.signed_map(centred, one.rings, "attribution: red is for the class"),
                    pictures.Tile(
                        f"only the top {count:,} bins",
                        one.rebuilt,
                        note=f"logit {one.output_of_top:.1f}",
                    ),
                    pictures.Tile(
                        f"without the top bins: logit {one.output_without_top:.1f}",
                        image - one.rebuilt + flat,
                        note=control,
                    ),
                ]
            )
        return rows

    def page(self) -> Page:
        """The findings, the chart of the rings, the picture and the control."""
        return attribution_page(self.table, self.rings, self.picture)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the picture as .png, or the whole page as .html."""
        file = Path(path).expanduser()
        if file.suffix.lower() == ".html":
            self.page().write(file)
        elif file.suffix.lower() == ".png":
            pictures.save(self.picture, file)
        else:
            raise InputError(f'"{file}": expected a name that ends in .png or .html.')

    def __repr__(self) -> str:
        return self.table.to_string()

    def _repr_html_(self) -> str:
        return self.page().for_notebook()


def explain(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    mean: Fill | None = None,
    std: Fill | None = None,
    normalisation: str | None = None,
    inputs: str | None = None,
    band: Band | str | None = None,
    fill: Fill | None = None,
    seed: int = 0,
) -> Explanation:
    """Attribute each prediction to the frequencies of its image, by integrated gradients.

    Each image's map adds up to the change in its class's logit from a flat image, within 1%.

    Args:
        model: Any module that gives logits. A classifier from `load_classifier` brings its own
            normalisation, classes and training band.
        images: A tensor or an array, as N×C×H×W, N×H×W×C or N×H×W.
        labels: The class to explain for each image. By default the one that is predicted.
        mean: The mean that the model's input is normalised with, on the scale of [0, 1].
        std: The deviation that goes with `mean`.
        normalisation: In the place of those: "none", "imagenet" or "published". With none of the
            three, floats in [0, 1] reach a bare module as they are.
        inputs: Whether the floats are "pixels" or "normalised". By default their range tells.
        band: The band that the model was trained on, and sees the images through.
        fill: The colour of the flat image. By default the model's mean.
        seed: Seeds the random bins of the control.

    Returns:
        The maps, their totals by ring, the images rebuilt from their top bins, and a picture.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 4))
        >>> found = explain(model, torch.rand(2, 3, 16, 16))
        >>> bool((found.table["sum"] / found.table["change"]).between(0.99, 1.01).all())
        True
    """
    check_inputs(inputs)
    model, given = unwrapped(model), as_tensor(images)
    if given is None or not given.numel():
        raise InputError(
            f"the images are a {type(images).__name__}: expected a tensor or an array."
        )
    if given.ndim == 3 and min(given.shape[0], given.shape[2]) <= 3:
        raise InputError(
            f"got images of shape {tuple(given.shape)}, which may be one image or several grey "
            "ones. Give N×C×H×W, as in image[None]."
        )
    given = channels_first(given)
    declared = ModelConfig.from_keywords(mean, std, normalisation, fill)
    config = Config(band=None if band is None else str(Band.parse(band)), model=declared)
    kind = ValueRange.of(given).kind(normalisation_of(model, declared), inputs)
    with measuring(model, seed):
        are_pixels = kind == PIXELS and given.is_floating_point()
        classifier = prepare_model(config, device_of(model), model, pixels=are_pixels)
        floats = to_floats(given).to(classifier.mean.device, copy=True)
        pixels = to_pixels(floats, kind, classifier.spec.normalisation)
        return explained(
            classifier, pixels, None if labels is None else torch.as_tensor(labels), seed
        )


def explained(
    classifier: Classifier, pixels: Tensor, labels: Tensor | None, seed: int
) -> Explanation:
    """For unfiltered pixels on the classifier's device."""
    with measuring(classifier, seed):
        pixels = with_channels(pixels, fit_to(classifier, pixels[:2]))
        spec, fill = classifier.spec, classifier.spec.fill_for(pixels.shape[1])
        check_pixels(pixels)
        checked = check_model(classifier, pixels)
        if checked.is_random:
            raise InputError("the model is not deterministic, so it has no one output to explain.")
        pixels = BandFilter(spec.band, fill)(pixels)
        labels = predict(checked.model, pixels).argmax(1) if labels is None else labels
        check_labels(labels, len(pixels), spec.outputs)
        classes: list[int] = labels.tolist()
        found = [
            attribute(checked.model, *one, fill, seed) for one in zip(pixels, classes, strict=True)
        ]
    names = readable([spec.classes[one] if spec.classes else f"class {one}" for one in classes])
    return Explanation(pixels.cpu(), classes, names, found)

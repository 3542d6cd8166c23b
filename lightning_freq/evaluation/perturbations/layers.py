"""Looks inside the network: the spectrum of each stage's features, and what a band adds to them."""

from dataclasses import dataclass
from typing import Any

import torch

from lightning_freq.evaluation.perturbations.base import Perturbation, PerturbationInput, Perturbed
from lightning_freq.models.stages import features_of
from lightning_freq.spectral import Band, BandFilter, chunk_size, radial_energy


@dataclass(frozen=True)
class LayerSpectra(Perturbation):
    """Changes nothing, and records the share of each stage's energy at each radius.

    A feature map covers the whole image, so its radii are in cycles per image too.
    """

    names: tuple[str, ...]

    family = "layers"

    def columns(self) -> dict[str, Any]:
        return {"attack": "features"}

    def apply(self, batch: PerturbationInput) -> Perturbed:
        layers, spectra = [], []
        for pixels in batch.pixels.split(chunk_size(batch.pixels)):
            features = features_of(batch.model, self.names, pixels)
            shares = {name: radial_energy(one) for name, one in features.items() if one.ndim == 4}
            for row in range(len(pixels)):
                layers.append(list(shares) or None)
                spectra.append([one[row].tolist() for one in shares.values()] or None)
        columns = {"layers": layers, "layer_spectra": spectra}
        return Perturbed(batch.pixels, columns, batch.clean_logits())


@dataclass(frozen=True)
class LayerChange(Perturbation):
    """Takes a band from the input, and records ‖F(x′) − F(x)‖ / ‖F(x)‖ for each stage F."""

    names: tuple[str, ...]
    band: Band

    family = LayerSpectra.family

    def columns(self) -> dict[str, Any]:
        return {"attack": "without", "attack_band": str(self.band)}

    def apply(self, batch: PerturbationInput) -> Perturbed:
        without, size = BandFilter(~self.band, batch.fill)(batch.pixels), chunk_size(batch.pixels)
        changes = []
        for parts in zip(batch.pixels.split(size), without.split(size), strict=True):
            before, after = (features_of(batch.model, self.names, pixels) for pixels in parts)
            ratios = [
                (after[name] - one).flatten(1).norm(dim=1) / one.flatten(1).norm(dim=1)
                for name, one in before.items()
            ]
            changes.append(torch.stack(ratios, 1))
        columns = {"layers": [list(before)] * batch.count, "layer_change": torch.cat(changes)}
        return Perturbed(without, columns)

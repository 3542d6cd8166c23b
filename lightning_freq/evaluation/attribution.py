"""Which frequencies made one prediction: integrated gradients, written in the Fourier basis.

The path runs from the flat fill to the image x. With unitary transforms X of x − fill and G of the
path's mean gradient, bin k gets Re(conj(G_k)·X_k), summed over the channels. By Parseval's theorem
the bins add up to the change in the output, which checks the steps of the path.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_freq.attacks.forward import input_gradient, logits_of, predict
from lightning_freq.errors import InputError
from lightning_freq.spectral import Fill, chunk_size
from lightning_freq.spectral.band import pair_index
from lightning_freq.spectral.energy import ring_of_bins

TOLERANCE = 0.01
"""How far the sum of the bins may be from the change in the output, as a share of that change."""

_FIRST_STEPS, _MOST_STEPS = 16, 1024
# The top bins are the fewest with this share of the positive attribution, up to a share of all.
_OF_THE_ATTRIBUTION, _OF_THE_BINS = 0.5, 0.05
_RANDOM_CONTROLS = 4


@dataclass(frozen=True)
class Attribution:
    """Of one image and one output."""

    bins: Tensor
    """H×W, in the FFT's order."""
    output: float
    change: float
    """The output less that for the flat fill."""
    steps: int
    top: Tensor
    """H×W booleans: the bins that count most for the output."""
    rebuilt: Tensor
    """C×H×W: the image from the top bins alone."""
    output_of_top: float
    output_without_top: float
    output_without_random: float
    """The control: the mean output without as many other bins, drawn at the same radii."""

    @property
    def rings(self) -> Tensor:
        """The total of each ring of width 1, from radius 0."""
        return ring_of_bins(*self.bins.shape)[0].flatten().bincount(self.bins.flatten().double())


def attribute(
    model: nn.Module, image: Tensor, label: int, fill: Fill, seed: int = 0
) -> Attribution:
    """For a C×H×W image, and the logit of one class. The model must be in eval mode."""
    flat = image.new_tensor(fill).view(-1, 1, 1).expand_as(image)
    path = _Path(model, flat, image - flat, label)
    gradient, change = path.mean_gradient()
    spectrum, slopes = (torch.fft.fft2(one, norm="ortho") for one in (image - flat, gradient))
    bins = (slopes.real * spectrum.real + slopes.imag * spectrum.imag).sum(0).cpu()
    top, generator = _top_bins(bins), torch.Generator().manual_seed(seed)
    removed = [top, *(_at_the_same_radii(top, generator) for _ in range(_RANDOM_CONTROLS))]
    masks = torch.stack([top, *(~one for one in removed)]).to(image.device)
    images = flat + torch.fft.ifft2(spectrum * masks[:, None], norm="ortho").real
    of_top, without_top, *without_random = predict(model, images)[:, label].tolist()
    return Attribution(
        bins=bins,
        output=path.outputs[1.0],
        change=change,
        steps=len(path.outputs) - 1,
        top=top,
        rebuilt=images[0].cpu(),
        output_of_top=of_top,
        output_without_top=without_top,
        output_without_random=sum(without_random) / len(without_random),
    )


class _Path:
    """The trapezoid rule along flat + t·change, with more steps where it misses the output.

    A transformer's output may move mostly at the very start, so even steps will not do.
    """

    def __init__(self, model: nn.Module, flat: Tensor, change: Tensor, label: int) -> None:
        self.model, self.flat, self.change, self.label = model, flat, change, label
        self.outputs: dict[float, float] = {}
        self.slopes: dict[float, float] = {}
        self.gradients: dict[float, Tensor] = {}

    def mean_gradient(self) -> tuple[Tensor, float]:
        """The mean gradient along the path, and the change in the output."""
        new = torch.linspace(0, 1, _FIRST_STEPS + 1, dtype=torch.float64)
        while True:
            self._evaluate(new)
            places = sorted(self.outputs)
            outputs, slopes, t = (
                torch.tensor(values, dtype=torch.float64)
                for values in (
                    [*map(self.outputs.get, places)],
                    [*map(self.slopes.get, places)],
                    places,
                )
            )
            errors = (slopes[1:] + slopes[:-1]) / 2 * t.diff() - outputs.diff()
            change = float(outputs[-1] - outputs[0])
            # Large errors that happen to cancel would leave the bins wrong.
            error = max(2 * abs(float(errors.sum())), float(errors.norm()))
            if error <= TOLERANCE * abs(change) or len(places) > _MOST_STEPS:
                break
            worst = errors.abs().topk(len(errors) // 4).indices
            new = (t[worst] + t[worst + 1]) / 2
            if all(place in self.outputs for place in new.tolist()):
                break
        # Where the output ends as it began, no share of its change can be reached.
        if not abs(errors.sum()) <= TOLERANCE * (outputs.max() - outputs.min()):
            raise InputError(
                f"the model's gradients add up to {change + errors.sum():.3g} where its output "
                f"changes by {change:.3g}, so they cannot explain it. That happens behind `detach` "
                "or a hard decision, and in half precision."
            )
        weights = (t.diff(prepend=t[:1]) + t.diff(append=t[-1:])) / 2
        parts = (
            weight * self.gradients[place]
            for place, weight in zip(places, weights.tolist(), strict=True)
        )
        return sum(parts, torch.zeros_like(self.change)), change

    def _evaluate(self, places: Tensor) -> None:
        for part in places.split(min(_FIRST_STEPS, chunk_size(self.change[None].cpu()))):
            with torch.enable_grad():
                shares = part.to(self.change.dtype).to(self.change.device)
                x = (self.flat + shares[:, None, None, None] * self.change).requires_grad_()
                outputs = logits_of(self.model, x)[:, self.label].float()
                gradients = input_gradient(outputs, x)
            slopes, keys = (gradients * self.change).sum((1, 2, 3)), part.tolist()
            self.outputs.update(zip(keys, outputs.tolist(), strict=True))
            self.slopes.update(zip(keys, slopes.tolist(), strict=True))
            self.gradients.update(zip(keys, gradients, strict=True))


def _top_bins(bins: Tensor) -> Tensor:
    pairs = pair_index(*bins.shape)
    totals = pairs.flatten().bincount(bins.flatten().double()).clamp_min(0).sort(descending=True)
    count = 1 + int((totals.values.cumsum(0) < _OF_THE_ATTRIBUTION * totals.values.sum()).sum())
    return torch.isin(
        pairs, totals.indices[: min(count, max(1, int(_OF_THE_BINS * bins.numel() / 2)))]
    )


def _at_the_same_radii(mask: Tensor, generator: torch.Generator) -> Tensor:
    """As many pairs of bins in each ring, drawn at random from all of that ring."""
    pairs, rings = pair_index(*mask.shape), ring_of_bins(*mask.shape)[0]
    drawn = []
    for ring in rings[mask].unique():
        members, count = pairs[rings == ring].unique(), len(pairs[mask & (rings == ring)].unique())
        drawn.append(members[torch.randperm(len(members), generator=generator)[:count]])
    return torch.isin(pairs, torch.cat(drawn))

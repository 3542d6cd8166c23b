"""The evaluator: a model, a batch of images and conditions in, records out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import pyarrow as pa
import torch
from torch import Tensor, nn

from lightning_freq.attacks.checks import check_labels, check_model, check_pixels
from lightning_freq.attacks.forward import evaluating
from lightning_freq.errors import InputError, warn
from lightning_freq.evaluation.conditions import Condition
from lightning_freq.evaluation.images import Images, ImageSource, Others, Pairs
from lightning_freq.evaluation.perturbations.base import Perturbation, Perturbed, sizes
from lightning_freq.evaluation.readout import Columns, tables
from lightning_freq.evaluation.scene import Batch, Scene
from lightning_freq.evaluation.spectra import energy_kept, energy_shares, gradient_spectrum
from lightning_freq.fp32 import exact_kernels
from lightning_freq.spectral import Fill


@dataclass
class Evaluator:
    model: nn.Module
    conditions: Sequence[Condition]
    fill: Fill
    seed: int = 0
    run: str = ""
    epoch: int = 0
    bf16: bool = False
    source: ImageSource | None = None
    """Where the batches come from. A perturbation of two images takes its second from there."""
    _outputs: int | None = field(default=None, init=False)

    def records(
        self, images: Images, stopped: Callable[[], bool] = lambda: False
    ) -> Iterator[pa.Table]:
        """One table for each condition that applies to any of these images.

        `stopped` is asked before each condition. Once it is true, there are no tables at all.
        """
        if not images.ids:
            return
        check_pixels(images.pixels)
        with (
            evaluating(self.model),
            exact_kernels(),
            torch.autocast(images.pixels.device.type, torch.bfloat16, enabled=self.bf16),
        ):
            if self._outputs is None:
                self._outputs = check_model(self.model, images.pixels)
            check_labels(images.labels, len(images.ids), self._outputs)
            found = self._measure(images, stopped)
        if any(-1 in table["prediction"].to_numpy() for table in found):
            warn("The model returned NaN for some images. They count as wrong, with prediction −1.")
        yield from found

    def _measure(self, images: Images, stopped: Callable[[], bool]) -> list[pa.Table]:
        batch = Batch(images, self.model, self.fill, self.seed, self._others)
        shares = cache(partial(energy_shares, images.pixels))
        names, measured = [], []
        for condition in self.conditions:
            if stopped():
                return []
            if not (count := batch.count(condition.limit)):
                continue
            scene = Scene(batch, count, condition.band, condition.placement)
            if condition.perturbation is None:
                columns = _clean(scene, batch.count(condition.gradient_limit))
                columns["energy_kept"] = energy_kept(shares(), scene.band, images.pixels)[:count]
            else:
                columns = _perturbed(scene, condition.perturbation)
            names.append({"run": self.run, "epoch": self.epoch, **condition.columns()})
            measured.append({"image": list(images.ids[:count]), **columns})
        return tables(names, measured)

    def _others(self, images: Images) -> Others:
        return self._pairs.others(images)

    @cached_property
    def _pairs(self) -> Pairs:
        if self.source is None:
            raise InputError("a perturbation of two images needs the evaluator's `source`.")
        return Pairs(self.source, self.seed)


def _clean(scene: Scene, gradients: int) -> Columns:
    columns = outcome(scene.clean_logits(), scene.labels)
    if gradients:
        pixels, labels = scene.pixels[:gradients], scene.labels[:gradients]
        columns["gradient_spectrum"] = gradient_spectrum(scene.model, pixels, labels)
    return columns


def _perturbed(scene: Scene, perturbation: Perturbation) -> Columns:
    result = perturbation.apply(scene)
    if not isinstance(result, Perturbed) or result.pixels.shape != scene.pixels.shape:
        raise InputError(
            f'perturbation "{perturbation.key}": `apply` must return Perturbed(pixels), with '
            f"pixels of the shape that it was given, {tuple(scene.pixels.shape)}."
        )
    logits = scene.logits(result.pixels) if result.logits is None else result.logits
    columns = dict(result.columns)
    if "l2" not in columns:
        columns |= sizes(result.pixels - scene.pixels)
    return columns | outcome(logits, scene.labels)


def outcome(logits: Tensor, labels: Tensor) -> Columns:
    """Prediction, its confidence, and the true class's rank from 1, with ties as in argmax."""
    true = logits.gather(1, labels[:, None].long())
    earlier = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
    rank = 1 + ((logits > true) | ((logits == true) & earlier)).sum(1)
    broken = logits.isnan().any(1)
    return {
        "label": labels,
        "prediction": logits.argmax(1).masked_fill(broken, -1),
        "confidence": logits.softmax(1).amax(1),
        "rank": rank.masked_fill(broken, max(logits.shape[1], 6)),
    }

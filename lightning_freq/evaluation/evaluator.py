"""The evaluator: a model, a batch of images and conditions in, records out."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_freq.attacks import Attack
from lightning_freq.attacks.audit import audit
from lightning_freq.attacks.guards import check_labels, check_model, check_pixels
from lightning_freq.attacks.loop import NEVER, chunk_size, evaluating, input_gradient, predict
from lightning_freq.attacks.noise import matched_noise, seeds_from_ids
from lightning_freq.errors import warn
from lightning_freq.evaluation.conditions import Condition
from lightning_freq.evaluation.sinusoid import Sinusoid
from lightning_freq.spectral import Band, BandFilter, Fill, radial_energy
from lightning_freq.store.records import SCHEMA

Columns = dict[str, Any]


class Images(Protocol):
    """A batch of unfiltered N×C×H×W pixels in [0, 1]."""

    @property
    def pixels(self) -> Tensor: ...
    @property
    def labels(self) -> Tensor: ...
    @property
    def ids(self) -> Sequence[str]: ...
    @property
    def positions(self) -> Sequence[int]: ...
    @property
    def skipped(self) -> Sequence[str]: ...


@dataclass
class Evaluator:
    model: nn.Module
    conditions: Sequence[Condition]
    fill: Fill
    seed: int = 0
    run: str = ""
    epoch: int = 0
    bf16: bool = False
    _outputs: int | None = field(default=None, init=False)

    def records(self, images: Images) -> Iterator[pa.Table]:
        """One table for each condition that applies to any of these images."""
        if not images.ids:
            return
        check_pixels(images.pixels)
        batch = _Batch(self, images)
        for condition in self.conditions:
            count = batch.count(condition.limit)
            if count:
                with (
                    evaluating(self.model),
                    torch.autocast(images.pixels.device.type, torch.bfloat16, enabled=self.bf16),
                ):
                    if self._outputs is None:
                        self._outputs = check_model(self.model, images.pixels)
                    check_labels(images.labels, len(images.ids), self._outputs)
                    measured = batch.measure(condition, count)
                shared = {"run": self.run, "epoch": self.epoch, **condition.columns()}
                yield _table(shared, {"image": list(images.ids[:count]), **measured})


class _Batch:
    """One batch under each condition in turn, reusing what conditions have in common."""

    def __init__(self, evaluator: Evaluator, images: Images) -> None:
        self.model, self.fill = evaluator.model, evaluator.fill
        self.pixels, self.labels, self.positions = images.pixels, images.labels, images.positions
        self.seeds = seeds_from_ids(images.ids, evaluator.seed)
        self._clean_logits: dict[Band, Tensor] = {}
        self._last_attack: tuple[object, Tensor] | None = None

    def count(self, limit: int | None) -> int:
        return len(self.positions) if limit is None else bisect_left(self.positions, limit)

    def measure(self, condition: Condition, count: int) -> Columns:
        perturbation = condition.perturbation
        if perturbation is None:
            return self._clean(condition, count)
        if isinstance(perturbation, Sinusoid):
            inputs = BandFilter(condition.band, self.fill)(self.pixels[:count])
            delta = perturbation.delta(inputs, self.seeds[:count])
            sizes = {"linf": delta.abs().amax(dim=(1, 2, 3)), "l2": delta.flatten(1).norm(dim=1)}
            return outcome(predict(self.model, inputs + delta), self.labels[:count]) | sizes
        if condition.control is None and condition.placement != "filter_last":
            return self._until_fooled(condition, perturbation, count)
        return self._after_all_steps(condition, perturbation, count)

    def _clean(self, condition: Condition, count: int) -> Columns:
        columns = outcome(self._logits(condition.band, count), self.labels[:count])
        if wanted := min(count, self.count(condition.gradient_limit)):
            inputs = BandFilter(condition.band, self.fill)(self.pixels[:wanted])
            spectra = gradient_spectrum(self.model, inputs, self.labels[:wanted]).tolist()
            columns["gradient_spectrum"] = spectra + [None] * (count - wanted)
        return columns

    def _logits(self, band: Band, count: int) -> Tensor:
        if len(self._clean_logits.get(band, ())) < count:
            self._clean_logits[band] = predict(self._through(band), self.pixels[:count])
        return self._clean_logits[band][:count]

    def _until_fooled(self, condition: Condition, attack: Attack, count: int) -> Columns:
        model, clean = self._attacked_part(condition, count)
        labels, logits = self.labels[:count], self._logits(condition.band, count).clone()
        right = (logits.argmax(1) == labels) & ~logits.isnan().any(1)
        fooled_step, images = torch.where(right, NEVER, 0), clean.clone()
        if right.any() and not self._filter_removes(condition, attack):
            seeds = [self.seeds[row] for row in right.nonzero()[:, 0].tolist()]
            result = attack.run(
                model, clean[right], labels[right], stop_when_fooled=True, seeds=seeds
            )
            images[right], logits[right] = result.images, result.logits
            fooled_step[right] = result.fooled_step
        sizes = vars(audit(clean, images, attack.band))
        return outcome(logits, labels) | sizes | {"fooled_step": fooled_step}

    def _after_all_steps(self, condition: Condition, attack: Attack, count: int) -> Columns:
        model, clean = self._attacked_part(condition, count)
        labels, seeds = self.labels[:count], self.seeds[:count]
        ignores_band = condition.placement == "filter_last"
        key = (attack, condition.placement, None if ignores_band else condition.band, count)
        if self._filter_removes(condition, attack):
            self._last_attack = key, clean
        elif self._last_attack is None or self._last_attack[0] != key:
            self._last_attack = key, attack.run(model, clean, labels, seeds=seeds).images
        images = self._last_attack[1]
        if condition.control == "8bit":
            rounded = (images * 255).round() / 255
            images = torch.clamp(rounded, clean.clamp(max=0), clean.clamp(min=1))
        elif condition.control == "noise":
            images = clean + matched_noise(images - clean, attack.band, seeds)
        viewer = self._through(condition.band) if ignores_band else model
        return outcome(predict(viewer, images), labels) | vars(audit(clean, images, attack.band))

    def _attacked_part(self, condition: Condition, count: int) -> tuple[nn.Module, Tensor]:
        """The model that the attack differentiates, and the images that it starts from."""
        pixels = self.pixels[:count]
        if condition.placement == "filter_first":
            return self.model, BandFilter(condition.band, self.fill)(pixels)
        if condition.placement == "adaptive":
            return self._through(condition.band), pixels
        return self.model, pixels

    def _filter_removes(self, condition: Condition, attack: Attack) -> bool:
        """Through a disjoint filter, the in-band gradient is exactly 0, and so is δ."""
        return condition.placement == "adaptive" and not attack.band.overlaps(
            condition.band, *self.pixels.shape[-2:]
        )

    def _through(self, band: Band) -> nn.Module:
        return nn.Sequential(BandFilter(band, self.fill), self.model)


def outcome(logits: Tensor, labels: Tensor) -> Columns:
    """Prediction, its confidence, and the true class's rank from 1, with ties as in argmax."""
    true = logits.gather(1, labels[:, None].long())
    earlier = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
    rank = 1 + ((logits > true) | ((logits == true) & earlier)).sum(1)
    broken = logits.isnan().any(1)
    if broken.any():
        warn("The model returned NaN for some images. They count as wrong, with prediction −1.")
    return {
        "label": labels,
        "prediction": logits.argmax(1).masked_fill(broken, -1),
        "confidence": logits.softmax(1).amax(1),
        "rank": rank.masked_fill(broken, max(logits.shape[1], 6)),
    }


def gradient_spectrum(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """N×R: the share of the loss gradient's energy at each radius."""
    spectra = []
    size = chunk_size(inputs)
    for part, part_labels in zip(inputs.split(size), labels.split(size), strict=True):
        with torch.inference_mode(False), torch.enable_grad():
            x = part.clone().requires_grad_()
            logits = model(x.clone()).float()
            loss = F.cross_entropy(logits, part_labels.long().clone(), reduction="none")
            spectra.append(radial_energy(input_gradient(loss, x)))
    return torch.cat(spectra)


def _table(shared: Columns, measured: Columns) -> pa.Table:
    count = len(measured["image"])
    columns = {name: [shared.get(name)] * count for name in SCHEMA.names}
    for name, values in measured.items():
        columns[name] = values.tolist() if isinstance(values, Tensor) else values
    return pa.table(columns, schema=SCHEMA)

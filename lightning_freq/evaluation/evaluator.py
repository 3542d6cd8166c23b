"""The evaluator: a model, a batch of images and conditions in, records out."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_freq.attacks.checks import CheckedModel, check_labels, check_model, check_pixels
from lightning_freq.attacks.forward import evaluating, input_gradient, logits_of
from lightning_freq.attacks.losses import margin
from lightning_freq.distributed import signals
from lightning_freq.errors import InputError, warn
from lightning_freq.evaluation.conditions import Condition
from lightning_freq.evaluation.images import Images, ImageSource, Others, Pairs
from lightning_freq.evaluation.perturbations.attack import Attacked
from lightning_freq.evaluation.perturbations.base import (
    BatchCache,
    Perturbation,
    PerturbationInput,
    Perturbed,
    sizes,
)
from lightning_freq.evaluation.time_left import Timed
from lightning_freq.fp32 import disable_tf32
from lightning_freq.spectral import Fill, chunk_size, radial_energy
from lightning_freq.spectral.energy import BandEnergy
from lightning_freq.store.attacked import PIXELS
from lightning_freq.store.records import SCHEMA, concatenated

Columns = dict[str, Any]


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
    classes: Sequence[int] = ()
    """The outputs that the data has. If the model has more, records get a rank among these too."""
    keeps_attacked: bool = False
    """Whether records bring their attacked image, in the column `store.attacked.PIXELS`."""
    _checked: CheckedModel | None = field(default=None, init=False)

    def records(self, images: Images, timed: Timed | None = None) -> Iterator[pa.Table]:
        """One table for each condition that applies to any of these images."""
        if not images.ids:
            return
        check_pixels(images.pixels)
        with (
            evaluating(self.model),
            disable_tf32(),
            torch.autocast(images.pixels.device.type, torch.bfloat16, enabled=self.bf16),
        ):
            checked = self._checked = self._checked or check_model(self.model, images.pixels)
            check_labels(images.labels, len(images.ids), checked.outputs)
            batch = BatchCache(images, checked, self.fill, self.seed, self._others)
            found = self._measure(batch, timed)
        if any(-1 in table["prediction"].to_numpy() for table in found):
            warn("The model returned NaN for some images. They count as wrong, with prediction −1.")
        yield from found

    def _measure(self, batch: BatchCache, timed: Timed | None) -> list[pa.Table]:
        images = batch.images
        energy = cache(partial(BandEnergy, images.pixels))
        names, measured = [], []
        for condition in self.conditions:
            signals.check()
            began = time.perf_counter()
            if not (count := batch.count(condition.limit)):
                continue
            inputs = PerturbationInput(batch, count, condition.band, condition.placement)
            if condition.perturbation is None:
                logits = inputs.clean_logits()
                columns = _spectrum_columns(inputs, batch.count(condition.gradient_limit))
                columns |= {name: x[:count] for name, x in energy().columns(inputs.band).items()}
            else:
                logits, columns = _perturbed(inputs, condition.perturbation, self.keeps_attacked)
            columns |= outcome(logits, inputs.labels)
            # An attack stops at any wrong output, so it has not tried to win among these.
            is_attack = isinstance(condition.perturbation, Attacked)
            if 0 < len(self.classes) < logits.shape[1] and not is_attack:
                columns["rank_subset"] = _rank_among(self.classes, logits, inputs.labels)
            names.append({"run": self.run, "epoch": self.epoch, **condition.columns()})
            measured.append({"image": list(images.ids[:count]), **columns})
            if timed:
                timed(condition, count, time.perf_counter() - began)
        return tables(names, measured)

    def _others(self, images: Images) -> Others:
        return self._pairs.others(images)

    @cached_property
    def _pairs(self) -> Pairs:
        if self.source is None:
            raise InputError("a perturbation of two images needs the evaluator's `source`.")
        return Pairs(self.source, self.seed)


def _spectrum_columns(inputs: PerturbationInput, gradients: int) -> Columns:
    if not gradients:
        return {}
    pixels, labels = inputs.pixels[:gradients], inputs.labels[:gradients]
    return {"gradient_spectrum": gradient_spectrum(inputs.model, pixels, labels)}


def _perturbed(
    inputs: PerturbationInput, perturbation: Perturbation, keeps_attacked: bool
) -> tuple[Tensor, Columns]:
    result = perturbation.apply(inputs)
    if not isinstance(result, Perturbed) or result.pixels.shape != inputs.pixels.shape:
        raise InputError(
            f'perturbation "{perturbation.key}": `apply` must return Perturbed(pixels), with '
            f"pixels of the shape that it was given, {tuple(inputs.pixels.shape)}."
        )
    logits = inputs.logits(result.pixels) if result.logits is None else result.logits
    columns = dict(result.columns)
    if "l2" not in columns:
        columns |= sizes(result.pixels - inputs.pixels)
    if keeps_attacked and isinstance(perturbation, Attacked):
        columns[PIXELS] = result.pixels.flatten(1)
    return logits, columns


def _rank_among(classes: Sequence[int], logits: Tensor, labels: Tensor) -> Tensor:
    absent = torch.ones(logits.shape[1], dtype=torch.bool)
    absent[list(classes)] = False
    hidden = logits.masked_fill(absent.to(logits.device, non_blocking=True), -torch.inf)
    return outcome(hidden, labels)["rank"].int()


def outcome(logits: Tensor, labels: Tensor) -> Columns:
    """The prediction, its confidence, and the true class's rank and margin.

    Ranks count from 1, with ties as in argmax. The margin is the true logit less the best other.
    """
    true = logits.gather(1, labels[:, None].long())
    earlier = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
    rank = 1 + ((logits > true) | ((logits == true) & earlier)).sum(1)
    broken = logits.isnan().any(1)
    return {
        "label": labels,
        "prediction": logits.argmax(1).masked_fill(broken, -1),
        "confidence": logits.softmax(1).amax(1),
        "rank": rank.masked_fill(broken, max(logits.shape[1], 6)),
        "margin": -margin(logits, labels.long()),
    }


def tables(names: Sequence[Columns], measured: Sequence[Columns]) -> list[pa.Table]:
    """A table for each condition's name and its images' values, all with the same columns."""
    parts = list(map(_table, names, _on_host(measured)))
    whole, ends = concatenated(parts), np.cumsum([len(part) for part in parts])
    return [whole.slice(end - len(part), len(part)) for part, end in zip(parts, ends, strict=True)]


def _on_host(measured: Sequence[Columns]) -> list[Columns]:
    """Each copy to the host waits for the device, so all tensors of a type go in one."""
    copies = [dict(columns) for columns in measured]
    places = defaultdict(list)
    for columns in copies:
        for name, values in columns.items():
            if isinstance(values, Tensor):
                places[values.device, values.dtype].append((columns, name))
    for (_, dtype), alike in places.items():
        tensors = [columns[name].detach() for columns, name in alike]
        joined = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
        joined = joined.float() if dtype.is_floating_point else joined
        parts = joined.split([tensor.numel() for tensor in tensors])
        for (columns, name), tensor, part in zip(alike, tensors, parts, strict=True):
            columns[name] = part.view(tensor.shape).numpy()
    return copies


def _table(name: Mapping[str, Any], measured: Columns) -> pa.Table:
    count = len(measured["image"])
    columns = {key: pa.repeat(pa.scalar(value, _type(key)), count) for key, value in name.items()}
    for key, values in measured.items():
        rows = list(values) if getattr(values, "ndim", 1) > 1 else values
        if key == "gradient_spectrum":
            rows += [None] * (count - len(rows))
        if len(rows) != count:
            raise InputError(
                f'perturbation "{name["attack"]}" gave {len(rows)} values of "{key}" for '
                f"{count} images: expected one for each."
            )
        columns[key] = pa.array(rows, _type(key))
    return pa.table(columns)


def _type(column: str) -> pa.DataType | None:
    return SCHEMA.field(column).type if column in SCHEMA.names else None


def gradient_spectrum(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """N×R: the share of the loss gradient's energy at each radius."""
    spectra = []
    size = chunk_size(inputs)
    for part, part_labels in zip(inputs.split(size), labels.split(size), strict=True):
        with torch.inference_mode(False), torch.enable_grad():
            x = part.clone().requires_grad_()
            logits = logits_of(model, x).float()
            loss = F.cross_entropy(logits, part_labels.long().clone(), reduction="none")
            spectra.append(radial_energy(input_gradient(loss, x)))
    return torch.cat(spectra)

"""A user's loader made ready for the evaluator, and one run of the evaluator over it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import nn

from lightning_freq.data.batches import EvaluationBatch, EvaluationImages
from lightning_freq.data.external.dataloader import LoaderImages, Reader, first_batch, survey
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError
from lightning_freq.evaluation.checks import with_attack_warnings
from lightning_freq.evaluation.conditions import Condition, attacks_in
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.evaluation.examples import attack_examples
from lightning_freq.evaluation.measure import measure
from lightning_freq.report import pictures
from lightning_freq.report.terminal import Progress
from lightning_freq.spectral import BandFilter
from lightning_freq.store.records import RecordInfo, Records
from lightning_freq.training.pixel_model import Normalisation, check_loaded_pixels

_SAMPLE_IMAGES, _EXAMPLE_IMAGES, _EXAMPLE_ATTACKS = 32, 2, 2


@dataclass(frozen=True)
class UserImages:
    source: EvaluationImages | LoaderImages
    sample: EvaluationBatch
    """A few of the images, on the CPU."""
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, reader: Reader, seed: int, normalisation: Normalisation | None) -> "UserImages":
        """Images that come normalised are turned back into pixels."""
        found = survey(reader, seed)
        source = found.images
        if not isinstance(source, LoaderImages):
            return cls(source, first_batch(source, _EXAMPLE_IMAGES), found.warnings)
        sample = first_batch(source, _SAMPLE_IMAGES)
        if normalisation is not None and normalisation.was_applied(sample.pixels):
            undo = normalisation.undo
            undone = replace(reader, finish=lambda images: undo(reader.finish(images)))
            source = replace(source, reader=undone)
            sample = sample._replace(pixels=undo(sample.pixels))
        ranks.on_every(lambda: check_loaded_pixels(sample.pixels))
        return cls(source, sample, found.warnings)

    @property
    def size(self) -> tuple[int, int]:
        return self.sample.pixels.shape[-2], self.sample.pixels.shape[-1]

    @property
    def channels(self) -> int:
        return self.sample.pixels.shape[1]

    def examples(self, device: torch.device) -> EvaluationBatch:
        sample, head = self.sample, slice(_EXAMPLE_IMAGES)
        pixels, labels = sample.pixels[head].to(device), sample.labels[head].to(device)
        return EvaluationBatch(pixels, labels, sample.ids[head], sample.positions[head], ())

    def measure(
        self, evaluator: Evaluator, limit: int | None, info: RecordInfo, device: torch.device
    ) -> Records:
        """The records of the first `limit` images, on every process."""
        source, total = self.source, len(range(len(self.source))[:limit])
        if isinstance(source, LoaderImages):
            evaluator.source = replace(source, count=total)
        else:
            evaluator.source = replace(source, order=source.order[:total])
        info = replace(info, size=self.size, warnings=[*info.warnings, *self.warnings])
        progress = Progress("Evaluating", total, "images", shown=ranks.rank() == 0)
        parts = []
        with closing(self.source.own_batches(limit, device)) as batches, closing(progress):
            for part, count in measure(evaluator, batches, info):
                parts.append(part)
                progress.advance(count)
        if not any(len(part.table) for part in parts):
            raise InputError("every image is damaged, or the loader gave none this time.")
        return with_attack_warnings(Records.join(parts))


def draw_examples(
    model: nn.Module, batch: EvaluationBatch, band_filter: BandFilter, conditions: list[Condition]
) -> Image.Image | None:
    """Each image unfiltered, through the band and attacked. Only grey and RGB can be drawn."""
    if not batch.ids or batch.pixels.shape[1] not in (1, 3):
        return None
    inputs = band_filter(batch.pixels)
    attacks = attacks_in(conditions)[:_EXAMPLE_ATTACKS]
    attacked = attack_examples(model, inputs, batch.labels, attacks)
    return pictures.draw(
        [
            [
                pictures.Tile("unfiltered", batch.pixels[row]),
                pictures.Tile(f"through {band_filter.band}", inputs[row]),
                *pictures.attack_tiles(inputs[row], {name: x[row] for name, x in attacked.items()}),
            ]
            for row in range(len(inputs))
        ]
    )

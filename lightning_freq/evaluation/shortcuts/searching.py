"""Runs the search on an evaluation's first images: shared among processes, and resumable."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_freq.attacks.checks import check_labels, check_model, check_pixels
from lightning_freq.attacks.forward import evaluating
from lightning_freq.distributed import ranks, signals
from lightning_freq.errors import InputError, Interrupted
from lightning_freq.evaluation.images import Images, ImageSource
from lightning_freq.evaluation.shortcuts.search import Level, Search, harm_of
from lightning_freq.fp32 import exact_kernels
from lightning_freq.spectral import Band, BandFilter, Fill
from lightning_freq.store.checkpoints import read_torch_file
from lightning_freq.store.files import replacing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Searcher:
    model: nn.Module
    source: ImageSource
    fill: Fill
    band: Band
    """The input band, through which the model sees every image."""
    images: int
    """The search sees this many from the start of the source."""

    def run(self, folder: Path | None) -> Search:
        """Each level is saved in `folder`, if there is one.

        That spares a resumed run the work. It also ensures the same maps as before, which near
        ties would not on other hardware.
        """
        file = folder and folder / f"search-{self.band}-{self.images}.pt"
        # Half precision would drown the small changes that one bin makes.
        full_precision = torch.autocast(self._device.type, enabled=False)
        with evaluating(self.model), exact_kernels(), full_precision:
            search = ranks.on_every(self._start)
            search = replace(search, levels=ranks.on_first(lambda: _saved_levels(file)))
            while not search.is_finished:
                search = replace(search, levels=[*search.levels, self._score(*search.next_cells())])
                ranks.on_first(partial(_save_levels, search, file))
        return search

    def batches(self, positions: range) -> Iterator[Images]:
        return (batch for batch in self.source.batches(positions, self._device) if batch.ids)

    @property
    def _device(self) -> torch.device:
        return next(chain(self.model.parameters(), self.model.buffers()), torch.empty(0)).device

    def _start(self) -> Search:
        batch = next(self.batches(range(self.images)), None)
        if batch is None:
            raise InputError("every image of the search for shortcuts is damaged.")
        check_pixels(batch.pixels)
        height, width = batch.pixels.shape[-2:]
        return Search((height, width), check_model(self.model, batch.pixels))

    def _score(self, side: int, cells: Tensor) -> Level:
        if ranks.rank() == 0:
            log.info(f"Searching {self.images:,} images for maps, in cells of {side}×{side} bins.")
        own = ranks.on_every(lambda: self._own_harm(side, cells))
        if ranks.any_of(signals.stop_requested())[0]:
            raise Interrupted
        return Level(side, cells, torch.stack(ranks.gather(own)).sum(0))

    def _own_harm(self, side: int, cells: Tensor) -> Tensor:
        total = torch.zeros(cells.shape, dtype=torch.float64)
        for batch in self.batches(range(ranks.rank(), self.images, ranks.world_size())):
            if signals.stop_requested():
                break
            check_labels(batch.labels, len(batch.ids), len(cells))
            pixels = BandFilter(self.band, self.fill)(batch.pixels)
            total += harm_of(self.model, pixels, batch.labels.long(), self.fill, side, cells)
        return total


def _saved_levels(file: Path | None) -> list[Level]:
    return [Level(*level) for level in read_torch_file(file)] if file and file.exists() else []


def _save_levels(search: Search, file: Path | None) -> None:
    if file:
        with replacing(file) as stream:
            torch.save([tuple(level) for level in search.levels], stream)

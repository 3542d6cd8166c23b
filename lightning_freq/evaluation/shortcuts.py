"""Dominant-frequency maps (Wang et al., ICCV 2023), found coarse to fine.

A cell is a square of bins with its mirror. Its harm to a class is the rise in that class's loss
when it is removed. Each level divides a class's most harmful cells in four, and tries the parts.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import torch
from torch import Tensor, nn

from lightning_freq.attacks.checks import check_labels, check_model, check_pixels
from lightning_freq.attacks.forward import evaluating, predict
from lightning_freq.attacks.noise import seeds_from_ids
from lightning_freq.data.batch_source import EvaluationBatch, own_share
from lightning_freq.distributed import ranks, signals
from lightning_freq.errors import InputError
from lightning_freq.evaluation.conditions import Condition
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.evaluation.images import Images, ImageSource
from lightning_freq.evaluation.perturbations.shortcuts import Shortcuts, ThroughMap
from lightning_freq.evaluation.time_left import Timed
from lightning_freq.fp32 import disable_tf32
from lightning_freq.spectral import Band, BandFilter, Fill
from lightning_freq.spectral.array_mask import ArrayMask
from lightning_freq.spectral.band import frequencies, pair_index, squared_radius
from lightning_freq.spectral.masks import RandomMask
from lightning_freq.store.checkpoints import read_torch_file
from lightning_freq.store.files import replacing

BEAM = 12
"""The cells of each class that are divided at each level."""
NO_CELL = -1


class Level(NamedTuple):
    side: int
    cells: Tensor
    """classes×J: the cells that were tried for each class, padded with `NO_CELL`."""
    harm: Tensor
    """classes×J, summed over the class's images."""


@dataclass(frozen=True)
class Search:
    size: tuple[int, int]
    classes: int
    levels: Sequence[Level] = ()
    beam: int = BEAM

    @property
    def is_finished(self) -> bool:
        return bool(self.levels) and self.levels[-1].side == 1

    def next_cells(self) -> tuple[int, Tensor]:
        """The side of the next level's cells, and classes×J cells to try."""
        if not self.levels:
            side = 1
            while cell_grid(*self.size, side).max() >= 4 * self.beam and side < max(self.size):
                side *= 2
            return side, cell_grid(*self.size, side).unique().expand(self.classes, -1)
        side = self.levels[-1].side
        coarse, fine = cell_grid(*self.size, side), cell_grid(*self.size, side // 2)
        parents = torch.empty(int(fine.max()) + 1, dtype=torch.long).index_put_((fine,), coarse)
        divided = self._ranked[-1][:, : self.beam]
        parts = [torch.isin(parents, cells).nonzero().flatten() for cells in divided]
        return side // 2, nn.utils.rnn.pad_sequence(parts, True, NO_CELL)

    def map(self, label: int, share: float) -> Tensor:
        """H×W booleans: a class's most important bins, up to this share of all, or else one pair.

        The harms of large and small cells do not compare. But a cell was divided because it
        was among the worst, so the finer a bin's last cell, the higher the bin stands.
        """
        standing = torch.zeros(self.size, dtype=torch.long)
        for level, ranked in zip(self.levels, self._ranked, strict=True):
            grid, cells = cell_grid(*self.size, level.side), ranked[label][ranked[label] != NO_CELL]
            places = torch.zeros(int(grid.max()) + 1, dtype=torch.long)
            places[cells] = standing.min() - len(cells) + torch.arange(len(cells))
            standing = torch.minimum(standing, places[grid])
        # Within a cell, low frequencies come first, and a bin stays with its mirror.
        total, radii = standing.numel(), squared_radius(*self.size)
        order = (standing * (radii.max() + 1) + radii) * total + pair_index(*self.size)
        bins_so_far = torch.searchsorted(order.flatten().sort().values, order, right=True)
        return bins_so_far <= max(round(share * total), int(bins_so_far.min()))

    @cached_property
    def _ranked(self) -> list[Tensor]:
        """Each level's cells, with the most harmful first for each class."""
        ranked = []
        for _, cells, padded in self.levels:
            harm = padded.masked_fill(cells == NO_CELL, -torch.inf)
            ranked.append(cells.gather(1, harm.argsort(dim=1, descending=True, stable=True)))
        return ranked


@lru_cache(maxsize=32)
def cell_grid(height: int, width: int, side: int) -> Tensor:
    """H×W: the number of each bin's cell. The cells of one side divide those of twice that."""
    pairs = pair_index(height, width)
    row, kx = pairs // width, frequencies(height, width)[1][0][pairs % width]
    cells: Tensor = (row // side * 2 * width + kx // side).unique(return_inverse=True)[1]
    return cells


def harm_of(
    model: nn.Module, pixels: Tensor, labels: Tensor, fill: Fill, side: int, cells: Tensor
) -> Tensor:
    """classes×J: the rise in each class's loss on a batch, as its cells are removed in turn.

    An image loses the cell of its own class, so one pass scores a mask for every class.
    """
    height, width = pixels.shape[-2:]
    grid = cell_grid(height, width, side)[:, : width // 2 + 1].to(pixels.device)
    mean = pixels.new_tensor(fill).view(-1, 1, 1)
    spectrum = torch.fft.rfft2(pixels - mean)
    losses = []
    for removed in cells.to(pixels.device)[labels].T:
        kept = spectrum * (grid != removed[:, None, None, None])
        logits = predict(model, mean + torch.fft.irfft2(kept, s=(height, width)))
        losses.append(_cross_entropy(logits, labels))
    rises = torch.stack(losses, 1) - _cross_entropy(predict(model, pixels), labels)[:, None]
    if side > 1:
        # A cell's helpful bins must not be hidden by its misleading ones.
        rises = rises.relu()
    total = torch.zeros(cells.shape, dtype=torch.float64)
    return total.index_add_(0, labels.cpu(), rises.cpu().double().nan_to_num(0))


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """In a form that does not round to 0 for a confident model, which would tie every cell."""
    rivals = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
    return nn.functional.softplus(rivals - logits.gather(1, labels[:, None])[:, 0])


@dataclass(frozen=True)
class Searcher:
    model: nn.Module
    source: ImageSource
    fill: Fill
    band: Band
    """The input band, through which the model sees every image."""
    positions: Sequence[int]
    """Those of the images that the search sees."""
    device: torch.device

    def run(self, folder: Path | None) -> Search:
        """Each level is saved in `folder`, if there is one.

        That spares a resumed run the work. It also ensures the same maps as before, which near
        ties would not on other hardware.
        """
        file = folder and folder / f"search-{self.band}-{len(self.positions)}.pt"
        # Half precision would drown the small changes that one bin makes.
        full_precision = torch.autocast(self.device.type, enabled=False)
        with evaluating(self.model), disable_tf32(), full_precision:
            model, search = ranks.on_every(self._start)
            search = replace(search, levels=ranks.on_first(lambda: _saved_levels(file)))
            while not search.is_finished:
                level = self._score(model, *search.next_cells())
                search = replace(search, levels=[*search.levels, level])
                ranks.on_first(partial(_save_levels, search, file))
        return search

    def _start(self) -> tuple[nn.Module, Search]:
        (batch,) = self.source.batches(self.positions[:1], self.device, workers=0)
        check_pixels(batch.pixels)
        height, width = batch.pixels.shape[-2:]
        checked = check_model(self.model, batch.pixels)
        return checked.model, Search((height, width), checked.outputs)

    def _score(self, model: nn.Module, side: int, cells: Tensor) -> Level:
        count = len(self.positions)
        ranks.say(f"Searching {count:,} images for maps, in cells of {side}×{side} bins.")
        own = ranks.on_every(lambda: self._own_harm(model, side, cells))
        ranks.stop_if_requested()
        return Level(side, cells, torch.stack(ranks.gather(own)).sum(0))

    def _own_harm(self, model: nn.Module, side: int, cells: Tensor) -> Tensor:
        total = torch.zeros(cells.shape, dtype=torch.float64)
        batches = self.source.batches(own_share(self.positions), self.device)
        with signals.interruptible(), closing(batches):
            for batch in batches:
                check_labels(batch.labels, len(batch.ids), len(cells))
                pixels = BandFilter(self.band, self.fill)(batch.pixels)
                total += harm_of(model, pixels, batch.labels.long(), self.fill, side, cells)
        return total


def _saved_levels(file: Path | None) -> list[Level]:
    return [Level(*level) for level in read_torch_file(file)] if file and file.exists() else []


def _save_levels(search: Search, file: Path | None) -> None:
    if file:
        with replacing(file) as stream:
            torch.save([tuple(level) for level in search.levels], stream)


@dataclass
class _WithMaps(Evaluator):
    tests: Mapping[tuple[int, ...], Evaluator] = field(default_factory=dict)
    """The evaluators of maps, by the positions of the images that their search saw."""

    def records(self, images: Images, timed: Timed | None = None) -> Iterator[pa.Table]:
        yield from super().records(images, timed)
        for searched, test in self.tests.items():
            yield from test.records(_without(images, set(searched)), timed)


def _without(images: Images, positions: set[int]) -> Images:
    rows = [row for row, position in enumerate(images.positions) if position not in positions]
    ids, kept = [images.ids[row] for row in rows], [images.positions[row] for row in rows]
    return EvaluationBatch(images.pixels[rows], images.labels[rows], ids, kept)


def with_maps(evaluator: Evaluator, folder: Path | None, device: torch.device) -> Evaluator:
    """The evaluator, after any search that its conditions ask for. All processes must call it."""
    plain: list[Condition] = []
    tests: dict[tuple[int, ...], list[Condition]] = {}
    searches: dict[tuple[Band, tuple[int, ...]], Search] = {}
    assert evaluator.source is not None
    listed = cache(partial(_listed, evaluator.source, device))
    for condition in evaluator.conditions:
        if not isinstance(request := condition.perturbation, Shortcuts):
            plain.append(condition)
            continue
        seen, unseen = _split(listed(condition.limit), request)
        positions = tuple(image.position for image in seen)
        if (key := (condition.band, positions)) not in searches:
            searches[key] = Searcher(
                evaluator.model, evaluator.source, evaluator.fill, condition.band, positions, device
            ).run(folder)
        for label in sorted({image.label for image in seen}):
            band = ArrayMask.of(searches[key].map(label, request.percent / 100))
            control = RandomMask(band, (evaluator.seed + label) % 10**9)
            seeds = tuple(seeds_from_ids(_examples(unseen, label), evaluator.seed))
            tests.setdefault(positions, []).extend(
                replace(condition, perturbation=through)
                for through in (
                    ThroughMap(request, label, band, evaluator.fill, examples=seeds),
                    ThroughMap(request, label, control, evaluator.fill, is_control=True),
                )
            )
    if not tests:
        return evaluator
    rest = replace(evaluator, conditions=plain)
    return _WithMaps(
        **{entry.name: getattr(rest, entry.name) for entry in fields(rest) if entry.init},
        tests={seen: replace(evaluator, conditions=maps) for seen, maps in tests.items()},
    )


class _Listed(NamedTuple):
    position: int
    label: int
    id: str


def _listed(source: ImageSource, device: torch.device, limit: int | None) -> list[_Listed]:
    """The readable images among the first `limit`, in order. The processes share the reading."""

    def own() -> list[_Listed]:
        batches = source.batches(own_share(range(len(source))[:limit]), device)
        return [
            _Listed(*image)
            for batch in batches
            for image in zip(batch.positions, batch.labels.tolist(), batch.ids, strict=True)
        ]

    return sorted(chain.from_iterable(ranks.gather(ranks.on_every(own))))


def _split(images: list[_Listed], request: Shortcuts) -> tuple[list[_Listed], list[_Listed]]:
    """The images to search, and the others.

    Classes take turns, so that a rare one gets a map too, and each keeps half of its images back.
    """
    counts, turns = Counter(image.label for image in images), Counter[int]()
    candidates = []
    for image in images:
        turns[image.label] += 1
        if turns[image.label] <= counts[image.label] // 2:
            candidates.append((turns[image.label], image))
    seen = {image for _, image in sorted(candidates)[: request.images]}
    if not seen:
        raise InputError(
            f'"{request.key}" needs two images of a class, one to search and one to test on.'
        )
    return sorted(seen), [image for image in images if image not in seen]


def _examples(unseen: list[_Listed], label: int) -> list[str]:
    """The ids of the first image of this class, and of the first of another."""
    own = (image.id for image in unseen if image.label == label)
    others = (image.id for image in unseen if image.label != label)
    return [*islice(own, 1), *islice(others, 1)]

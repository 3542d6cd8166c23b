"""Dominant-frequency maps (Wang et al., ICCV 2023), found coarse to fine.

A cell is a square of bins with its mirror. Its harm to a class is the rise in that class's loss
when it is removed. Each level divides a class's most harmful cells in four, and tries the parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_freq.attacks.forward import predict
from lightning_freq.spectral import Fill
from lightning_freq.spectral.bins import frequencies, pair_index, squared_radius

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

"""Passes over a user's loader that leave it, and all random state, as they were."""

import copy
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader, IterableDataset

Groups = list[list[int]]
"""The data set's indices, batch by batch."""


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, whatever a transform or a model draws does not depend on what ran before."""
    # Seeding CUDA before it has started would take effect later, and could not be undone.
    on_cuda = torch.cuda.is_initialized()
    failure = None
    with isolate_rng(on_cuda):
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        if on_cuda:
            torch.cuda.manual_seed_all(seed)
        try:
            yield
        except BaseException as error:
            # Lightning restores nothing when an error passes through.
            failure = error
    if failure is not None:
        raise failure


def drawn_groups(loader: Any, max_batches: int | None, seed: int) -> Groups | None:
    """What the loader's sampler draws in its next pass.

    None for a loader whose batches are not simply its sampler's indices.
    """
    if (
        not isinstance(loader, DataLoader)
        or type(loader).__iter__ is not DataLoader.__iter__
        or isinstance(loader.dataset, IterableDataset)
        or loader.batch_sampler is None
    ):
        return None
    sampler = _own_copy(loader.batch_sampler, loader)
    with seeded(seed):
        drawn = [list(group) for group in islice(sampler, max_batches)]
    if not all(_is_index(index) for group in drawn for index in group):
        return None
    return [list(map(int, group)) for group in drawn]


def one_pass(loader: Iterable[Any], groups: Groups | None = None, **changes: Any) -> Iterator[Any]:
    """The loader's batches, or those of `groups`, through its workers and its collate function."""
    if not isinstance(loader, DataLoader):
        return iter(loader)
    private = copy.copy(loader)
    # Its constructor may be a subclass's, and once built it refuses to have these assigned.
    settings = vars(private)
    settings.update(changes, generator=None, persistent_workers=False, in_order=True)
    if groups is None:
        settings["sampler"] = _own_copy(loader.sampler, loader)
        settings["batch_sampler"] = _own_copy(loader.batch_sampler, loader)
    else:
        settings["batch_sampler"] = groups
        settings["num_workers"] = min(private.num_workers, len(groups))
    return iter(private)


def _own_copy(sampler: Any, loader: DataLoader[Any]) -> Any:
    """A sampler may keep a count, or share its generator with the training loader."""
    with suppress(TypeError, RuntimeError):
        return copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
    return sampler


def _is_index(value: Any) -> bool:
    return isinstance(value, Integral) or (isinstance(value, torch.Tensor) and value.ndim == 0)

"""Puts each class's map in the place of a `shortcuts` condition, to be tested on unseen images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from torch import Tensor

from lightning_freq.attacks.noise import seeds_from_ids
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError
from lightning_freq.evaluation.conditions import Condition
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.evaluation.images import Images
from lightning_freq.evaluation.perturbations.shortcuts import Shortcuts, ThroughMap
from lightning_freq.evaluation.shortcuts.search import Search
from lightning_freq.evaluation.shortcuts.searching import Searcher
from lightning_freq.spectral import Band
from lightning_freq.spectral.array_mask import ArrayMask
from lightning_freq.spectral.random_mask import RandomMask


@dataclass
class _WithMaps(Evaluator):
    tests: Mapping[int, Evaluator] = field(default_factory=dict)
    """The evaluators of maps, by the number of images that their search saw."""

    def records(
        self, images: Images, stopped: Callable[[], bool] = lambda: False
    ) -> Iterator[pa.Table]:
        yield from super().records(images, stopped)
        for searched, test in self.tests.items():
            yield from test.records(_Unseen.of(images, searched), stopped)


class _Unseen(NamedTuple):
    pixels: Tensor
    labels: Tensor
    ids: Sequence[str]
    positions: Sequence[int]
    skipped: Sequence[str] = ()

    @classmethod
    def of(cls, images: Images, searched: int) -> "_Unseen":
        rows = slice(sum(position < searched for position in images.positions), None)
        return cls(
            images.pixels[rows], images.labels[rows], images.ids[rows], images.positions[rows]
        )


def with_maps(evaluator: Evaluator, folder: Path | None) -> Evaluator:
    """The evaluator, after any search that its conditions ask for. All processes must call it."""
    plain: list[Condition] = []
    tests: dict[int, list[Condition]] = {}
    searches: dict[tuple[Band, int], Search] = {}
    for condition in evaluator.conditions:
        if not isinstance(request := condition.perturbation, Shortcuts):
            plain.append(condition)
            continue
        searcher = _searcher(evaluator, condition, request)
        examples = ranks.on_every(partial(_examples, searcher, evaluator.seed))
        if (key := (searcher.band, searcher.images)) not in searches:
            searches[key] = searcher.run(folder)
        for label, seeds in examples.items():
            band = ArrayMask.of(searches[key].map(label, request.percent / 100))
            control = RandomMask(band, (evaluator.seed + label) % 10**9)
            tests.setdefault(searcher.images, []).extend(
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
        tests={count: replace(evaluator, conditions=maps) for count, maps in tests.items()},
    )


def _searcher(evaluator: Evaluator, condition: Condition, request: Shortcuts) -> Searcher:
    """At least half of the images are kept from the search."""
    source = evaluator.source
    if source is None or (total := min(len(source), condition.limit or len(source))) < 2:
        raise InputError(f'"{request.key}" needs some images to search, and others to test on.')
    images = min(request.images, total // 2)
    return Searcher(evaluator.model, source, evaluator.fill, condition.band, images)


def _examples(searcher: Searcher, seed: int) -> dict[int, tuple[int, ...]]:
    """For each class that the search sees, the seeds of unseen images: its own and another's."""
    seen = searcher.batches(range(searcher.images))
    classes = sorted({label for batch in seen for label in batch.labels.tolist()})
    # The order is class-balanced, so two rounds of it hold every class.
    end = min(searcher.images + 2 * len(classes), len(searcher.source))
    first: dict[int, int] = {}
    for batch in searcher.batches(range(searcher.images, end)):
        for label, own in zip(batch.labels.tolist(), seeds_from_ids(batch.ids, seed), strict=True):
            first.setdefault(label, own)
    examples = {}
    for label in classes:
        other = next((other for other in first if other != label), None)
        examples[label] = tuple(first[one] for one in (label, other) if one in first)
    return examples

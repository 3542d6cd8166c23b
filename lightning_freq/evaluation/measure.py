"""Shares an evaluation among processes, so that each image is counted exactly once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lightning_freq.distributed import ranks, signals
from lightning_freq.errors import Interrupted, capture_warnings
from lightning_freq.evaluation.conditions import attacks_in
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.evaluation.scene import Images
from lightning_freq.evaluation.shortcuts import with_maps
from lightning_freq.store.records import RecordInfo, Records, concatenated


def own_share(positions: Sequence[int]) -> Sequence[int]:
    """This process's images, without padding: it may get none."""
    return positions[ranks.rank() :: ranks.world_size()]


def measure(
    evaluator: Evaluator, batches: Iterable[Images], info: RecordInfo, folder: Path | None = None
) -> Iterator[tuple[Records, int]]:
    """After each round of batches, the records of all processes and the count of their images.

    Raises `Interrupted` on every process when one is signalled. Only whole images are yielded.
    A search that comes before the records saves its progress in `folder`.
    """
    evaluator = with_maps(evaluator, folder)
    attacks = attacks_in(evaluator.conditions)
    info = replace(
        info,
        curves=sorted({attack.method for attack in attacks if attack.traces_curve}),
        bounded=sorted({attack.method for attack in attacks if attack.respects_eps}),
    )
    remaining = iter(batches)
    while True:
        own = ranks.on_every(lambda: _measure_next(evaluator, remaining, info))
        parts = [part for part in ranks.gather(own) if part is not None]
        if parts:
            yield Records.join(records for records, _ in parts), sum(count for _, count in parts)
        if ranks.any_of(signals.stop_requested())[0]:
            raise Interrupted
        if not parts:
            return


def _measure_next(
    evaluator: Evaluator, batches: Iterator[Images], info: RecordInfo
) -> tuple[Records, int] | None:
    batch = next(batches, None)
    if batch is None:
        return None
    # Warnings travel with the records, so that a report shows them whichever process met them.
    with capture_warnings() as doubts:
        tables = list(evaluator.records(batch, signals.stop_requested))
    if signals.stop_requested():
        return None
    info = replace(info, skipped=batch.skipped, warnings=[*info.warnings, *doubts])
    records = Records(concatenated(tables), info)
    return records, len(batch.ids) + len(batch.skipped)

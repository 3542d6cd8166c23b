"""`measure`: the one path from a classifier and images to records.

`eval`, `analyze` and the callback differ only in where they find their arguments.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.compute as pc
import torch
from PIL import Image
from torch import Tensor, nn

from lightning_freq.attacks.checks import check_labels
from lightning_freq.attacks.forward import evaluating
from lightning_freq.data.batch_source import BatchSource, EvaluationBatch
from lightning_freq.data.external.dataloader import seeded
from lightning_freq.distributed import ranks, signals
from lightning_freq.errors import InputError, capture_warnings, legible, warn
from lightning_freq.evaluation.checks import with_chance_warning, without_false_robustness
from lightning_freq.evaluation.conditions import Condition, attacks_in
from lightning_freq.evaluation.corruption_pairing import with_pairings
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.evaluation.examples import draw_conditions
from lightning_freq.evaluation.perturbations import parse
from lightning_freq.evaluation.shortcuts import with_maps
from lightning_freq.evaluation.time_left import TimeLeft
from lightning_freq.fp32 import disable_tf32
from lightning_freq.models.classifier import Classifier, fit_to, with_channels
from lightning_freq.report.terminal import Progress
from lightning_freq.store.attacked import PIXELS, discard_parts, join_parts, save_part
from lightning_freq.store.records import RecordInfo, Records, concatenated
from lightning_freq.store.run_folder import RunFolder

_SECONDS_BETWEEN_SAVES = 10
_EXAMPLE_TILES = 12


class Measurement(NamedTuple):
    records: Records
    picture: Image.Image | None
    """An image through the first few bands and attacks. Only the first process draws it."""


def measure(
    classifier: Classifier,
    images: BatchSource,
    conditions: Sequence[Condition],
    info: RecordInfo,
    *,
    seed: int = 0,
    run: str = "",
    epoch: int = 0,
    bf16: bool = False,
    folder: RunFolder | None = None,
    attacked: Path | None = None,
) -> Measurement:
    """A record for each image under each condition. Every process must call it.

    The first condition is the classifier's own band, unperturbed. With a `folder`, records are
    saved there in parts, images that it holds already are not measured again, and only the first
    process gets the records back. Attacked images are saved in `attacked`, if it is given. A signal
    raises `Interrupted` on every process.
    """
    with measuring(classifier, seed):
        images = ranks.on_every(lambda: fit(classifier, images))
        conditions = ranks.on_every(
            lambda: with_pairings(conditions, images, classifier.mean.device)
        )
        evaluator = _evaluator(classifier, images, conditions, seed)
        evaluator = replace(
            evaluator, run=legible(run), epoch=epoch, bf16=bf16, keeps_attacked=bool(attacked)
        )
        attacks = attacks_in(conditions)
        info = replace(
            info,
            band=str(conditions[0].band),
            size=images.size,
            curves=sorted({attack.method for attack in attacks if attack.traces_curve}),
            bounded=sorted({attack.method for attack in attacks if attack.respects_eps}),
        )
        parts = _Parts(folder, attacked, (images.channels, *images.size))
        records = _all_records(evaluator, images, info, classifier.mean.device, parts)
        is_first = ranks.rank() == 0
        if is_first or folder is None:
            records = with_chance_warning(
                without_false_robustness(records), classifier.spec.outputs
            )
        picture = None
        with signals.interruptible():
            picture = _picture(classifier, images, conditions, info) if is_first else None
        ranks.stop_if_requested()
    for message in records.info.warnings if is_first else ():
        warn(message)
    return Measurement(records, picture)


def rehearse(classifier: Classifier, images: BatchSource, conditions: Sequence[Condition]) -> None:
    """Try an image or two, so that a long training is not refused an epoch later."""
    # One condition of each family. The clean one takes a gradient, as an attack would, and a
    # search for shortcuts cannot be tried on two images. Corruptions have checks of their own.
    kinds = {one.columns()["family"]: one for one in reversed(conditions)}
    untried = ("attack", "control", "distance", "shortcuts", "corruption")
    few = [kinds[name] for name in kinds if name not in untried]
    with measuring(classifier, 0), capture_warnings():
        images = fit(classifier, images)
        with_pairings(conditions, images, classifier.mean.device)
        evaluator = _evaluator(classifier, images, few, 0)
        list(evaluator.records(images.example(classifier.mean.device)))


def fit(classifier: Classifier, images: BatchSource) -> BatchSource:
    """The images in the channels that the classifier takes. Its spec learns its outputs."""
    shape = (2, images.channels, *images.size)
    probe = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    channels = fit_to(classifier, probe.to(classifier.mean.device))
    if channels == images.channels:
        return images
    return replace(images.with_pixels(partial(with_channels, channels=channels)), channels=channels)


@contextmanager
def measuring(model: nn.Module, seed: int) -> Iterator[None]:
    """The state in which a model is measured, whatever the program around it has chosen."""
    with (
        seeded(seed),
        evaluating(model),
        # Compiled code would be compiled again for each size of batch, and for gradients.
        torch.compiler.set_stance("force_eager"),
        torch.inference_mode(False),
        disable_tf32(),
    ):
        _allow_gradients(model)
        yield


def _allow_gradients(model: nn.Module) -> None:
    """A tensor that `forward` has cached in inference mode cannot be used in a backward pass."""
    for layer in model.modules():
        attributes = vars(layer)
        # Buffers are in a dict, and so is a cache that has an entry for each size.
        for place in (attributes, *(one for one in attributes.values() if type(one) is dict)):
            place |= {key: one.clone() for key, one in place.items() if _is_inference_tensor(one)}


def _is_inference_tensor(value: Any) -> bool:
    return type(value) is Tensor and value.is_inference()


def _evaluator(
    classifier: Classifier, images: BatchSource, conditions: Sequence[Condition], seed: int
) -> Evaluator:
    spec = classifier.spec
    check_labels(torch.tensor(images.classes), len(images.classes), spec.outputs)
    fill = spec.fill_for(images.channels)
    return Evaluator(classifier, conditions, fill, seed, source=images, classes=images.classes)


def _all_records(
    evaluator: Evaluator,
    images: BatchSource,
    info: RecordInfo,
    device: torch.device,
    parts: "_Parts",
) -> Records:
    folder, done = parts.folder, ranks.on_first(parts.resume)
    if done and folder is not None:
        ranks.say(f"Resuming {folder.path} after {len(done):,} images.")
    evaluator = with_maps(evaluator, None if folder is None else folder.parts, device)
    progress = Progress(
        "Evaluating", len(images), "images", done=len(done), shown=ranks.rank() == 0
    )
    status = folder.status if folder else None
    time_left = TimeLeft(evaluator.conditions, len(images), len(done), status)
    count = 0
    with closing(images.own_batches(device, done)) as batches, closing(progress), closing(parts):
        while found := _next_round(evaluator, batches, info, parts, time_left):
            count += found
            progress.advance(found)
            time_left.advance(found)
    records = ranks.on_every(parts.joined)
    if ranks.on_first(lambda: not len(records.table)):
        raise InputError(
            "every image is damaged. `lightning-freq check` lists the causes."
            if count or done
            else "the loader gave no images this time."
        )
    return records


def _next_round(
    evaluator: Evaluator,
    batches: Iterator[EvaluationBatch],
    info: RecordInfo,
    parts: "_Parts",
    time_left: TimeLeft,
) -> int:
    """Measure one batch on each process. Returns how many images those held."""
    own = ranks.on_every(lambda: _measure_next(evaluator, batches, info, time_left))
    found = [part for part in ranks.gather(own) if part is not None]
    if found:
        ranks.on_every(lambda: parts.add(Records.join(records for records, _ in found)))
    ranks.stop_if_requested()
    return sum(count for _, count in found)


def _measure_next(
    evaluator: Evaluator, batches: Iterator[EvaluationBatch], info: RecordInfo, time_left: TimeLeft
) -> tuple[Records, int] | None:
    batch = next(batches, None)
    if batch is None:
        return None
    tables = None
    # Warnings travel with the records, so that a report shows them whichever process met them.
    with capture_warnings() as warnings, signals.interruptible():
        tables = list(evaluator.records(batch, time_left.timed))
    if tables is None:
        return None
    info = replace(info, skipped=batch.skipped, warnings=[*info.warnings, *warnings])
    return Records(concatenated(tables), info), len(batch.ids) + len(batch.skipped)


class _Parts:
    """Keeps records in memory or, on the first process, saves them every few seconds."""

    def __init__(
        self, folder: RunFolder | None, attacked: Path | None, shape: tuple[int, int, int]
    ) -> None:
        self.folder, self._shape = folder, shape
        self._attacked = attacked if ranks.rank() == 0 else None
        self._pending: list[Records] = []
        self._saved_at = time.monotonic()

    def resume(self) -> set[str]:
        """The images that an earlier launch has measured."""
        records = self.folder and self.folder.read_records()
        if records:
            return {*pc.unique(records.table["image"]).to_pylist(), *records.info.skipped}
        if self._attacked:
            discard_parts(self._attacked)
        return set()

    def add(self, records: Records) -> None:
        if PIXELS in records.columns:
            if self._attacked:
                save_part(self._attacked, records.table, self._shape)
            records = replace(records, table=records.table.drop_columns(PIXELS))
        if self.folder is None or ranks.rank() == 0:
            self._pending.append(records)
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.close()

    def close(self) -> None:
        if self.folder is not None and self._pending:
            pending, self._pending = self._pending, []
            self.folder.add_part(Records.join(pending))
            self._saved_at = time.monotonic()

    def joined(self) -> Records:
        if self._attacked:
            join_parts(self._attacked)
        if self.folder is not None and ranks.rank() == 0:
            return self.folder.read_records() or Records()
        return Records.join(self._pending) if self._pending else Records()


def _picture(
    classifier: Classifier, images: BatchSource, conditions: Sequence[Condition], info: RecordInfo
) -> Image.Image | None:
    batch = images.example(classifier.mean.device)
    if not batch.ids or images.channels not in (1, 3):
        return None
    attacks = attacks_in(conditions)
    # Evenly spaced, so that each method shows.
    attacks = attacks[:: -(-len(attacks) // _EXAMPLE_TILES) or 1]
    clean = [condition for condition in conditions if condition.perturbation is None]
    shown = clean[:_EXAMPLE_TILES] + [replace(clean[0], perturbation=parse(one)) for one in attacks]
    names = info.classes or [f"class {output}" for output in range(classifier.spec.outputs)]
    fill = classifier.spec.fill_for(images.channels)
    # The records have said all that there is to warn of.
    with capture_warnings():
        return draw_conditions(batch.pixels[:1], shown, fill, classifier, batch.labels[:1], names)

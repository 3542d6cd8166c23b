"""A model through 16 bands, from JPEG files. An answer is bands×images predictions."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torchvision import transforms

from benchmarks import baselines
from benchmarks.baselines import CHUNK, NORMALISE, SIZE, half_mask, usual_filter
from benchmarks.contest import OURS, USUAL, Race, Setup, Work
from lightning_freq.data.batch_source import StoredImages
from lightning_freq.data.batches import CroppedImages
from lightning_freq.data.config import DataConfig
from lightning_freq.data.sources.opening import evaluation_images
from lightning_freq.data.transforms import CenterCrop
from lightning_freq.evaluation.conditions import Condition
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.fp32 import disable_tf32
from lightning_freq.spectral import Band, parse_bands

BANDS, BATCH = [str(band) for band in parse_bands("lp10:80:10,hp10:80:10")], 64
_TUNING = "model tuning"

Sweep = Callable[[list[str]], np.ndarray]


def sweep(setup: Setup) -> Iterator[Race]:
    ways = {
        USUAL: _one_pass_for_each_band,
        "decoding and transforming once": partial(_one_pass, False, BATCH),
        _TUNING: partial(_one_pass, True, BATCH),
    }
    if not setup.on_gpu:
        ways["chunking"] = partial(_one_pass, True, 2 * CHUNK)
    ways[OURS] = _ours
    contenders = {name: partial(_sweeping, way) for name, way in ways.items()}
    work = f"ResNet-18 through {len(BANDS)} bands, from {_count(setup)} JPEG files"
    yield Race(work, contenders, _agree, 1.3, expert=_TUNING)


def _count(setup: Setup) -> int:
    return setup.amount(cpu=32, gpu=8 * BATCH)


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Two libraries' resizing may differ by a grey level."""
    return bool((ours == theirs).mean() > 0.95)


def _sweeping(make: Callable[[Setup], Sweep], setup: Setup) -> Work:
    run = disable_tf32()(torch.no_grad()(make(setup)))
    run(BANDS[:1])
    return partial(run, BANDS)


def _one_pass_for_each_band(setup: Setup) -> Sweep:
    model = baselines.usual_model(setup)
    images = baselines.validation_images(
        setup.data, _count(setup), transforms.ToTensor(), NORMALISE
    )
    loader = baselines.loader(setup, images, BATCH, persistent=True)

    def validate(band: str) -> np.ndarray:
        logits = [model(usual_filter(batch.to(setup.device), band)) for batch, _ in loader]
        return torch.cat(logits).argmax(1).cpu().numpy()

    return lambda bands: np.stack([validate(band) for band in bands])


def _one_pass(tuned: bool, chunk: int, setup: Setup) -> Sweep:
    model = baselines.tuned_model(setup).backbone if tuned else baselines.usual_model(setup)
    layout = torch.channels_last if tuned else torch.contiguous_format
    images = baselines.validation_images(setup.data, _count(setup), transforms.PILToTensor())
    loader = baselines.loader(setup, images, BATCH)

    def predict(spectrum: Tensor, band: str) -> Tensor:
        filtered = torch.fft.irfft2(spectrum * half_mask(band, spectrum.device), s=(SIZE, SIZE))
        return model(filtered.contiguous(memory_format=layout)).argmax(1)

    def run(bands: list[str]) -> np.ndarray:
        found = []
        for levels, _ in loader:
            spectra = torch.fft.rfft2(NORMALISE(levels.to(setup.device, non_blocking=True) / 255))
            for part in spectra.split(chunk):
                found.append(torch.stack([predict(part, band) for band in bands]))
        return torch.cat(found, dim=1).cpu().numpy()

    return run


def _ours(setup: Setup) -> Sweep:
    model, device = baselines.tuned_model(setup), torch.device(setup.device)
    images = evaluation_images(DataConfig(str(setup.data)), SIZE)
    images = images.take(np.array(baselines.spread(_count(setup), len(images))))
    dataset = CroppedImages(images, CenterCrop.of(model.spec), SIZE)
    source = StoredImages.of(dataset, BATCH, baselines.workers(setup))
    # One for all rounds, so that its check of the model falls in the warm-up.
    evaluator = Evaluator(model, [], model.spec.mean)

    def run(bands: list[str]) -> np.ndarray:
        evaluator.conditions = [Condition(Band.parse(band)) for band in bands]
        batches = source.batches(range(len(source)), device)
        records = pa.concat_tables(t for batch in batches for t in evaluator.records(batch))
        by_band = records.to_pandas().groupby("band", sort=False)["prediction"]
        return np.stack([predictions for _, predictions in by_band])

    return run

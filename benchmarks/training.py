"""The filter, the loader and training from JPEG files."""

import io
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import timm
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms

from benchmarks.contest import Row, Setup, Timed, Work, contest
from benchmarks.usual import NORMALISE, training_folder, usual_filter
from lightning_freq import BandDataModule, BandFilter, cli
from lightning_freq.data.loading import default_workers
from lightning_freq.training.hardware import keep_freed_memory, training_precision

BATCH, STEPS, MODEL = 64, 4, "mobilenetv1_100"
_LOADED = 400


def filters(setup: Setup) -> Iterator[Row]:
    for band in ("lp10", "lp65", "bp90-105"):
        contenders = {
            "ours": partial(_filtering, BandFilter(band)),
            "theirs": partial(_filtering, partial(usual_filter, band=band)),
        }
        ours, theirs = contest(setup, contenders, 3 * setup.rounds).values()
        agree = np.allclose(ours.answer, theirs.answer, atol=1e-5)
        yield Row(f"filter 64×3×224×224, {band}", "fft2 and fftshift", 5, ours, theirs, agree)


def loading(setup: Setup) -> Iterator[Row]:
    contenders = {"ours": _our_loading, "theirs": _their_loading}
    ours, theirs = contest(setup, contenders, 2 * setup.rounds).values()
    agree = abs(ours.answer - theirs.answer) < 0.02
    yield Row(f"loading {_LOADED} images, one core", "ImageFolder", 1.4, ours, theirs, agree)


def training(setup: Setup) -> Iterator[Row]:
    contenders = {
        "ours": _our_training,
        "plain loop": partial(_their_training, False),
        "tuned loop, no filter": partial(_their_training, True),
        "filter": partial(_filtering, BandFilter("lp65"), in_a_run=True),
    }
    found = contest(setup, contenders)
    ours = found["ours"]
    for peer, target in (("plain loop", 1.5), ("tuned loop, no filter", 0.9)):
        # Each draws its own crops, so the losses agree only roughly.
        agree = abs(ours.answer - found[peer].answer) < 0.25 * ours.answer
        yield Row(f"training step of {BATCH}, lp65", peer, target, ours, found[peer], agree)
    yield Row("filter, lp65", "our training step", 1 / 0.03, found["filter"], ours, None)


def _filtering(apply: Work, setup: Setup, *, in_a_run: bool = False) -> Work:
    if in_a_run:
        keep_freed_memory()
    images = torch.rand(BATCH, 3, 224, 224).to(setup.device)

    def work() -> Timed:
        apply(images)[0, 0, 0, 0].item()
        start = time.perf_counter()
        sample = [apply(images)[-1, -1].cpu().numpy().copy() for _ in range(3)]
        return Timed(sample[0], (time.perf_counter() - start) / 3)

    return work


def _mean_level(loader: DataLoader) -> float:
    return float(np.mean([batch[0][:, :, ::16, ::16].float().mean() for batch in loader]))


def _our_loading(setup: Setup) -> Work:
    torch.set_num_threads(1)
    loader = BandDataModule(setup.data, batch_size=50, limit=_LOADED, workers=0).train_dataloader()
    return lambda: _mean_level(loader) / 255


def _their_loading(setup: Setup) -> Work:
    torch.set_num_threads(1)
    folder = training_folder(setup.data, transforms.ToTensor())
    loader = DataLoader(folder, 50, sampler=RandomSampler(folder, num_samples=_LOADED))
    return lambda: _mean_level(loader)


def _our_training(setup: Setup) -> Work:
    """The whole `train` command. Its own log gives the speed of the steps after the first."""
    settings = [f"data.path={setup.data}", f"trainer.accelerator={setup.device}", "band=lp65"]
    settings += [f"data.batch_size={BATCH}", f"train.limit={BATCH * (STEPS + 1)}", "train.lr=1e-3"]
    settings += [f"train.epochs={setup.scale}", "trainer.log_every_n_steps=1", "eval.limit=2"]
    settings += ["attack.method=none", "wandb.mode=disabled"]

    def work() -> Timed:
        with TemporaryDirectory() as out, redirect_stdout(io.StringIO()):
            cli.main(["train", *settings, f"out={out}"])
            logged = pd.read_csv(Path(out, "metrics.csv")).set_index("metric")["value"]
        seconds = BATCH / logged["train/images_per_second"].iloc[1:]
        return Timed(logged["train/loss"].mean(), seconds.mean())

    return work


def _their_training(tuned: bool, setup: Setup) -> Work:
    """Tuned: uint8 to the device, channels_last, a fused optimiser and freed memory kept."""
    device, layout = setup.device, torch.channels_last if tuned else torch.contiguous_format
    if tuned:
        keep_freed_memory()
    last = [transforms.PILToTensor()] if tuned else [transforms.ToTensor(), NORMALISE]
    folder = training_folder(setup.data, *last)
    sampler = RandomSampler(folder, num_samples=BATCH * (STEPS + 1) * setup.scale)
    loader = DataLoader(
        folder, BATCH, sampler=sampler, num_workers=default_workers(1, device == "cpu")
    )
    model = timm.create_model(MODEL, num_classes=len(folder.classes)).to(
        device, memory_format=layout
    )
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=tuned)
    precision = training_precision("auto", device)
    half = torch.float16 if precision == "16-mixed" else torch.bfloat16

    def work() -> Timed:
        losses, ends = [], []
        for images, labels in loader:
            images = images.to(device, memory_format=layout)
            inputs = NORMALISE(images / 255) if tuned else usual_filter(images, "lp65")
            with torch.autocast(device, half, enabled=precision != "32-true"):
                loss = F.cross_entropy(model(inputs), labels.to(device), label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            ends.append(time.perf_counter())
        return Timed(np.mean(losses), np.diff(ends).mean())

    return work

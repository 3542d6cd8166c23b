"""Training steps: of MobileNetV1 on one band, and of the CIFAR-10 preset with augmentations."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import timm
import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import RandomSampler
from torchvision import transforms

from benchmarks import baselines
from benchmarks.baselines import NORMALISE, SIZE, expert_filter, usual_filter
from benchmarks.contest import OURS, USUAL, Race, Setup, Timed, Work, clock
from lightning_freq import BandDataModule, BandModule, load_config, train
from lightning_freq.distributed.config import keep_freed_memory, training_precision

MODEL, BAND = "mobilenetv1_100", "lp65"
_TUNING, _PLAIN = "tuning and real FFT", "no augmentation"


def training(setup: Setup) -> Iterator[Race]:
    """The whole `train` command, beside loops that read the same files."""
    batch = setup.amount(cpu=64, gpu=64)
    contenders = {
        USUAL: partial(_their_loop, False, False, batch, 2),
        _TUNING: partial(_their_loop, True, False, batch, 2),
        OURS: partial(_our_command, batch, 2),
    }
    note = "Too short for a GPU, and bound by the JPEG loader: see `step`." if setup.on_gpu else ""
    work = f"MobileNetV1 step of {batch} on {BAND}, from JPEG files"
    yield Race(work, contenders, None, 1, note, _TUNING)


def step(setup: Setup) -> Iterator[Race]:
    """Our modules in a Trainer, on one decoded batch, so that no loader holds a GPU back."""
    batch, steps = setup.batch(cpu=64), setup.amount(cpu=2, gpu=20)
    contenders = {
        USUAL: partial(_their_loop, False, True, batch, steps),
        _TUNING: partial(_their_loop, True, True, batch, steps),
        OURS: partial(_our_modules, batch, steps),
    }
    work = f"MobileNetV1 step of {batch} on {BAND}, from a decoded batch in host memory"
    yield Race(work, contenders, None, 1, expert=_TUNING)


def augmentations(setup: Setup) -> Iterator[Race]:
    """The whole `train` command. In the place of an expert stands the same step without them."""
    steps = setup.amount(cpu=8, gpu=100)
    plain = partial(cifar_step, [], steps)
    yield Race("Step of the CIFAR-10 preset", {OURS: plain}, None)
    for name in ("apr", "hybrid_augment"):
        contenders = {_PLAIN: plain, OURS: partial(cifar_step, [f"train.augment={name}:1"], steps)}
        note = "On every batch. The expert is our own step without it."
        yield Race(f"The same with {name}", contenders, None, 1 / 1.1, note, _PLAIN)


class Stopwatch(Callback):
    """Times the `steps` that follow the first, which is a warm-up."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def note(self, index: int) -> None:
        if index == 0:
            self.start = clock()
        if index == self.steps:
            self.timed = Timed(None, (clock() - self.start) / self.steps)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.note(batch_idx)


class _OneBatch(BandDataModule):
    repeated: list[Any]

    def train_dataloader(self) -> Any:
        return iter(self.repeated)


def _our_command(batch: int, steps: int, setup: Setup) -> Work:
    settings = [f"data.path={setup.data}", f"trainer.accelerator={setup.device}", f"band={BAND}"]
    settings += [f"data.batch_size={batch}", f"train.limit={batch * (steps + 1)}", "train.lr=1e-3"]
    settings += [f"model.name={MODEL}", "train.epochs=1", "eval.limit=2", f"eval.bands={BAND}"]
    settings += ["attack.method=none", "wandb.mode=disabled"]

    def work() -> Timed:
        watch = Stopwatch(steps)
        with TemporaryDirectory() as out, redirect_stdout(io.StringIO()):
            train(load_config(*settings, f"out={out}"), callbacks=watch)
        return watch.timed

    return work


def cifar_step(more: list[str], steps: int, setup: Setup) -> Work:
    count = load_config(files=["cifar10"]).data.batch_size * (steps + 1)
    images = np.random.default_rng(0).integers(256, size=(count + 10, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(len(images)) % 10
    settings = [f"trainer.accelerator={setup.device}", "train.epochs=1", "eval.bands=full"]
    settings += ["attack.method=none", "wandb.mode=disabled", *more]

    def work() -> Timed:
        watch = Stopwatch(steps)
        with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            file = f"{folder}/images.npz"
            held_out = {"x_test": images[count:], "y_test": labels[count:]}
            np.savez(file, x_train=images[:count], y_train=labels[:count], **held_out)
            places = f"data.path={file}", f"out={folder}/run"
            train(load_config(*settings, *places, files=["cifar10"]), callbacks=watch)
        return watch.timed

    return work


def _our_modules(batch: int, steps: int, setup: Setup) -> Work:
    if not setup.on_gpu:
        keep_freed_memory()
    data = _OneBatch(setup.data, BAND, batch_size=batch, workers=0)
    data.repeated = [next(iter(BandDataModule.train_dataloader(data)))] * (steps + 1)
    module = BandModule(MODEL, num_classes=len(data.classes), size=SIZE, lr=1e-3)

    def work() -> Timed:
        watch = Stopwatch(steps)
        Trainer(
            accelerator=setup.device,
            devices=1,
            precision=training_precision("auto", setup.device),
            max_steps=steps + 1,
            limit_val_batches=0,
            callbacks=[watch],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, datamodule=data)
        return watch.timed

    return work


def _their_loop(tuned: bool, decoded: bool, batch: int, steps: int, setup: Setup) -> Work:
    """Tuned: uint8 to the device, channels_last, a fused optimiser and freed memory kept."""
    device, layout = setup.device, torch.channels_last if tuned else torch.contiguous_format
    if tuned and not setup.on_gpu:
        keep_freed_memory()
    last = [transforms.PILToTensor()] if tuned else [transforms.ToTensor(), NORMALISE]
    folder = baselines.training_folder(setup.data, *last)
    sampler = RandomSampler(folder, num_samples=batch if decoded else batch * (steps + 1))
    batches: Iterable[Any] = baselines.loader(setup, folder, batch, sampler=sampler)
    if decoded:
        batches = list(batches) * (steps + 1)
    model = timm.create_model(MODEL, num_classes=len(folder.classes))
    model.to(device, memory_format=layout)
    optimizer = torch.optim.SGD(
        model.parameters(), 1e-4, momentum=0.9, weight_decay=1e-4, fused=tuned or None
    )
    precision = training_precision("auto", device)
    half = torch.float16 if precision == "16-mixed" else torch.bfloat16
    prepare = _expert_inputs(device) if tuned else partial(usual_filter, band=BAND)

    def work() -> Timed:
        watch = Stopwatch(steps)
        for index, loaded in enumerate(batches):
            images, labels = (part.to(device, non_blocking=tuned) for part in loaded)
            inputs = prepare(images).contiguous(memory_format=layout)
            with torch.autocast(device, half, enabled=precision != "32-true"):
                loss = F.cross_entropy(model(inputs), labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            watch.note(index)
        return watch.timed

    return work


def _expert_inputs(device: str) -> Callable[[Tensor], Tensor]:
    """torchvision's Normalize would wait for the GPU at every step."""
    mean = 255 * torch.tensor(NORMALISE.mean, device=device)[:, None, None]
    std = 255 * torch.tensor(NORMALISE.std, device=device)[:, None, None]
    return lambda levels: expert_filter((levels - mean).div_(std), BAND)

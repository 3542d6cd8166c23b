"""What the rows share: the code that researchers write today, and the code of an expert."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.contest import Setup
from lightning_freq import Band
from lightning_freq.data.classes import imagenet_classes
from lightning_freq.data.workers import default_workers
from lightning_freq.distributed.config import keep_freed_memory
from lightning_freq.models.classifier import Classifier
from lightning_freq.models.optimise import frozen_copy
from lightning_freq.models.providers.timm import describe

RESNET, SIZE = "resnet18.a1_in1k", 224
CHUNK = 8
"""The images whose intermediates fit a CPU's cache."""
NORMALISE = transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)


def usual_filter(images: Tensor, band: str) -> Tensor:
    spectrum = torch.fft.fftshift(torch.fft.fft2(images), dim=(-2, -1))
    spectrum = spectrum * _centred_mask(band, images.device)
    return torch.fft.ifft2(torch.fft.ifftshift(spectrum, dim=(-2, -1))).real


def expert_filter(images: Tensor, band: str) -> Tensor:
    spectrum = torch.fft.rfft2(images).mul_(half_mask(band, images.device))
    return torch.fft.irfft2(spectrum, s=(SIZE, SIZE))


@cache
def half_mask(band: str, device: torch.device) -> Tensor:
    return Band.parse(band).mask(SIZE, SIZE)[:, : SIZE // 2 + 1].float().contiguous().to(device)


@cache
def _centred_mask(band: str, device: torch.device) -> Tensor:
    return torch.fft.fftshift(Band.parse(band).mask(SIZE, SIZE)).float().to(device)


def usual_model(setup: Setup) -> nn.Module:
    """timm's ResNet-18, which takes normalised images."""
    torch.manual_seed(0)
    model = timm.create_model(RESNET)
    if setup.weights:
        timm.models.load_checkpoint(model, str(setup.weights))
    return model.to(setup.device).eval()


def tuned_model(setup: Setup) -> Classifier:
    """As `eval` runs it: frozen, folded and channels_last, in a process that keeps freed memory."""
    if not setup.on_gpu:
        keep_freed_memory()
    backbone = usual_model(setup)
    return frozen_copy(Classifier(backbone, describe(RESNET, backbone)).to(setup.device))


def training_folder(data: Path, *last: object) -> ImageFolder:
    steps = [transforms.RandomResizedCrop(SIZE), transforms.RandomHorizontalFlip(), *last]
    return ImageFolder(data, transforms.Compose(steps))


def validation_images(data: Path, count: int, *last: object) -> Subset[Any]:
    """timm's crop for ResNet-18, labelled with the outputs of an ImageNet head."""
    config = timm.get_pretrained_cfg(RESNET)
    resize = transforms.Resize(int(SIZE / config.crop_pct), transforms.InterpolationMode.BICUBIC)
    folder = ImageFolder(data, transforms.Compose([resize, transforms.CenterCrop(SIZE), *last]))
    outputs = [imagenet_classes().index(name) for name in folder.classes]
    folder.target_transform = outputs.__getitem__
    return Subset(folder, spread(count, len(folder)))


def spread(count: int, total: int) -> list[int]:
    return np.linspace(0, total - 1, count).astype(int).tolist()


def workers(setup: Setup) -> int:
    return default_workers(1, not setup.on_gpu)


def loader(
    setup: Setup, images: Dataset[Any], batch: int, *, persistent: bool = False, **options: Any
) -> DataLoader[Any]:
    """With the workers that ours has, started as ours are."""
    count = workers(setup)
    return DataLoader(
        images,
        batch,
        num_workers=count,
        pin_memory=setup.on_gpu,
        persistent_workers=persistent and count > 0,
        multiprocessing_context="fork" if count else None,
        **options,
    )

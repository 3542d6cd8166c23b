"""The code that researchers write today, as the peer for our filter and our loader."""

from functools import cache
from pathlib import Path

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

from lightning_freq import Band
from lightning_freq.data.classes import imagenet_classes

NORMALISE = transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)


def usual_filter(images: Tensor, band: str) -> Tensor:
    spectrum = torch.fft.fftshift(torch.fft.fft2(images), dim=(-2, -1))
    spectrum = spectrum * _mask(band, images.shape[-1], images.device)
    return torch.fft.ifft2(torch.fft.ifftshift(spectrum, dim=(-2, -1))).real


def training_folder(data: Path, *last: object) -> ImageFolder:
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *last]
    return ImageFolder(data, transforms.Compose(steps))


def validation_folder(data: Path, model: nn.Module) -> ImageFolder:
    """Normalised images, labelled with the outputs of an ImageNet head."""
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    folder = ImageFolder(data, transform)
    folder.target_transform = [
        imagenet_classes().index(name) for name in folder.classes
    ].__getitem__
    return folder


@cache
def _mask(band: str, size: int, device: torch.device) -> Tensor:
    return torch.fft.fftshift(Band.parse(band).mask(size, size)).float().to(device)

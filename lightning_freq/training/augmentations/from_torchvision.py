"""Torchvision's augmentations, with its defaults. It is slow to import, so each imports it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_freq.errors import check_range

Augmentation = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def mixup(alpha: float = 1.0, *, num_classes: int) -> Augmentation:
    """Zhang et al. (2018): blends neighbours in the batch by a weight from Beta(alpha, alpha)."""
    from torchvision.transforms import v2

    check_range("alpha", alpha, 0.001, 1000)
    return v2.MixUp(alpha=alpha, num_classes=num_classes)


def cutmix(alpha: float = 1.0, *, num_classes: int) -> Augmentation:
    """Yun et al. (2019): pastes in a box of the neighbour, and mixes the labels by area."""
    from torchvision.transforms import v2

    check_range("alpha", alpha, 0.001, 1000)
    return v2.CutMix(alpha=alpha, num_classes=num_classes)


def randaugment(operations: int = 2, magnitude: int = 9) -> Augmentation:
    """Cubuk et al. (2020): some random operations, all of one magnitude."""
    from torchvision.transforms import v2

    check_range("operations", operations, 1, 100)
    check_range("magnitude", magnitude, 0, 30)
    return EachImage(v2.RandAugment(operations, magnitude))


def trivial_augment() -> Augmentation:
    """Müller and Hutter (2021): one random operation of a random magnitude."""
    from torchvision.transforms import v2

    return EachImage(v2.TrivialAugmentWide())


def augmix(severity: int = 3) -> Augmentation:
    """Hendrycks et al. (2020): blends the image with three random chains of operations."""
    from torchvision.transforms import v2

    check_range("severity", severity, 1, 10)
    return EachImage(v2.AugMix(severity))


def erasing(probability: float = 0.5) -> Augmentation:
    """Zhong et al. (2020): blacks out a random box."""
    from torchvision.transforms import v2

    check_range("probability", probability, 0, 1)
    return EachImage(v2.RandomErasing(probability), clamp=False)


@dataclass(frozen=True)
class EachImage:
    """Calls a transform on each image, since it would draw one operation for a whole batch."""

    transform: Callable[[Tensor], Tensor]
    clamp: bool = True
    """Some colour operations wrap around outside [0, 1], where an earlier augmentation may go."""

    def __call__(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        images = pixels.clamp(0, 1) if self.clamp else pixels
        return torch.stack([self.transform(image) for image in images]), labels

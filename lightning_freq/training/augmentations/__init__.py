"""The built-in augmentations, by the names that `train.augment` takes.

An augmentation is a callable `(pixels, labels) -> (pixels, labels)` on a batch of N×C×H×W pixels,
on the device and before the band filter. It may return N×classes probabilities as labels.

To add one, write a function or class that returns it, and name that here. Its positional
parameters are the arguments in `NAME:A:B`, which are converted to their annotated types. It is
given the keywords `num_classes` and `fill` if it has them.
"""

from collections.abc import Callable

from lightning_freq.data.datamodule import RandomBands
from lightning_freq.training.augmentations import frequency, from_torchvision
from lightning_freq.training.augmentations.from_torchvision import Augmentation

AUGMENTATIONS: dict[str, Callable[..., Augmentation]] = {
    "mixup": from_torchvision.mixup,
    "cutmix": from_torchvision.cutmix,
    "randaugment": from_torchvision.randaugment,
    "trivial_augment": from_torchvision.trivial_augment,
    "augmix": from_torchvision.augmix,
    "erasing": from_torchvision.erasing,
    "noise": frequency.BandNoise,
    "apr": frequency.AmplitudePhaseRecombination,
    "hybrid_augment": frequency.HybridAugment,
    "hybrid_augment_plus": frequency.HybridAugmentPlus,
    "afa": frequency.FourierBasisAugmentation,
    "random_bands": RandomBands,
}

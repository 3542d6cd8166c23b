from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from lightning_freq.effects import ByContent, NoEffect, TrainingOnly
from lightning_freq.errors import check_choice, check_range
from lightning_freq.parsing import Section


@dataclass(frozen=True)
class DataConfig(Section):
    path: ByContent[str | None] = None
    """The data: a folder, a CIFAR archive, or a `.npz` or `.npy` file."""
    builtin: ByContent[str | None] = None
    """Used when there is no path: `demo`, or a download: `imagenette`, `cifar10`, `cifar100`."""
    labels: ByContent[str | None] = None
    """A label file, for images that are not in class folders."""
    file_column: ByContent[str | None] = None
    """The label file's column of file names: its title, or its number from 1."""
    label_column: ByContent[str | None] = None
    """The label file's column of labels: its title, or its number from 1."""
    first_label: ByContent[int] = 0
    """The number of the first class, where classes are numbers: 0 or 1."""
    class_map: ByContent[str | None] = None
    """For `eval`: a table of two columns, a class of the data and the model's output for it."""
    class_order: ByContent[str | None] = None
    """For `eval`: the order of the model's outputs, as `imagenet`, `numeric` or `text`."""
    size: int | None = None
    """The side of the images. In `train`, 224 or that of small images; in `eval`, the model's."""
    batch_size: TrainingOnly[int | None] = None
    """Images in a batch, over all processes. By default 512 in `train`; 64 a process in `eval`."""
    workers: NoEffect[int | None] = None
    """Loader workers for each process. By default, as many as its cores allow."""
    min_crop_area: TrainingOnly[float | None] = None
    """The smallest share of an image that a resized training crop covers. By default 0.08."""
    val_fraction: TrainingOnly[float] = 0.1
    """The share of each class that `train` holds out when the data has no validation split."""
    skip_damaged: NoEffect[bool] = False
    """Leave out and count the images that cannot be read. By default one stops the run."""
    seed: int = 0
    """Seeds the hold-out split and the evaluation subsets."""
    subsets: str = "proportional"
    """A limit keeps the classes' proportions, or with `balanced` takes as many of each class."""
    crop_pct: float | None = None
    """The share of the short side that the evaluation crop keeps. By default the model's own."""
    augmentation: TrainingOnly[str] = "auto"
    """`resized_crop` or `pad_crop`. `auto` is `pad_crop` for images that have the model's size."""
    padding: TrainingOnly[str] = "reflect"
    """What `pad_crop` puts round an image: `reflect` for its mirror image, or `black`."""
    flip: TrainingOnly[bool] = True
    """Mirror half of the training images. Turn it off for classes that a mirror changes."""
    train_split: ByContent[str | None] = None
    """The folder or split that holds the training images. `.` says that there are no splits."""
    val_split: ByContent[str | None] = None
    """The folder or split that holds the validation images."""
    bit_depth: int | None = None
    """How many bits of a 16-bit image hold its values. Needed if they use at most 14."""
    alpha: str | None = None
    """For transparent images: `drop` the alpha, lay them on `white` or `black`, or `only` alpha."""
    quantise: bool = False
    """Round float arrays and 16-bit images to 8 bits. By default they keep their precision."""

    def __post_init__(self, given: frozenset[str]) -> None:
        super().__post_init__(given)
        if self.builtin is not None:
            check_choice(
                "data.builtin", self.builtin, ("demo", "imagenette", "cifar10", "cifar100")
            )
        check_range("data.first_label", self.first_label, 0, 1)
        check_range("data.size", self.size, 8, 4096)
        check_range("data.batch_size", self.batch_size, 1, 1_000_000)
        check_range("data.workers", self.workers, 0, 256)
        check_range("data.min_crop_area", self.min_crop_area, 0.001, 1)
        check_range("data.val_fraction", self.val_fraction, 0.001, 0.9)
        check_range("data.seed", self.seed, 0, 2**32 - 1)
        check_range("data.crop_pct", self.crop_pct, 0.1, 1)
        check_choice("data.augmentation", self.augmentation, ("auto", "resized_crop", "pad_crop"))
        check_range("data.bit_depth", self.bit_depth, 8, 16)
        check_choice("data.subsets", self.subsets, ("proportional", "balanced"))
        check_choice("data.padding", self.padding, ("reflect", "black"))
        if self.alpha is not None:
            check_choice("data.alpha", self.alpha, ("drop", "white", "black", "only"))
        if self.class_order is not None:
            check_choice("data.class_order", self.class_order, ("imagenet", "numeric", "text"))

    def with_defaults(self, settings: Mapping[str, Any]) -> Self:
        """With these settings in the place of those that the user has not set."""
        unset = [key for key in settings if not self.is_set(key)]
        return replace(self, **{key: settings[key] for key in unset})

    @property
    def is_demo(self) -> bool:
        return self.path is None and self.builtin == "demo"

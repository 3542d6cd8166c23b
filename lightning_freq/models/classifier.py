"""A backbone with its normalisation: pixels in, logits out, and no filter inside."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from lightning_freq.attacks.forward import evaluating
from lightning_freq.errors import InputError, ask, first_line
from lightning_freq.spectral import IMAGENET_MEAN

RECIPE_SIZE, RECIPE_CROP_PCT = 224, 224 / 232


@dataclass(frozen=True)
class Normalisation:
    """The network takes (pixels − mean) / std. Each has one value, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def undo(self, images: Tensor) -> Tensor:
        """From normalised N×C×H×W images back to pixels."""
        self.check_channels(images.shape[1])
        mean, std = (images.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return images * std + mean

    def check_channels(self, channels: int) -> None:
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise InputError(
                f"mean has {len(self.mean)} values and std {len(self.std)}, but the images have "
                f"{channels} channels. Give one value, or one for each channel."
            )


NO_NORMALISATION = Normalisation((0.0,), (1.0,))
IMAGENET = Normalisation(IMAGENET_MEAN, (0.229, 0.224, 0.225))
TO_LEVELS = Normalisation((0.0,), (1 / 255,))
"""For a network that takes values from 0 to 255."""


def per_channel(name: str, values: Any) -> list[float] | None:
    """A number, a sequence, an array or a tensor as a list."""
    if values is None:
        return None
    try:
        array = np.asarray(values.tolist() if isinstance(values, Tensor) else values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}={values!r}: expected a number, or one per channel.") from error
    return list(array.ravel().tolist())


def ask_for_normalisation(name: str, published: Normalisation | None = None) -> InputError:
    choices = {
        "model.normalisation=none": "it takes pixels in [0, 1], or normalises them itself",
        "model.normalisation=imagenet": "it takes them normalised with ImageNet's mean and std",
    }
    if published is not None:
        choices["model.normalisation=published"] = (
            f"as the architecture's published weights, with mean {published.mean} and std "
            f"{published.std}"
        )
    choices["model.mean=… model.std=…"] = "the values of its training, on the scale of [0, 1]"
    return ask(
        f'nothing records how the input of model "{name}" is normalised, and that decides its '
        "accuracy.",
        choices,
    )


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to rebuild a classifier and to prepare its input."""

    name: str
    outputs: int
    classes: tuple[str, ...] | None
    """The name of each output, where the weights come with names."""
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float
    interpolation: str
    squash: bool = False
    band: str = "full"
    """The band it was trained on."""
    grey: bool = False
    """The backbone takes one channel, so it is given the luma of a colour image."""
    args: dict[str, Any] = field(default_factory=dict, hash=False)
    """Keyword arguments for whatever builds the backbone."""
    code: str | None = None
    """A digest of the user's code that built the backbone."""
    reading: dict[str, Any] = field(default_factory=dict, hash=False)
    """The `data.*` settings with which its training read and split the images."""
    held_out: str | None = None
    """The fingerprint of the images that its training held out, if it drew a split."""
    fill: tuple[float, ...] | None = None
    """The grey that a high-passed image sits on, where it was chosen."""
    bgr: bool = False
    """The backbone takes its channels in reverse order, after the normalisation."""

    @property
    def normalisation(self) -> Normalisation:
        return Normalisation(self.mean, self.std)

    def with_input(
        self, normalisation: Normalisation, fill: Sequence[float] | None = None
    ) -> "ModelSpec":
        """The same model behind another normalisation, and with another fill if one is given."""
        chosen = tuple(fill) if fill else self.fill
        return replace(self, mean=normalisation.mean, std=normalisation.std, fill=chosen)

    def fill_for(self, channels: int = 3) -> tuple[float, ...]:
        """The chosen fill, or else the mean. Without a normalisation it is grey, and not black."""
        if self.grey:
            channels = 1
        usual = IMAGENET_MEAN if channels == 3 else (0.5,)
        fill = self.fill or (self.mean if any(self.mean) else usual)
        return fill[:1] if channels == 1 else fill


class Classifier(nn.Module):
    """Takes N×C×H×W pixels in [0, 1], or filtered ones, which may leave that range.

    The backbone is left as it is, and gets its input in its own precision and layout.
    """

    mean: Tensor
    std: Tensor
    source: Path | None = None
    """The checkpoint or weight file that it was loaded from. No checkpoint stores this."""
    trained_on_imagenet: bool = False
    """Whether it holds published weights that have seen ImageNet's training images."""

    def __init__(
        self, backbone: nn.Module, spec: ModelSpec, device: torch.device | None = None
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.spec = spec
        kernels = [weight for weight in backbone.parameters() if weight.ndim == 4]
        self.channels_last = any(not each.is_contiguous() for each in kernels) and all(
            each.is_contiguous(memory_format=torch.channels_last) for each in kernels
        )
        for name, values in (("mean", spec.mean), ("std", spec.std)):
            # One value serves any number of channels, and leaves a grey image grey.
            values = values[:1] if len(set(values)) == 1 else values
            column = torch.tensor(values, dtype=torch.float32, device=device or device_of(backbone))
            self.register_buffer(name, column[:, None, None], persistent=False)

    @classmethod
    def wrap(
        cls,
        module: nn.Module,
        normalisation: Normalisation,
        device: torch.device | None = None,
        **known: Any,
    ) -> Self:
        """A user's module behind its normalisation. `known` holds further fields of its spec."""
        name, mean, std = type(module).__name__, normalisation.mean, normalisation.std
        spec = ModelSpec(name, 0, None, RECIPE_SIZE, mean, std, RECIPE_CROP_PCT, "bilinear")
        return cls(module, replace(spec, **known), device)

    def rebuilt(self, backbone: nn.Module, spec: ModelSpec) -> Self:
        """A classifier for a copy of the backbone, which still knows where the weights are from."""
        other = type(self)(backbone, spec)
        other.source, other.trained_on_imagenet = self.source, self.trained_on_imagenet
        return other

    def to_channels_last(self) -> Self:
        """Make convolutions faster. It changes the backbone, and breaks one that uses `view`."""
        self.channels_last = True
        return self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = (pixels - self.mean).div_(self.std)
        if self.spec.grey:
            inputs = with_channels(inputs, 1)
        if self.spec.bgr:
            inputs = inputs.flip(1)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        dtype = weight_dtype(self.backbone) or inputs.dtype
        logits = _logits(self.backbone(inputs.to(dtype).contiguous(memory_format=layout)), inputs)
        return logits if dtype == inputs.dtype else logits.to(inputs.dtype)


def weight_dtype(module: nn.Module) -> torch.dtype | None:
    tensors = chain(module.parameters(), module.buffers())
    return next((each.dtype for each in tensors if each.is_floating_point()), None)


def device_of(module: nn.Module) -> torch.device:
    tensors = chain(module.parameters(), module.buffers())
    return next((each.device for each in tensors), torch.device("cpu"))


def with_channels(pixels: Tensor, channels: int) -> Tensor:
    """Grey from colour, as 0.299 R + 0.587 G + 0.114 B, or colour from grey."""
    if (pixels.shape[1], channels) == (3, 1):
        red, green, blue = pixels.split(1, dim=1)
        # In this form a grey image stays exactly as it is.
        return green + 0.299 * (red - green) + 0.114 * (blue - green)
    return pixels.repeat(1, 3, 1, 1) if (pixels.shape[1], channels) == (1, 3) else pixels


def looks_grey(backbone: nn.Module) -> bool:
    """Whether the first convolution that it declares takes one channel."""
    return next((each.shape[1] == 1 for each in backbone.parameters() if each.ndim == 4), False)


def probe_images(classifier: Classifier, size: int, count: int = 2) -> Tensor:
    """The same random pixels each time, in the shape that the classifier takes."""
    channels = 1 if classifier.spec.grey else max(3, len(classifier.spec.mean))
    shape = (count, channels, size, size)
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(classifier.mean.device)


def count_outputs(classifier: Classifier, pixels: Tensor, described: str = "") -> int:
    """Count the outputs for these pixels, or refuse them under the name `described`."""
    name, described = classifier.spec.name, described or f"pixels of shape {tuple(pixels.shape)}"
    classifier.spec.normalisation.check_channels(3 if classifier.spec.grey else pixels.shape[1])
    try:
        with torch.no_grad(), evaluating(classifier):
            logits = classifier(pixels)
    except InputError:
        raise
    # A user's network may raise anything.
    except Exception as error:
        raise InputError(f'model "{name}" cannot take {described}: {first_line(error)}') from error
    if logits.ndim == 1 and len(logits) == len(pixels):
        return 1
    if logits.ndim != 2 or len(logits) != len(pixels):
        raise InputError(
            f'model "{name}" turns {len(pixels)} images of {described} into a tensor of shape '
            f"{tuple(logits.shape)}: expected a row of logits for each. Check the size."
        )
    return logits.shape[1]


def fit_to(classifier: Classifier, pixels: Tensor, described: str = "") -> int:
    """Try the classifier on the pixels, and record its outputs and greyness in its spec.

    Returns the number of channels that it takes: the images' own if that works, and otherwise
    three for grey images or one for coloured ones.
    """
    spec, own = classifier.spec, pixels.shape[1]
    options = [own, 4 - own] if own in (1, 3) else [own]
    if spec.grey:
        options = [1]
    elif own == 1 and len(spec.mean) == 3:
        options = [3, 1]
    errors = []
    for channels in options:
        classifier.spec = replace(spec, grey=channels == 1)
        try:
            outputs = count_outputs(classifier, with_channels(pixels, channels), described)
        except InputError as error:
            errors.append(error)
        else:
            classifier.spec = replace(classifier.spec, outputs=outputs)
            return channels
    classifier.spec = spec
    raise errors[-1] if looks_grey(classifier.backbone) and options[-1] == 1 else errors[0]


def fit_at_size(classifier: Classifier) -> int:
    """`fit_to` for images that we read ourselves, which have three channels and its size."""
    size = classifier.spec.size
    return fit_to(classifier, probe_images(classifier, size), f"data.size={size}")


def _logits(output: Any, inputs: Tensor) -> Tensor:
    logits = output.get("logits") if isinstance(output, Mapping) else output
    logits = getattr(logits, "logits", logits)
    if not isinstance(logits, Tensor):
        raise InputError(
            f"the network returns a {type(output).__name__} with nothing called logits in it. "
            "Wrap it in a module that returns only the N×classes tensor of logits."
        )
    # A final squeeze() also drops a batch of one, and a convolutional head may leave N×K×1×1.
    if logits.ndim == 1 and len(inputs) == 1:
        return logits[None]
    return logits.flatten(1) if logits.shape[2:] == (1, 1) else logits

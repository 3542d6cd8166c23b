"""What a source of models must give, and the checks of it. `registry.py` lists the sources."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lightning_freq.errors import InputError, first_line
from lightning_freq.models.classifier import (
    IMAGENET,
    NO_NORMALISATION,
    RECIPE_SIZE,
    Classifier,
    ModelSpec,
    Normalisation,
    fit_at_size,
)

Processor = Callable[[Image.Image], Tensor]
"""From an image to the C×H×W input of a backbone."""

_MAX_GREY_LEVELS = 1.0


@dataclass(frozen=True)
class Options:
    """How to build a backbone. None leaves a choice to the architecture."""

    outputs: int | None = None
    size: int | None = None
    grey: bool = False
    pretrained: bool = False
    args: Mapping[str, Any] = field(default_factory=dict)


class Loader(ABC):
    """Builds and describes the model that a name stands for."""

    knows_input = True
    """Whether the model comes with its size and normalisation."""
    trainable = True
    channels_last = True
    """Whether every such backbone can run in that layout."""

    def __init__(self, name: str) -> None:
        self.name = name

    @staticmethod
    @abstractmethod
    def takes(name: str) -> bool: ...

    @abstractmethod
    def build(self, options: Options) -> nn.Module:
        """A backbone from normalised images to logits. It may ignore options that it lacks."""

    def describe(self, backbone: nn.Module, size: int | None) -> ModelSpec:
        """By default the recipe's preprocessing, with outputs and channels from a trial pass."""
        size = size or RECIPE_SIZE
        plain = Classifier.wrap(backbone, NO_NORMALISATION, name=self.name, size=size)
        # Colour first, since a network may turn it to grey for itself.
        channels = fit_at_size(plain)
        spec = plain.spec.with_input(IMAGENET)
        return as_grey(spec) if channels == 1 else spec

    def processor(self, backbone: nn.Module) -> Processor | None:
        """The preprocessing that was published with the architecture, as its library runs it."""
        return None

    def published_normalisation(self, spec: ModelSpec) -> Normalisation | None:
        """The described normalisation, unless that is only a default."""
        return spec.normalisation if self.knows_input else None

    def check_arguments_for_file(self, args: Mapping[str, Any]) -> None:
        """Ask for any argument that changes the logits, and that a weight file cannot show."""
        return

    def digest(self) -> str | None:
        """A digest of the user's files that the name stands for. It runs none of them."""
        return None

    def short_name(self) -> str:
        """The name for checkpoints and reports, without the folders of this machine."""
        return self.name

    def identity(self) -> str:
        """The name, without what changes when a file is moved."""
        return self.name

    def with_odd_head(self, options: Options) -> nn.Module:
        """A backbone with `ODD_OUTPUTS` outputs, to be used only for its keys and shapes."""
        try:
            return self.build(replace(options, outputs=ODD_OUTPUTS))
        except InputError:  # A user's factory may take only certain numbers of classes.
            return self.build(options)

    def with_new_head(self, backbone: nn.Module, options: Options) -> nn.Module:
        """The backbone's weights under an untrained head of `options.outputs`."""
        options = replace(options, pretrained=False)
        new, other = self.build(options), self.with_odd_head(options)
        head = other_shapes(other.state_dict(), new.state_dict())
        body = {key: value for key, value in backbone.state_dict().items() if key not in head}
        if misfits := other_shapes(new.state_dict(), body):
            raise InputError(
                f'model "{self.name}" cannot keep its weights at data.size={options.size}: '
                f'"{misfits[0]}" changes shape. Use the size that it was trained at.'
            )
        new.load_state_dict(new.state_dict() | body)
        return new

    def resized(self, backbone: nn.Module, options: Options) -> nn.Module:
        """The backbone for `options.size`, if its weights can be adapted to that."""
        return backbone

    def classifier(self, backbone: nn.Module, spec: ModelSpec) -> Classifier:
        classifier = Classifier(backbone, spec)
        return classifier.to_channels_last() if self.channels_last else classifier

    def spec(self, backbone: nn.Module, options: Options, as_published: bool = False) -> ModelSpec:
        """The description, with all that it takes to build this backbone again.

        With `as_published`, the description must agree with the architecture's own processor.
        """
        spec = self.describe(backbone, options.size)
        if as_published and (processor := self.processor(backbone)):
            check_preprocessing(spec, processor)
        if spec.outputs == 1:
            raise InputError(
                f'model "{self.name}" has one output, and two classes need two logits. For a '
                "binary head's logit z, wrap the network to return the pair (0, z), and give it "
                "as model.name=FILE.py:FACTORY."
            )
        spec = as_grey(spec) if options.grey else spec
        args = {**spec.args, **options.args}
        return replace(spec, name=self.short_name(), args=args, code=self.digest())


ODD_OUTPUTS = 1013
"""No layer has this width by chance, so a backbone built with it shows where its head is."""


def as_grey(spec: ModelSpec) -> ModelSpec:
    mean, std = (round(sum(values) / len(values), 6) for values in (spec.mean, spec.std))
    return replace(spec, grey=True, mean=(mean,) * 3, std=(std,) * 3)


def other_shapes(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> list[str]:
    """The keys that both have, with different shapes."""
    return [
        key
        for key, value in expected.items()
        if isinstance(value, Tensor)
        and not nn.parameter.is_lazy(value)
        and key in found
        and value.shape != found[key].shape
    ]


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn whatever a hub, a file format or an architecture raises into an InputError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f'model "{name}" could not be loaded: {first_line(error)}') from error


def check_preprocessing(spec: ModelSpec, processor: Processor) -> None:
    """Refuse a model whose processor does more than the spec's resize, crop and normalisation."""
    # Coloured noise that is twice as wide as high shows each of scale, aspect, colour and filter.
    noise = np.random.default_rng(0).integers(0, 256, (300, 600, 3), dtype=np.uint8)
    probe = Image.fromarray(noise)
    inputs = processor(probe)
    if spec.bgr:
        inputs = inputs.flip(0)
    theirs = 255 * spec.normalisation.undo(inputs[None].float())[0]
    differences = [
        float((ours - theirs).abs().mean())
        for ours in _centre_crops(probe, spec, theirs.shape[-1])
        if ours.shape == theirs.shape
    ]
    if min(differences, default=math.inf) > _MAX_GREY_LEVELS:
        raise InputError(
            f'model "{spec.name}" has preprocessing that is not a resize, a square centre crop and '
            "a normalisation, so it would be measured on other input than it was made for. In "
            "Python, prepare the images with its own processor, and give them to analyze with the "
            "network."
        )


def _centre_crops(probe: Image.Image, spec: ModelSpec, size: int) -> list[Tensor]:
    """Where a margin is odd, libraries differ in the side that gets the spare pixel."""
    height = math.floor(size / spec.crop_pct + 1e-9)
    width = height if spec.squash else 2 * height
    resized = probe.resize((width, height), Image.Resampling[spec.interpolation.upper()])
    pixels = torch.from_numpy(np.array(resized)).permute(2, 0, 1)
    tops, lefts = ({(side - size) // 2, (side - size + 1) // 2} for side in (height, width))
    return [pixels[:, top : top + size, left : left + size] for top, left in product(tops, lefts)]

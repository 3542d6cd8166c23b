"""`sprintnet_WIDTH` and `sprintnet_patch4_WIDTH`: shallow networks for runs of a few epochs.

What makes them quick to learn is known from David Page's ResNet-9 and Keller Jordan's airbench:
few and wide 3×3 convolutions, max pooling in place of strides, a smooth activation, and a head
that takes each channel's maximum and scales its logits down.
"""

import re

from torch import Tensor, nn

from lightning_freq.errors import InputError, check_range
from lightning_freq.models.providers.base import Loader, Options, loading

_NAME = re.compile(r"sprintnet(?:_patch([248]))?_(\d{1,4})")
_LOGIT_SCALE = 1 / 8


class SprintNet(nn.Module):
    """The stem divides the size by `patch`. Three stages then halve it and double the width."""

    def __init__(self, patch: int, width: int, outputs: int, channels: int = 3) -> None:
        super().__init__()
        widths = [width // 2, width, 2 * width, 4 * width]
        self.stem = nn.Sequential(_convolution(channels, widths[0], patch), *_finish(widths[0]))
        self.stages = nn.Sequential(*map(_Stage, widths, widths[1:]))
        self.head = nn.Linear(widths[-1], outputs)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.stages(self.stem(images)).amax((2, 3))) * _LOGIT_SCALE


class _Stage(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        # Pooling comes first, which spares BatchNorm and the activation three quarters of the work.
        pool = nn.MaxPool2d(2, ceil_mode=True)
        self.widen = nn.Sequential(_convolution(before, after), pool, *_finish(after))
        self.refine = nn.Sequential(_convolution(after, after), *_finish(after))

    def forward(self, features: Tensor) -> Tensor:
        features = self.widen(features)
        return features + self.refine(features)


def _convolution(before: int, after: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(before, after, stride + 2, stride, padding=1, bias=False)


def _finish(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.SiLU()]


class SprintNets(Loader):
    knows_input = False

    @staticmethod
    def takes(name: str) -> bool:
        return name.startswith("sprintnet")

    def build(self, options: Options) -> nn.Module:
        if not (match := _NAME.fullmatch(self.name)):
            raise InputError(
                f'model "{self.name}": expected a width, as in sprintnet_48, or a patch of 2, 4 '
                "or 8 and a width, as in sprintnet_patch4_48."
            )
        if options.pretrained:
            raise InputError(f'model "{self.name}" has no pretrained weights. Train it first.')
        patch, width = map(int, match.groups("1"))
        check_range(f'model "{self.name}": width', width, 2, 512)
        with loading(self.name):
            channels = 1 if options.grey else 3
            return SprintNet(patch, width, options.outputs or 1000, channels, **options.args)

import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from lightning_freq.errors import InputError, check_range


@dataclass(frozen=True)
class ModelConfig:
    name: str | None = None
    """A timm name, `mobilenetv1_NNN`, `sprintnet_WIDTH`, `sprintnet_patch4_WIDTH`,
    `torchvision:NAME`, `transformers:NAME_OR_FOLDER`, your own `FILE.py:FACTORY`, or in `eval`
    `exported:FILE`. By default `mobilenetv1_100` in `train`."""
    checkpoint: str | None = None
    """A run folder, a checkpoint, or a weights file for the architecture `model.name`.
    `train` starts from these weights."""
    pretrained: bool = False
    """Start `train` from the published weights of `model.name`. `eval` always uses them."""
    mean: list[float] | None = None
    """The normalisation mean of each channel, or one for all. By default the model's published
    one, or else ImageNet's."""
    std: list[float] | None = None
    """The normalisation deviation of each channel, or one for all."""
    weights: str | None = None
    """Which weights to take where `model.checkpoint` holds several, by their key in the file,
    such as `state_dict`. By default the averaged ones."""
    args: dict[str, Any] = field(default_factory=dict)
    """A keyword argument for your factory, or for timm's or torchvision's."""

    def __post_init__(self) -> None:
        for key, values, low in (("model.mean", self.mean, 0), ("model.std", self.std, 0.001)):
            if values is not None and len(values) not in (1, 3):
                raise InputError(
                    f"{key}={values}: expected three values, for red, green and blue, or one."
                )
            for value in values or ():
                check_range(key, value, low, 1)

    def normalisation(self) -> dict[str, Any]:
        """The fields of a model's spec that these settings replace."""
        given = {"mean": self.mean, "std": self.std}
        return {
            name: tuple(values) * (3 // len(values)) for name, values in given.items() if values
        }


class UntrustedModelName(str):
    """The name of some code, as a checkpoint or a run's files give it. No loader takes it."""


def is_code(name: str) -> bool:
    """Whether loading this model runs what is in a file."""
    return bool(re.fullmatch(r"(?s).+\.py:.*|exported:.*", name))


def as_untrusted(name: str) -> str:
    return UntrustedModelName(name) if is_code(name) else name


def check_named_by_user(name: str | None) -> None:
    if isinstance(name, UntrustedModelName):
        setting = shlex.quote(f"model.name={name}")
        raise InputError(
            f"this run's model is the code {name!r}, and code is not run on the word of a "
            f"checkpoint or a run's files. If you trust it, add {setting} to the command, with "
            "the path to your copy. In Python, pass that name in the call."
        )

from dataclasses import dataclass, field

from lightning_freq.attacks import METHODS
from lightning_freq.attacks.loop import EPS_HINT
from lightning_freq.errors import InputError, check_choice, check_range
from lightning_freq.spectral import parse_bands

PLACEMENTS = ("filter_first", "filter_last", "adaptive")
MAX_IMAGES = 1_000_000_000


def _as_lists(config: object, *names: str) -> None:
    """From Python, one value may stand for a list of one."""
    for name in names:
        value = getattr(config, name)
        if value is not None:
            values = list(value) if isinstance(value, list | tuple) else [value]
            object.__setattr__(config, name, list(dict.fromkeys(values)))


@dataclass(frozen=True)
class EvalConfig:
    bands: list[str] | None = None
    """Input bands, and ranges such as `lp10:110:20`. In `train` the default is `full`, `lp` and
    `hp` at 10, 30 and 65, and `bp0:120:15`. In `eval` it is the model's training band."""
    limit: int | None = None
    """Use a seeded, class-balanced subset of this many images. By default all."""
    sweep_limit: int = 2000
    """During training, the images seen through each band other than the training band."""
    gradient_limit: int = 64
    """The images whose input gradient's radial spectrum is recorded. 0 turns it off."""
    heatmap_stride: int = 0
    """Draw a Fourier heat map on a grid with this spacing, in cycles per image. 0 turns it off."""
    heatmap_norm: float = 8.0
    """The L2 norm of the heat map's sinusoid in each channel, on the pixel scale of [0, 1]."""
    heatmap_limit: int = 256
    """The images that each of the heat map's frequencies is tried on."""

    def __post_init__(self) -> None:
        _as_lists(self, "bands")
        for name in self.bands or ():
            parse_bands(name)
        check_range("eval.limit", self.limit, 1, MAX_IMAGES)
        check_range("eval.sweep_limit", self.sweep_limit, 1, MAX_IMAGES)
        check_range("eval.gradient_limit", self.gradient_limit, 0, MAX_IMAGES)
        check_range("eval.heatmap_stride", self.heatmap_stride, 0, 2048)
        check_range("eval.heatmap_norm", self.heatmap_norm, 0, 4096)
        check_range("eval.heatmap_limit", self.heatmap_limit, 1, MAX_IMAGES)


@dataclass(frozen=True)
class AttackConfig:
    method: list[str] | None = None
    """One or more of `fpgd`, `fpgd_l`, `strict` and `apgd`, or `none`. By default `fpgd` in
    `train` and `none` in `eval`."""
    bands: list[str] = field(default_factory=lambda: ["in", "out"])
    """Attack bands: names, ranges, `in` for the training band and `out` for its complement."""
    eps: list[float] = field(default_factory=lambda: [1 / 255])
    """One or more L∞ budgets, on the pixel scale of [0, 1]: `2/255`."""
    steps: int = 10
    """The number of gradient steps, T."""
    step_size: float | None = None
    """By default ε/T. For `strict` and `apgd` it is the first step, which then shrinks."""
    random_start: bool = False
    """Start from in-band noise."""
    placement: list[str] = field(default_factory=lambda: ["filter_first"])
    """One or more of `filter_first`, `filter_last` and `adaptive`."""
    limit: int | None = None
    """The images to attack. By default 500 in `train`, and all in `eval`."""
    round_8bit: bool = False
    """Also measure accuracy after rounding the attacked image to 8 bits."""
    noise_control: bool = False
    """Also measure accuracy under random in-band noise of the attack's energy."""

    def __post_init__(self) -> None:
        _as_lists(self, "method", "bands", "eps", "placement")
        for key in ("method", "bands", "eps", "placement"):
            if getattr(self, key) == []:
                raise InputError(f"attack.{key} is empty. For no attack, set attack.method=none.")
        for method in self.method or ():
            check_choice("attack.method", method, (*METHODS, "none"))
        for placement in self.placement:
            check_choice("attack.placement", placement, PLACEMENTS)
        for name in self.bands:
            if str(name).lower() not in ("in", "out"):
                parse_bands(name)
        for eps in self.eps:
            check_range("attack.eps", eps, 0, 0.5, EPS_HINT)
        check_range("attack.steps", self.steps, 1, 10_000)
        check_range("attack.step_size", self.step_size, 0, 1, EPS_HINT)
        check_range("attack.limit", self.limit, 1, MAX_IMAGES)

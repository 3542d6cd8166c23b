"""The `eval.*` and `attack.*` settings, and the attacks that they ask for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from lightning_freq.attacks import (
    BLACK_BOX_METHODS,
    METHODS,
    ROLES,
    Attack,
    MinNormAttack,
    ThoroughAttack,
    make_attack,
)
from lightning_freq.attacks.base import MAX_QUERIES, MAX_STEPS
from lightning_freq.attacks.black_box import DEFAULT_QUERIES
from lightning_freq.attacks.losses import TARGET_RULES, loss_name
from lightning_freq.attacks.norms import NORMS, norm_name
from lightning_freq.errors import MAX_IMAGES, InputError, check_choice, check_range
from lightning_freq.evaluation.perturbations import PerturbationText
from lightning_freq.evaluation.perturbations.attack import (
    Attacked,
    MatchedNoise,
    Rounded,
    as_perturbation,
)
from lightning_freq.parsing import Section, as_list
from lightning_freq.spectral import FULL, Band, parse_bands, without_files
from lightning_freq.spectral.masks import RandomMask

PLACEMENTS = ("filter_first", "filter_last", "adaptive")
THROUGH = "through"
_CASCADES = (ThoroughAttack.method, MinNormAttack.method)
_STEPWISE = ("steps", "step_size", "random_start", "loss", "target")


@dataclass(frozen=True)
class AttackConfig(Section):
    method: list[str] | None = None
    """One or more of `fpgd`, `fpgd_l`, `strict`, `apgd`, the black-box `zoo` and `square`,
    `thorough`, and `min_norm` for distances, or `none`. By default `fpgd` in `train`. In `eval`,
    another attack setting asks for `thorough`, or for `fpgd` if only stepwise methods have it.
    Otherwise there is no attack."""
    bands: list[str] = field(default_factory=lambda: ["in", "out"])
    """Attack bands: names, ranges, `in` for the training band and `out` for its complement.
    `through` is every frequency, attacked through the training band's filter. `eval` and
    `analyze` add it by default for a model that was trained on a band."""
    eps: list[float] = field(default_factory=lambda: [1 / 255])
    """One or more budgets in `attack.norm`, on the pixel scale of [0, 1]: `2/255`.
    `min_norm` needs none."""
    steps: int = 10
    """The number of gradient steps, T. `thorough` sets its own."""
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
    norm: str = "linf"
    """The norm of the budget: `linf` or `l2`."""
    loss: list[str] | None = None
    """One or more of `ce` (cross-entropy), `margin` and `dlr`. By default `ce`, and `margin` for
    the black-box methods. `thorough` sets its own."""
    target: str | None = None
    """Aim for the `likeliest`, the `least_likely` or a `random` wrong class. By default any wrong
    class will do."""
    queries: int = DEFAULT_QUERIES
    """The most forward passes that `zoo` and `square` spend on an image."""
    save: bool = False
    """Keep the attacked images under `attacked/` in the run's folder, as float32 with their ids."""

    def __post_init__(self, given: frozenset[str]) -> None:
        super().__post_init__(given)
        _as_lists(self, "method", "bands", "eps", "placement", "loss")
        for key in ("method", "bands", "eps", "placement"):
            if getattr(self, key) == []:
                raise InputError(f"attack.{key} is empty. For no attack, set attack.method=none.")
        for method in self.method or ():
            check_choice(
                "attack.method", method, (*METHODS, *BLACK_BOX_METHODS, *_CASCADES, "none")
            )
        for placement in self.placement:
            check_choice("attack.placement", placement, PLACEMENTS)
        for name in self.bands:
            if str(name).lower() not in (*ROLES, THROUGH):
                parse_bands(name)
        losses = [loss_name("attack.loss", loss) for loss in self.loss or ()]
        object.__setattr__(self, "loss", list(dict.fromkeys(losses)) or None)
        object.__setattr__(self, "norm", norm_name("attack.norm", self.norm))
        if self.target is not None:
            check_choice("attack.target", str(self.target), TARGET_RULES)
        if self.method and set(self.method) <= set(_CASCADES) and (self.loss or self.target):
            raise InputError(
                f"attack.{'loss' if self.loss else 'target'} has no effect on "
                f"attack.method={self.method[0]}, which chooses its own losses and classes. Leave "
                "it out, or use a method such as apgd."
            )
        for eps in self.eps:
            NORMS[self.norm].check("attack.", eps, self.step_size)
        check_range("attack.steps", self.steps, 1, MAX_STEPS)
        check_range("attack.queries", self.queries, 1, MAX_QUERIES)
        check_range("attack.limit", self.limit, 1, MAX_IMAGES)

    def with_method(self, *, asked: bool = False) -> "AttackConfig":
        """For `eval` and `analyze`, where any attack setting asks for an attack.

        With no method named that is `thorough`, unless a setting needs a method with steps.
        """
        asked = asked or bool(self.keys_given and not self.is_set("method"))
        if self.method is not None or not asked:
            return self
        is_stepwise = any(map(self.is_set, _STEPWISE))
        return replace(self, method=["fpgd" if is_stepwise else ThoroughAttack.method])

    def with_default_bands(self, training_band: Band | str) -> "AttackConfig":
        """For `eval` and `analyze`: a model behind a filter is also attacked before the filter."""
        is_chosen = self.is_set("bands") or self.is_set("placement")
        if is_chosen or self.method in (None, ["none"]) or Band.parse(training_band) == FULL:
            return self
        return replace(self, bands=[*ROLES, THROUGH])

    def attacks(self, methods: Sequence[str], bands: Sequence[Band], seed: int) -> list[Attack]:
        """Each method on each attack band, at each budget and with each loss."""
        losses: Sequence[str | None] = self.loss or [None]
        attacks = (
            make_attack(
                method,
                band,
                eps,
                steps=self.steps,
                step_size=self.step_size,
                random_start=self.random_start,
                queries=self.queries,
                seed=seed,
                norm=self.norm,
                loss=loss,
                target=self.target,
            )
            for method, band, eps, loss in product(methods, bands, sorted(self.eps), losses)
            # Square knows only the full band. Asked for other bands alone, it says so.
            if method != "square" or band == FULL or FULL not in bands
        )
        found = list(dict.fromkeys(attacks))
        # Bands differ in their number of bins, so a random mask of as many stands beside each.
        controls = [
            MinNormAttack(RandomMask(one.band, seed % 10**9), self.norm, seed)
            for one in found
            if isinstance(one, MinNormAttack)
            and not (one.band == FULL or isinstance(one.band, RandomMask))
        ]
        return list(dict.fromkeys([*found, *controls]))

    def measured_of(self, attack: Attack) -> list[Attacked]:
        """The attack itself, and then the controls that are asked for. Distances have none."""
        measured = [as_perturbation(attack)]
        if self.round_8bit and not isinstance(attack, MinNormAttack):
            measured.append(Rounded(attack))
        if self.noise_control and not isinstance(attack, MinNormAttack):
            measured.append(MatchedNoise(attack))
        return measured


@dataclass(frozen=True)
class EvalConfig:
    bands: list[str] | None = None
    """Input bands, and ranges such as `lp10:110:20`. In `train` the default is `full`, `lp` and
    `hp` at 10, 30 and 65, and `bp0:120:15`, with radii scaled for images under 128 or over 320
    pixels. In `eval` it is the model's training band."""
    limit: int | None = None
    """Use a seeded subset of this many images, in the classes' proportions. By default all."""
    training_images: str = "drop"
    """What becomes of images that the model is known to have been trained on: `drop` leaves them
    out and counts them, and `keep` measures them with the others. `by_split` keeps to the images
    that a training held out, and looks for no copies."""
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
    perturbations: list[str] | None = None
    """Further perturbations to measure under, such as `noise:bp7-14:0.04` or `hybrid:30`. In
    `eval` each is crossed with every input band. In `train` it sees `sweep_limit` images through
    the training band. From Python, `Perturbation` objects may stand among the texts."""
    corruptions: list[str] | None = None
    """Common corruptions to measure under, at five severities: the folder of a stored set such as
    CIFAR-10-C or ImageNet-C, or names such as `fog` to compute, or `all`. Names after a folder
    choose among its corruptions. In `train` they see `sweep_limit` images."""
    layers: list[str] | None = None
    """Modules of the network to look into, by name, or `auto` for its stages. Each gets the
    spectrum of its features, and their change when one of `bands` is taken from the input."""
    layers_limit: int = 128
    """The images that `layers` are measured on."""

    def __post_init__(self) -> None:
        if isinstance(self.layers, str):
            object.__setattr__(self, "layers", as_list(self.layers))
        _as_lists(self, "bands", "layers")
        check_range("eval.layers_limit", self.layers_limit, 1, MAX_IMAGES)
        if (asked := self.corruptions) is not None:
            items = asked if isinstance(asked, list | tuple) else as_list(os.fspath(asked))
            object.__setattr__(self, "corruptions", list(map(os.fspath, items)) or None)
        for name in self.bands or ():
            parse_bands(name)
        if (given := self.perturbations) is not None:
            listed = given if isinstance(given, list | tuple) else [given]
            texts = dict.fromkeys(map(PerturbationText.of, listed))
            object.__setattr__(self, "perturbations", list(texts))
        check_choice("eval.training_images", self.training_images, ("drop", "keep", "by_split"))
        check_range("eval.limit", self.limit, 1, MAX_IMAGES)
        check_range("eval.sweep_limit", self.sweep_limit, 1, MAX_IMAGES)
        check_range("eval.gradient_limit", self.gradient_limit, 0, MAX_IMAGES)
        check_range("eval.heatmap_stride", self.heatmap_stride, 0, 2048)
        check_range("eval.heatmap_norm", self.heatmap_norm, 0, 4096)
        check_range("eval.heatmap_limit", self.heatmap_limit, 1, MAX_IMAGES)


def _as_lists(config: object, *names: str) -> None:
    """From Python, one value may stand for a list of one."""
    for name in names:
        value = getattr(config, name)
        if value is not None:
            values = list(value) if isinstance(value, list | tuple) else [value]
            values = list(map(without_files, values)) if name == "bands" else values
            object.__setattr__(config, name, list(dict.fromkeys(values)))

"""The `attack.*` settings, and the attacks that they ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from lightning_freq.attacks import BLACK_BOX_METHODS, METHODS, Attack, ThoroughAttack
from lightning_freq.attacks.base import MAX_QUERIES, MAX_STEPS
from lightning_freq.attacks.black_box import DEFAULT_QUERIES
from lightning_freq.attacks.losses import TARGET_RULES, loss_name
from lightning_freq.attacks.norms import NORMS, norm_name
from lightning_freq.errors import InputError, check_choice, check_range
from lightning_freq.evaluation.perturbations.attack import Attacked, MatchedNoise, Rounded
from lightning_freq.evaluation.settings import MAX_IMAGES, as_lists
from lightning_freq.spectral import FULL, Band, parse_bands

PLACEMENTS = ("filter_first", "filter_last", "adaptive")


@dataclass(frozen=True)
class AttackConfig:
    method: list[str] | None = None
    """One or more of `fpgd`, `fpgd_l`, `strict`, `apgd`, the black-box `zoo` and `square`, and
    `thorough`, or `none`. By default `fpgd` in `train` and `none` in `eval`."""
    bands: list[str] = field(default_factory=lambda: ["in", "out"])
    """Attack bands: names, ranges, `in` for the training band and `out` for its complement."""
    eps: list[float] = field(default_factory=lambda: [1 / 255])
    """One or more budgets in `attack.norm`, on the pixel scale of [0, 1]: `2/255`."""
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

    def __post_init__(self) -> None:
        as_lists(self, "method", "bands", "eps", "placement", "loss")
        for key in ("method", "bands", "eps", "placement"):
            if getattr(self, key) == []:
                raise InputError(f"attack.{key} is empty. For no attack, set attack.method=none.")
        for method in self.method or ():
            known = (*METHODS, *BLACK_BOX_METHODS, ThoroughAttack.method, "none")
            check_choice("attack.method", method, known)
        for placement in self.placement:
            check_choice("attack.placement", placement, PLACEMENTS)
        for name in self.bands:
            if str(name).lower() not in ("in", "out"):
                parse_bands(name)
        losses = [loss_name("attack.loss", loss) for loss in self.loss or ()]
        object.__setattr__(self, "loss", list(dict.fromkeys(losses)) or None)
        object.__setattr__(self, "norm", norm_name("attack.norm", self.norm))
        if self.target is not None:
            check_choice("attack.target", str(self.target), TARGET_RULES)
        if self.method == [ThoroughAttack.method] and (self.loss or self.target):
            raise InputError(
                f"attack.{'loss' if self.loss else 'target'} has no effect on "
                "attack.method=thorough, which chooses its own losses and classes. Leave it out, "
                "or use a method such as apgd."
            )
        for eps in self.eps:
            NORMS[self.norm].check("attack.", eps, self.step_size)
        check_range("attack.steps", self.steps, 1, MAX_STEPS)
        check_range("attack.queries", self.queries, 1, MAX_QUERIES)
        check_range("attack.limit", self.limit, 1, MAX_IMAGES)

    def attacks(self, methods: Sequence[str], bands: Sequence[Band], seed: int) -> list[Attack]:
        """Each method on each attack band, at each budget and with each loss."""
        losses: Sequence[str | None] = self.loss or [None]
        attacks = (
            self._attack(method, band, eps, loss, seed)
            for method, band, eps, loss in product(methods, bands, self.eps, losses)
            # Square knows only the full band. Asked for other bands alone, it says so.
            if method != "square" or band == FULL or FULL not in bands
        )
        return list(dict.fromkeys(attacks))

    def _attack(self, method: str, band: Band, eps: float, loss: str | None, seed: int) -> Attack:
        if method == ThoroughAttack.method:
            return ThoroughAttack(band, eps, self.norm, seed)
        goal: dict[str, Any] = {"norm": self.norm, "loss": loss, "target": self.target}
        if method in BLACK_BOX_METHODS:
            return BLACK_BOX_METHODS[method](band, eps, self.queries, seed, **goal)
        return METHODS[method](
            band, eps, self.steps, self.step_size, self.random_start, seed, **goal
        )

    def controls(self) -> list[type[Attacked]]:
        """What is measured of each attack: itself, and then the controls that are asked for."""
        return [Attacked, *[Rounded] * self.round_8bit, *[MatchedNoise] * self.noise_control]

"""Attacks on a band. They take N×C×H×W pixels in [0, 1] and any pixels-to-logits module."""

from typing import Any

from lightning_freq.attacks.base import Attack
from lightning_freq.attacks.black_box import DEFAULT_QUERIES, BlackBoxAttack, FourierZOO, Square
from lightning_freq.attacks.checks import Audit
from lightning_freq.attacks.min_norm import MinNormAttack
from lightning_freq.attacks.pgd import APGD, FPGD, FPGDL, StrictPGD
from lightning_freq.attacks.state import AttackResult
from lightning_freq.attacks.thorough import ThoroughAttack
from lightning_freq.spectral import Band

__all__ = [
    "APGD",
    "BLACK_BOX_METHODS",
    "FPGD",
    "FPGDL",
    "METHODS",
    "ROLES",
    "Attack",
    "AttackResult",
    "Audit",
    "FourierZOO",
    "MinNormAttack",
    "Square",
    "StrictPGD",
    "ThoroughAttack",
    "attack_band",
    "make_attack",
]

METHODS: dict[str, type[Attack]] = {
    attack.method: attack for attack in (FPGD, FPGDL, StrictPGD, APGD)
}
"""The methods that take a fixed number of gradient steps. Only these can be trained against."""
BLACK_BOX_METHODS: dict[str, type[BlackBoxAttack]] = {"zoo": FourierZOO, "square": Square}
ROLES = ("in", "out")
"""The names of attack bands that depend on the training band."""


def make_attack(
    method: str,
    band: Band,
    eps: float,
    *,
    steps: int = 10,
    step_size: float | None = None,
    random_start: bool = False,
    queries: int = DEFAULT_QUERIES,
    seed: int = 0,
    norm: str = "linf",
    loss: str | None = None,
    target: str | None = None,
) -> Attack:
    """The attack of this name. It takes those of the settings that its method has."""
    if method == ThoroughAttack.method:
        return ThoroughAttack(band, eps, norm, seed)
    if method == MinNormAttack.method:
        return MinNormAttack(band, norm, seed)
    goal: dict[str, Any] = {"norm": norm, "loss": loss, "target": target}
    if method in BLACK_BOX_METHODS:
        return BLACK_BOX_METHODS[method](band, eps, queries, seed, **goal)
    return METHODS[method](band, eps, steps, step_size, random_start, seed, **goal)


def attack_band(name: str, training_band: Band) -> Band:
    """The band of this name, where `in` is the training band and `out` its complement.

    A perturbation has no border to set apart, so for `lp8_periodic` these are `lp8` and `hp8`.
    """
    roles = {"in": training_band.plain, "out": ~training_band.plain}
    return roles.get(name.lower()) or Band.parse(name)

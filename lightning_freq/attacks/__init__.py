"""Attacks on a band. They take N×C×H×W pixels in [0, 1] and any pixels-to-logits module."""

from lightning_freq.attacks.base import Attack
from lightning_freq.attacks.black_box import BlackBoxAttack, FourierZOO, Square
from lightning_freq.attacks.checks import Audit
from lightning_freq.attacks.pgd import APGD, FPGD, FPGDL, StrictPGD
from lightning_freq.attacks.result import AttackResult
from lightning_freq.attacks.thorough import ThoroughAttack

METHODS: dict[str, type[Attack]] = {
    attack.method: attack for attack in (FPGD, FPGDL, StrictPGD, APGD)
}
"""The methods that take a fixed number of gradient steps. Only these can be trained against."""
BLACK_BOX_METHODS: dict[str, type[BlackBoxAttack]] = {"zoo": FourierZOO, "square": Square}

__all__ = [
    "APGD",
    "BLACK_BOX_METHODS",
    "FPGD",
    "FPGDL",
    "METHODS",
    "Attack",
    "AttackResult",
    "Audit",
    "FourierZOO",
    "Square",
    "StrictPGD",
    "ThoroughAttack",
]

"""Attacks on a band. They take N×C×H×W pixels in [0, 1] and any pixels-to-logits module."""

from lightning_freq.attacks.base import Attack
from lightning_freq.attacks.black_box import FourierZOO, Square
from lightning_freq.attacks.checks import Audit
from lightning_freq.attacks.pgd import APGD, FPGD, FPGDL, StrictPGD
from lightning_freq.attacks.registry import (
    BLACK_BOX_METHODS,
    METHODS,
    ROLES,
    attack_band,
    make_attack,
)
from lightning_freq.attacks.result import AttackResult
from lightning_freq.attacks.thorough import ThoroughAttack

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
    "Square",
    "StrictPGD",
    "ThoroughAttack",
    "attack_band",
    "make_attack",
]

"""Attacks on a band. They take N×C×H×W pixels in [0, 1] and any pixels-to-logits module."""

from lightning_freq.attacks.apgd import APGD
from lightning_freq.attacks.audit import Audit
from lightning_freq.attacks.fpgd import FPGD, FPGDL
from lightning_freq.attacks.loop import Attack, AttackResult
from lightning_freq.attacks.strict import StrictPGD

METHODS: dict[str, type[Attack]] = {
    attack.method: attack for attack in (FPGD, FPGDL, StrictPGD, APGD)
}

__all__ = ["APGD", "FPGD", "FPGDL", "METHODS", "Attack", "AttackResult", "Audit", "StrictPGD"]

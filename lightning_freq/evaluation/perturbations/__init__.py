"""Perturbations, and the texts that name them in `eval.perturbations`."""

from typing import Any

from lightning_freq.attacks import Attack
from lightning_freq.errors import InputError, check_choice
from lightning_freq.evaluation.perturbations.attack import as_perturbation
from lightning_freq.evaluation.perturbations.base import Perturbation, PerturbationInput, Perturbed
from lightning_freq.evaluation.perturbations.mixtures import Hybrid, Phase
from lightning_freq.evaluation.perturbations.noise import BandNoise, Masking, Sinusoid
from lightning_freq.evaluation.perturbations.shortcuts import Shortcuts

__all__ = [
    "PERTURBATIONS",
    "Perturbation",
    "PerturbationInput",
    "PerturbationText",
    "Perturbed",
    "parse",
]

PERTURBATIONS: list[type[Perturbation]] = [
    BandNoise,
    Hybrid,
    Masking,
    Phase,
    Shortcuts,
    Sinusoid,
]


class PerturbationText(str):
    """A perturbation's key that keeps the object, which may be of a class that no text names."""

    perturbation: Perturbation

    @classmethod
    def of(cls, given: str | Perturbation | Attack) -> "PerturbationText":
        perturbation = parse(given)
        text = cls(perturbation.key)
        text.perturbation = perturbation
        return text

    def __deepcopy__(self, memo: Any) -> str:
        """`dataclasses.asdict` copies deeply, and what it gives is stored as plain text."""
        return str(self)


def parse(given: str | Perturbation | Attack) -> Perturbation:
    """The perturbation that a text names, such as `noise:bp7-14:0.04`, or the one given."""
    if isinstance(given, PerturbationText):
        return given.perturbation
    if isinstance(given, Attack):
        return as_perturbation(given)
    if isinstance(given, Perturbation):
        return given
    if not isinstance(given, str):
        raise InputError(f"perturbation {given!r}: expected a text or a Perturbation object.")
    family, *settings = (part.strip() for part in given.split(":"))
    known = {kind.family: kind for kind in PERTURBATIONS}
    check_choice("perturbation", family.lower(), known)
    try:
        return known[family.lower()].parse(settings)
    except InputError as error:
        raise InputError(f'perturbation "{given}": {error}') from error

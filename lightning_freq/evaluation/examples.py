"""The tensors behind the example pictures."""

from collections.abc import Iterable

from torch import Tensor, nn

from lightning_freq.attacks import Attack
from lightning_freq.errors import InputError
from lightning_freq.evaluation.perturbations import Perturbation
from lightning_freq.evaluation.scene import Batch, Images, Others, PerturbationInput
from lightning_freq.spectral import Band, Fill


def attack_examples(
    model: nn.Module, inputs: Tensor, labels: Tensor, attacks: Iterable[Attack]
) -> dict[str, Tensor]:
    """The inputs after all steps of each attack, by the attack's name."""
    return {str(attack): attack.run(model, inputs, labels).images for attack in attacks}


def perturbed_examples(
    model: nn.Module, images: Images, band: Band, fill: Fill, perturbations: Iterable[Perturbation]
) -> dict[str, Tensor]:
    """The images through a band and then under each perturbation, by its key."""
    batch = Batch(images, model, fill, 0, _no_others)
    scene = PerturbationInput(batch, len(images.ids), band, "filter_first")
    return {perturbation.key: perturbation.apply(scene).pixels for perturbation in perturbations}


def _no_others(images: Images) -> Others:
    raise InputError(
        "eval.perturbations has one that mixes two images, and `show` has one image. "
        "Measure it with `eval`, or leave it out."
    )

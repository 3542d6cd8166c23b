"""The picture of one image through bands, under attacks and under other perturbations."""

from collections.abc import Iterable, Sequence

import torch
from PIL import Image
from torch import Tensor, nn

from lightning_freq.attacks import Attack
from lightning_freq.attacks.forward import predict
from lightning_freq.data.batch_source import EvaluationBatch
from lightning_freq.errors import InputError
from lightning_freq.evaluation.conditions import Condition, attacks_in
from lightning_freq.evaluation.perturbation_input import Batch, Images, Others, PerturbationInput
from lightning_freq.evaluation.perturbations import Perturbation
from lightning_freq.report import pictures
from lightning_freq.spectral import Band, BandFilter, Fill


def draw_conditions(
    pixels: Tensor,
    conditions: Sequence[Condition],
    fill: Fill,
    model: nn.Module | None = None,
    label: Tensor | None = None,
    classes: Sequence[str] = (),
    further: Sequence[Perturbation] = (),
) -> Image.Image:
    """One image, 1×C×H×W, through each input band, then the first band's input perturbed."""

    def verdict(shown: Tensor) -> str:
        return "" if model is None else f"seen as {classes[int(predict(model, shown).argmax())]}"

    bands = dict.fromkeys(condition.band for condition in conditions)
    views = {str(band): BandFilter(band, fill)(pixels) for band in bands}
    rows = [[pictures.Tile(name, view[0], note=verdict(view)) for name, view in views.items()]]
    if model is not None and label is not None:
        clean = next(iter(views.values()))
        attacked = attack_examples(model, clean, label, attacks_in(conditions))
        rows.append(
            [pictures.Tile(k, (x - clean)[0], True, verdict(x)) for k, x in attacked.items()]
        )
    if further:
        labels = torch.zeros(1, dtype=torch.long) if label is None else label
        image = EvaluationBatch(pixels, labels, ["shown"], [0], ())
        network = nn.Flatten() if model is None else model
        perturbed = perturbed_examples(network, image, conditions[0].band, fill, further)
        rows.append([pictures.Tile(key, x[0], note=verdict(x)) for key, x in perturbed.items()])
    return pictures.draw(rows)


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

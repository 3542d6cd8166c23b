"""The picture of one image through bands, under attacks and under other perturbations."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor, nn

from lightning_freq.attacks.checks import CheckedModel, check_model
from lightning_freq.attacks.forward import predict
from lightning_freq.data.batch_source import EvaluationBatch
from lightning_freq.errors import InputError
from lightning_freq.evaluation.conditions import Condition, attacks_in
from lightning_freq.evaluation.images import Images, Others
from lightning_freq.evaluation.perturbations import Perturbation
from lightning_freq.evaluation.perturbations.base import BatchCache, PerturbationInput
from lightning_freq.report import pictures
from lightning_freq.spectral import BandFilter, Fill


def draw_conditions(
    pixels: Tensor,
    conditions: Sequence[Condition],
    fill: Fill,
    model: nn.Module | None = None,
    label: Tensor | None = None,
    classes: Sequence[str] = (),
    further: Sequence[Perturbation] = (),
    more_rows: Sequence[Sequence[pictures.Tile]] = (),
) -> Image.Image:
    """One image, 1×C×H×W, through each input band, then the first band's input perturbed."""

    def answer(shown: Tensor) -> str:
        return "" if model is None else f"seen as {classes[int(predict(model, shown).argmax())]}"

    bands = dict.fromkeys(condition.band for condition in conditions)
    views = {str(band): BandFilter(band, fill)(pixels) for band in bands}
    rows = [[pictures.Tile(name, view[0], note=answer(view)) for name, view in views.items()]]
    # Without a model, perturbations get a stand-in that they have no use for.
    checked = CheckedModel(nn.Flatten(), 0, False) if model is None else check_model(model, pixels)
    if model is not None and label is not None:
        clean, tiles = next(iter(views.values())), []
        for attack in attacks_in(conditions):
            x = attack.run(checked.model, clean, label, is_random=checked.is_random).images
            tiles.append(pictures.Tile(str(attack), (x - clean)[0], True, answer(x)))
        rows.append(tiles)
    if further:
        labels = torch.zeros(1, dtype=torch.long) if label is None else label
        image = EvaluationBatch(pixels, labels, ["shown"], [0], ())
        cache = BatchCache(image, checked, fill, 0, _no_others)
        inputs = PerturbationInput(cache, 1, conditions[0].band, "filter_first")
        perturbed = {one.key: one.apply(inputs).pixels for one in further}
        rows.append([pictures.Tile(key, x[0], note=answer(x)) for key, x in perturbed.items()])
    return pictures.draw([*rows, *more_rows])


def _no_others(images: Images) -> Others:
    raise InputError(
        "eval.perturbations has one that mixes two images, and `show` has one image. "
        "Measure it with `eval`, or leave it out."
    )

"""`lightning-freq show`: an image through each band, under each attack, and explained."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import torch
from torch import Tensor

from lightning_freq.attacks.forward import predict
from lightning_freq.commands.explain import explained
from lightning_freq.commands.inputs import prepare_model
from lightning_freq.config import Config
from lightning_freq.data.batches import to_pixels
from lightning_freq.data.checks import refuse_lossy_reading
from lightning_freq.data.classes import readable
from lightning_freq.data.config import DataConfig
from lightning_freq.data.datamodule import DEFAULT_SIZE
from lightning_freq.data.image_set import FileReader, ImageSet
from lightning_freq.data.transforms import CenterCrop, evaluation_crop, small_side
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError
from lightning_freq.evaluation.conditions import (
    Condition,
    attacks_in,
    default_bands,
    evaluation_conditions,
    suited_bands,
)
from lightning_freq.evaluation.config import AttackConfig
from lightning_freq.evaluation.examples import draw_conditions
from lightning_freq.evaluation.perturbations import parse
from lightning_freq.models.classifier import Classifier, with_channels
from lightning_freq.models.load import load_configured
from lightning_freq.report import pictures
from lightning_freq.spectral import IMAGENET_MEAN, Band, BandFilter, Fill

MAX_TILES = 120
_ATTACK_BANDS = ["full", "lp30", "bp30-45", "hp65"]


def show(path: Path, config: Config) -> Path:
    """Draw the picture, and return where it is. The attacks take the prediction as the label."""
    out = Path(config.out or f"{path.stem}-bands.png").expanduser()
    if out.suffix.lower() != ".png" or out.resolve() == path.resolve():
        raise InputError(f"out={out}: expected a file that ends in .png, and not the image itself.")
    data, model = config.data, None
    fill: Fill = IMAGENET_MEAN
    band = Band.parse(config.band or "full")
    usual = CenterCrop(data.size or _own_size(path, data))
    if config.model.name or config.model.checkpoint:
        loaded = load_configured(config.model, data.size, lambda: usual.size)
        model = prepare_model(config, torch.device("cpu"), loaded)
        spec = model.spec
        usual, fill, band = CenterCrop.of(spec), spec.fill_for(), Band.parse(spec.band)
        data = data.with_defaults(spec.reading)
    images = _as_image_set(path, data)
    refuse_lossy_reading([images.survey], data)
    # A preset may name the demo, whose own crop is not for a file.
    crop = evaluation_crop(replace(data, builtin=None), images, usual)
    pixels = to_pixels(crop(images.read(path.name)))[None]
    if model is not None and model.spec.grey:
        pixels = with_channels(pixels, 1)
    conditions = _conditions(config, band, crop.size, attacked=model is not None)
    further = [parse(text) for text in config.eval.perturbations or ()]
    if model is None:
        picture = draw_conditions(pixels, conditions, fill, further=further)
    else:
        label = predict(model, BandFilter(band, fill)(pixels)).argmax(1)
        names = readable(spec.classes or [f"class {i}" for i in range(spec.outputs)])
        reasons = _explanation(model, pixels, label, config.seed)
        picture = draw_conditions(pixels, conditions, fill, model, label, names, further, reasons)
    pictures.save(picture, out)
    return out


def _explanation(
    model: Classifier, pixels: Tensor, label: Tensor, seed: int
) -> list[list[pictures.Tile]]:
    try:
        return explained(model, pixels, label, seed).tiles()
    except InputError as error:
        ranks.say(f"The picture has no attribution, since {error}")
        return []


def _as_image_set(path: Path, config: DataConfig) -> ImageSet:
    """A set of one image, so that it is read and sized by the rules of `eval`."""
    reader = FileReader(config, path.parent)
    return ImageSet.of(pa.array([path.name]), pa.array(["0"]), reader, DataConfig())


def _own_size(path: Path, config: DataConfig) -> int:
    if config.augmentation == "resized_crop":
        return DEFAULT_SIZE
    return small_side(_as_image_set(path, config)) or DEFAULT_SIZE


def _conditions(config: Config, band: Band, size: int, *, attacked: bool) -> list[Condition]:
    attack, shape = config.attack, (size, size)
    if not attacked:
        attack = AttackConfig()
    elif attack.method is None:
        attack = replace(attack, method=["fpgd", "fpgd_l", "strict"])
    if str(band) == "full" and not attack.is_set("bands"):
        attack = replace(attack, bands=list(map(str, suited_bands(_ATTACK_BANDS, shape))))
    settings = replace(config.eval, bands=config.eval.bands or list(map(str, default_bands(shape))))
    conditions = evaluation_conditions(band, shape, settings, attack, config.seed)
    perturbed = len(attacks_in(conditions)) + len(settings.perturbations or ())
    if len({c.band for c in conditions}) + perturbed > MAX_TILES:
        raise InputError(f"a picture holds {MAX_TILES} bands and attacks at most. Ask for fewer.")
    return conditions

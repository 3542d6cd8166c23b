"""`transformers:NAME_OR_FOLDER`: Hugging Face's classifiers, without a repository's own code."""

from functools import cached_property
from typing import Any

from PIL import Image
from torch import nn

from lightning_freq.errors import InputError
from lightning_freq.models.classifier import (
    NO_NORMALISATION,
    RECIPE_SIZE,
    ModelSpec,
    Normalisation,
    per_channel,
)
from lightning_freq.models.providers.base import Loader, Options, Processor, loading

_PREFIX = "transformers:"
# A config may also name an attention kernel on the Hub, which is code as well.
_NO_REMOTE_CODE = {"trust_remote_code": False, "attn_implementation": None}


class Transformers(Loader):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        try:
            import transformers
        except ImportError as error:
            raise InputError(
                f'model "{name}" needs the transformers extra: pip install ".[transformers]" in '
                "the lightning_freq checkout."
            ) from error
        self._library = transformers
        self._source = name.removeprefix(_PREFIX)

    @staticmethod
    def takes(name: str) -> bool:
        return name.startswith(_PREFIX)

    def build(self, options: Options) -> nn.Module:
        if options.args:
            raise InputError(f'model "{self.name}" takes no model.args. Edit its config.json.')
        classifiers = self._library.AutoModelForImageClassification
        with loading(self.name):
            config = self._library.AutoConfig.from_pretrained(self._source, trust_remote_code=False)
            config.num_labels = options.outputs or config.num_labels
            if not options.pretrained:
                return classifiers.from_config(config, **_NO_REMOTE_CODE).float()
            model, found = classifiers.from_pretrained(
                self._source,
                config=config,
                ignore_mismatched_sizes=options.outputs is not None,
                output_loading_info=True,
                **_NO_REMOTE_CODE,
            )
        if options.outputs is None and (missing := sorted(found["missing_keys"])):
            raise InputError(
                f'model "{self.name}" has no weights for {missing[0]}, so its predictions would be '
                "random. Choose one that was fine-tuned for classification."
            )
        return model.float()

    def describe(self, backbone: Any, size: int | None) -> ModelSpec:
        names = tuple(backbone.config.id2label[i] for i in range(backbone.config.num_labels))
        settings, kind = self._processor.to_dict(), type(self._processor).__name__
        own_size, crop_pct, squash = _geometry(settings, kind)
        normalisation = NO_NORMALISATION
        if settings.get("do_normalize"):
            mean, std = (
                per_channel(key, settings[key]) or [] for key in ("image_mean", "image_std")
            )
            normalisation = Normalisation(tuple(mean), tuple(std))
        return ModelSpec(
            name=self.name,
            outputs=len(names),
            classes=None if names[0] == "LABEL_0" else names,
            size=size or own_size,
            mean=normalisation.mean * (3 // len(normalisation.mean)),
            std=normalisation.std * (3 // len(normalisation.std)),
            crop_pct=crop_pct,
            interpolation=Image.Resampling(self._processor.resample).name.lower(),
            squash=squash,
            bgr=bool(settings.get("do_flip_channel_order")) or kind.startswith("PPLCNet"),
        )

    def processor(self, backbone: nn.Module) -> Processor:
        return lambda image: self._processor(image, return_tensors="pt")["pixel_values"][0]

    @cached_property
    def _processor(self) -> Any:
        with loading(self.name):
            processors = self._library.AutoImageProcessor
            return processors.from_pretrained(self._source, trust_remote_code=False)


def _geometry(settings: dict[str, Any], kind: str) -> tuple[int, float, bool]:
    """Size, crop_pct and squash, as a processor's settings suggest. A probe image checks them."""
    size = dict(settings.get("size") or {})
    short = settings.get("resize_short") or size.get("shortest_edge")
    if short and kind.startswith("Levit"):
        short = int(256 / 224 * short)
    side = short or size.get("height") or RECIPE_SIZE
    crop = dict(settings["crop_size"])["height"] if settings.get("do_center_crop") else side
    if not settings.get("crop_pct"):
        return crop, min(1.0, crop / side), not short
    if kind.startswith("ConvNext") and side >= 384:
        return side, 1.0, True
    return crop, min(1.0, settings["crop_pct"] * crop / side), not short

"""`transformers:NAME_OR_FOLDER`: Hugging Face's classifiers, without a repository's own code."""

from typing import Any

from PIL import Image
from torch import nn

from lightning_freq.errors import InputError
from lightning_freq.models.classifier import ModelSpec
from lightning_freq.models.providers.base import Loader, Options, loading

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
        with loading(self.name):
            processors = self._library.AutoImageProcessor
            processor = processors.from_pretrained(self._source, trust_remote_code=False)
        names = tuple(backbone.config.id2label[i] for i in range(backbone.config.num_labels))
        own_size, crop_pct, squash = _geometry(self.name, processor)
        return ModelSpec(
            name=self.name,
            outputs=len(names),
            classes=None if names[0] == "LABEL_0" else names,
            size=size or own_size,
            mean=tuple(processor.image_mean) if processor.do_normalize else (0.0, 0.0, 0.0),
            std=tuple(processor.image_std) if processor.do_normalize else (1.0, 1.0, 1.0),
            crop_pct=crop_pct,
            interpolation=Image.Resampling(processor.resample).name.lower(),
            squash=squash,
        )


def _geometry(name: str, processor: Any) -> tuple[int, float, bool]:
    """Size, crop_pct and squash, for the three ways in which these processors resize."""
    settings = processor.to_dict()
    size = {key: value for key, value in dict(settings.get("size") or {}).items() if value}
    short = size.get("shortest_edge")
    side = short or (size.get("height") if size.get("height") == size.get("width") else None)
    crop = dict(settings["crop_size"])["height"] if settings.get("do_center_crop") else None
    usual_scale = abs(settings.get("rescale_factor", 0) * 255 - 1) < 1e-6
    if (
        side
        and usual_scale
        and not settings.get("rescale_offset")
        and not settings.get("include_top")
    ):
        if settings.get("crop_pct"):
            if short and not crop:
                return (short, settings["crop_pct"], False) if short < 384 else (short, 1.0, True)
        elif crop and crop <= side:
            return crop, crop / side, not short
        elif not crop and not short:
            return side, 1.0, True
    raise InputError(
        f'model "{name}" has preprocessing that is not a resize, a centre crop and a '
        "normalisation. Wrap it in a module and evaluate it from Python."
    )

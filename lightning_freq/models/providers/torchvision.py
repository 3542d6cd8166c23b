"""`torchvision:NAME`, or `torchvision:NAME.WEIGHTS` for other weights than the default ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from timm.data import ImageNetInfo
from torch import nn
from torchvision import models

from lightning_freq.errors import InputError, ask, check_choice, nearest
from lightning_freq.models.classifier import ModelSpec
from lightning_freq.models.providers.base import Loader, Options, Processor, loading

_PREFIX = "torchvision:"
# Pretrained Inception and GoogLeNet set these, and would be rebuilt as other networks without.
_SET_BY_WEIGHTS = ("transform_input", "aux_logits")


class Torchvision(Loader):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._architecture, _, tag = name.removeprefix(_PREFIX).partition(".")
        if self._architecture not in (known := models.list_models(models)):
            hint = nearest(self._architecture, known)
            raise InputError(f'model "{name}" is not one of torchvision\'s classifiers.{hint}')
        published = models.get_model_weights(self._architecture).__members__
        check_choice(f'model "{name}": weights', tag.upper() or "DEFAULT", published)
        self._weights = published[tag.upper() or "DEFAULT"]

    @staticmethod
    def takes(name: str) -> bool:
        return name.startswith(_PREFIX)

    def build(self, options: Options) -> nn.Module:
        if options.args.keys() & {"weights", "pretrained"}:
            raise InputError(f"name the weights as in model.name={self.name}.IMAGENET1K_V1.")
        args: dict[str, Any] = {}
        if options.pretrained:
            args["weights"] = self._weights
        else:
            args["num_classes"] = options.outputs or len(self._weights.meta["categories"])
            if self._architecture.startswith("vit_"):
                args["image_size"] = options.size or self._weights.transforms().crop_size[0]
        with loading(self.name):
            backbone = models.get_model(self._architecture, **{**args, **options.args})
        if options.pretrained and options.outputs:
            same = replace(options, args={**_implied_args(backbone), **options.args})
            return self.with_new_head(backbone, same)
        return backbone

    def describe(self, backbone: nn.Module, size: int | None) -> ModelSpec:
        transform = self._weights.transforms()
        (crop,), (resize,) = transform.crop_size, transform.resize_size
        spec, names = super().describe(backbone, size or crop), ImageNetInfo().label_names()
        return replace(
            spec,
            classes=tuple(names) if spec.outputs == len(names) else None,
            mean=tuple(transform.mean),
            std=tuple(transform.std),
            crop_pct=min(1.0, crop / resize),
            interpolation=transform.interpolation.value,
            args=_implied_args(backbone),
        )

    def processor(self, backbone: nn.Module) -> Processor:
        return self._weights.transforms()

    def check_arguments_for_file(self, args: Mapping[str, Any]) -> None:
        if self._architecture in ("inception_v3", "googlenet") and "transform_input" not in args:
            raise ask(
                f'model "{self.name}" can rescale its input, and a weight file does not record '
                "whether it did so in training.",
                {
                    "model.args.transform_input=true": "the weights began as torchvision's "
                    "published ones",
                    "model.args.transform_input=false": "they were trained from scratch",
                },
            )


def _implied_args(backbone: nn.Module) -> dict[str, Any]:
    return {key: getattr(backbone, key) for key in _SET_BY_WEIGHTS if hasattr(backbone, key)}

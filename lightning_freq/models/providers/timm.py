"""Builds timm backbones, and MobileNetV1 at any width."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.data import (
    ImageNetInfo,
    create_transform,
    infer_imagenet_subset,
    resolve_model_data_config,
)
from timm.models import _hub, efficientnet, parse_model_name
from torch import nn

from lightning_freq.errors import InputError, nearest
from lightning_freq.models.classifier import ModelSpec, Normalisation
from lightning_freq.models.optimise import use_lean_layers
from lightning_freq.models.providers.base import Loader, Options, Processor, loading, other_shapes

_MOBILENET = re.compile(r"mobilenetv1_(?!000)([0-3]\d\d)")

log = logging.getLogger(__name__)


class Timm(Loader):
    @staticmethod
    def takes(name: str) -> bool:
        return True

    def build(self, options: Options) -> nn.Module:
        # A stranger's checkpoint brings its own args, and these would have timm open files.
        for key in options.args:
            if key.startswith(("pretrained", "checkpoint_path", "cache_dir")):
                raise InputError(f"model.args.{key}: use model.pretrained or model.checkpoint.")
        args = {"in_chans": 1, **options.args} if options.grey else options.args
        with loading(self.name):
            backbone: Any = create_backbone(
                self.name,
                pretrained=options.pretrained,
                outputs=options.outputs,
                size=options.size,
                args=args,
            )
        if options.pretrained and options.outputs is None and "num_classes" in args:
            published = backbone.pretrained_cfg["num_classes"]
            if backbone.num_classes != published:
                raise InputError(
                    f'model "{self.name}" was published with {published:,} classes, and with '
                    "another number its head would be random. Leave out model.args.num_classes."
                )
        return backbone

    def describe(self, backbone: nn.Module, size: int | None) -> ModelSpec:
        return describe(self.name, backbone, size)

    def processor(self, backbone: nn.Module) -> Processor:
        return create_transform(**resolve_model_data_config(backbone))

    def published_normalisation(self, spec: ModelSpec) -> Normalisation | None:
        # Where a config.json has no mean or std, timm fills in ImageNet's.
        source, place = parse_model_name(self.name)
        if source is None:
            return spec.normalisation
        is_local = source == "local-dir"
        read = _hub.load_model_config_from_path if is_local else _hub.load_model_config_from_hf
        return spec.normalisation if read(place)[0].keys() >= {"mean", "std"} else None

    def spec(self, backbone: nn.Module, options: Options, as_published: bool = False) -> ModelSpec:
        size = options.size or options.args.get("img_size")
        grey = options.grey or options.args.get("in_chans") == 1
        return super().spec(backbone, replace(options, size=size, grey=grey), as_published)

    def with_odd_head(self, options: Options) -> nn.Module:
        with torch.device("meta"):
            return super().with_odd_head(options)

    def with_new_head(self, backbone: Any, options: Options) -> nn.Module:
        backbone.reset_classifier(options.outputs)
        return backbone

    def resized(self, backbone: Any, options: Options) -> nn.Module:
        if getattr(backbone, "pos_embed", None) is None or not hasattr(backbone, "set_input_size"):
            return backbone
        # Into a new backbone, which is the one that a checkpoint of this size will rebuild.
        resized = self.build(options)
        if other_shapes(resized.state_dict(), backbone.state_dict()):
            log.info(f"{self.name}'s position embeddings are interpolated to {options.size} px.")
            backbone.set_input_size(img_size=(options.size, options.size))
        with loading(self.name):
            resized.load_state_dict(backbone.state_dict())
        return resized


def create_backbone(
    name: str,
    *,
    pretrained: bool = False,
    outputs: int | None = None,
    size: int | None = None,
    args: Mapping[str, Any] | None = None,
) -> nn.Module:
    """`size` rebuilds a model with a fixed input size, such as ViT or Swin, for another one."""
    options = {**({} if outputs is None else {"num_classes": outputs}), **(args or {})}
    if (width := _MOBILENET.fullmatch(name)) and not pretrained and not timm.is_model(name):
        # timm registers only a few widths, and builds them all with this function.
        backbone = efficientnet._gen_mobilenet_v1("mobilenetv1_100", int(width[1]) / 100, **options)
    else:
        backbone = _create_timm(name, pretrained, size, options)
    use_lean_layers(backbone)
    return backbone


def describe(name: str, backbone: Any, size: int | None = None) -> ModelSpec:
    """The preprocessing and classes that a timm model's own config gives, at its training size."""
    config = resolve_model_data_config(backbone)
    channels, height, width = config["input_size"]
    if channels not in (1, 3) or (size is None and height != width):
        raise InputError(
            f'model "{name}" expects {channels}×{height}×{width} input. Only square input, in '
            "colour or grey, works."
        )
    if not backbone.num_classes:
        raise InputError(f'model "{name}" has no classification head. Choose a fine-tuned one.')
    classes = backbone.pretrained_cfg.get("label_names")
    # timm takes any head of 1,000 outputs for ImageNet's, which is true only of its own weights.
    is_timms = ":" not in name or name.startswith(("hf-hub:timm/", "hf_hub:timm/"))
    if classes is None and is_timms and (subset := infer_imagenet_subset(backbone)):
        classes = ImageNetInfo(subset).label_names()
    return ModelSpec(
        name=name,
        outputs=backbone.num_classes,
        classes=tuple(classes) if classes and len(classes) == backbone.num_classes else None,
        size=size or height,
        mean=tuple(config["mean"]) * (3 // len(config["mean"])),
        std=tuple(config["std"]) * (3 // len(config["std"])),
        crop_pct=min(1.0, config["crop_pct"]),
        interpolation=config["interpolation"],
        squash=config["crop_mode"] == "squash",
        grey=channels == 1,
    )


def _create_timm(
    name: str, pretrained: bool, size: int | None, options: dict[str, Any]
) -> nn.Module:
    if ":" not in name:
        _check_name(name, pretrained)
        config = timm.get_pretrained_cfg(name)
        if size and config and config.fixed_input_size and size != config.input_size[-1]:
            options = {"img_size": size} | options
    with loading(name):
        return timm.create_model(name, pretrained=pretrained, **options)


def is_timm_name(name: str) -> bool:
    return ":" in name or timm.is_model(name.partition(".")[0]) or bool(_MOBILENET.fullmatch(name))


def _check_name(name: str, pretrained: bool) -> None:
    architecture, _, tag = name.partition(".")
    if not is_timm_name(name):
        hint = nearest(architecture, timm.list_models())
        if "/" in name:
            hint = f' For a model on the Hub, write "hf-hub:{name}" or "transformers:{name}".'
        if name.endswith(".py"):
            hint = f' Name the function or class that builds it, as in "{name}:Net".'
        raise InputError(f'model "{name}" is not a timm model.{hint}')
    tagged = timm.list_pretrained(f"{architecture}.*")
    if (tag and name not in tagged) or (pretrained and not tagged):
        raise InputError(f'timm has no pretrained weights called "{name}".{nearest(name, tagged)}')

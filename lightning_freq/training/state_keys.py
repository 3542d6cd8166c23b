"""The keys under which a `BandModule` stores its weights.

A checkpoint's `state_dict` has the backbone's own keys and no others, so that it also loads without
this package. The weights of a subclass or of an objective are stored beside it.
"""

from collections.abc import Collection
from typing import Any

from torch import nn

_BACKBONE, _EXTRA = "classifier.backbone.", "band_module."
# Lightning's WeightAveraging stores the average under the first, and adds the second.
_STATES = ("state_dict", "current_model_state")


def use_backbone_keys(module: nn.Module) -> None:
    module.register_state_dict_post_hook(_to_stored)
    module.register_load_state_dict_pre_hook(_from_stored)


def split_extras(checkpoint: dict[str, Any]) -> None:
    """Move the weights that are not the backbone's out of a checkpoint's state dicts."""
    for name in filter(checkpoint.get, _STATES):
        state = checkpoint[name]
        if extras := {key: state.pop(key) for key in list(state) if key.startswith(_EXTRA)}:
            checkpoint.setdefault("extra_weights", {})[name] = extras


def join_extras(checkpoint: dict[str, Any], only: Collection[str] | None = None) -> None:
    """Move them back: all of them, or those whose keys are in `only`."""
    for name, extras in checkpoint.pop("extra_weights", {}).items():
        checkpoint[name].update({k: v for k, v in extras.items() if only is None or k in only})


def _to_stored(_module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key, value in _taken(state, prefix).items():
        stored = key.removeprefix(_BACKBONE) if key.startswith(_BACKBONE) else _EXTRA + key
        state[prefix + stored] = value


def _from_stored(_module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key, value in _taken(state, prefix).items():
        own = key.removeprefix(_EXTRA) if key.startswith(_EXTRA) else _BACKBONE + key
        state[prefix + own] = value


def _taken(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)}

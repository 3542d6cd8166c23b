"""Keeps the commands of format 1 meaning what they meant, for the runs that they began."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_freq.config import Config, load_config, with_values
from lightning_freq.data.sources.opening import as_in_format_1
from lightning_freq.parsing import shipped
from lightning_freq.store.run_folder import RunFolder

EVAL_KEYS = (
    *("command", "band", "seed", "eval.bands", "eval.limit", "eval.sweep_limit"),
    *("eval.gradient_limit", "eval.heatmap_stride", "eval.heatmap_norm", "eval.heatmap_limit"),
    *("attack.method", "attack.bands", "attack.eps", "attack.steps", "attack.step_size"),
    *("attack.random_start", "attack.placement", "attack.limit", "attack.round_8bit"),
    *("attack.noise_control", "trainer.precision", "model.name", "weights", "data.size"),
    *("model.mean", "model.std", "data"),
)
"""What an evaluation's default folder was named after. Later settings count once they are set."""


def with_old_seed(config: Config) -> Config:
    """`seed` also drew the split and the subsets."""
    return replace(config, data=replace(config.data, seed=config.data.seed or config.seed))


def with_old_data(config: Config) -> Config:
    """Small images were resampled too, and splits had fewer names."""
    data = as_in_format_1(config.data) if config.data.augmentation == "auto" else config.data
    return with_old_seed(replace(config, data=data))


def changes_as_begun(config: Config, folder_of: Callable[[Config], RunFolder]) -> dict[str, Any]:
    """The values that make `config` the format-1 training that it began, if there is one.

    conf/format-1 holds the presets that have changed since. A value that is now a preset's goes
    back to the old preset's, if the folder that this leads to was begun with just that value.
    """
    given = config.flat()
    for swapped in (*_old_preset_values(given), {}):
        folder = folder_of(with_values(config, swapped))
        if folder.began_in_format_1 and _agrees(folder, swapped):
            begun = with_old_data(with_values(config, swapped)).flat() | {"out": str(folder.path)}
            return {key: value for key, value in begun.items() if value != given[key]}
    return {}


def old_preset(name: str) -> str:
    """The file that a preset's name stood for. Any other name stays as it is."""
    return next((str(path) for path in _old_presets() if path.stem == str(name).lower()), name)


def _old_presets() -> list[Path]:
    return sorted((shipped("conf") / "format-1").glob("*.yaml"))


def _old_preset_values(given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for path in _old_presets():
        old, new = (load_config(files=[name]).flat() for name in (path, path.stem))
        if given["data.builtin"] == new["data.builtin"]:
            yield {key: old[key] for key in old if given[key] == new[key] != old[key]}


def _agrees(folder: RunFolder, values: dict[str, Any]) -> bool:
    identity = folder.read_manifest()["identity"]
    return all(identity.get(key, value) == value for key, value in values.items())

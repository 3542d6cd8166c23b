"""Assembles the parts' own config dataclasses, and loads them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import InitVar, asdict, dataclass, field, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, cast, get_type_hints

import yaml
from omegaconf import OmegaConf

from lightning_freq.data.config import DataConfig
from lightning_freq.distributed.config import TrainerConfig
from lightning_freq.effects import MeasuringOnly, NoEffect, TrainingOnly
from lightning_freq.errors import InputError, check_range, nearest
from lightning_freq.evaluation.config import AttackConfig, EvalConfig
from lightning_freq.models.config import ModelConfig
from lightning_freq.models.user_code import as_untrusted
from lightning_freq.parsing import (
    ARGS,
    Setting,
    convert,
    flatten,
    from_argument,
    from_file,
    shipped,
    untyped,
)
from lightning_freq.spectral import Band
from lightning_freq.store.masks import pinned
from lightning_freq.tracking.tracker import WandbConfig
from lightning_freq.training.config import TrainConfig

_PATH_KEYS = ("out", "data.path", "data.labels", "data.class_map", "model.checkpoint")
_CHOICE_KEYS = (
    *("attack.method", "attack.placement", "train.adversarial.method", "train.optimizer"),
    *("trainer.accelerator", "trainer.precision", "wandb.mode", "data.builtin"),
    *("attack.norm", "attack.loss", "data.alpha", "data.augmentation"),
    "model.normalisation",
)
_WRITTEN_BESIDE_A_RUN = ("run.json", "study.json", "checkpoints/last.ckpt")
_RENAMED = {"trainer.max_epochs": "train.epochs", "model": "model.name", "data": "data.path"}


@dataclass(frozen=True)
class Config:
    band: str | None = None
    """The training band: by default `full`. In `eval`, that of weights which do not record it."""
    seed: int = 0
    """Seeds the weights, the order, the augmentation and `train.limit`'s subset."""
    out: NoEffect[str | None] = None
    """The run folder. By default one under `runs/`, named after data, model and band."""
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainingOnly[TrainConfig] = field(default_factory=TrainConfig)
    eval: MeasuringOnly[EvalConfig] = field(default_factory=EvalConfig)
    attack: MeasuringOnly[AttackConfig] = field(default_factory=AttackConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    wandb: NoEffect[WandbConfig] = field(default_factory=WandbConfig)

    def __post_init__(self) -> None:
        if self.band is not None:
            object.__setattr__(self, "band", str(Band.parse(self.band)))
        check_range("seed", self.seed, 0, 2**32 - 1)

    def flat(self) -> dict[str, Any]:
        return dict(flatten(asdict(self)))

    def to_yaml(self) -> str:
        content = json.loads(json.dumps(asdict(self)))
        # As JSON, since only its quotes will tell the text "1e-4" from the number.
        arguments = json.dumps(content["model"]["args"], ensure_ascii=False)
        content["model"]["args"] = {}
        text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
        return text.replace("\n  args: {}\n", f"\n  args: {arguments}\n")


def load_config(*settings: str, files: Sequence[str | Path] = ()) -> Config:
    """Defaults, then each preset or YAML file of `files`, then the `key=value` settings."""
    return build([*read_layers(files), *map(from_argument, settings)])


def read_layers(files: Sequence[str | Path]) -> list[Setting]:
    return [setting for name in files for setting in from_file(find_file(str(name), "conf"))]


def find_file(name: str, folder: str) -> Path:
    """A YAML file, or one of those shipped in `folder` by its name."""
    known = {path.stem: path for path in sorted(shipped(folder).glob("*.yaml"))}
    path = known.get(name.lower(), Path(name).expanduser())
    if not path.is_file():
        raise InputError(
            f'"{name}" is neither a file nor one of {", ".join(known)}.{nearest(name, known)}'
        )
    return path


def build(settings: Sequence[Setting]) -> Config:
    """Later settings win. Each is checked alone first, so that an error names its origin."""
    settings = pinned(settings)
    # The largest budget depends on the norm, so the two are checked together.
    norm = {one.key: _checked_value(one, {}) for one in settings if one.key == "attack.norm"}
    values = {one.key: _checked_value(one, norm) for one in settings if _is_set(one)}
    arguments = {key: values.pop(key) for key in list(values) if key.startswith(ARGS)}
    config = _assemble(values)
    for key, origin in {key: origin for key, _, origin in settings}.items():
        if key in values and _is_a_runs_file(origin):
            config = with_values(config, {key: as_untrusted(key, values[key])})
    # A preset holds defaults, and not the user's choices.
    given = [key for key, _, origin in settings if Path(origin).parent != shipped("conf")]
    return replace(
        config,
        model=replace(config.model, args=_nested(arguments)),
        data=replace(config.data, given=_keys_in("data.", given)),
        attack=replace(config.attack, given=_keys_in("attack.", given)),
    )


def _keys_in(section: str, keys: Sequence[str]) -> frozenset[str]:
    return frozenset(key.removeprefix(section) for key in keys if key.startswith(section))


def _is_a_runs_file(origin: str) -> bool:
    """Settings that came with a run are a record of it, and not the word of the user."""
    folder = Path(origin).parent
    return bool(origin) and any((folder / name).exists() for name in _WRITTEN_BESIDE_A_RUN)


def _nested(arguments: dict[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value in arguments.items():
        if inner := next((other for other in arguments if other.startswith(f"{key}.")), None):
            raise InputError(f"{key} and {inner} are both set. Leave one of them out.")
        *sections, name = key.removeprefix(ARGS).split(".")
        place = root
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return root


def with_values(section: Any, values: dict[str, Any]) -> Any:
    """The config, or a section of it, with new values for some dotted keys."""
    for key, value in values.items():
        name, _, rest = key.partition(".")
        inner = with_values(getattr(section, name), {rest: value}) if rest else value
        section = replace(section, **{name: inner})
    return section


@cache
def _types() -> dict[str, Any]:
    return dict(key_types())


def key_types(section: type = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, kind in get_type_hints(section).items():
        if isinstance(kind, type) and is_dataclass(kind):
            yield from key_types(kind, f"{prefix}{name}.")
        elif not isinstance(kind, InitVar):
            yield prefix + name, kind


def _is_set(setting: Setting) -> bool:
    """A section whose lines are all commented out sets nothing."""
    keys = [ARGS, *dict(key_types())]
    is_section = any(key.startswith(f"{setting.key}.") for key in keys)
    return not (is_section and setting.origin and setting.value == "")


def _checked_value(setting: Setting, beside: dict[str, Any]) -> Any:
    key, text, origin = setting
    types = _types()
    where = f"{origin}: " if origin else ""
    if f"{key}.".startswith(ARGS):
        return _argument(key, text, where)
    if key not in types:
        same_ending = [known for known in types if known.rpartition(".")[2] == key.split(".")[-1]]
        hint = nearest(key, same_ending) or nearest(_RENAMED.get(key, key), types)
        hint = hint or "".join(nearest(known, types) for known in same_ending[:1])
        raise InputError(f'{where}"{key}" is not a setting.{hint}')
    if key in _PATH_KEYS and text == "~" and not origin:
        text = "~/"  # On the command line this is the home folder, and not YAML's null.
    if key in _CHOICE_KEYS:
        text = [str(item).lower() for item in text] if isinstance(text, list) else text.lower()
    try:
        value = convert(text, types[key])
    except ValueError as error:
        raise InputError(f"{where}{key}={text}: {error}.") from error
    try:
        _literal(value)
        with_values(Config(), beside | {key: value})
    except InputError as error:
        named = str(error).startswith(key)
        raise InputError(f"{where}{'' if named else f'{key}: '}{error}") from error
    return value


def _argument(key: str, text: str, where: str) -> Any:
    if not re.fullmatch(r"\w+(\.\w+)*", key[len(ARGS) :]):
        raise InputError(f'{where}"{key}": expected one argument, as in {ARGS}width=64.')
    try:
        return untyped(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}{key}={text}: its quotes or brackets cannot be read.") from error


def _assemble(values: dict[str, Any]) -> Config:
    given = OmegaConf.create()
    for key, value in values.items():
        OmegaConf.update(given, key, _literal(value))
    return cast(Config, OmegaConf.to_object(OmegaConf.merge(_schema(), given)))


@cache
def _schema() -> Any:
    return OmegaConf.structured(Config)


def _literal(value: Any) -> Any:
    """OmegaConf would expand `${…}` in a path, and take `???` for a missing value."""
    if isinstance(value, list):
        return [_literal(item) for item in value]
    if value == "???":
        raise InputError('"???" is not a value.')
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

"""Assembles the parts' own config dataclasses, and loads them."""

import json
import pickle
import re
from collections.abc import Iterator, Sequence
from dataclasses import InitVar, asdict, dataclass, field, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

import yaml
from omegaconf import DictConfig, OmegaConf

from lightning_freq.data.config import DataConfig
from lightning_freq.distributed.config import TrainerConfig
from lightning_freq.effects import MeasuringOnly, NoEffect, TrainingOnly
from lightning_freq.errors import InputError, check_range, first_line, nearest
from lightning_freq.evaluation.config import AttackConfig, EvalConfig
from lightning_freq.models.config import ModelConfig
from lightning_freq.models.user_code import as_untrusted
from lightning_freq.parsing import (
    ARGS,
    Section,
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

_WRITTEN_BESIDE_A_RUN = ("run.json", "study.json", "checkpoints/last.ckpt")
_HINTS = {"trainer.max_epochs": "train.epochs", "model": "model.name", "data": "data.path"}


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
    """The settings of a run: the defaults, then `files`, then `settings`.

    Args:
        *settings: `key=value` texts, as on the command line. docs/settings.md lists the keys.
        files: The names of presets, and the paths of YAML files.

    Example:
        >>> config = load_config("band=lp8", "attack.eps=2/255", files=["cifar10"])
        >>> config.band, config.data.builtin
        ('lp8', 'cifar10')
    """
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
    """Later settings win. Each is checked alone first, so that an error can name its file."""
    settings = [setting for setting in pinned(settings) if not _is_empty_section(setting)]
    # The largest budget depends on the norm, so the two are checked together.
    norm = {one.key: _checked_value(one, {}) for one in settings if one.key == "attack.norm"}
    tree = pickle.loads(_pickled_schema())
    from_runs: dict[str, Any] = {}
    for setting in settings:
        value = _checked_value(setting, norm)
        try:
            OmegaConf.update(tree, setting.key, _escaped(value), merge=False)
        except (ValueError, TypeError, IndexError) as error:
            raise InputError(f"{setting.key}: {first_line(error)}") from error
        from_runs.pop(setting.key, None)
        if _is_a_runs_file(setting.source_file) and not setting.key.startswith(ARGS):
            from_runs[setting.key] = as_untrusted(setting.key, value)
    config = with_values(OmegaConf.to_object(tree), from_runs)
    # A preset holds defaults, and not the user's choices.
    given = [one.key for one in settings if Path(one.source_file).parent != shipped("conf")]
    for name, section in vars(config).items():
        if isinstance(section, Section):
            keys = [key.partition(".")[2] for key in given if key.startswith(f"{name}.")]
            config = with_values(config, {f"{name}.given": frozenset(keys)})
    return config


def _is_a_runs_file(file: str) -> bool:
    """Whether this file is a record of a run. It may come from anyone, so it cannot name code."""
    folder = Path(file).parent
    return bool(file) and any((folder / name).exists() for name in _WRITTEN_BESIDE_A_RUN)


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


def _is_empty_section(setting: Setting) -> bool:
    """A section whose lines are all commented out sets nothing."""
    is_section = any(key.startswith(f"{setting.key}.") for key in (ARGS, *_types()))
    return is_section and bool(setting.source_file) and setting.value == ""


def _checked_value(setting: Setting, beside: dict[str, Any]) -> Any:
    key, text, file = setting
    try:
        if f"{key}.".startswith(ARGS):
            return _argument(key, text)
        if key not in _types():
            raise InputError(f'"{key}" is not a setting.{_hint(key)}')
        if text == "~" and not file and _types()[key] == str | None:
            text = "~/"  # On the command line this is the home folder, and not YAML's null.
        try:
            value = convert(text, _types()[key])
        except ValueError as error:
            raise InputError(f"{key}={text}: {error}.") from error
        return _accepted(key, value, beside)
    except InputError as error:
        where = [file] if file else []
        if not str(error).lstrip('"').startswith(key):
            where.append(key)
        raise InputError(": ".join([*where, str(error)])) from error


def _accepted(key: str, value: Any, beside: dict[str, Any]) -> Any:
    """The value if its section takes it, or else in lower case, as in attack.method=FPGD."""
    errors = []
    for spelling in (value, _in_lower_case(value)):
        try:
            with_values(Config(), beside | {key: spelling})
        except InputError as error:
            errors.append(error)
        else:
            return spelling
    raise errors[0]


def _in_lower_case(value: Any) -> Any:
    """Only single words change, so a path or the name of some code stays as it is."""
    if isinstance(value, list):
        return [_in_lower_case(item) for item in value]
    return value.lower() if isinstance(value, str) and re.fullmatch(r"[\w-]+", value) else value


def _hint(key: str) -> str:
    known = _types()
    same_ending = [each for each in known if each.split(".")[-1] == key.split(".")[-1]]
    hint = nearest(key, same_ending) or nearest(_HINTS.get(key, key), known)
    return hint or (nearest(same_ending[0], known) if same_ending else "")


def _argument(key: str, text: str) -> Any:
    if not re.fullmatch(r"\w+(\.\w+)*", key[len(ARGS) :]):
        raise InputError(f'"{key}": expected one argument, as in {ARGS}width=64.')
    try:
        return untyped(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{key}={text}: its quotes or brackets cannot be read.") from error


@cache
def _pickled_schema() -> bytes:
    """The defaults, made writable: OmegaConf 2.3 refuses any change to a frozen dataclass.

    A study needs a copy for each of its runs, and unpickling is faster than `deepcopy`.
    """
    schema = OmegaConf.structured(Config)
    nodes = [schema]
    for node in nodes:
        OmegaConf.set_readonly(node, False)
        nodes += [child for child in node.values() if isinstance(child, DictConfig)]
    return pickle.dumps(schema)


def _escaped(value: Any) -> Any:
    """OmegaConf would expand `${…}` in a path, and take `???` for a missing value."""
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    if value == "???":
        raise InputError('"???" is not a value.')
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

"""Reads a study's YAML file, and expands it into runs. docs/studies.md describes the file."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from lightning_freq.commands.lifecycle import folder_name
from lightning_freq.config import Config, build, find_file, read_layers
from lightning_freq.data.config import DataConfig
from lightning_freq.data.datamodule import DEFAULT_SIZE
from lightning_freq.data.sources.opening import data_name, native_size
from lightning_freq.errors import InputError, check_choice, nearest
from lightning_freq.evaluation.conditions import suited_bands
from lightning_freq.models.user_code import Factory, check_named_by_user, is_code, is_factory
from lightning_freq.parsing import Setting, as_list, flatten, read_yaml
from lightning_freq.spectral import FULL, parse_bands
from lightning_freq.store.masks import pinned
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.studies.figures import FIGURES

MAX_RUNS = 2000
_SECTIONS = (
    "title",
    "about",
    "study",
    "follow_size",
    "optional",
    "needs",
    "runs",
    "figures",
    "demo",
)
_GROUP_KEYS = ("train", "eval", "each", "model", "for")
_Training = tuple[str, str]
"""A training's group and item."""
PLACEHOLDER = re.compile(r"\{(\w+)\}")
FROM_BANDS = ("complements", "plain_bands", "plain_complements")
"""The lists that are made from `bands`. An attack takes a plain band: one without `_periodic`."""

Lists = dict[str, list[str]]


@dataclass(frozen=True)
class PlannedRun:
    name: str
    group: str
    item: str
    seed: int
    command: str
    settings: Sequence[Setting]
    model: str | None
    """The name of the run whose weights this one evaluates."""
    request: str | None = None
    """A digest of its settings, data and weights as they are now, once they have been read."""

    @property
    def values(self) -> dict[str, str]:
        return {k: ",".join(v) if isinstance(v, list) else v for k, v, _ in self.settings}

    @property
    def arguments(self) -> list[str]:
        return [f"{key}={text}" for key, text in self.values.items()]


@dataclass(frozen=True)
class Study:
    name: str
    title: str
    about: str
    folder: Path
    figures: Sequence[str]
    settings: Sequence[Setting]
    """The user's own."""
    runs: Sequence[PlannedRun]

    @property
    def jobs(self) -> list[list[PlannedRun]]:
        """The runs of each model, in order. No job needs another, so they can run at once."""
        jobs: dict[object, list[PlannedRun]] = {}
        for run in self.runs:
            jobs.setdefault(run.model or run.name, []).append(run)
        return list(jobs.values())


def load_study(name: str, files: Sequence[str], arguments: Sequence[Setting]) -> Study:
    """Settings layer as the user's preset and files, the study's own, and the command line.

    An argument `GROUP:key=value` goes to the runs of one group.
    """
    path = find_file(name, "experiments")
    content, layers, arguments = read_yaml(path), pinned(read_layers(files)), pinned(arguments)
    given = build(_common([*layers, *arguments]))
    if given.data.is_demo or not (given.data.path or given.data.builtin):
        layers = [*read_layers(["demo"]), *layers]
        demo = _mapping(content.pop("demo", {}), _SECTIONS, f"{path}: demo")
        content = dict(OmegaConf.to_container(OmegaConf.merge(content, demo)))  # type: ignore[arg-type]
    _mapping(content, _SECTIONS, str(path))
    common = _common([*layers, *arguments])
    config = build(common)
    groups = _mapping(content.get("runs"), None, f"{path}: runs")
    trains = any("train" in group for group in groups.values())
    own = dict(flatten(_mapping(content.get("study", {}), None, f"{path}: study")))
    needs = _mapping(content.get("needs", {}), list(own), f"{path}: needs")
    own |= {name: [] for name, module in needs.items() if find_spec(str(module)) is None}
    lists = study_lists(
        own,
        [*layers, *arguments],
        # The demo's cues lie at the same radii whatever the size.
        follow_size=[] if config.data.is_demo else as_list(content.get("follow_size", [])),
        optional=[*as_list(content.get("optional", [])), *needs],
        side=lambda lists: _image_side(config.data, None if trains else lists.get("models", [])),
    )
    lists.setdefault("seeds", [str(config.seed)])
    folder = Path(config.out or f"runs/{folder_name(path.stem, data_name(config.data))}")
    figures = as_list(content.get("figures", "overview"))
    for figure in figures:
        check_choice(f"{path}: figure", str(figure), FIGURES)
    planner = _Planner(path, folder.expanduser(), lists, _common(layers), arguments)
    runs = planner.plan(groups)
    title, about = str(content.get("title", path.stem)), str(content.get("about", ""))
    return Study(path.stem, title, about, planner.folder, figures, common, runs)


def settings_for(group: str, settings: Sequence[Setting], *, has_model: bool) -> list[Setting]:
    """Those meant for every run, and then those for one group's runs."""
    own = [
        Setting(key.removeprefix(f"{group}:"), value)
        for key, value, _ in settings
        if key.startswith(f"{group}:")
    ]
    # A checkpoint knows its model and band, and those settings were meant for its training.
    known = ("model.", "band") if has_model else ()
    return [one for one in (*_common(settings), *own) if not one.key.startswith(known)]


def _common(settings: Sequence[Setting]) -> list[Setting]:
    """The settings that are meant for every run."""
    return [s for s in settings if not s.key.startswith("study.") and ":" not in s.key]


def _mapping(value: Any, keys: Sequence[str] | None, where: str) -> dict[str, Any]:
    if value == "":
        return {}
    if not isinstance(value, dict):
        raise InputError(f"{where}: expected lines of `key: value`.")
    for key in value if keys else ():
        check_choice(f"{where}: key", key, keys or ())
    return value


@dataclass(frozen=True)
class _Planner:
    path: Path
    folder: Path
    lists: Lists
    layers: Sequence[Setting]
    arguments: Sequence[Setting]

    def plan(self, groups: dict[str, Any]) -> list[PlannedRun]:
        for name, group in groups.items():
            if len(_mapping(group, _GROUP_KEYS, self._where(name)).keys() & {"train", "eval"}) != 1:
                raise InputError(f"{self._where(name)}: expected either `train:` or `eval:`.")
        for key in (setting.key for setting in self.arguments if ":" in setting.key):
            check_choice(f"{key}: group", key.partition(":")[0], groups)
        for name, group in groups.items():
            self._check_arguments(name, group)
        trainings = [name for name in groups if "train" in groups[name]]
        items = {name: self._items(name, groups, trainings) for name in groups}
        count = len(self.lists["seeds"]) * sum(map(len, items.values()))
        if not 0 < count <= MAX_RUNS:
            raise InputError(f"{self.path} asks for {count:,} runs: expected 1 to {MAX_RUNS:,}.")
        runs = [
            self._run(name, groups[name], item, trained, seed)
            for seed in [build([Setting("seed", text)]).seed for text in self.lists["seeds"]]
            for name in dict.fromkeys([*trainings, *groups])
            for item, trained in items[name]
        ]
        names = [run.name for run in runs]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f'{self.path}: two runs would share the folder "{twice}".')
        by_name = dict(zip(names, runs, strict=True))
        return [_with_code_of(by_name[run.model], run) if run.model else run for run in runs]

    def _check_arguments(self, name: str, group: dict[str, Any]) -> None:
        """Refuse a setting that would override what tells the group's runs apart."""
        command, where = "train" if "train" in group else "eval", self._where(name)
        variants = _mapping(group.get("for", {}), None, where).values()
        own, *special = (
            dict(flatten(_mapping(part, None, where))) for part in (group[command], *variants)
        )
        for key, value, _ in settings_for(name, self.arguments, has_model="model" in group):
            if command == "train" and any(key in part for part in special):
                lists = (f"study.{name}" for name in self.lists if name not in FROM_BANDS)
                raise InputError(
                    f"{key}={value}: that is what tells the study's runs apart. Its lists are "
                    f"{', '.join(lists)}."
                )
            if used := PLACEHOLDER.search(str([part.get(key) for part in (own, *special)])):
                source = group.get("each") if used[1] == "item" else used[1]
                if source in FROM_BANDS:
                    source = "bands"
                raise InputError(f"{key}={value}: the study sets that. Give study.{source}.")

    def _items(
        self, name: str, groups: dict[str, Any], trainings: list[str]
    ) -> list[tuple[str, _Training | None]]:
        """The item of each of the group's runs, and the training that it evaluates."""
        group = groups[name]
        used = PLACEHOLDER.findall(str(group.get("train", group.get("eval"))))
        if any(self.lists.get(one) == [] for one in used if one not in FROM_BANDS):
            return []
        if "model" not in group:
            return [(item, None) for item in self._each(name, group)]
        models = as_list(group["model"])
        for model in models:
            check_choice(f"{self._where(name)}: model", str(model), trainings)
        return [
            # Among several groups, one without items goes by its own name.
            (model if len(models) > 1 and not item else item, (model, item))
            for model in models
            for item in self._each(model, groups[model])
        ]

    def _each(self, name: str, group: dict[str, Any]) -> list[str]:
        if "each" not in group:
            return [""]
        check_choice(f"{self._where(name)}: each", str(group["each"]), self.lists)
        if "for" in group and "train" in group and "{item}" not in str(group["train"]):
            # Only `for` tells these runs apart, so a mistyped item would train the default.
            for item in self.lists[group["each"]]:
                check_choice(f"study.{group['each']}", item, group["for"])
        return self.lists[group["each"]]

    def _run(
        self, name: str, group: dict[str, Any], item: str, trained: _Training | None, seed: int
    ) -> PlannedRun:
        command, where = "train" if "train" in group else "eval", self._where(name)
        special = _mapping(group.get("for", {}), None, where).get(item, {})
        own = dict(flatten(_mapping(group[command], None, where)))
        own |= dict(flatten(_mapping(special, None, where)))
        run_name = _run_name(name, item, seed)
        model = _run_name(*trained, seed) if trained else None
        fixed = {"seed": str(seed), "out": str(self.folder / run_name)}
        before, after = (
            settings_for(name, part, has_model=bool(model))
            for part in (self.layers, self.arguments)
        )
        if model:
            fixed["model.checkpoint"] = str(self.folder / model)
        if command == "eval" and not self._asks_for_an_attack(name, own):
            # In `eval` any attack setting asks for an attack, even one meant for other groups.
            before = [Setting("attack.method", "none"), *before]
        settings = [
            *before,
            Setting("wandb.group", self.folder.name),
            *self._filled(own, {**self.lists, "item": [item]}, where),
            *after,
            *(Setting(key, value) for key, value in fixed.items()),
        ]
        _check_code(build(settings))
        return PlannedRun(run_name, name, item, seed, command, pinned(settings), model)

    def _asks_for_an_attack(self, group: str, own: Mapping[str, Any]) -> bool:
        given = any(setting.key.startswith(f"{group}:attack.") for setting in self.arguments)
        return given or any(key.startswith("attack.") for key in own)

    def _filled(self, own: Mapping[str, Any], lists: Lists, where: str) -> Iterator[Setting]:
        for key, value in own.items():
            text = ",".join(map(str, value)) if isinstance(value, list) else value
            yield Setting(key, filled(text, lists, where), str(self.path))

    def _where(self, group: str) -> str:
        return f"{self.path}: runs.{group}"


def _check_code(config: Config) -> None:
    """A run gets its settings on its command line, where every name counts as the user's."""
    check_named_by_user(config.model.name)
    for idea in (*config.train.augment, config.train.objective):
        if idea and is_factory(idea):
            # This runs none of it, and refuses a missing file before the baseline has trained.
            Factory(idea, "idea")


def _with_code_of(training: PlannedRun, evaluation: PlannedRun) -> PlannedRun:
    """A checkpoint may not name the user's code, so its evaluation names it as its training did."""
    name = training.values.get("model.name", "")
    if not is_code(name):
        return evaluation
    return replace(evaluation, settings=[Setting("model.name", name), *evaluation.settings])


def _run_name(group: str, item: str, seed: int) -> str:
    return folder_name(*filter(None, [group, item, f"seed{seed}"]))


def _image_side(data: DataConfig, given_models: Sequence[str] | None) -> int:
    """`given_models` is None for a study that trains its own. Of several sizes, the least."""
    if data.size:
        return data.size
    if given_models is None:
        return _side_of_data(data)
    return min((_side_of_model(name, data) for name in given_models), default=DEFAULT_SIZE)


def _side_of_model(name: str, data: DataConfig) -> int:
    path = Path(name.partition(":")[0]).expanduser()
    if not path.exists():
        # Pretrained weights have a size of their own, which is near the default.
        return DEFAULT_SIZE
    run = RunFolder.containing(path)
    return (run and run.settings().get("data.size")) or _side_of_data(data)


def _side_of_data(data: DataConfig) -> int:
    # A study can be listed where its data is not. Running it reports what is wrong with the data.
    with suppress(InputError):
        return native_size(data) or DEFAULT_SIZE
    return DEFAULT_SIZE


def study_lists(
    own: Mapping[str, Any],
    given: Sequence[Setting],
    follow_size: Sequence[str],
    optional: Sequence[str],
    side: Callable[[Lists], int],
) -> Lists:
    """The file's own lists, or those that the user gave in their place.

    The bands of the file's lists in `follow_size` are made to suit images of this `side`. Only
    the lists in `optional` may be empty, or `none`.
    """
    known = [f"study.{name}" for name in dict.fromkeys([*own, "seeds"])]
    users = {}
    for key, value, _ in given:
        if key.startswith("study."):
            check_choice("setting", key, known)
            users[key.removeprefix("study.")] = value
    values = {**own, **users}
    lists = {name: list(dict.fromkeys(map(str, as_list(values[name])))) for name in values}
    for name in follow_size:
        check_choice("follow_size", str(name), own)
    if following := [name for name in follow_size if name not in users]:
        size = side(lists)
        for name in following:
            lists[name] = _suited(lists[name], size)
    for name, items in lists.items():
        if name in optional and items == ["none"]:
            lists[name] = []
        elif name not in optional and not items:
            raise InputError(f"study.{name} is empty: expected at least one value.")
    if "bands" in lists:
        bands = parse_bands(lists["bands"])
        lists["bands"] = [str(band) for band in bands]
        lists["complements"] = [str(~band) for band in bands if band != FULL]
        plain = dict.fromkeys(band.plain for band in bands)
        lists["plain_bands"] = [str(band) for band in plain]
        lists["plain_complements"] = [str(~band) for band in plain if band != FULL]
    return lists


def _suited(items: list[str], side: int) -> list[str]:
    """Bands or bare radii that were written for 224×224, for images of this side."""
    if not all(item.isdigit() for item in items):
        return list(map(str, suited_bands(items, (side, side))))
    bands = suited_bands([f"lp{radius}" for radius in items], (side, side))
    return [str(band).removeprefix("lp") for band in bands]


def filled(text: str, lists: Lists, where: str) -> str:
    """Each item of a text, repeated for every combination of the lists that it names."""
    return ",".join(one for item in text.split(",") for one in _combinations(item, lists, where))


def _combinations(item: str, lists: Lists, where: str) -> list[str]:
    names = list(dict.fromkeys(PLACEHOLDER.findall(item)))
    if unknown := next((name for name in names if name not in lists), None):
        raise InputError(f"{where}: no list is called {{{unknown}}}.{nearest(unknown, lists)}")

    def with_values(values: Sequence[str]) -> str:
        return PLACEHOLDER.sub(lambda found: values[names.index(found[1])], item)

    return [with_values(values) for values in product(*(lists[name] for name in names))]

"""study.json: a study's plan, from which it is redrawn and resumed without its YAML file.

Only a run's own command decides whether its folder holds what is asked for. So that a study need
not start every finished run to hear that, each planned run has a `request`: a digest of its
settings, data and weights. run.json notes the request that the run last accepted. Until the two
agree, the run is in no table.
"""

import secrets
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from lightning_freq.commands.identity import fixed_settings, settings_with
from lightning_freq.commands.stored_settings import typed
from lightning_freq.config import Config, build
from lightning_freq.data.config import DataConfig
from lightning_freq.data.datamodule import DEFAULT_SIZE
from lightning_freq.data.image_set import MEASURED_BYTES, TRAINING_BYTES, checksums, ids_to_checksum
from lightning_freq.data.sources.opening import open_source
from lightning_freq.effects import Effect
from lightning_freq.errors import InputError, capture_warnings, check_choice
from lightning_freq.evaluation import corruptions
from lightning_freq.models.load import fingerprint
from lightning_freq.models.user_code import Factory, is_code, is_factory
from lightning_freq.parsing import ARGS, Setting, as_list
from lightning_freq.store.files import read_json, write_json
from lightning_freq.store.identity import differences, digest
from lightning_freq.store.masks import save_masks
from lightning_freq.store.migrations import upgrade_study
from lightning_freq.store.paths import with_absolute_paths
from lightning_freq.store.run_folder import STUDY_MANIFEST, RunFolder
from lightning_freq.store.status import FINISHED
from lightning_freq.studies.definition import PlannedRun, Study, settings_for

_OF_A_RUN = ("name", "group", "item", "seed", "command", "model", "request")


def read_manifest(folder: Path) -> dict[str, Any]:
    return upgrade_study(read_json(folder / STUDY_MANIFEST), folder)


def write_manifest(study: Study) -> None:
    if RunFolder(study.folder).manifest.exists():
        raise InputError(f"{study.folder} holds a run, not a study. Give another out=FOLDER.")
    earlier = read_manifest(study.folder)
    if earlier.get("name", study.name) != study.name:
        raise InputError(
            f'{study.folder} holds study "{earlier["name"]}". Give another out=FOLDER.'
        )
    known = Config().flat()
    kept = {key: value for key, value in earlier.get("kept", {}).items() if key in known}
    if any(kept.keys() - run.values.keys() for run in study.runs):
        raise InputError(
            f"{study.folder} holds a study that began with other defaults: {_words(kept)}. For a "
            "new study, give another out=FOLDER. To continue this one as it began: "
            + resume_command(study)
        )
    manifest = {
        "id": earlier.get("id", secrets.token_hex(6)),
        **{key: getattr(study, key) for key in ("name", "title", "about", "figures")},
        "working_folder": str(Path.cwd()),
        "kept": kept,
        "runs": [
            {**{key: getattr(run, key) for key in _OF_A_RUN}, "settings": run.values}
            for run in study.runs
        ],
    }
    save_masks(study.folder, str(manifest))
    write_json(study.folder / STUDY_MANIFEST, manifest)


def resume_command(study: Study) -> str:
    code = _code_settings([run.values for run in study.runs])
    return shlex.join(["lightning-freq", "resume", str(study.folder), *code])


def with_requests(study: Study) -> Study:
    """The study, with each run's data, weights and code read as they are now."""
    digest_of, corruptions_of = cache(_data_digest), cache(corruptions.fingerprint)
    runs: dict[str, PlannedRun] = {}
    for run in study.runs:
        config = build(run.settings)
        request = [
            fixed_settings(str(run.command), config),
            settings_with(config, Effect.MEASUREMENTS),
            digest_of(replace(config.data, batch_size=None, workers=None)),
            # A sibling's checkpoint may not exist yet, and is known by its run's id.
            runs[run.model].request if run.model else _model_digest(config),
            corruptions_of(tuple(config.eval.corruptions or ())),
            [*map(_code_digest, _code_settings([run.values]).values())],
        ]
        runs[run.name] = replace(run, request=digest(request))
    return replace(study, runs=list(runs.values()))


def note_accepted(folder: Path, request: str | None, model: str | None) -> None:
    RunFolder(folder).update_manifest(request=_with_model(folder, request, model))


def state_of(folder: Path, request: str | None, model: str | None) -> str:
    """`model` names the sibling run whose weights this one evaluates."""
    run = RunFolder(folder)
    if not run.finished:
        return "started" if run.manifest.exists() else "waiting"
    if run.read_manifest().get("request") == _with_model(folder, request, model):
        return FINISHED
    return "made from other settings, data or weights"


def stored_study(folder: Path, given: Sequence[Setting]) -> Study:
    """The study in a folder, with `given` in the place of stored settings.

    A setting that names code is not handed to every run. It allows that code to those that have it.
    """
    manifest = read_manifest(folder)
    allowed = {_without_folder(code): code for one in given for code in _code_in(one.value)}
    given = [one for one in given if not _code_in(one.value)]
    for key in (one.key for one in given):
        if key == "out" or key.startswith("study."):
            raise InputError(f"resume keeps a study's folder and its runs. Leave {key}= out.")
        if ":" in key:
            groups = {run["group"] for run in manifest["runs"]}
            check_choice(f"{key}: group", key.partition(":")[0], groups)
    stored = {run["name"]: _stored_values(folder, manifest, run) for run in manifest["runs"]}
    _check_named_again(folder, list(stored.values()), allowed)
    runs = []
    for run in manifest["runs"]:
        if run["command"] is None:
            raise InputError(
                f"{folder} does not record whether {run['name']} trains or evaluates. Repeat the "
                f"study's own command, with {_words(manifest['kept'])} added."
            )
        before = [
            Setting(key, _with_code(text, allowed)) for key, text in stored[run["name"]].items()
        ]
        settings = [*before, *settings_for(run["group"], given, has_model=bool(run["model"]))]
        if RunFolder(folder / run["name"]).has_progress:
            then, now = (fixed_settings(run["command"], build(one)) for one in (before, settings))
            if changed := differences(then, now, {}):
                raise InputError(f"{folder / run['name']} has begun, and {'; '.join(changed)}.")
        runs.append(PlannedRun(settings=settings, **{key: run[key] for key in _OF_A_RUN}))
    described = {key: manifest[key] for key in ("name", "title", "about", "figures")}
    return Study(folder=folder, settings=runs[0].settings, runs=runs, **described)


def _stored_values(folder: Path, manifest: Mapping[str, Any], run: Any) -> dict[str, str]:
    own = folder / run["name"]
    known = Config().flat()
    values = {k: v for k, v in run["settings"].items() if k in known or k.startswith(ARGS)}
    values = with_absolute_paths(values, own, manifest.get("working_folder"))
    values["out"] = str(own)
    if run["model"]:
        values["model.checkpoint"] = str(folder / run["model"])
    return {
        key: text if isinstance(text, str) else typed(key, text) for key, text in values.items()
    }


def _check_named_again(
    folder: Path, runs: Sequence[Mapping[str, str]], allowed: Mapping[str, str]
) -> None:
    missing = [
        word for word, code in _code_settings(runs).items() if _without_folder(code) not in allowed
    ]
    if missing:
        raise InputError(
            f"the runs of {folder} use code, which is not run just because a study's files name "
            f"it. If you trust it, add {shlex.join(missing)} to the command, with the path to "
            "your copy."
        )


def _code_settings(runs: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Each piece of code that these runs name, by the setting that would name it again."""
    return {
        f"{key}={code}": code
        for values in runs
        for key, text in values.items()
        for code in _code_in(text)
    }


def _code_in(value: Any) -> list[str]:
    return [item for item in as_list(value) if is_code(item)]


def _with_code(text: str, allowed: Mapping[str, str]) -> str:
    for code in _code_in(text):
        text = text.replace(code, allowed[_without_folder(code)])
    return text


def _without_folder(code: str) -> str:
    return code.removeprefix("exported:").rpartition("/")[2]


def _words(settings: Mapping[str, Any]) -> str:
    return shlex.join(f"{key}={typed(key, value)}" for key, value in settings.items())


def _with_model(folder: Path, request: str | None, model: str | None) -> list[str | None]:
    return [request, model and RunFolder(folder.with_name(model)).id]


def _data_digest(config: DataConfig) -> str:
    with capture_warnings():
        source = open_source(config, config.size or DEFAULT_SIZE)
        val, train = source.val(), source.train()
    # Without a validation split, any of the images may be measured.
    splits = ((val or train, MEASURED_BYTES), (val and train, TRAINING_BYTES))
    found: list[object] = [
        (one.fingerprint(), one.classes, checksums(one, ids_to_checksum(one, budget)).tolist())
        for one, budget in splits
        if one
    ]
    class_map = config.class_map and Path(config.class_map).expanduser()
    found.append(class_map and class_map.is_file() and class_map.read_bytes())
    return digest([*found, config.class_order, config.first_label])


def _model_digest(config: Config) -> object:
    model = config.model
    if model.name and not model.checkpoint and Path(model.name).expanduser().exists():
        model = replace(model, name=None, checkpoint=model.name)
    try:
        return fingerprint(model)
    except InputError as error:
        return str(error)  # The run itself reports it, and the others go on.


def _code_digest(code: str) -> str:
    try:
        return Factory(code, "code").digest() if is_factory(code) else ""
    except InputError as error:
        return str(error)

"""Spares a study from starting a run only to hear that it is finished.

A run's own command decides whether its folder holds what is asked for. A receipt records what it
last said yes to. When any of that has changed, the command is asked again, and until it says yes
the run is in no table.
"""

import hashlib
import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from lightning_freq.commands.identity import list_images
from lightning_freq.config import build
from lightning_freq.data.config import DataConfig
from lightning_freq.data.datamodule import DEFAULT_SIZE
from lightning_freq.data.sources.opening import open_source
from lightning_freq.errors import InputError, capture_warnings
from lightning_freq.models.config import ModelConfig
from lightning_freq.models.load import fingerprint
from lightning_freq.store.files import write_text
from lightning_freq.store.identity import MEASURED, TRAINED_ON
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.studies.definition import PlannedRun, Study

FINISHED = "finished"


def with_sources(study: Study) -> Study:
    """The study, with each run's data and weights read as they are now."""
    digest_of = cache(_data_digest)
    runs: dict[str, PlannedRun] = {}
    for run in study.runs:
        config = build(run.settings)
        parts: list[object] = [digest_of(replace(config.data, batch_size=None, workers=None))]
        if run.model:
            # Its own checkpoint may not exist yet, and is known by its run's id.
            parts += [runs[run.model].arguments, runs[run.model].sources]
        else:
            parts += [_model_digest(config.model)]
        runs[run.name] = replace(run, sources=_digest(parts))
    return replace(study, runs=list(runs.values()))


def write_receipt(
    folder: Path, arguments: list[str], model: str | None, sources: str | None
) -> None:
    write_text(folder / "receipt.json", _receipt(folder, arguments, model, sources))


def state_of(folder: Path, arguments: list[str], model: str | None, sources: str | None) -> str:
    """`model` names the sibling run whose weights this one evaluates."""
    run, receipt = RunFolder(folder), folder / "receipt.json"
    if not run.finished:
        return "started" if run.manifest.exists() else "waiting"
    if receipt.exists() and receipt.read_text() == _receipt(folder, arguments, model, sources):
        return FINISHED
    return "made from other settings, data or weights"


def _receipt(folder: Path, arguments: list[str], model: str | None, sources: str | None) -> str:
    weights = model and RunFolder(folder.with_name(model)).read_manifest().get("id")
    receipt = {"arguments": arguments, "model": weights}
    # A study of format 1 has no sources until it is run again.
    return json.dumps(receipt | {"sources": sources} if sources else receipt)


def _data_digest(config: DataConfig) -> str:
    with capture_warnings():
        source = open_source(config, config.size or DEFAULT_SIZE)
        val, train = source.val(), source.train()
    # Without a validation split, any of the images may be measured.
    splits = {MEASURED: val or train, TRAINED_ON: val and train}
    found = {role: images for role, images in splits.items() if images}
    class_map = config.class_map and Path(config.class_map).expanduser()
    return _digest(
        [
            [(images.fingerprint(), images.classes) for images in found.values()],
            list_images(found)["checksum"].tolist(),
            class_map and class_map.is_file() and class_map.read_bytes(),
        ]
    )


def _model_digest(model: ModelConfig) -> object:
    if model.name and not model.checkpoint and Path(model.name).expanduser().exists():
        model = replace(model, name=None, checkpoint=model.name)
    try:
        return fingerprint(model)
    except InputError as error:
        return str(error)  # The run itself reports it, and the others go on.


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

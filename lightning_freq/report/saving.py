"""Stores a result as a run's folder."""

import json
import secrets
from dataclasses import replace
from pathlib import Path

from lightning_freq.errors import InputError, quoted
from lightning_freq.report import pictures
from lightning_freq.report.advice import UNFINISHED, is_unfinished
from lightning_freq.report.report import run_page
from lightning_freq.report.tables import write_results
from lightning_freq.results.result import Result
from lightning_freq.store.files import FORMAT_VERSION, write_text
from lightning_freq.store.records import Records
from lightning_freq.store.run_folder import RunFolder

_NAMES = (
    *("run.json", "study.json", "config.yaml", "records.parquet", "parts", "checkpoints"),
    *("results.csv", "classes.csv", "budgets.csv", "metrics.csv", "report.html", "examples.png"),
    "images.parquet",
)
"""What is written here, or would later be read as a part of the run."""


def save_run(result: Result, folder: RunFolder) -> Path:
    records = result.records
    if is_unfinished(result):
        info = replace(records.info, warnings=[*records.info.warnings, UNFINISHED])
        records = replace(records, info=info)
    if _holds(folder, records):
        return folder.path
    _check_free(folder.path)
    with folder.locked():
        _check_free(folder.path)
        records.write(folder.records)
        write_results(folder, records, result.results)
        if (picture := result.picture) is not None:
            pictures.save(picture, folder.examples)
        manifest = {"format_version": FORMAT_VERSION, "id": secrets.token_hex(6), "finished": True}
        manifest |= {"identity": {"command": "analyze"}, "launches": []}
        write_text(folder.manifest, json.dumps(manifest, indent=2) + "\n")
        run_page(folder.path).write(folder.report)
    return folder.path


def _holds(folder: RunFolder, records: Records) -> bool:
    """A notebook's cell is often run twice."""
    if not (folder.records.exists() and folder.finished):
        return False
    stored = Records.read(folder.records)
    is_same_run = (stored.info.model, stored.info.data) == (records.info.model, records.info.data)
    return is_same_run and stored.frame().equals(records.frame())


def _check_free(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give a new folder to save the result in.")
    if taken := [name for name in _NAMES if (path / name).exists()]:
        raise InputError(
            f"{path} already holds {quoted(taken, 3)}, and saving replaces nothing. "
            "Give a new folder."
        )

"""What a study's run was made from, so that a stale one is never shown as the study's result."""

import json
from pathlib import Path

from lightning_freq.store.files import write_text
from lightning_freq.store.run_folder import RunFolder

FINISHED = "finished"


def write_receipt(folder: Path, arguments: list[str], model: str | None) -> None:
    write_text(folder / "receipt.json", _receipt(folder, arguments, model))


def state_of(folder: Path, arguments: list[str], model: str | None) -> str:
    """`model` names the sibling run whose weights this one evaluates."""
    run, receipt = RunFolder(folder), folder / "receipt.json"
    if not run.finished:
        return "started" if run.manifest.exists() else "waiting"
    is_same = receipt.exists() and receipt.read_text() == _receipt(folder, arguments, model)
    return FINISHED if is_same else "made with other settings"


def _receipt(folder: Path, arguments: list[str], model: str | None) -> str:
    weights = model and RunFolder(folder.with_name(model)).read_manifest().get("id")
    return json.dumps({"arguments": arguments, "model": weights})

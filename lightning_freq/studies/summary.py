"""A study's folder: its list of runs, its report and its summary run in W&B."""

import io
import json
import secrets
from dataclasses import replace
from pathlib import Path

from PIL import Image

from lightning_freq.config import build
from lightning_freq.errors import InputError, warn
from lightning_freq.report.page import to_png
from lightning_freq.report.report import folder_page, run_page
from lightning_freq.report.terminal import print_findings, print_table
from lightning_freq.results.folders import is_run
from lightning_freq.store.files import FORMAT_VERSION, read_json, write_text
from lightning_freq.store.masks import save_masks
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.studies.definition import Study
from lightning_freq.studies.page import MANIFEST, study_page
from lightning_freq.tracking.tracker import Tracker

_SCREEN_DPI = 144


def write_manifest(study: Study) -> None:
    """All that the report needs, so that it is redrawn without the study's YAML file."""
    path = study.folder / MANIFEST
    if RunFolder(study.folder).manifest.exists():
        raise InputError(f"{study.folder} holds a run, not a study. Give another out=FOLDER.")
    earlier = read_json(path)
    if earlier.get("name", study.name) != study.name:
        raise InputError(
            f'{study.folder} holds study "{earlier["name"]}". Give another out=FOLDER.'
        )
    manifest = {
        "format_version": FORMAT_VERSION,
        "id": earlier.get("id", secrets.token_hex(6)),
        **{key: getattr(study, key) for key in ("name", "title", "about", "figures")},
        "runs": [
            {
                key: getattr(run, key)
                for key in ("name", "group", "item", "seed", "arguments", "model", "sources")
            }
            for run in study.runs
        ],
    }
    save_masks(study.folder, str(manifest))
    write_text(path, json.dumps(manifest, indent=2, ensure_ascii=False) + "\n")


def redraw(path: Path, *, export: bool = False) -> Path:
    """Write the report of a run, a study or a folder of runs, from what it holds now."""
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a run, a study or a folder of runs.")
    folder = RunFolder(path)
    if (path / MANIFEST).exists():
        page = study_page(path)
    elif is_run(path):
        page = run_page(path)
    else:
        page = folder_page(path)
    page.write(folder.report)
    if export:
        page.export(path / "export")
    return folder.report


def conclude_study(study: Study, *, with_wandb: bool) -> None:
    page, report = study_page(study.folder), RunFolder(study.folder).report
    page.write(report)
    for figure in page.figures:
        if figure.name.startswith(("claim", "summary")):
            print(figure.title)
            print_table(figure.table)
    print_findings(page.findings)
    for text in page.warnings:
        warn(text)
    config = build(study.settings).wandb
    if with_wandb and page.figures:
        tracker = Tracker(replace(config, group=config.group or study.folder.name), study.folder)
        run_id = read_json(study.folder / MANIFEST)["id"]
        tracker.start(run_id, "summary", {"study": study.name}, tags=["summary"])
        tracker.log_summary(
            {figure.name: figure.table for figure in page.figures if len(figure.table)},
            (
                (figure.name, Image.open(io.BytesIO(to_png(figure.chart, _SCREEN_DPI))))
                for figure in page.figures
                if figure.chart is not None
            ),
        )
        tracker.finish()
    print(f"Report: {report}")

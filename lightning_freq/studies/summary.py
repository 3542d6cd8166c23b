"""Writes a study's report, and its summary in the terminal and in W&B."""

import io
from dataclasses import replace
from pathlib import Path

from PIL import Image

from lightning_freq.config import build
from lightning_freq.errors import InputError, warn
from lightning_freq.report.page import to_png
from lightning_freq.report.report import folder_page, run_page
from lightning_freq.report.terminal import print_findings, print_table
from lightning_freq.results.folders import is_run
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.studies.definition import Study
from lightning_freq.studies.manifest import read_manifest
from lightning_freq.studies.page import study_page
from lightning_freq.tracking.tracker import Tracker

_SCREEN_DPI = 144


def redraw(path: Path, *, export: bool = False) -> Path:
    """Write the report of a run, a study or a folder of runs, from what it holds now."""
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a run, a study or a folder of runs.")
    folder = RunFolder(path)
    if folder.is_study:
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
        run_id = read_manifest(study.folder)["id"]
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
